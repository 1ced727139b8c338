"""Lanes: how a stage's batches, in buffer order, are dealt into the global sequence."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...shards.arrays import Array, Ints, owner_of, starts_of

_DEFAULTS = (1, 2, 4, 12, 24, 48, 96)
_BUFFERS_A_LANE = 8


def default_lanes(buffers: int) -> int:
    """Many lanes suit many readers, but slow a small corpus down."""
    return max(lanes for lanes in _DEFAULTS if lanes == 1 or lanes * _BUFFERS_A_LANE <= buffers)


class Track(NamedTuple):
    """Positions that lie in one lane, and the batches there, numbered in buffer order."""

    positions: range
    batches: range


class Lanes(NamedTuple):
    """`full` batches in `number` lanes of equal length. Position p is the next batch of lane `p % number`.

    Position `full`, where there is one, is the short batch.
    """

    number: int
    full: int
    #: Usually empty, and each lane is one stretch of the batches. From `assign_in_order`, bounds: lane
    #: i has the batches `bounds[i]` to `bounds[i + 1]` of each list, and then some of the batches left over.
    dealt: tuple[Sequence[int], ...] = ()

    def stretches(self, lane: int) -> list[range]:
        """The batches of a lane, numbered in buffer order."""
        length, longer = divmod(self.full, self.number)
        first, stop = (each * length + min(each, longer) for each in (lane, lane + 1))
        for bounds in self.dealt:
            first, stop = first + bounds[-1] - bounds[lane], stop + bounds[-1] - bounds[lane + 1]
        return [*(range(bounds[lane], bounds[lane + 1]) for bounds in self.dealt), range(first, stop)]

    def tracks(self, positions: range) -> list[Track]:
        """Evenly spaced positions, sorted by the lane and stretch that they lie in."""
        if positions and positions[0] == self.full:
            return [Track(positions, positions)]
        period, tracks = self.followed(positions.step), []
        for offset in range(min(period, len(positions))):
            own = positions[offset::period]
            (passed, lane), step = divmod(own[0], self.number), own.step // self.number
            stretches = self.stretches(lane)
            # With one lane, the short batch simply follows the others.
            stretches[-1] = range(stretches[-1].start, self.full + 1)
            for stretch in stretches:
                if batches := stretch[passed::step][: len(own)]:
                    tracks.append(Track(own[: len(batches)], batches))
                own, passed = own[len(batches) :], passed + len(batches) * step - len(stretch)
                if not own:
                    break
        return tracks

    def beginnings(self) -> Ints:
        """(2, stretches) the first batch of each stretch, in rising order, and the position that it has."""
        found = [(self.full, self.full)]
        for lane in range(min(self.number, self.full)):
            position = lane
            for stretch in filter(None, self.stretches(lane)):
                found.append((stretch.start, position))
                position += len(stretch) * self.number
        return np.array(sorted(found)).T.copy()

    def positions_of(self, batches: Ints, beginnings: Ints | None = None) -> Ints:
        """Where these batches, numbered in buffer order, are dealt. Given `beginnings`, it is quicker."""
        firsts, positions = self.beginnings() if beginnings is None else beginnings
        own = owner_of(firsts, batches)
        result: Ints = positions[own] + (batches - firsts[own]) * self.number
        return result

    def followed(self, readers: int) -> int:
        """How many lanes each of so many readers follows."""
        return self.number // math.gcd(self.number, readers)

    def followers(self, readers: int) -> int:
        """How many of so many readers follow each lane."""
        return readers // math.gcd(self.number, readers)


def assign_in_order(counts: Array, lanes: int, batch_items: int) -> tuple[Ints, tuple[list[int], ...]]:
    """An order of buffers, and `Lanes.dealt`, with which all lanes together go from first buffer to last.

    Each buffer goes to the lane that is the first to need one. That is every `lanes`-th buffer where all
    yield the same, and keeps the lanes level where they do not.

    The first buffers are cut up among all lanes, unequally, so that lanes change buffers at different times.
    Otherwise a rare source, which lies in the middle of each buffer, would come in all lanes at once. The
    last buffers are cut up too, to make the lanes equal.
    """
    room = int(counts.sum(dtype=np.int64)) // batch_items // lanes
    for leading in (lanes // 2, 0):
        batches = int(counts[:leading].sum(dtype=np.int64)) // batch_items
        leads = [batches * lane**2 // lanes**2 for lane in range(lanes + 1)]
        if np.diff(leads).max() <= room:
            break
    # A lane's items and its number in one integer, which the heap compares quickly.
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
