"""Steps: how the positions from some point to the end of an epoch are divided among the ranks."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

#: In the last two steps a rank may read up to this many batches, to find the ones that can be split.
_GROUP = 32


class Steps:
    """From position `start` to `stop`, each step takes one batch a rank, but for the last one or two."""

    def __init__(self, start: int, stop: int, ranks: int, drop_last: bool) -> None:
        self.start, self.ranks = start, ranks
        whole, rest = divmod(max(stop - start, 0), ranks)
        uneven = bool(rest) and not drop_last
        self.count = whole + uneven
        #: The steps in which every rank has a batch to itself.
        self.even = max(whole - 1, 0) if uneven else whole
        self._stop = stop if uneven else start + whole * ranks

    def position(self, step: int) -> int:
        """The position before a step. From `count` on, the one after the last step."""
        if step >= self.count:
            return self._stop
        if step <= self.even:
            return self.start + step * self.ranks
        return (self.position(self.even) + self._stop + 1) // 2

    def even_positions(self, rank: int, steps: range) -> range:
        """A rank's positions at those of `steps` in which it has a batch to itself."""
        own = range(self.start + rank, self.start + self.even * self.ranks, self.ranks)
        return own[steps.start : steps.stop : steps.step]

    def group(self, step: int, rank: int) -> "RankGroup":
        """The batches of an uneven step that a rank splits with its neighbours."""
        first = self.position(step)
        batches = self.position(step + 1) - first
        groups = -(-batches // _GROUP)
        for number in range(groups):
            low, high = batches * number // groups, batches * (number + 1) // groups
            ranks = range(self.ranks * low // batches, self.ranks * high // batches)
            if rank in ranks:
                break
        return RankGroup(range(first + low, first + high), ranks)


class RankGroup(NamedTuple):
    """Ranks that split some batches between them, in a step that has fewer batches than ranks."""

    positions: range
    ranks: range


def count_portions(rows: Sequence[int], pieces: Sequence[int], ranks: int) -> list[int]:
    """Into how many portions to split each batch: by rows while any can be, then by pieces.

    The portions add up to `ranks`, or to the number of pieces if that is less.
    """
    portions = [1] * len(rows)
    spare = ranks - len(rows)
    for limits in (rows, pieces):
        queue = [(-limit / portions[i], i) for i, limit in enumerate(limits) if portions[i] < limit]
        heapq.heapify(queue)
        while spare and queue:
            i = heapq.heappop(queue)[1]
            portions[i] += 1
            spare -= 1
            if portions[i] < limits[i]:
                heapq.heappush(queue, (-limits[i] / portions[i], i))
    return portions
