"""Lanes: how the batches of a stage get their positions.

The buffers, end to end, yield the batches in what is called buffer order. If a run took them in that order,
every rank would need every buffer. So they are cut into lanes, and positions take from each lane in turn.
With two lanes and six batches, the positions 0 to 5 hold the batches 0, 3, 1, 4, 2 and 5. Each of two readers
then needs only half of the buffers.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...shards.arrays import Array, Ints, owner_of, starts_of

_DEFAULTS = (1, 2, 4, 12, 24, 48, 96)
_BUFFERS_A_LANE = 8
_LARGE_CLUSTER = 128
#: Reading each block more often than this is worth a warning, or on a large cluster other lanes.
MOST_READS = 4


def cluster_lanes(ranks: int) -> int | None:
    """The lanes of a new run on so many ranks that was given none, or None for `default_lanes`."""
    return ranks if ranks > _LARGE_CLUSTER else None


def default_lanes(buffers: int) -> int:
    """The most lanes that leave each enough buffers. More suit more readers, but slow a small corpus down."""
    return max(lanes for lanes in _DEFAULTS if lanes == 1 or lanes * _BUFFERS_A_LANE <= buffers)


class Track(NamedTuple):
    """Some evenly spaced positions that lie in one lane, and the batch at each, numbered in buffer order."""

    positions: range
    batches: range


class Lanes(NamedTuple):
    """A stage's `full` batches in `number` lanes. Position p has the next batch of lane `p % number`.

    A stage can end with a batch that is not full. That short batch is in no lane, and has position `full`.
    """

    number: int
    full: int
    #: Usually this is empty, and each lane is one stretch of consecutive batches. `assign_in_order` fills it
    #: with lists of bounds. Lane i then has the batches `bounds[i]` to `bounds[i + 1]` of each list, and
    #: after those as many of the batches left over as make the lanes equally long.
    assigned: tuple[Sequence[int], ...] = ()

    def stretches(self, lane: int) -> list[range]:
        """The batches of a lane, as ranges of their numbers in buffer order."""
        length, longer = divmod(self.full, self.number)
        first, stop = (each * length + min(each, longer) for each in (lane, lane + 1))
        for bounds in self.assigned:
            first, stop = first + bounds[-1] - bounds[lane], stop + bounds[-1] - bounds[lane + 1]
        return [*(range(bounds[lane], bounds[lane + 1]) for bounds in self.assigned), range(first, stop)]

    def tracks(self, positions: range) -> list[Track]:
        """Divide evenly spaced positions into tracks, one for each stretch of a lane that they touch."""
        if positions and positions[0] == self.full:
            return [Track(positions, positions)]
        cycle, tracks = self.followed(positions.step), []
        for offset in range(min(cycle, len(positions))):
            lane_positions = positions[offset::cycle]
            (passed, lane), step = divmod(lane_positions[0], self.number), lane_positions.step // self.number
            stretches = self.stretches(lane)
            # With one lane, the short batch simply follows the others.
            stretches[-1] = range(stretches[-1].start, self.full + 1)
            for stretch in stretches:
                if batches := stretch[passed::step][: len(lane_positions)]:
                    tracks.append(Track(lane_positions[: len(batches)], batches))
                lane_positions, passed = (
                    lane_positions[len(batches) :],
                    passed + len(batches) * step - len(stretch),
                )
                if not lane_positions:
                    break
        return tracks

    def beginnings(self) -> Ints:
        """An array of two rows: the first batch of each stretch, in rising order, and its position."""
        found = [(self.full, self.full)]
        for lane in range(min(self.number, self.full)):
            position = lane
            for stretch in filter(None, self.stretches(lane)):
                found.append((stretch.start, position))
                position += len(stretch) * self.number
        return np.array(sorted(found)).T.copy()

    def positions_of(self, batches: Ints, beginnings: Ints | None = None) -> Ints:
        """The positions of these batches. A caller that asks often can save time by passing `beginnings`."""
        firsts, positions = self.beginnings() if beginnings is None else beginnings
        stretch = owner_of(firsts, batches)
        result: Ints = positions[stretch] + (batches - firsts[stretch]) * self.number
        return result

    def followed(self, readers: int) -> int:
        """How many lanes each reader takes batches from, if there are so many readers."""
        return self.number // math.gcd(self.number, readers)

    def followers(self, readers: int) -> int:
        """How many readers take batches from each lane, if there are so many readers."""
        return readers // math.gcd(self.number, readers)


def assign_in_order(counts: Array, lanes: int, batch_items: int) -> tuple[Ints, tuple[list[int], ...]]:
    """Give buffers to lanes so that the positions go through them roughly from first to last.

    A mixture needs this where a source repeats, so that one pass is about over before the next begins.
    `counts` has each buffer's items. Returns the order of the buffers, and `Lanes.assigned`.

    Each buffer goes to the lane that is the first to need one. If all buffers yield the same, a lane gets
    every `lanes`-th one. If they do not, the rule still keeps the lanes level.

    The first buffers are cut up among all lanes, unequally, so that lanes change buffers at different times.
    Otherwise a rare source, which lies in the middle of each buffer, would come in all lanes at once. The
    last buffers are cut up too, to make the lanes equally long.
    """
    room = int(counts.sum(dtype=np.int64)) // batch_items // lanes
    for leading in (lanes // 2, 0):
        batches = int(counts[:leading].sum(dtype=np.int64)) // batch_items
        leads = [batches * lane**2 // lanes**2 for lane in range(lanes + 1)]
        if np.diff(leads).max() <= room:
            break
    # Each entry is `items * lanes + lane`. It sorts like the pair of the two, and is quicker to compare.
    heap = sorted((leads[lane + 1] - leads[lane]) * batch_items * lanes + lane for lane in range(lanes))
    owners = [-1] * min(leading, len(counts))
    for count in counts[leading:].tolist():
        if heap[0] // lanes + count > room * batch_items:
            break
        owners.append(heapq.heapreplace(heap, heap[0] + count * lanes) % lanes)
    owner = np.array(owners + [lanes] * (len(counts) - len(owners)))
    order = owner.argsort(kind="stable")
    firsts = starts_of(counts[order])[owner[order].searchsorted(np.arange(lanes + 1))]
    return order, (leads, (firsts // batch_items).tolist())
