"""`Schedule`: which buffers a rank reads for its positions, in what order, and within what memory.

A rank's positions are evenly spaced, and lie in one or more lanes, which it follows side by side. It does not
keep a decoded buffer for each lane. It reads a buffer, copies out one lane's next batches, and frees the
buffer. That is called a visit. reports/costs.py walks the same schedule to predict what reading will cost.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from ..planning.lanes import Track
from ..planning.stage import Order

#: The memory for buffers that a rank has, or that it has for each of its workers.
MEMORY = 512 << 20
#: This fraction of the memory is for reading ahead, and as much again is for buffers that two lanes need.
_SPARE = 3 / 32
#: From remote storage, up to this many buffers are fetched at once.
REMOTE_READS = 16


class Visit(NamedTuple):
    """One reading of a buffer, for the batches of a `track`. Visits sort by the first position they serve."""

    position: int
    ordinal: int
    track: Track
    #: Whether the last batch goes on in the next buffer.
    open_ended: bool
    #: Whether all of the buffer's batches stay in memory, since another lane will visit it.
    kept: bool = False


class Schedule:
    """The visits that give some evenly spaced positions of a stage."""

    def __init__(self, order: Order, positions: range, workers: int = 0) -> None:
        self.order, self.positions = order, positions
        stage = order.stage
        self._tracks = stage.lanes.tracks(positions)
        #: How many lanes the positions lie in.
        self.followed = min(stage.lanes.followed(positions.step), len(positions))
        # A decoded buffer takes about twice the memory of its batches.
        self._spare_buffers = int(MEMORY * _SPARE) // (2 * stage.buffer_bytes)
        # Lanes tend to change buffers at the same time, so a local reader looks ahead by one for each.
        wanted = REMOTE_READS if stage.recipe.sources.remote else self.followed
        #: How many buffers to read before they are needed.
        self.ahead = max(1, min(wanted, self._spare_buffers))
        buffers = MEMORY * max(workers, 1) * (1 - 2 * _SPARE) / self.followed / stage.buffer_bytes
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


def schedules(order: Order, positions: range, workers: int = 0) -> list[Schedule]:
    """The schedules for some positions of a stage.

    Usually there is one. The short batch is in no lane, so with several lanes it gets a schedule of its own.
    """
    lanes = order.stage.lanes
    in_lanes = len(positions) - (lanes.number > 1 and lanes.full in positions)
    return [Schedule(order, part, workers) for part in (positions[:in_lanes], positions[in_lanes:]) if part]
