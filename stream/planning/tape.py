"""`Tape`: one source of a mixture as an endless loop of pieces, which planning moves along."""

import functools
from typing import NamedTuple

import numpy as np

from ...shards.arrays import Array, Ints, owner_of, starts_of
from .deal import Deal, PieceSizes, Region
from .idle import idle_bits
from .plan import TOKENS
from .recipe import Recipe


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
        """`idle` collects the `idle_bits` of each region that is measured."""
        first, stop = deal.group_starts[source : source + 2]
        self._recipe, self._deal, self._source, self._idle = recipe, deal, source, idle
        self._regions = range(*deal.region_starts.searchsorted([first, stop]))
        self._measure = functools.lru_cache(maxsize=1)(self._measure_region)

        slot = first + begin.block % (stop - first)
        self._region = int(owner_of(deal.region_starts, slot))
        skipped = int(slot - deal.region_starts[self._region])
        region = self._measure(self._region)
        self._sizes = region.lengths
        #: The tokens of this stage before each piece of the window, and after the last.
        self._tokens = starts_of(region.lengths.size)
        #: The number in the loop of the window's first block, and where each block starts in the window.
        self._block, self._starts = begin.block - skipped, region.starts
        self._drop(int(region.starts[skipped]) + begin.piece)
        self._tokens -= self._tokens[0]
        #: How much of the window's first piece an earlier stage has taken.
        self._token = begin.token
        if begin.token:
            self._tokens[1:] -= begin.token
            self._sizes = self._sizes._replace(size=np.diff(self._tokens).astype(np.int32))

    def _measure_region(self, number: int) -> Region:
        region = self._deal.measure(number, self._recipe.cutting)
        self._idle[number] = idle_bits(region)
        return region

    def pass_tokens(self) -> int:
        """The tokens in the pieces of one pass."""
        cutting = self._recipe.cutting
        if not (cutting.wrap or cutting.overlap or cutting.truncate):
            return self._recipe.sources.corpora[self._source].num_tokens
        return sum(int(self._measure(each).totals[:, TOKENS].sum()) for each in self._regions)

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
        block, piece = self._block + blocks, stops - self._starts[blocks]
        self._token *= not stops[-1]
        into *= final
        sizes = PieceSizes(*(values[: stops[-1] + bool(into)] for values in self._sizes))
        bounds = np.concatenate([[0], stops])
        if into:
            sizes, bounds[-1] = (
                sizes._replace(size=np.append(sizes.size[:-1], np.int32(into))),
                bounds[-1] + 1,
            )
        self._drop(int(stops[-1]))
        return Taken(sizes, bounds, block, piece, self._token + into)

    def _cut_at(self, quota: int) -> tuple[int, int]:
        """The window's piece that the stage ends inside, and how far in. If none, a number past all."""
        piece = int(owner_of(self._tokens, quota))
        size = (
            self._sizes.size[piece] + self._token * (piece == 0) if 0 <= piece < len(self._sizes.size) else 0
        )
        if self._recipe.cutting.span and size > self._recipe.sources.block_tokens:
            return piece, quota - int(self._tokens[piece])
        return len(self._tokens), 0

    def _drop(self, pieces: int) -> None:
        blocks = int(owner_of(self._starts, pieces))
        self._block += blocks
        self._starts = self._starts[blocks:] - pieces
        self._tokens = self._tokens[pieces:]
        self._sizes = PieceSizes(*(values[pieces:] for values in self._sizes))

    def _reach(self, target: int) -> None:
        """Grow the window until a whole piece lies past the one that holds token number `target`."""
        while len(self._tokens) < 2 or self._tokens[-2] <= target:
            self._region = self._region + 1 if self._region + 1 in self._regions else self._regions[0]
            region: Region = self._measure(self._region)
            # A source of a few tokens may be needed a million times over.
            missing = max(0, target - int(self._tokens[-1]))
            times = 1 + missing // int(region.totals[:, TOKENS].sum()) if len(self._regions) == 1 else 1
            more = PieceSizes(*(np.tile(values, times) for values in region.lengths))
            starts = starts_of(np.tile(np.diff(region.starts), times))
            self._starts = np.concatenate([self._starts[:-1], self._starts[-1] + starts])
            self._tokens = np.concatenate([self._tokens[:-1], self._tokens[-1] + starts_of(more.size)])
            self._sizes = PieceSizes(*map(np.concatenate, zip(self._sizes, more, strict=True)))
