"""The sizes of the pieces of a mixture's sources, kept compressed for all of its stages.

Planning a mixture moves through a region of every source at once. A region can have millions of pieces, so
it is compressed a few blocks at a time, and planning unpacks only the next few.
"""

import bisect
import itertools
from functools import partial
from typing import NamedTuple

import numpy as np

from ....shards.arrays import Array, Ints, dump_arrays, join_fields, load_arrays, owner_of, starts_of
from ..forks.remains import left_in_pass
from ..recipe import Recipe
from ..shuffle import BlockShuffle, PieceSizes, Region, idle_bits, idle_key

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
    def __init__(self, recipe: Recipe, deal: BlockShuffle) -> None:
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


class LoopPoint(NamedTuple):
    """A point in the loop: a block, counted through all passes, a piece of it, and a token of that piece."""

    block: int
    piece: int
    token: int


class Taken(NamedTuple):
    """What some moves along a tape have passed."""

    sizes: PieceSizes
    #: (moves + 1,) each move's first piece in `sizes`.
    bounds: Ints
    #: The `LoopPoint` after each move. Only the last move can end inside a piece.
    block: Ints
    piece: Ints
    token: int


class SourceLoop:
    """A window on a source's loop, from the next piece to be taken."""

    def __init__(
        self, measured: MeasuredSources, source: int, begin: LoopPoint, idle: dict[int, Array]
    ) -> None:
        """For each region that the tape enters, it notes in `idle` the blocks in which no piece starts."""
        recipe, deal = measured.recipe, measured.deal
        self._recipe, self._deal, self._region = recipe, deal, partial(measured.region, source, idle=idle)
        #: The source's slots, and its regions.
        self._slots = range(*deal.group_starts[source : source + 2])
        self._regions = range(*deal.region_starts.searchsorted([self._slots.start, self._slots.stop]))
        self._levels, self._first_passes = recipe.levels(source), recipe.first_passes(source)
        #: A block of the loop, with which or just before which the window grows next.
        self._next = begin.block
        self._sizes = NO_PIECES
        #: The tokens of this stage before each piece of the window, and after the last.
        self._tokens = np.zeros(1, np.int64)
        #: The window's blocks in which a piece starts: their numbers in the loop, and their first pieces.
        self._blocks, self._starts = np.zeros(0, np.int64), np.zeros(1, np.int64)
        self._grow(1)
        self._drop(int(self._starts[self._blocks.searchsorted(begin.block)]) + begin.piece)
        self._tokens -= self._tokens[0]
        #: How much of the window's first piece an earlier stage has taken.
        self._token = begin.token
        if begin.token:
            self._tokens[1:] -= begin.token
            self._sizes = self._sizes._replace(size=np.diff(self._tokens).astype(np.int32))

    def rest_of_pass(self, used: int) -> int:
        """The tokens up to the end of the present pass, once the source has given `used` tokens."""
        return left_in_pass(self._levels, self._pass_tokens, used)

    def _pass_tokens(self, level: int) -> int:
        """The tokens in the pieces of one pass."""
        cutting = self._recipe.cutting
        if not (cutting.wrap or cutting.overlap or cutting.truncate):
            return int(self._levels[level].tokens.sum())
        regions = (self._region(number, level) for number in self._regions)
        return sum(each.tokens for region in regions for each in region)

    def take(self, targets: Ints, whole_blocks: Array, quota: int, final: bool) -> Taken:
        """Move to the piece nearest to each target, or to its block's start where `whole_blocks` is true.

        The stage's last move, which these end with if `final`, goes to `quota`. Concat's pieces can be
        millions of tokens long, so that move ends inside one that is longer than a block. The next stage
        takes the rest of it.
        """
        self._reach(int(targets[-1]))
        targets = np.maximum(targets, self._tokens[0])
        floor = owner_of(self._tokens, targets)
        nearest = floor + (self._tokens[floor + 1] - targets < targets - self._tokens[floor])
        stops = np.where(whole_blocks, np.maximum(self._starts[owner_of(self._starts, floor)], 0), nearest)
        last, into = self._cut_at(quota)
        stops = np.minimum(stops, last)
        blocks = owner_of(self._starts, stops)
        block, piece = self._blocks[blocks], stops - self._starts[blocks]
        self._token *= not stops[-1]
        into *= final
        sizes = PieceSizes(*(values[: stops[-1] + bool(into)] for values in self._sizes))
        bounds = np.concatenate([[0], stops])
        if into:
            sizes = sizes._replace(size=np.append(sizes.size[:-1], np.int32(into)))
            bounds[-1] += 1
        self._drop(int(stops[-1]))
        return Taken(sizes, bounds, block, piece, self._token + into)

    def _cut_at(self, quota: int) -> tuple[int, int]:
        """The window's piece that the stage ends inside, and how far in. If none, a number past all."""
        piece = int(owner_of(self._tokens, quota))
        inside = 0 <= piece < len(self._sizes.size)
        size = self._sizes.size[piece] + self._token * (piece == 0) if inside else 0
        if self._recipe.cutting.span and size > self._recipe.sources.block_tokens:
            return piece, quota - int(self._tokens[piece])
        return len(self._tokens), 0

    def _drop(self, pieces: int) -> None:
        blocks = int(owner_of(self._starts, pieces))
        self._blocks = self._blocks[blocks:]
        self._starts = self._starts[blocks:] - pieces
        self._tokens = self._tokens[pieces:]
        self._sizes = PieceSizes(*(values[pieces:] for values in self._sizes))

    def _reach(self, target: int) -> None:
        """Grow the window until a whole piece lies past the one that holds token number `target`."""
        while len(self._tokens) < 2 or self._tokens[-2] <= target:
            self._grow(target - int(self._tokens[-1]))

    def _grow(self, tokens: int) -> None:
        """Add at least some blocks to the window, and at least so many tokens."""
        sizes, blocks, counts = [self._sizes], [self._blocks], [np.diff(self._starts)]
        slots, region_starts = self._slots, self._deal.region_starts
        while tokens > 0 or len(sizes) == 1:
            number, slot = self._next // len(slots), slots[self._next % len(slots)]
            level = bisect.bisect_right(self._first_passes, number) - 1
            region = self._region(int(owner_of(region_starts, slot)), level)
            packed = region[bisect.bisect_right(region, slot, key=lambda each: each.first) - 1]
            lengths, pieces = packed.unpack()
            # A source of a few tokens may be needed a million times over.
            repeats = len(pieces) == len(slots) and level == len(self._levels) - 1
            times = max(1, tokens // packed.tokens) if repeats else 1
            firsts = np.arange(number, number + times) * len(slots) + packed.first - slots.start
            blocks.append((firsts[:, None] + np.flatnonzero(pieces)).ravel())
            counts.append(np.tile(pieces[pieces > 0], times))
            sizes.append(
                PieceSizes(*(np.tile(values, times) for values in lengths)) if times > 1 else lengths
            )
            tokens, self._next = tokens - packed.tokens * times, int(firsts[-1]) + len(pieces)
        self._sizes = PieceSizes(*join_fields(sizes))
        self._tokens = self._tokens[0] + starts_of(self._sizes.size)
        self._blocks = np.concatenate(blocks)
        self._starts = self._starts[0] + starts_of(np.concatenate(counts))
