"""Worker processes that send batches in compact form.

Tensors through shared memory cost far more than reading does. So a worker sends the ids and pieces of several
steps as one message through the pipe, and the main process collates them.
"""

import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from ...shards import TokenfeedError
from ...shards.arrays import starts_of
from ..core.rows import Rows
from ..planning.plan import TOKENS
from ..planning.timeline import Timeline
from ..reading.reader import read_steps
from .ranks import Rank

_MESSAGE_TOKENS = 1 << 18
_MESSAGE_BATCHES = 256


class _Task(NamedTuple):
    """A request for one message. It says all that a worker needs, so workers need no shared memory."""

    epoch: int
    start: int
    rank: Rank
    #: All steps that this worker has yet to make, and how many of them to send now.
    steps: range
    wanted: int


class _Joined(NamedTuple):
    """Several batches with the same columns, joined into one set of arrays so that they pickle quickly."""

    rows: Rows
    #: For each batch: its position, and the pieces and tokens up to its end.
    ends: list[tuple[int, int, int]]

    @staticmethod
    def of(batches: list[Rows]) -> "_Joined":
        pieces = starts_of([len(each.pieces) for each in batches])[1:].tolist()
        tokens = starts_of([len(each.ids) for each in batches])[1:].tolist()
        positions = [each.position for each in batches]
        return _Joined(Rows.join(batches), list(zip(positions, pieces, tokens, strict=True)))


class _Message(NamedTuple):
    #: There is more than one group only where a fork changes the columns that are read.
    groups: list[_Joined]
    #: What stopped the worker after those batches.
    error: TokenfeedError | None

    def unpack(self) -> Iterator[Rows]:
        for rows, ends in self.groups:
            first, first_token = 0, 0
            for position, stop, stop_token in ends:
                yield rows.slice(position, first, stop, first_token, stop_token)
                first, first_token = stop, stop_token
        if self.error:
            raise self.error


class _Worker(Dataset[_Message]):
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        #: The task that would go on where `_rows` stands. Any other starts a new read.
        self._expected: tuple[Any, ...] = ()
        self._rows: Iterator[Rows] = iter(())

    def __getitem__(self, task: _Task) -> _Message:
        epoch, start, rank, steps, wanted = task
        if task[:4] != self._expected:
            of_epoch = self._timeline.steps(epoch, start, rank.world_size)
            self._rows = read_steps(self._timeline.sequence(epoch), epoch, of_epoch, rank.number, steps)
        self._expected = ()
        batches: list[Rows] = []
        error = None
        try:
            batches.extend(itertools.islice(self._rows, wanted))
            self._expected = (epoch, start, rank, steps[wanted:])
        except TokenfeedError as raised:
            error = raised
        groups = itertools.groupby(batches, lambda rows: (*rows.token_columns, *rows.document_columns))
        return _Message([_Joined.of(list(group)) for _, group in groups], error)


class _Tasks(Sampler[_Task]):
    def __init__(self) -> None:
        self.make: Callable[[], Iterator[_Task]] = lambda: iter(())

    def __iter__(self) -> Iterator[_Task]:
        return self.make()


def _unchanged(message: Any) -> Any:
    return message


class Workers:
    """The worker processes of one loader. Worker w of N reads steps w, w + N, and so on."""

    def __init__(self, timeline: Timeline, count: int, options: dict[str, Any]) -> None:
        self.timeline, self._count, sequence = timeline, count, timeline.sequence(0)
        tokens = sequence.total(TOKENS)
        self._batches = max(1, min(_MESSAGE_BATCHES, _MESSAGE_TOKENS * len(sequence) // tokens))
        self._tasks = _Tasks()
        self._loader = DataLoader(
            _Worker(timeline),
            batch_size=None,
            sampler=self._tasks,
            num_workers=count,
            collate_fn=_unchanged,
            # Without its own generator, starting a loop would move the model's random state.
            generator=torch.Generator(),
            **options,
        )

    def read(self, epoch: int, start: int, rank: Rank) -> Generator[Rows, None, None]:
        """A rank's batches from a position to the end of the epoch. One read at a time."""
        steps = self.timeline.steps(epoch, start, rank.world_size).count
        workers, batches = self._count, self._batches
        rounds = range(0, steps, workers * batches)
        self._tasks.make = lambda: (
            _Task(epoch, start, rank, range(step, steps, workers), batches)
            for first in rounds
            for step in range(first, min(first + workers, steps))
        )
        messages = iter(self._loader)
        try:
            for first in rounds:
                received: list[Iterator[Rows]] = []
                for number in range(min(workers * batches, steps - first)):
                    if number < workers:
                        received.append(next(messages).unpack())
                    yield next(received[number % workers])
        finally:
            # Workers end only when their iterator is freed, and a traceback would keep it in this frame.
            del messages
