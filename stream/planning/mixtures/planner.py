"""The plan of one stage of a mixture.

A source is an endless loop through its dealt blocks. A stage takes one stretch of each loop, so all pieces of
a source come equally often, give or take one, and the next stage goes on from there. Each buffer takes the
next bit of every stretch, by token quota.
"""

import bisect
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from ....shards.arrays import Array, Ints, join_fields, narrowed, owner_of, starts_of
from ...core.kernels import ranges
from ...core.sources import Sources
from ...layouts import Layout
from ..forks.coverage import Coverage, cover, edges_of
from ..forks.remains import left_in_pass
from ..plan import Plan, Selection, buffer_tokens, source_tokens, stored_tokens
from ..recipe import Recipe
from ..shuffle import BlockShuffle, IdleBlocks, idle_arrays
from .loops import LoopPoint, MeasuredSources, SourceLoop
from .mix import Blend

# Planning holds a region of every source at once, so these are smaller than for one corpus.
_REGION_SHARDS = 32
_REGION_DOCUMENTS = 1 << 22
_BUFFERS_AT_ONCE = 32
# Most sources give whole blocks, and miss a buffer's quota by up to one block.
# A mixture's buffers are twice the usual size, so that the miss matters less.
_BUFFER_SCALE = 2
# The lightest sources give single pieces, not whole blocks, so that they are in every buffer.
# Each of them costs a buffer one more read.
_FINE_SOURCES = 4
_ALL = 1 << 62


def shuffle_sources(sources: Sources, seed: int | None) -> BlockShuffle:
    groups = [sources.used_shards(source) for source in range(len(sources.corpora))]
    return BlockShuffle(sources, groups, seed, _REGION_SHARDS, _REGION_DOCUMENTS)


def mixture_buffer_tokens(sources: Sources, layout: Layout) -> int:
    return _BUFFER_SCALE * buffer_tokens(sources, layout)


class MixtureBuffers:
    """A stage's buffers.

    The plan's arrays `block` and `piece`, (buffers + 1, sources), say where each buffer begins in each
    source's loop. `token`, (2, sources), says how far into their pieces the stage begins and ends, if it ever
    does.
    """

    def __init__(self, recipe: Recipe, deal: BlockShuffle, plan: Plan) -> None:
        self._first_passes = [recipe.first_passes(source) for source in range(len(plan.totals))]
        self._deal, self._arrays, self._idle = deal, plan.arrays, IdleBlocks(deal, plan.arrays)

    def select(self, buffer: int) -> Selection:
        begin, end = self._marks(buffer), self._marks(buffer + 1)
        used = np.flatnonzero((begin != end).any(axis=0))
        if not len(used):
            return Selection(used)
        (block, piece, token), (end_block, end_piece, end_token) = begin.take(used, 1), end.take(used, 1)
        end_piece += end_token > 0
        stop = end_block + (end_piece > 0)
        if self._idle:
            loops = [self._needed(*each) for each in np.transpose([used, block, stop]).tolist()]
            numbers, owner = np.concatenate(loops), np.repeat(np.arange(len(used)), list(map(len, loops)))
        else:
            numbers, owner = ranges(block, stop), np.repeat(np.arange(len(used)), stop - block)
        first_slot, source = self._deal.group_starts, used[owner]
        slots = first_slot[source] + numbers % np.diff(first_slot)[source]
        begins, ends = numbers == block[owner], numbers == end_block[owner]
        limits = [piece[owner] * begins, np.where(ends, end_piece[owner], _ALL)]
        if "token" in self._arrays:
            limits += [token[owner] * begins, np.where(ends & (end_token[owner] > 0), end_token[owner], _ALL)]
        level = None
        for each in used.tolist():
            if len(self._first_passes[each]) > 1:
                level, own = np.zeros_like(slots) if level is None else level, source == each
                passes = numbers[own] // np.diff(first_slot)[each]
                level[own] = owner_of(np.array(self._first_passes[each]), passes)
        return Selection(self._deal.blocks(slots), *limits)._replace(level=level)

    def whole_pieces(self) -> Array:
        block, piece = self._arrays["block"], self._arrays["piece"]
        whole = np.ones(len(block) - 1, bool)
        if "token" in self._arrays:
            first, last = self._arrays["token"]
            unmoved = (block[1:] == block[0]) & (piece[1:] == piece[0])
            whole[np.minimum(unmoved.sum(axis=0), len(whole) - 1)[first > 0]] = False
            whole[-1] &= not last.any()
        return whole

    def coverage(self, chosen: Array, source: int) -> Iterator[Coverage]:
        edges, steps = edges_of(chosen)
        block, piece = self._arrays["block"][edges, source], self._arrays["piece"][edges, source]
        slots = range(*self._deal.group_starts[source : source + 2])
        return cover(self._deal, slots, self._first_passes[source], np.array([block, piece, steps], np.int64))

    def holding(self, blocks: Ints) -> Ints:
        first_slot, marks = self._deal.group_starts, self._arrays["block"]
        found = [np.zeros(0, np.int64)]
        slots = self._deal.slots_of(blocks)
        for slot, source in zip(slots.tolist(), owner_of(first_slot, slots).tolist(), strict=True):
            if source < marks.shape[1]:
                own, whole = marks[:, source].astype(np.int64), first_slot[source + 1] - first_slot[source]
                numbers = np.arange(own[0] + (slot - first_slot[source] - own[0]) % whole, own[-1] + 1, whole)
                firsts, stops = own[1:].searchsorted(numbers), own[:-1].searchsorted(numbers, side="right")
                found.append(ranges(firsts, stops))
        return np.unique(np.concatenate(found))

    def _needed(self, source: int, first: int, stop: int) -> Ints:
        """Those of the blocks `first` to `stop` of a source's loop in which a piece starts."""
        first_slot, stop_slot = self._deal.group_starts[source : source + 2].tolist()
        whole, found, first_passes = stop_slot - first_slot, [], self._first_passes[source]
        while first < stop:
            number, begin = divmod(first, whole)
            level = bisect.bisect_right(first_passes, number) - 1
            end = min(stop - number * whole, whole)
            slots = self._idle.needed(first_slot + begin, first_slot + end, level)
            # A small view can go round thousands of times in one buffer, so equal passes are taken at once.
            alone = begin or level + 1 < len(first_passes)
            passes = np.arange(number, number + 1 if alone else max(number + 1, stop // whole))
            found.append((slots - first_slot + whole * passes[:, None]).ravel())
            first = (int(passes[-1]) + 1) * whole
        return np.concatenate(found)

    def _marks(self, buffer: int) -> Ints:
        """(3, sources) the block, piece and token of each source's loop at which a buffer begins."""
        block, piece = self._arrays["block"], self._arrays["piece"]
        token = np.zeros(block.shape[1], np.int64)
        if "token" in self._arrays:
            unmoved = (block[buffer] == block[0]) & (piece[buffer] == piece[0])
            first, last = self._arrays["token"]
            token = last if buffer == len(block) - 1 else first * unmoved
        return np.array([block[buffer], piece[buffer], token], np.int64)


def plan_stage(measured: MeasuredSources, blend: Blend, before: Sequence[Plan]) -> tuple[Plan, Array]:
    """Plan one stage, which goes on in each source where the stages `before` it ended.

    Returns the plan, and (buffers, sources, 4) its totals for each buffer.
    """
    recipe = measured.recipe
    sources, layout, (shares, tokens) = recipe.sources, recipe.layout, blend
    width = max([max(shares) + 1, *(len(plan.totals) for plan in before)])
    begin = np.zeros((3, width), np.int64)
    for row, name in enumerate(("block", "piece", "token")):
        if before and name in before[-1].arrays:
            begin[row, : len(before[-1].totals)] = before[-1].arrays[name][-1]
    idle: dict[int, Array] = {}
    tapes = {at: SourceLoop(measured, at, LoopPoint(*begin[:, at].tolist()), idle) for at in shares}
    left = (tapes[at].rest_of_pass(source_tokens(before, at)) / share for at, share in shares.items())
    budget = Fraction(tokens or min(left))
    buffers = max(1, int(budget) // mixture_buffer_tokens(sources, layout))
    fine = sorted(shares, key=lambda source: (shares[source], source))[:_FINE_SOURCES]

    block, piece = (np.tile(row, (buffers + 1, 1)) for row in begin[:2])
    token = np.tile(begin[2], (2, 1))
    counts, totals = [], []
    for first in range(0, buffers, _BUFFERS_AT_ONCE):
        ends = np.arange(first, min(first + _BUFFERS_AT_ONCE, buffers)) + 1
        sizes, moves, own_totals = [], [], np.zeros((len(ends), width, 4), np.int64)
        for phase, (source, share) in enumerate(shares.items()):
            quota = int(budget * share)
            targets = quota // buffers * ends + quota % buffers * ends // buffers
            whole_blocks = (ends < buffers) & (source not in fine)
            # Each source has its own phase, or equal sources would all give a block to the same buffers.
            shift = phase * sources.block_tokens // len(shares)
            targets = np.minimum(targets + whole_blocks * shift, quota)
            taken = tapes[source].take(targets, whole_blocks, quota, bool(ends[-1] == buffers))
            block[ends, source], piece[ends, source], token[1, source] = taken.block, taken.piece, taken.token
            own_totals[:, source] = taken.sizes.totals_between(taken.bounds)
            sizes.append((taken.sizes.size, taken.sizes.first))
            moves.append(taken.bounds)
        totals.append(narrowed(own_totals))
        bounds = np.array(moves) + starts_of([len(size) for size, _ in sizes])[:-1, None]
        chosen = ranges(bounds[:, :-1].T.ravel(), bounds[:, 1:].T.ravel())
        size, side = join_fields(sizes)
        side = side[chosen] if recipe.cutting.second else side
        counts.append(recipe.count_items(size[chosen], side, starts_of(np.diff(bounds).sum(axis=0))))
    marks = {"block": block, "piece": piece} | ({"token": token} if token.any() else {})
    arrays = {name: narrowed(values) for name, values in marks.items()}
    arrays |= idle_arrays(idle) if recipe.skips_blocks else {}
    by_buffer = np.concatenate(totals)
    return Plan(np.concatenate(counts), by_buffer.sum(axis=0, dtype=np.int64), arrays), by_buffer


def begins_a_pass(recipe: Recipe, plan: Plan, before: Sequence[Plan]) -> bool:
    """Whether a source ends one pass and goes on with the next, inside this stage."""
    used = np.zeros(len(plan.totals), np.int64)
    for each in before:
        used[: len(each.totals)] += stored_tokens(each.totals, recipe.cutting)
    for source, own in enumerate(stored_tokens(plan.totals, recipe.cutting).tolist()):
        levels = recipe.levels(source)
        sizes = [int(level.tokens.sum()) for level in levels]
        if own > left_in_pass(levels, sizes.__getitem__, int(used[source])):
            return True
    return False
