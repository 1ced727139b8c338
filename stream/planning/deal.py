"""The seed's order of all blocks: shards are dealt into regions, and each region's blocks are shuffled."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...shards.arrays import Array, Ints, owner_of, starts_of
from ..core.cutting import Cutting
from ..core.kernels import kernel, ranges
from ..core.randomness import Use, derive_key, permutation, permuted
from ..core.sources import Sources


class Lengths(NamedTuple):
    """What planning keeps of a run of pieces. The fields are those of `Pieces`, in narrow types."""

    size: Array
    extra: Array
    cut: Array

    def totals(self) -> list[int]:
        """One row of `Plan.totals`."""
        return [int(self.size.sum()), len(self.size), int(self.cut.sum()), int(self.extra.sum())]


class Region(NamedTuple):
    #: The pieces of the region's blocks in dealt order, and the number of each block's first piece.
    lengths: Lengths
    starts: Ints
    #: (sources, 4), as in `Plan.totals`.
    totals: Ints


class Deal:
    """Gives each block a place. Each group of consecutive shards fills its own consecutive places.

    A region has at most `most_shards`, and about `most_documents` at most, so that planning can hold its
    lengths. With no seed, a block's place is its number.
    """

    def __init__(
        self,
        sources: Sources,
        groups: Sequence[range],
        seed: int | None,
        most_shards: int,
        most_documents: int,
    ) -> None:
        self._sources = sources
        self._shuffled = seed is not None
        orders, sizes, keys = [], [], []
        for number, group in enumerate(groups):
            count = len(group)
            documents = int(sources.document_starts[group.stop] - sources.document_starts[group.start])
            regions = min(count, max(-(-count // most_shards), -(-documents // most_documents)))
            order = (
                np.arange(count) if seed is None else permutation(derive_key(seed, Use.SHARDS, number), count)
            )
            orders.append(group.start + order)
            sizes.append(np.diff(np.arange(regions + 1) * count // regions))
            keys += [derive_key(seed or 0, Use.BLOCKS, number, region) for region in range(regions)]
        self._shards = np.concatenate(orders)
        self._keys = np.array(keys, np.int64)
        self._shard_places = starts_of(np.diff(sources.block_starts)[self._shards])
        self._region_shards = starts_of(np.concatenate(sizes))
        #: (regions + 1,) each region's first place.
        self.region_starts = self._shard_places[self._region_shards]
        #: (regions,)
        self.region_tokens = np.diff(
            starts_of(np.diff(sources.token_starts)[self._shards])[self._region_shards]
        )

    def blocks(self, places: Ints) -> Ints:
        """The blocks at these places."""
        places = self._unshuffled(places)
        shards = owner_of(self._shard_places, places)
        blocks: Ints = self._sources.block_starts[self._shards[shards]] + places - self._shard_places[shards]
        return blocks

    def _unshuffled(self, places: Ints) -> Ints:
        if not self._shuffled:
            return places
        return _permute(places, owner_of(self.region_starts, places), self.region_starts, self._keys)

    def measure(self, region: int, cutting: Cutting) -> Region:
        """Read a region's index parts."""
        sources = self._sources
        totals = np.zeros((len(sources.corpora), 4), np.int64)
        found, counts = [], []
        shards = self._shards[self._region_shards[region] : self._region_shards[region + 1]].tolist()
        for shard, pieces in zip(shards, sources.pieces_of(shards, cutting), strict=True):
            extra = pieces.extra.astype(np.uint8 if pieces.extra.max() < 256 else np.int64)
            found.append(Lengths(pieces.size.astype(np.int32), extra, pieces.cut))
            counts.append(np.diff(pieces.starts))
            totals[owner_of(sources.shard_starts, shard)] += found[-1].totals()
        stored = starts_of(np.concatenate(counts))
        first, stop = self.region_starts[region : region + 2]
        order = self._unshuffled(np.arange(first, stop)) - first
        chosen = ranges(stored[order], stored[order + 1])
        lengths = Lengths(*(np.concatenate(column)[chosen] for column in zip(*found, strict=True)))
        return Region(lengths, starts_of(np.diff(stored)[order]), totals)


@kernel
def _permute(places: Ints, regions: Ints, starts: Ints, keys: Ints) -> Ints:
    result = np.empty(len(places), np.int64)
    for i in range(len(places)):
        first = starts[regions[i]]
        result[i] = first + permuted(keys[regions[i]], starts[regions[i] + 1] - first, places[i] - first)
    return result
