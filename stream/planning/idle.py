"""The blocks in which no piece starts, which a reader need not fetch.

They are the later blocks of a document that stays in one piece, and blocks of which a view or a fork
wants nothing.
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
        regions = arrays.get("idle_regions", np.zeros(0)).astype(np.int64)
        sizes = np.diff(deal.region_starts)
        ends = starts_of(-(-sizes[regions % len(sizes)] // 8))[1:]
        bits = np.split(arrays.get("idle_bits", regions), ends)
        self._bits = dict(zip(regions.tolist(), bits, strict=False))

    def __bool__(self) -> bool:
        return bool(self._bits)

    def needed(self, first: int, stop: int, level: int = 0) -> Ints:
        """The slots from `first` to `stop` in which a piece starts."""
        if not self._bits:
            return np.arange(first, stop)
        found, region = [np.zeros(0, np.int64)], int(owner_of(self._region_starts, first))
        while first < stop:
            base, end = self._region_starts[region : region + 2].tolist()
            slots = np.arange(first, min(stop, end))
            if (bits := self._bits.get(idle_key(self._region_starts, region, level))) is not None:
                byte, bit = divmod(first - base, 8)
                slots = slots[np.unpackbits(bits[byte:], count=bit + len(slots))[bit:] == 0]
            found.append(slots)
            first, region = end, region + 1
        return np.concatenate(found)


def idle_key(region_starts: Ints, region: int, level: int) -> int:
    """One number for a region and a level. After a fork, each level of passes leaves other blocks idle."""
    return level * (len(region_starts) - 1) + region


def idle_bits(region: Region) -> Array:
    return np.packbits(np.diff(region.starts) == 0)


def idle_arrays(bits: Mapping[int, Array]) -> dict[str, Array]:
    """The `idle_bits` of regions, by their `idle_key`, as a plan stores them."""
    regions = sorted(number for number in bits if bits[number].any())
    if not regions:
        return {}
    return {"idle_regions": np.array(regions), "idle_bits": np.concatenate([bits[each] for each in regions])}
