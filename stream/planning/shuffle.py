"""The block shuffle: the order into which the seed puts all blocks.

A block's shuffled index is its place in that order. A buffer is made of blocks with consecutive shuffled
indexes.

A large corpus is not shuffled as a whole. Its shards are first shuffled into regions, and blocks are then
shuffled inside their region. Planning therefore needs the lengths of only one region at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...shards.arrays import Array, Ints, owner_of, starts_of
from ..core.cutting import Pieces, Segments
from ..core.kernels import kernel, ranges
from ..core.randomness import Use, derive_key, permutation, permuted
from ..core.sources import Sources


class PieceSizes(NamedTuple):
    """What planning keeps of each piece. Each field has one value for each piece."""

    #: The piece's tokens.
    size: Array
    #: The tokens that it repeats from other pieces, or with truncation those that its document loses.
    extra: Array
    #: True for the first piece of a document that is split or truncated, so that each counts once.
    cut: Array
    #: The size of the first side, where the second has a row of its own. Otherwise 0.
    first: Array

    def totals(self) -> list[int]:
        """One row of `Plan.totals`: the tokens, pieces, documents cut, and tokens repeated or truncated."""
        return [int(self.size.sum()), len(self.size), int(self.cut.sum()), int(self.extra.sum())]

    def totals_between(self, bounds: Ints) -> Ints:
        """A row of `totals` for the pieces between each two neighbouring bounds, which span all pieces."""
        totals, filled = np.zeros((len(bounds) - 1, 4), np.int64), np.flatnonzero(np.diff(bounds))
        totals[:, 1] = np.diff(bounds)
        for column, values in ((0, self.size), (2, self.cut), (3, self.extra)):
            if values.any():
                totals[filled, column] = np.add.reduceat(values, bounds[filled], dtype=np.int64)
        return totals


class Region(NamedTuple):
    """The sizes of the pieces in one region, which is some shards whose blocks are shuffled together."""

    #: The pieces, block by block in shuffled order.
    piece_sizes: PieceSizes
    #: (blocks + 1,) the number of each block's first piece.
    starts: Ints


class BlockShuffle:
    """A seeded permutation of blocks, which is computed for any shuffled index and never stored.

    The shards come in `groups`: one for a list of corpora, and one for each source of a mixture. A group
    fills consecutive shuffled indexes. It is divided into regions of at most `max_shards` shards and about
    `max_documents` documents. With no seed, blocks keep their stored order.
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
        self._shard_starts = starts_of(np.diff(sources.block_starts)[self._shards])
        self._region_shards = starts_of(np.concatenate(sizes))
        #: (groups + 1,) each group's first shuffled index.
        self.group_starts = self._shard_starts[starts_of([len(order) for order in orders])]
        #: (regions + 1,) each region's first shuffled index.
        self.region_starts = self._shard_starts[self._region_shards]

    def shards_of(self, region: int) -> Ints:
        return self._shards[self._region_shards[region] : self._region_shards[region + 1]]

    def region_sums(self, values: Ints) -> Ints:
        """Given a value for each shard, the sum for each region."""
        return np.diff(starts_of(values[self._shards])[self._region_shards])

    def blocks(self, indexes: Ints) -> Ints:
        """The blocks at these shuffled indexes, by their numbers through all sources."""
        indexes = self._unshuffled(indexes)
        shards = owner_of(self._shard_starts, indexes)
        blocks: Ints = self._sources.block_starts[self._shards[shards]] + indexes - self._shard_starts[shards]
        return blocks

    def shuffled_indexes_of(self, blocks: Ints) -> Ints:
        """The shuffled indexes of these blocks, in rising order. A block that is in no group has none."""
        shards = np.flatnonzero(np.isin(self._shards, owner_of(self._sources.block_starts, blocks)))
        found = [np.zeros(0, np.int64)]
        for region in np.unique(owner_of(self._region_shards, shards)).tolist():
            indexes = np.arange(*self.region_starts[region : region + 2])
            found.append(indexes[np.isin(self.blocks(indexes), blocks)])
        return np.concatenate(found)

    def _unshuffled(self, indexes: Ints) -> Ints:
        """Where these blocks would lie if the shards were shuffled, but not the blocks."""
        if not self._shuffled:
            return indexes
        return _permute(indexes, owner_of(self.region_starts, indexes), self.region_starts, self._keys)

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
        piece_sizes = PieceSizes(*(np.concatenate(column)[chosen] for column in zip(*found, strict=True)))
        return Region(piece_sizes, starts_of(np.diff(stored)[order]))


@kernel
def _permute(indexes: Ints, regions: Ints, starts: Ints, keys: Ints) -> Ints:
    result = np.empty(len(indexes), np.int64)
    for i in range(len(indexes)):
        first = starts[regions[i]]
        result[i] = first + permuted(
            keys[regions[i]], starts[regions[i] + 1] - first, indexes[i] - first, False
        )
    return result


class IdleBlocks:
    """The blocks in which no piece starts, so that a reader need not fetch them.

    They are the later blocks of a long document that stays in one piece, and the blocks of which a view or a
    fork wants nothing. A plan stores a bit for each block, but only of the regions that have an idle one.
    """

    def __init__(self, shuffle: BlockShuffle, arrays: Mapping[str, Array]) -> None:
        """`arrays` holds what `idle_arrays` returned."""
        self._region_starts = shuffle.region_starts
        regions = arrays.get("idle_regions", np.zeros(0)).astype(np.int64)
        sizes = np.diff(shuffle.region_starts)
        ends = starts_of(-(-sizes[regions % len(sizes)] // 8))[1:]
        bits = np.split(arrays.get("idle_bits", regions), ends)
        self._bits = dict(zip(regions.tolist(), bits, strict=False))

    def __bool__(self) -> bool:
        return bool(self._bits)

    def are_needed(self, indexes: Ints, level: int) -> Array:
        """For each of these shuffled indexes, whether its block is not idle."""
        needed, regions = np.ones(len(indexes), bool), owner_of(self._region_starts, indexes)
        for region in np.unique(regions).tolist():
            if (bits := self._bits.get(idle_key(self._region_starts, region, level))) is not None:
                at = indexes[regions == region] - self._region_starts[region]
                needed[regions == region] = bits[at >> 3] >> (7 - at % 8) & 1 == 0
        return needed

    def needed(self, first: int, stop: int, level: int = 0) -> Ints:
        """The shuffled indexes from `first` to `stop`, without those of idle blocks."""
        if not self._bits:
            return np.arange(first, stop)
        found, region = [np.zeros(0, np.int64)], int(owner_of(self._region_starts, first))
        while first < stop:
            base, end = self._region_starts[region : region + 2].tolist()
            indexes = np.arange(first, min(stop, end))
            if (bits := self._bits.get(idle_key(self._region_starts, region, level))) is not None:
                byte, bit = divmod(first - base, 8)
                indexes = indexes[np.unpackbits(bits[byte:], count=bit + len(indexes))[bit:] == 0]
            found.append(indexes)
            first, region = end, region + 1
        return np.concatenate(found)


def idle_key(region_starts: Ints, region: int, level: int) -> int:
    """One number for a region and a `Level`, since after a fork each level leaves other blocks idle."""
    return level * (len(region_starts) - 1) + region


def idle_bits(region: Region) -> Array:
    """A bit for each block of a region, in shuffled order, which is set if the block is idle."""
    return np.packbits(np.diff(region.starts) == 0)


def idle_arrays(bits: Mapping[int, Array]) -> dict[str, Array]:
    """The `idle_bits` of regions, by their `idle_key`, as a plan stores them."""
    regions = sorted(number for number in bits if bits[number].any())
    if not regions:
        return {}
    return {"idle_regions": np.array(regions), "idle_bits": np.concatenate([bits[each] for each in regions])}
