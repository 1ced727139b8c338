"""The sizes of the pieces of a mixture's sources, kept compressed for all of its stages.

Planning a mixture moves through a region of every source at once. A region can have millions of pieces, so
it is compressed a few blocks at a time, and planning unpacks only the next few.
"""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np

from ....shards.arrays import Array, Ints, dump_arrays, load_arrays
from ..deal import Deal, PieceSizes, Region
from ..idle import idle_bits, idle_key
from ..recipe import Recipe

NO_PIECES = PieceSizes(*(np.zeros(0, kind) for kind in (np.int32, np.int64, bool, np.int32)))
_PIECES_PACKED = 1 << 15
#: Of each source, the regions before the latest are kept only up to this size.
_BYTES_KEPT = 1 << 20


class PackedBlocks(NamedTuple):
    """Consecutive slots of a region, from slot `first` of the deal."""

    first: int
    tokens: int
    data: bytes

    def unpack(self) -> tuple[PieceSizes, Ints]:
        """The sizes of the pieces, and how many pieces start in each block."""
        arrays = load_arrays(self.data)
        zeros = np.zeros(len(arrays["size"]), np.uint8)
        sizes = (arrays.get(name, zeros).astype(like.dtype) for name, like in NO_PIECES._asdict().items())
        return PieceSizes(*sizes), arrays["pieces"].astype(np.int64)


class MeasuredSources:
    def __init__(self, recipe: Recipe, deal: Deal) -> None:
        self.recipe, self.deal = recipe, deal
        #: By source and `idle_key`, a region and its `idle_bits`.
        self._kept: dict[int, dict[int, tuple[list[PackedBlocks], Array]]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_kept": {}}

    def region(self, source: int, number: int, level: int, idle: dict[int, Array]) -> list[PackedBlocks]:
        """One of a source's regions, with the pieces that a level takes. Its idle blocks go into `idle`."""
        deal, kept = self.deal, self._kept.setdefault(source, {})
        key = idle_key(deal.region_starts, number, level)
        if key not in kept:
            if sum(len(each.data) for region, _ in kept.values() for each in region) > _BYTES_KEPT:
                kept.clear()
            first, stop = deal.region_starts[number : number + 2].tolist()
            shards = deal.shards_of(number) - self.recipe.sources.shard_starts[source]
            region = Region(NO_PIECES, np.zeros(stop - first + 1, np.int64))
            if self.recipe.levels(source)[level].tokens[shards].any():
                region = deal.measure(number, partial(self.recipe.cut, level=level))
            kept[key] = _pack(region, first), idle_bits(region)
        packed, idle[key] = kept[key]
        return packed


def _pack(region: Region, first_slot: int) -> list[PackedBlocks]:
    lengths, starts = region
    firsts = np.flatnonzero(np.diff(starts[:-1] // _PIECES_PACKED, prepend=-1)).tolist()
    packed = []
    for first, stop in itertools.pairwise([*firsts, len(starts) - 1]):
        arrays = {name: values[starts[first] : starts[stop]] for name, values in lengths._asdict().items()}
        arrays = {name: values for name, values in arrays.items() if name == "size" or values.any()}
        data = dump_arrays(arrays | {"pieces": np.diff(starts[first : stop + 1])})
        packed.append(PackedBlocks(first_slot + first, int(arrays["size"].sum(dtype=np.int64)), data))
    return packed
