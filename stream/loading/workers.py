"""Worker processes, each of which reads whole buffers and sends their batches in compact form.

Tensors through shared memory cost far more than reading does. So a worker sends the ids and pieces of a
buffer as one message through the pipe, and the training process collates them.
"""

import itertools
import threading
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from ...shards import TokenfeedError
from ..core.rows import Rows
from ..planning.timeline import Timeline
from ..reading.reader import RankReader
from .ranks import Rank


class _Request(NamedTuple):
    """Asks for the result of one job. It says all that a worker needs, so workers need no shared memory."""

    epoch: int
    start: int
    rank: Rank
    job: int


def _reading(timeline: Timeline, request: _Request, workers: int) -> RankReader:
    epoch, start, rank, _ = request
    steps = timeline.steps(epoch, start, rank.world_size)
    reading = RankReader.of_steps(timeline.sequence(epoch), epoch, steps, rank.number, range(steps.count))
    return reading._replace(workers=workers)


class _Worker(Dataset[Any]):
    def __init__(self, timeline: Timeline, workers: int) -> None:
        self._timeline, self._workers = timeline, workers
        #: The request that would go on where `_results` stands. Any other starts a new read.
        self._expected: _Request | None = None
        self._results: Iterator[Any] = iter(())

    def __getitem__(self, request: _Request) -> Any:
        """The job's result or its error, or None past the last job."""
        if request != self._expected:
            reading = _reading(self._timeline, request, self._workers)
            jobs = itertools.islice(reading.jobs(), request.job, None, self._workers)
            self._results = reading.run(jobs)
        self._expected = request._replace(job=request.job + self._workers)
        try:
            return next(self._results, None)
        except TokenfeedError as error:
            return error


class _Requests(Sampler[_Request]):
    first: _Request

    def __iter__(self) -> Iterator[_Request]:
        first = self.first
        return (first._replace(job=job) for job in itertools.count())


def _unchanged(message: Any) -> Any:
    return message


class Workers:
    """The worker processes of one loader. Worker w of N runs the jobs w, w + N, and so on."""

    def __init__(self, timeline: Timeline, count: int, options: dict[str, Any]) -> None:
        self.timeline, self._count, self._requests = timeline, count, _Requests()
        self._loader = DataLoader(
            _Worker(timeline, count),
            batch_size=None,
            sampler=self._requests,
            num_workers=count,
            collate_fn=_unchanged,
            # Without its own generator, starting a loop would move the model's random state.
            generator=torch.Generator(),
            **options,
        )
        #: Persistent workers serve one read at a time, and an earlier read's thread may still be running.
        self._lock, self._reads = threading.Lock(), 0

    def read(self, epoch: int, start: int, rank: Rank) -> Generator[Rows, None, None]:
        """A rank's batches from a position to the end of the epoch. It ends any earlier read."""
        with self._lock:
            self._requests.first = first = _Request(epoch, start, rank, 0)
            self._reads += 1
            results = self._results(iter(self._loader), self._reads)
        return _reading(self.timeline, first, self._count).batches(results)

    def _results(self, messages: Iterator[Any], number: int) -> Generator[Any, None, None]:
        try:
            while True:
                with self._lock:
                    if number != self._reads:
                        return
                    result = next(messages)
                if isinstance(result, TokenfeedError):
                    raise result
                yield result
        finally:
            # Workers end only when their iterator is freed, and a traceback would keep it in this frame.
            del messages
