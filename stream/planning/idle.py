"""The blocks in which no piece starts, which a reader need not fetch.

They are the later blocks of a document that stays in one piece, and blocks of which a view chooses nothing.
"""

from collections.abc import Mapping

import numpy as np

from ...shards.arrays import Array, Ints, owner_of, starts_of
from .deal import Deal, Region


class IdleBlocks:
    """A bit for each slot, kept only for the regions that have an idle block."""

    def __init__(self, deal: Deal, arrays: Mapping[str, Array]) -> None:
        """`arrays` holds what `idle_arrays` returned."""
        self._region_starts = deal.region_starts
        self._regions = arrays.get("idle_regions", np.zeros(0)).astype(np.int64)
        self._bits = arrays.get("idle_bits", np.zeros(0, np.uint8))
        self._first_bytes = starts_of(-(-np.diff(deal.region_starts)[self._regions] // 8))

    def needed(self, slots: Ints) -> Array | slice:
        """An index that keeps those of `slots` in which a piece starts."""
        if not len(self._regions):
            return slice(None)
        regions = owner_of(self._region_starts, slots)
        entries = np.minimum(self._regions.searchsorted(regions), len(self._regions) - 1)
        listed = self._regions[entries] == regions
        bit = (8 * self._first_bytes[entries] + slots - self._region_starts[regions]) * listed
        needed: Array = ~listed | (self._bits[bit >> 3] >> (7 - (bit & 7)) & 1 == 0)
        return needed


def idle_bits(region: Region) -> Array:
    return np.packbits(np.diff(region.starts) == 0)


def idle_arrays(bits: Mapping[int, Array]) -> dict[str, Array]:
    """The `idle_bits` of regions, by their numbers, as a plan stores them."""
    regions = sorted(number for number in bits if bits[number].any())
    if not regions:
        return {}
    return {"idle_regions": np.array(regions), "idle_bits": np.concatenate([bits[each] for each in regions])}
