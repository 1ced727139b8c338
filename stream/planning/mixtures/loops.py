"""The sources of a mixture as endless loops of pieces, which the planner moves along.

A source's loop has its blocks in shuffled order, again and again. Once round is a pass.
"""

import bisect
import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ....shards.arrays import Array, Ints, dump_arrays, join_fields, load_arrays, owner_of, starts_of
from ....shards.lazy import Memo
from ...core.kernels import ranges
from ..forks.remains import left_in_pass
from ..passes import PassOrder
from ..recipe import Recipe
from ..shuffle import BlockShuffle, PieceSizes, Region, idle_bits, idle_key

NO_PIECES = PieceSizes(*(np.zeros(0, kind) for kind in (np.int32, np.int64, bool, np.int32)))
#: The sizes of about this many pieces are compressed together.
_PIECES_A_CHUNK = 1 << 15
#: Once the regions that are kept of one source take more than this many bytes, they are forgotten.
_BYTES_KEPT = 1 << 20


class CompressedSizes(NamedTuple):
    """The sizes of the pieces in some consecutive blocks of a region, from its block `first` on."""

    first: int
    tokens: int
    data: bytes

    def decompress(self) -> tuple[PieceSizes, Ints]:
        """The sizes of the pieces, and how many pieces start in each block."""
        arrays = load_arrays(self.data)
        zeros = np.zeros(len(arrays["size"]), np.uint8)
        sizes = (arrays.get(name, zeros).astype(like.dtype) for name, like in NO_PIECES._asdict().items())
        return PieceSizes(*sizes), arrays["pieces"].astype(np.int64)


class MeasuredSources:
    """Measures the regions of a mixture's sources, and keeps the results for the stages that follow.

    Planning moves through a region of every source at once, and a region can have millions of pieces. So
    their sizes are compressed a few blocks at a time, and only the next few are decompressed.
    """

    def __init__(self, recipe: Recipe, shuffle: BlockShuffle, orders: Sequence[PassOrder]) -> None:
        self.recipe, self.shuffle, self.orders = recipe, shuffle, orders
        #: For each source, `idle_key` and number of an order, the region's sizes and its `idle_bits`.
        self._kept: dict[int, Memo[tuple[int, int], tuple[list[CompressedSizes], Array]]] = {}

    def region(
        self, source: int, number: int, level: int, order: int = 0, *, idle: dict[int, Array]
    ) -> list[CompressedSizes]:
        """The sizes of the pieces that a `Level` takes from a region, in one of the source's `PassOrder`s.

        The region's `idle_bits` are added to `idle`.
        """
        shuffle, kept = self.shuffle, self._kept.setdefault(source, Memo(_BYTES_KEPT))
        key = idle_key(shuffle.region_starts, number, level)
        if (found := kept.get((key, order))) is None:
            if order:
                sizes, pieces = zip(
                    *(each.decompress() for each in self.region(source, number, level, idle=idle)),
                    strict=True,
                )
                region = Region(PieceSizes(*join_fields(sizes)), starts_of(np.concatenate(pieces)))
            else:
                region = self._measure(source, number, level)
            chunks = _compress(_reordered(region, self.orders[source], number, order) if order else region)
            found = kept.put(
                (key, order), (chunks, idle_bits(region)), sum(len(each.data) for each in chunks)
            )
        compressed, idle[key] = found
        return compressed

    def _measure(self, source: int, number: int, level: int) -> Region:
        shards = self.shuffle.shards_of(number) - self.recipe.sources.shard_starts[source]
        if self.recipe.levels(source)[level].tokens[shards].any():
            return self.shuffle.measure(number, partial(self.recipe.cut, level=level))
        first, stop = self.shuffle.region_starts[number : number + 2].tolist()
        return Region(NO_PIECES, np.zeros(stop - first + 1, np.int64))


def _reordered(region: Region, passes: PassOrder, number: int, order: int) -> Region:
    offsets = passes.region_offsets(order)[number - passes.regions.start] + np.arange(len(region.starts) - 1)
    indexes = passes.indexes_at(np.full_like(offsets, order), offsets)
    return _blocks_of(region, indexes - indexes.min())


def _blocks_of(region: Region, blocks: Ints) -> Region:
    """Some of a region's blocks, in the order given."""
    chosen = ranges(region.starts[blocks], region.starts[blocks + 1])
    sizes = PieceSizes(*(values[chosen] for values in region.piece_sizes))
    return Region(sizes, starts_of(np.diff(region.starts)[blocks]))


def _compress(region: Region) -> list[CompressedSizes]:
    piece_sizes, starts = region
    firsts = np.flatnonzero(np.diff(starts[:-1] // _PIECES_A_CHUNK, prepend=-1)).tolist()
    compressed = []
    for first, stop in itertools.pairwise([*firsts, len(starts) - 1]):
        arrays = {
            name: values[starts[first] : starts[stop]] for name, values in piece_sizes._asdict().items()
        }
        arrays = {name: values for name, values in arrays.items() if name == "size" or values.any()}
        data = dump_arrays(arrays | {"pieces": np.diff(starts[first : stop + 1])})
        compressed.append(CompressedSizes(first, int(arrays["size"].sum(dtype=np.int64)), data))
    return compressed


class LoopPoint(NamedTuple):
    """A point in the loop: a block, counted through all passes, a piece of it, and a token of that piece."""

    block: int
    piece: int
    token: int


class Taken(NamedTuple):
    """The pieces that `SourceLoop.take` has passed. It makes one move for each buffer."""

    sizes: PieceSizes
    #: (moves + 1,) each move's first piece in `sizes`.
    bounds: Ints
    #: The `LoopPoint` after each move. Only the last move can end inside a piece.
    block: Ints
    piece: Ints
    token: int


class SourceLoop:
    """A reader of one source's loop. It holds a window of pieces, which begins with the next to be taken."""

    def __init__(
        self, measured: MeasuredSources, source: int, begin: LoopPoint, idle: dict[int, Array]
    ) -> None:
        """For each region that the window enters, `idle` gets the blocks in which no piece starts."""
        self._recipe = recipe = measured.recipe
        self._region, self._order = partial(measured.region, source, idle=idle), measured.orders[source]
        #: Whether the stage takes from a pass that has a new order.
        self.reorders = False
        #: For each level, whether all of its pieces lie in one `CompressedSizes`.
        self._is_small: dict[int, bool] = {}
        self._levels, self._first_passes = recipe.levels(source), recipe.first_passes(source)
        #: The window grows next by the `CompressedSizes` that hold this block of the loop.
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
        regions = (self._region(number, level) for number in self._order.regions)
        return sum(each.tokens for region in regions for each in region)

    def take(self, targets: Ints, whole_blocks: Array, quota: int, final: bool) -> Taken:
        """Take the pieces for some buffers. `targets` has the stage's running total of tokens after each.

        A buffer ends at the piece nearest to its target, or at the start of that piece's block where
        `whole_blocks` is true. If `final`, the last of these buffers ends the stage, which is to have `quota`
        tokens. A piece of `Concat` can be millions of tokens long, so the stage may end inside one that is
        longer than a block. The next stage then takes the rest of it.
        """
        self._reach(int(targets[-1]))
        numbers = self._order.number_of(self._blocks // len(self._order.indexes))
        self.reorders |= bool(
            (self._tokens[np.maximum(self._starts[:-1][numbers > 0][:1], 0)] < targets[-1]).any()
        )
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
        """The piece of the window inside which the stage ends, and how many of its tokens the stage takes.

        If the stage ends inside none of them, the piece's number is past the window's end.
        """
        piece = int(owner_of(self._tokens, quota))
        inside = 0 <= piece < len(self._sizes.size)
        size = self._sizes.size[piece] + self._token * (piece == 0) if inside else 0
        if self._recipe.cutting.span and size > self._recipe.sources.block_tokens:
            return piece, quota - int(self._tokens[piece])
        return len(self._tokens), 0

    def _drop(self, pieces: int) -> None:
        """Remove so many pieces from the start of the window."""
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
        """Add the next blocks to the window: at least one, and enough for so many tokens."""
        sizes, blocks, counts = [self._sizes], [self._blocks], [np.diff(self._starts)]
        while tokens > 0 or len(sizes) == 1:
            numbers, (more, starts) = self._next_blocks(tokens)
            sizes.append(more)
            blocks.append(numbers)
            counts.append(np.diff(starts))
            tokens -= int(more.size.sum(dtype=np.int64))
        self._sizes = PieceSizes(*join_fields(sizes))
        self._tokens = self._tokens[0] + starts_of(self._sizes.size)
        self._blocks = np.concatenate(blocks)
        self._starts = self._starts[0] + starts_of(np.concatenate(counts))

    def _next_blocks(self, tokens: int) -> tuple[Ints, Region]:
        """Move `_next` on. Returns the loop's numbers of the passed blocks in which a piece starts."""
        order, size = self._order, len(self._order.indexes)
        number, offset = divmod(self._next, size)
        level = bisect.bisect_right(self._first_passes, number) - 1
        if level not in self._is_small:
            self._is_small[level] = (
                len(order.regions) == 1 and len(self._region(order.regions[0], level)) == 1
            )
        if self._is_small[level]:
            (compressed,) = self._region(order.regions[0], level)
            piece_sizes, pieces = compressed.decompress()
            # A source of a few tokens may be needed a million times over, so many passes are added at once.
            times = max(1, tokens // compressed.tokens) if level == len(self._levels) - 1 else 1
            needed, self._next = np.flatnonzero(pieces), (number + times) * size
            blocks, which = order.in_loop(range(number, number + times), order.indexes.start + needed)
            return blocks, _blocks_of(Region(piece_sizes, starts_of(pieces)), needed[which])
        numbers = order.number_of(np.array([number]))
        (region,), (within,) = order.locate(numbers, np.array([offset]))
        chunks = self._region(order.regions[region], level, int(numbers[0]))
        compressed = chunks[bisect.bisect_right(chunks, within, key=lambda each: each.first) - 1]
        piece_sizes, pieces = compressed.decompress()
        first = self._next - int(within) + compressed.first
        self._next = first + len(pieces)
        return first + np.flatnonzero(pieces), Region(piece_sizes, starts_of(pieces[pieces > 0]))
