"""`Tape`: one source of a mixture as an endless loop of pieces, which planning moves along."""

import bisect
from functools import partial
from typing import NamedTuple

import numpy as np

from ...shards.arrays import Array, Ints, join_fields, owner_of, starts_of
from .deal import Deal, PieceSizes, Region
from .idle import idle_bits, idle_key
from .plan import TOKENS
from .recipe import Recipe
from .remains import left_in_pass

_PIECES_KEPT = 1 << 17
_NO_PIECES = PieceSizes(
    np.zeros(0, np.int32), np.zeros(0, np.uint8), np.zeros(0, bool), np.zeros(0, np.uint8)
)


class Mark(NamedTuple):
    """A point in the loop: a block, counted through all passes, a piece of it, and a token of that piece."""

    block: int
    piece: int
    token: int


class Taken(NamedTuple):
    """What some moves along a tape have passed."""

    sizes: PieceSizes
    #: (moves + 1,) each move's first piece in `sizes`.
    bounds: Ints
    #: The `Mark` after each move. Only the last move can end inside a piece.
    block: Ints
    piece: Ints
    token: int


class Tape:
    """A window on a source's loop, from the next piece to be taken."""

    def __init__(self, recipe: Recipe, deal: Deal, source: int, begin: Mark, idle: dict[int, Array]) -> None:
        """For each region that the tape measures, it notes in `idle` the blocks in which no piece starts."""
        first, stop = deal.group_starts[source : source + 2]
        self._recipe, self._deal, self._source, self._idle = recipe, deal, source, idle
        self._regions = range(*deal.region_starts.searchsorted([first, stop]))
        self._levels, self._first_passes = recipe.levels(source), recipe.first_passes(source)
        #: The regions that were measured: all while they are small, and else the last.
        self._measured: dict[int, Region] = {}

        number, slot = divmod(begin.block, stop - first)
        region = int(owner_of(deal.region_starts, first + slot))
        self._pass_blocks = int(stop - first)
        #: The pass and the region that the window grows by next.
        self._next = number, region
        self._sizes = _NO_PIECES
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

    def _measure(self, number: int, level: int) -> Region:
        deal = self._deal
        key = idle_key(deal.region_starts, number, level)
        if key not in self._measured:
            held = sum(len(each.lengths.size) + len(each.starts) for each in self._measured.values())
            if held > _PIECES_KEPT:
                self._measured.clear()
            shards = deal.shards_of(number) - self._recipe.sources.shard_starts[self._source]
            if self._levels[level].tokens[shards].any():
                region = deal.measure(number, partial(self._recipe.cut, level=level))
            else:
                starts = np.zeros(deal.region_starts[number + 1] - deal.region_starts[number] + 1, np.int64)
                region = Region(_NO_PIECES, starts, np.zeros((1, 4), np.int64))
            self._measured[key], self._idle[key] = region, idle_bits(region)
        return self._measured[key]

    def rest_of_pass(self, used: int) -> int:
        """The tokens up to the end of the present pass, once the source has given `used` tokens."""
        return left_in_pass(self._levels, self._pass_tokens, used)

    def _pass_tokens(self, level: int) -> int:
        """The tokens in the pieces of one pass."""
        cutting = self._recipe.cutting
        if not (cutting.wrap or cutting.overlap or cutting.truncate):
            return int(self._levels[level].tokens.sum())
        return sum(int(self._measure(each, level).totals[:, TOKENS].sum()) for each in self._regions)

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
        """Add at least one region to the window, and at least so many tokens."""
        sizes, blocks, counts = [self._sizes], [self._blocks], [np.diff(self._starts)]
        while tokens > 0 or len(sizes) == 1:
            number, index = self._next
            level = bisect.bisect_right(self._first_passes, number) - 1
            region = self._measure(index, level)
            own = int(region.totals[:, TOKENS].sum())
            # A source of a few tokens may be needed a million times over.
            times = max(1, tokens // own) if len(self._regions) == 1 and level == len(self._levels) - 1 else 1
            pieces = np.diff(region.starts)
            first = self._deal.region_starts[index] - self._deal.region_starts[self._regions[0]]
            passes = np.arange(number, number + times)[:, None]
            blocks.append((passes * self._pass_blocks + first + np.flatnonzero(pieces)).ravel())
            counts.append(np.tile(pieces[pieces > 0], times))
            sizes.append(PieceSizes(*(np.tile(values, times) for values in region.lengths)))
            tokens -= own * times
            ends_pass = index + 1 not in self._regions
            self._next = (number + times, self._regions[0]) if ends_pass else (number, index + 1)
        self._sizes = PieceSizes(*join_fields(sizes))
        self._tokens = self._tokens[0] + starts_of(self._sizes.size)
        self._blocks = np.concatenate(blocks)
        self._starts = self._starts[0] + starts_of(np.concatenate(counts))
