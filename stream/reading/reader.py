"""Reads batches by their positions.

Reading has two halves. `RankReader.jobs` lists the slow work, one job for each visit to a buffer. This
process or its workers start those ahead of need. `RankReader.batches` then takes their results, in the same
order, and hands out one batch from each lane in turn.
"""

import contextlib
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from ...shards import UsageError
from ...shards.format.manifest import LOSS_MASK
from ..core.memory import keep_freed_memory
from ..core.rows import NO_TARGET, Rows
from ..core.settings import whole_number
from ..planning.sequence import GlobalSequence, RankGroup, Span, Steps, count_portions
from ..planning.stage import Order
from ..planning.timeline import Timeline
from .buffer import Buffer, Copied, read_ahead, read_buffer
from .schedule import REMOTE_READS, Schedule, Visit, schedules


class ReadJob(NamedTuple):
    #: Begins the work on a pool of threads, and returns a function that finishes it and gives the result.
    start: Callable[[Executor], Callable[[], Any]]
    #: How many later jobs may run, or hold their results, before this one's result is used.
    ahead: int


class _Visited(NamedTuple):
    visit: Visit
    #: None for a later visit to a buffer that was kept.
    copied: Copied | None
    #: Where documents see each other and the last batch ends with the buffer: the next buffer's first token.
    next_target: int | None


class RankReader(NamedTuple):
    """Some whole batches of an epoch, and then a rank's portions of those that ranks split at its end."""

    sequence: GlobalSequence
    epoch: int
    spans: list[Span]
    groups: tuple[RankGroup, ...] = ()
    rank: int = 0
    #: The worker processes that run the jobs. Each one adds to the memory that the rank may use.
    workers: int = 0

    @staticmethod
    def of_steps(
        sequence: GlobalSequence, epoch: int, steps: Steps, rank: int, wanted: range
    ) -> "RankReader":
        """A rank's batches at the `wanted` steps, all below `steps.count`."""
        positions = steps.even_positions(rank, wanted)
        groups = tuple(steps.group(step, rank) for step in wanted[len(positions) :])
        return RankReader(sequence, epoch, list(sequence.by_stage(positions)), groups, rank)

    def _schedules(self) -> Iterator[tuple[Schedule, int]]:
        """Each schedule, with the position in the epoch from which its own count."""
        for stage, first, in_stage in self.spans:
            yield from ((each, first) for each in schedules(Order(stage, self.epoch), in_stage, self.workers))

    def jobs(self) -> Iterator[ReadJob]:
        for schedule, _ in self._schedules():
            kept: set[int] = set()
            for visit in schedule:
                yield ReadJob(
                    partial(_start_visit, schedule.order, visit, visit.ordinal in kept), schedule.ahead
                )
                if visit.kept:
                    kept.add(visit.ordinal)
        for group in self.groups:
            yield ReadJob(
                partial(_defer, partial(_read_portion, self.sequence, self.epoch, group, self.rank)), 1
            )

    def run(self, jobs: Iterable[ReadJob]) -> Generator[Any, None, None]:
        """The results of some of the `jobs`, from threads. An error is raised in its result's place."""
        keep_freed_memory()
        remote = self.sequence.recipe.sources.remote
        pool = ThreadPoolExecutor(REMOTE_READS if remote else 1, "tokenfeed")
        running: deque[Callable[[], Any]] = deque()
        try:
            for started, job in enumerate(jobs, 1):
                running.append(job.start(pool))
                # Starting a local read takes this thread's time, so the reader gets ahead by one job for
                # each that it has finished. The first batch then waits for only one buffer besides its own.
                while len(running) > (job.ahead if remote else min(job.ahead, started - len(running) + 1)):
                    yield running.popleft()()
            while running:
                yield running.popleft()()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def batches(self, results: Generator[Any, None, None] | None = None) -> Generator[Rows, None, None]:
        """The batches, from the `results` of all jobs. By default, threads of this process run them."""
        with contextlib.closing(results or self.run(self.jobs())) as results:
            for schedule, first in self._schedules():
                if schedule.short_of_memory:
                    warnings.warn(
                        f"One rank follows {schedule.followed} lanes, whose buffers do not fit in its memory "
                        "for them, so it reads blocks several times. Use more workers or ranks, or fewer "
                        "lanes.",
                        stacklevel=2,
                    )
                kept: dict[int, Copied] = {}
                lanes = [_follow(schedule.order, first, results, kept) for _ in range(schedule.followed)]
                yield from map(next, itertools.islice(itertools.cycle(lanes), len(schedule.positions)))
            yield from itertools.islice(results, len(self.groups))


def _defer(work: Callable[[], Any], pool: Executor) -> Callable[[], Any]:
    return work


def _start_visit(order: Order, visit: Visit, is_held: bool, pool: Executor) -> Callable[[], _Visited]:
    return partial(_finish_visit, order, visit, None if is_held else read_ahead(order, visit.ordinal, pool))


def _finish_visit(order: Order, visit: Visit, read: Callable[[], Buffer] | None) -> _Visited:
    stage, batches = order.stage, visit.track.batches
    copied = read().take(None if visit.kept else batches) if read else None
    end = (batches[-1] + 1) * stage.recipe.layout.batch_items
    if stage.recipe.links and end == order.items(visit.ordinal).stop < stage.items:
        return _Visited(visit, copied, read_buffer(order, order.ordinal_of(end)).first_target())
    return _Visited(visit, copied, None)


def _follow(order: Order, first: int, visits: Iterator[_Visited], kept: dict[int, Copied]) -> Iterator[Rows]:
    """Yield the whole batches of one lane, joining those that straddle buffers.

    All lanes take from the one iterator `visits`. That works because it has the visits in exactly the order
    in which the lanes run out of batches.
    """
    recipe = order.stage.recipe
    #: The start of a batch that earlier buffers have begun.
    begun: list[Rows] = []
    for visit, copied, next_target in visits:
        copied, (positions, numbers) = copied or kept[visit.ordinal], visit.track
        if visit.kept:
            kept[visit.ordinal] = copied
        in_epoch, left = range(first + positions.start, first + positions.stop, positions.step), len(numbers)
        for rows in copied.split(numbers, in_epoch):
            left -= 1
            if begun and recipe.links:
                mask = rows.token_columns.get(LOSS_MASK.name)
                begun[-1].pieces["following"][-1] = rows.ids[0] if mask is None or mask[0] else NO_TARGET
            if not left and visit.open_ended:
                begun.append(Rows.join([rows]))
                break
            if begun:
                rows = Rows.join([*begun, rows])
                rows, begun = rows.fused() if recipe.fuses else rows, []
            if not left and next_target is not None:
                rows.pieces["following"][-1] = next_target
            yield rows


def read_positions(sequence: GlobalSequence, epoch: int, positions: range) -> Generator[Rows, None, None]:
    """The whole batches at these positions."""
    return RankReader(sequence, epoch, list(sequence.by_stage(positions))).batches()


def read_batch(timeline: Timeline, epoch: int, position: int) -> Rows:
    """One batch, for an epoch and a position that a user gave."""
    epoch, position = timeline.check_epoch(epoch), whole_number("position", position, least=0)
    if position >= (count := timeline.count_steps(epoch, ranks=1)):
        raise UsageError(f"There is no position {position:,}: an epoch has positions 0 to {count - 1:,}.")
    return next(read_positions(timeline.sequence(epoch), epoch, range(position, position + 1)))


def read_short_batches(sequence: GlobalSequence, epoch: int) -> Generator[Rows, None, None]:
    """The short batch of each stage that has one, even where `drop_last` gives it no position."""
    spans = [
        Span(stage, first, range(stage.lanes.full, stage.batches))
        for stage, first, in_stage in sequence.spans
        if in_stage.stop >= stage.lanes.full
    ]
    return RankReader(sequence, epoch, spans).batches()


def read_steps(
    sequence: GlobalSequence, epoch: int, steps: Steps, rank: int, wanted: range
) -> Generator[Rows, None, None]:
    return RankReader.of_steps(sequence, epoch, steps, rank, wanted).batches()


def _read_portion(sequence: GlobalSequence, epoch: int, group: RankGroup, rank: int) -> Rows:
    """A rank's part of a batch that is split between ranks, in one of an epoch's last two steps."""
    member = group.ranks.index(rank)
    portions = sequence.planned_portions(group)
    if portions is None:
        return read_group(sequence, epoch, group)[member]
    (batch,) = read_positions(sequence, epoch, sequence.positions_to_read(group, rank))
    number = group.positions.index(batch.position)
    return batch.portion(member - sum(portions[:number]), portions[number])


def read_group(sequence: GlobalSequence, epoch: int, group: RankGroup) -> list[Rows]:
    """What each rank of a group gets in one of an epoch's last two steps, where batches are split."""
    batches = list(read_positions(sequence, epoch, group.positions))
    rows, pieces = [each.row_count for each in batches], [len(each.pieces) for each in batches]
    counts = zip(batches, count_portions(rows, pieces, len(group.ranks)), strict=True)
    portions = [batch.portion(number, count) for batch, count in counts for number in range(count)]
    return portions + [batches[-1].filler()] * (len(group.ranks) - len(portions))
