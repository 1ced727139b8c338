"""`PassOrder`: the order of a source's blocks in each of its passes.

A pass has each of the source's shuffled indexes at one offset. The run's first pass has them in rising order.
Each later one shuffles the source's regions again, and the blocks inside each region. A region keeps its
blocks, so planning still needs only one region at a time, and a plan's idle blocks hold for every pass.
"""

import numpy as np

from ...shards.arrays import Ints, owner_of, starts_of
from ..core.kernels import kernel
from ..core.randomness import derive_key, draw, permutation, permuted
from .shuffle import BlockShuffle


class PassOrder:
    def __init__(
        self, shuffle: BlockShuffle, indexes: range, key: int | None = None, earlier: int = 0
    ) -> None:
        """With no `key`, all passes have one order. A run that forks has made some passes `earlier`."""
        self.indexes, self._key, self._earlier = indexes, key, earlier
        self.regions = range(*shuffle.region_starts.searchsorted([indexes.start, indexes.stop]))
        #: (regions + 1,) the first shuffled index of each of the source's regions.
        self._starts = shuffle.region_starts[self.regions.start : self.regions.stop + 1]
        self._sizes = np.diff(self._starts)

    def number_of(self, passes: Ints) -> Ints:
        """Which order each of these passes has. Order 0 is that of the shuffled indexes themselves."""
        return (passes + self._earlier) * (self._key is not None)

    def region_offsets(self, number: int) -> Ints:
        """The offset at which each of the source's regions begins, in the order of this number."""
        count = len(self._sizes)
        order = permutation(derive_key(self._key or 0, number), count) if number else np.arange(count)
        offsets = np.empty(count, np.int64)
        offsets[order] = starts_of(self._sizes[order])[:-1]
        return offsets

    def locate(self, numbers: Ints, offsets: Ints) -> tuple[Ints, Ints]:
        """For offsets in the orders `numbers`: which of the source's regions has each, and how far in."""
        regions, within = np.zeros_like(offsets), offsets.copy()
        for number in np.unique(numbers).tolist() if len(self._sizes) > 1 else ():
            begins, here = self.region_offsets(number), numbers == number
            order = begins.argsort()
            regions[here] = order[owner_of(begins[order], offsets[here])]
            within[here] -= begins[regions[here]]
        return regions, within

    def indexes_at(self, numbers: Ints, offsets: Ints) -> Ints:
        """The shuffled index at each offset of the orders `numbers`."""
        if not numbers.any():
            return self.indexes.start + offsets
        regions, within = self.locate(numbers, offsets)
        found: Ints = self._starts[regions] + _permute(
            self._key or 0, numbers, regions, self._sizes, within, False
        )
        return found

    def offsets_of(self, numbers: Ints, indexes: Ints) -> Ints:
        """The reverse of `indexes_at`."""
        if not numbers.any():
            return indexes - self.indexes.start
        regions = owner_of(self._starts, indexes)
        offsets = _permute(
            self._key or 0, numbers, regions, self._sizes, indexes - self._starts[regions], True
        )
        for number in np.unique(numbers).tolist() if len(self._sizes) > 1 else ():
            offsets[numbers == number] += self.region_offsets(number)[regions[numbers == number]]
        return offsets

    def in_loop(self, passes: range, indexes: Ints) -> tuple[Ints, Ints]:
        """Where some shuffled indexes come in the loop, in rising order, and which of them comes there."""
        numbers = np.arange(passes.start, passes.stop).repeat(len(indexes))
        which = np.tile(np.arange(len(indexes)), len(passes))
        blocks = numbers * len(self.indexes) + self.offsets_of(self.number_of(numbers), indexes[which])
        order = blocks.argsort(kind="stable")
        return blocks[order], which[order]


@kernel
def _permute(key: int, numbers: Ints, regions: Ints, sizes: Ints, within: Ints, backwards: bool) -> Ints:
    result = within.copy()
    for i in range(len(within)):
        if numbers[i]:
            result[i] = permuted(
                draw(draw(key, numbers[i]), regions[i]), sizes[regions[i]], within[i], backwards
            )
    return result
