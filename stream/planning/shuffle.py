"""The seed's order of all blocks: shards are dealt into regions, and each region's blocks are shuffled."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...shards.arrays import Array, Ints, owner_of, starts_of
from ..core.cutting import Pieces, Segments
from ..core.kernels import kernel, ranges
from ..core.randomness import Use, derive_key, permutation, permuted
from ..core.sources import Sources


class PieceSizes(NamedTuple):
    """What planning keeps of each piece: its tokens, those repeated or truncated, and if it begins a cut."""

    size: Array
    extra: Array
    cut: Array
    #: The size of the first side, where the second has a row of its own. Otherwise 0.
    first: Array

    def totals(self) -> list[int]:
        """The tokens, the pieces, the documents cut, and the tokens repeated or truncated."""
        return [int(self.size.sum()), len(self.size), int(self.cut.sum()), int(self.extra.sum())]

    def totals_between(self, bounds: Ints) -> Ints:
        """The same, (n, 4), for the pieces between `n + 1` bounds, which span them all."""
        totals, filled = np.zeros((len(bounds) - 1, 4), np.int64), np.flatnonzero(np.diff(bounds))
        totals[:, 1] = np.diff(bounds)
        for column, values in ((0, self.size), (2, self.cut), (3, self.extra)):
            if values.any():
                totals[filled, column] = np.add.reduceat(values, bounds[filled], dtype=np.int64)
        return totals


class Region(NamedTuple):
    """The measured pieces of some shards whose blocks are shuffled together."""

    #: The pieces of the region's blocks in dealt order, and the number of each block's first piece.
    lengths: PieceSizes
    starts: Ints


class BlockShuffle:
    """A seeded permutation of all blocks. A block's slot is its index in that permutation.

    Each group of shards fills consecutive slots. A group's shards are dealt into regions of at most
    `max_shards` and about `max_documents`, and blocks are shuffled only inside their region. So planning
    needs the lengths of one region at a time. With no seed, blocks keep their order.
    """

    def __init__(
        self, sources: Sources, groups: Sequence[Ints], seed: int | None, max_shards: int, max_documents: int
    ) -> None:
        self._sources = sources
        self._shuffled = seed is not None
        orders, sizes, keys = [], [], []
        for number, group in enumerate(groups):
            count = len(group)
            documents = int(np.sum(sources.document_starts[group + 1] - sources.document_starts[group]))
            regions = min(count, max(-(-count // max_shards), -(-documents // max_documents)))
            key = derive_key(seed or 0, Use.SHARDS, number)
            orders.append(group[permutation(key, count)] if self._shuffled else group)
            sizes.append(np.diff(np.arange(regions + 1) * count // max(regions, 1)))
            keys += [derive_key(seed or 0, Use.BLOCKS, number, region) for region in range(regions)]
        self._shards = np.concatenate(orders)
        self._keys = np.array(keys, np.int64)
        self._shard_slots = starts_of(np.diff(sources.block_starts)[self._shards])
        self._region_shards = starts_of(np.concatenate(sizes))
        #: (groups + 1,) each group's first slot.
        self.group_starts = self._shard_slots[starts_of([len(order) for order in orders])]
        #: (regions + 1,) each region's first slot.
        self.region_starts = self._shard_slots[self._region_shards]

    def shards_of(self, region: int) -> Ints:
        return self._shards[self._region_shards[region] : self._region_shards[region + 1]]

    def region_sums(self, values: Ints) -> Ints:
        """For each region, the sum of these values of its shards."""
        return np.diff(starts_of(values[self._shards])[self._region_shards])

    def blocks(self, slots: Ints) -> Ints:
        """The blocks at these slots."""
        slots = self._unshuffled(slots)
        shards = owner_of(self._shard_slots, slots)
        blocks: Ints = self._sources.block_starts[self._shards[shards]] + slots - self._shard_slots[shards]
        return blocks

    def slots_of(self, blocks: Ints) -> Ints:
        """The slots of those of the blocks that were dealt, in rising order."""
        dealt = np.flatnonzero(np.isin(self._shards, owner_of(self._sources.block_starts, blocks)))
        found = [np.zeros(0, np.int64)]
        for region in np.unique(owner_of(self._region_shards, dealt)).tolist():
            slots = np.arange(*self.region_starts[region : region + 2])
            found.append(slots[np.isin(self.blocks(slots), blocks)])
        return np.concatenate(found)

    def _unshuffled(self, slots: Ints) -> Ints:
        if not self._shuffled:
            return slots
        return _permute(slots, owner_of(self.region_starts, slots), self.region_starts, self._keys)

    def measure(self, region: int, cut: Callable[[Segments], Pieces]) -> Region:
        """The sizes of a region's pieces, from the indexes of its shards."""
        found, counts = [], []
        for pieces in map(cut, self._sources.segments_by_blocks(self.shards_of(region).tolist())):
            extra = pieces.extra.astype(np.uint8 if pieces.extra.max(initial=0) < 256 else np.int64)
            sides = np.zeros(len(extra), np.uint8) if pieces.first is None else pieces.first.astype(np.int32)
            found.append(PieceSizes(pieces.size.astype(np.int32), extra, pieces.cut, sides))
            counts.append(np.diff(pieces.starts))
        stored = starts_of(np.concatenate(counts))
        first, stop = self.region_starts[region : region + 2]
        order = self._unshuffled(np.arange(first, stop)) - first
        chosen = ranges(stored[order], stored[order + 1])
        lengths = PieceSizes(*(np.concatenate(column)[chosen] for column in zip(*found, strict=True)))
        return Region(lengths, starts_of(np.diff(stored)[order]))


@kernel
def _permute(slots: Ints, regions: Ints, starts: Ints, keys: Ints) -> Ints:
    result = np.empty(len(slots), np.int64)
    for i in range(len(slots)):
        first = starts[regions[i]]
        result[i] = first + permuted(keys[regions[i]], starts[regions[i] + 1] - first, slots[i] - first)
    return result


class IdleBlocks:
    """A bit for each slot, kept only for the regions that have an idle block."""

    def __init__(self, deal: BlockShuffle, arrays: Mapping[str, Array]) -> None:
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
