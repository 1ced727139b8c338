"""Reads batches by their positions, within a memory budget.

A reader is one worker of one rank, or a rank that has no workers. Its positions are evenly spaced, and lie in
one or more lanes, which it follows side by side. It does not keep a decoded buffer for each lane. It reads a
buffer, copies out one lane's next batches, and frees the buffer. That is called a visit. A `Schedule` lists
the visits, and reports/costs.py uses the same one to predict what reading will cost.
"""

import heapq
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ...shards import UsageError
from ...shards.format.manifest import LOSS_MASK
from ..core.memory import keep_freed_memory
from ..core.rows import NO_TARGET, Rows
from ..core.settings import whole_number
from ..planning.lanes import Track
from ..planning.sequence import GlobalSequence, RankGroup, Steps, count_portions
from ..planning.stage import Order
from ..planning.timeline import Timeline
from .buffer import Buffer, read_ahead, read_buffer

#: A reader's memory for buffers.
MEMORY = 512 << 20
#: This fraction of the memory is for reading ahead, and as much again is for buffers that two lanes need.
_SPARE = 3 / 32
#: From remote storage, up to this many buffers are fetched at once.
_REMOTE_READS = 16


class Visit(NamedTuple):
    """One reading of a buffer, for the batches of a `track`. Visits sort by the first position they serve."""

    position: int
    ordinal: int
    track: Track
    #: Whether the last batch goes on in the next buffer.
    open_ended: bool
    #: Whether the buffer stays in memory afterwards, since another lane will visit it.
    kept: bool = False


class Schedule:
    """The visits that give some evenly spaced positions of a stage."""

    def __init__(self, order: Order, positions: range) -> None:
        self.order, self.positions = order, positions
        stage = order.stage
        self._tracks = stage.lanes.tracks(positions)
        #: How many lanes the positions lie in.
        self.followed = min(stage.lanes.followed(positions.step), len(positions))
        # A decoded buffer takes about twice the memory of its batches.
        self._spare_buffers = int(MEMORY * _SPARE) // (2 * stage.buffer_bytes)
        # Lanes tend to change buffers at the same time, so a local reader looks ahead by one for each.
        wanted = _REMOTE_READS if stage.recipe.sources.remote else self.followed
        #: How many buffers to read before they are needed.
        self.ahead = max(1, min(wanted, self._spare_buffers))
        buffers = MEMORY * (1 - 2 * _SPARE) / self.followed / stage.buffer_bytes
        self._most_batches = max(1, int(buffers * stage.buffer_batches))

    @property
    def short_of_memory(self) -> bool:
        """Whether a lane must visit a buffer several times, since its batches there do not fit in memory."""
        batches = max((track.batches for track in self._tracks), key=len)
        return self._most_batches < min(self.order.stage.buffer_batches / batches.step, len(batches))

    def __iter__(self) -> Iterator[Visit]:
        order, size = self.order, self.order.stage.recipe.layout.batch_items
        lanes = range(1, order.stage.lanes.number) if self.followed > 1 else ()
        # The buffers in which one lane ends and the next begins.
        shared = {order.ordinal_of(order.stage.lanes.stretches(lane)[0].start * size) for lane in lanes}
        kept: set[int] = set()
        for visit in heapq.merge(*map(self._visits, self._tracks)):
            if visit.ordinal in shared and len(kept) < self._spare_buffers:
                kept.add(visit.ordinal)
            yield visit._replace(kept=True) if visit.ordinal in kept else visit

    def _visits(self, track: Track) -> Iterator[Visit]:
        order, batches = self.order, track.batches
        size = order.stage.recipe.layout.batch_items
        first, item = 0, batches[0] * size
        while first < len(batches):
            ordinal = order.ordinal_of(item)
            end = order.items(ordinal).stop
            begun = len(range(batches.start, -(-end // size), batches.step))
            stop = min(begun, len(batches), first + self._most_batches)
            open_ended = end < min((batches[stop - 1] + 1) * size, order.stage.items)
            part = Track(track.positions[first:stop], batches[first:stop])
            yield Visit(track.positions[first], ordinal, part, open_ended)
            first = stop - open_ended
            item = end if open_ended else (batches.start + first * batches.step) * size


def schedules(order: Order, positions: range) -> list[Schedule]:
    """The schedules for some positions of a stage.

    Usually there is one. The short batch is in no lane, so with several lanes it gets a schedule of its own.
    """
    lanes = order.stage.lanes
    in_lanes = len(positions) - (lanes.number > 1 and lanes.full in positions)
    return [Schedule(order, part) for part in (positions[:in_lanes], positions[in_lanes:]) if part]


_Loaded = tuple[Visit, Iterator[Rows]]


def read_stage(order: Order, positions: range, first_position: int) -> Generator[Rows, None, None]:
    """The batches at `positions`, counted from the stage's start. `first_position` is that start."""
    keep_freed_memory()
    for schedule in schedules(order, positions):
        if schedule.short_of_memory:
            warnings.warn(
                f"One reader follows {schedule.followed} lanes, whose buffers do not fit in its "
                f"{MEMORY >> 20} MB, so it reads blocks several times. Use more workers or ranks, or "
                "start the run with fewer lanes.",
                stacklevel=2,
            )
        loads = _load(schedule, first_position)
        try:
            followers = itertools.cycle([_follow(order, loads) for _ in range(schedule.followed)])
            yield from map(next, itertools.islice(followers, len(schedule.positions)))
        finally:
            loads.close()


def _load(schedule: Schedule, first_position: int) -> Generator[_Loaded, None, None]:
    """Yield each visit with its batches, while the buffers of later visits are fetched in the background."""
    order, upcoming = schedule.order, iter(schedule)
    remote = order.stage.recipe.sources.remote
    pool = ThreadPoolExecutor(schedule.ahead if remote else 1, "tokenfeed")
    kept: dict[int, _KeptBuffer] = {}

    def request(visit: Visit) -> Callable[[], Buffer]:
        if visit.kept and visit.ordinal not in kept:
            kept[visit.ordinal] = _KeptBuffer(read_ahead(order, visit.ordinal, pool))
        return kept.get(visit.ordinal) or read_ahead(order, visit.ordinal, pool)

    queue: deque[tuple[Visit, Callable[[], Buffer]]] = deque()
    # Local reads happen on this thread, so the first batch waits for only one buffer besides its own.
    wanted = schedule.ahead + 1 if remote else 2
    try:
        while True:
            queue.extend((each, request(each)) for each in itertools.islice(upcoming, wanted - len(queue)))
            visit, wanted = queue[0][0], schedule.ahead + 1
            # No name holds the buffer, so it is freed as soon as its batches are copied out.
            yield visit, queue.popleft()[1]().take(visit.track, first_position)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _KeptBuffer:
    """A buffer that two lanes need. It is read once, and its compressed bytes are then let go."""

    def __init__(self, read: Callable[[], Buffer]) -> None:
        self._held: Buffer | Callable[[], Buffer] = read

    def __call__(self) -> Buffer:
        if not isinstance(self._held, Buffer):
            self._held = self._held()
        return self._held


def _follow(order: Order, loads: Iterator[_Loaded]) -> Iterator[Rows]:
    """Yield the whole batches of one lane, joining those that straddle buffers.

    All lanes take from the one iterator `loads`. That works because it has the visits in exactly the order in
    which the lanes run out of batches.
    """
    stage, recipe = order.stage, order.stage.recipe
    #: The start of a batch that earlier buffers have begun.
    begun: list[Rows] = []
    for visit, batches in loads:
        for left in range(len(visit.track.batches) - 1, -1, -1):
            rows = next(batches)
            if begun and recipe.links:
                mask = rows.token_columns.get(LOSS_MASK.name)
                begun[-1].pieces["following"][-1] = rows.ids[0] if mask is None or mask[0] else NO_TARGET
            if not left and visit.open_ended:
                begun.append(Rows.join([rows]))
                break
            if begun:
                rows = Rows.join([*begun, rows])
                rows, begun = rows.fused() if recipe.fuses else rows, []
            if not left and recipe.links:
                # If the batch ends exactly with its buffer, its last target is the first token of the next
                # buffer.
                end = (visit.track.batches[-1] + 1) * recipe.layout.batch_items
                if end == order.items(visit.ordinal).stop < stage.items:
                    rows.pieces["following"][-1] = read_buffer(order, order.ordinal_of(end)).first_target()
            yield rows


def read_positions(sequence: GlobalSequence, epoch: int, positions: range) -> Generator[Rows, None, None]:
    """The whole batches at these positions."""
    for stage, first, in_stage in sequence.by_stage(positions):
        yield from read_stage(Order(stage, epoch), in_stage, first)


def read_batch(timeline: Timeline, epoch: int, position: int) -> Rows:
    """One batch, for an epoch and a position that a user gave."""
    epoch, position = timeline.check_epoch(epoch), whole_number("position", position, least=0)
    if position >= (count := timeline.count_steps(epoch, ranks=1)):
        raise UsageError(f"There is no position {position:,}: an epoch has positions 0 to {count - 1:,}.")
    return next(read_positions(timeline.sequence(epoch), epoch, range(position, position + 1)))


def read_short_batches(sequence: GlobalSequence, epoch: int) -> Generator[Rows, None, None]:
    """The short batch of each stage that has one, even where `drop_last` gives it no position."""
    for stage, first, in_stage in sequence.spans:
        if in_stage.stop >= stage.lanes.full:
            yield from read_stage(Order(stage, epoch), range(stage.lanes.full, stage.batches), first)


def read_steps(
    sequence: GlobalSequence, epoch: int, steps: Steps, rank: int, wanted: range
) -> Generator[Rows, None, None]:
    """A rank's batches at the `wanted` steps, all below `steps.count`."""
    positions = steps.even_positions(rank, wanted)
    yield from read_positions(sequence, epoch, positions)
    for step in wanted[len(positions) :]:
        yield _read_portion(sequence, epoch, steps.group(step, rank), rank)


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
