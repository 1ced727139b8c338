"""The planner for one stage of a mixture.

Each source is an endless loop through its shuffled blocks. A stage takes one stretch of each loop, so all
pieces of a source come equally often, give or take one, and the next stage goes on from there. Each buffer
takes the next part of every stretch, sized by the source's share of the tokens.
"""

import bisect
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from ....shards.arrays import Array, Ints, join_fields, narrowed, owner_of, starts_of
from ...core.kernels import ranges
from ...core.randomness import Use, derive_key
from ...core.sources import Sources
from ...layouts import Layout
from ..forks.coverage import Coverage, cover, edges_of
from ..forks.remains import left_in_pass
from ..passes import PassOrder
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
#: A plan has an array of this name if it takes from a pass that has a new order.
REORDERS = "reorders"
#: A limit that is past every piece and token of a block.
_ALL = 1 << 62


def shuffle_sources(sources: Sources, seed: int | None) -> BlockShuffle:
    """The block shuffle of a mixture, in which each source is shuffled by itself."""
    groups = [sources.used_shards(source) for source in range(len(sources.corpora))]
    return BlockShuffle(sources, groups, seed, _REGION_SHARDS, _REGION_DOCUMENTS)


def pass_orders(recipe: Recipe, shuffle: BlockShuffle, seed: int | None) -> list[PassOrder]:
    """For each source, the order of its passes. With no `seed`, all passes have one order."""
    return [
        PassOrder(
            shuffle,
            range(*shuffle.group_starts[source : source + 2]),
            None if seed is None else derive_key(seed, Use.PASSES, source),
            recipe.levels(source)[0].earlier_passes,
        )
        for source in range(len(recipe.sources.corpora))
    ]


def mixture_buffer_tokens(sources: Sources, layout: Layout) -> int:
    return _BUFFER_SCALE * buffer_tokens(sources, layout)


class MixtureBuffers:
    """The buffers of a stage of a mixture.

    The plan's arrays `block` and `piece`, of shape (buffers + 1, sources), say where each buffer begins in
    each source's loop. A stage of `Concat` can begin or end inside a piece. The plan then also has `token`,
    of shape (2, sources), which says how far into those two pieces.
    """

    def __init__(
        self, recipe: Recipe, shuffle: BlockShuffle, orders: Sequence[PassOrder], plan: Plan
    ) -> None:
        self._orders = orders
        self._first_passes = [recipe.first_passes(source) for source in range(len(plan.totals))]
        self._shuffle, self._arrays, self._idle = shuffle, plan.arrays, IdleBlocks(shuffle, plan.arrays)

    def select(self, buffer: int) -> Selection:
        begin, end = self._loop_points(buffer), self._loop_points(buffer + 1)
        used = np.flatnonzero((begin != end).any(axis=0))
        if not len(used):
            return Selection(used)
        (block, piece, token), (end_block, end_piece, end_token) = begin.take(used, 1), end.take(used, 1)
        end_piece += end_token > 0
        stop = end_block + (end_piece > 0)
        if self._idle:
            needed = [self._needed(*each) for each in np.transpose([used, block, stop]).tolist()]
            numbers, owner = np.concatenate(needed), np.repeat(np.arange(len(used)), list(map(len, needed)))
        else:
            numbers, owner = ranges(block, stop), np.repeat(np.arange(len(used)), stop - block)
        first_index, source = self._shuffle.group_starts, used[owner]
        passes, offsets = np.divmod(numbers, np.diff(first_index)[source])
        indexes = first_index[source] + offsets
        for each in used.tolist() if REORDERS in self._arrays else ():
            order, of_source = self._orders[each], source == each
            indexes[of_source] = order.indexes_at(order.number_of(passes[of_source]), offsets[of_source])
        begins, ends = numbers == block[owner], numbers == end_block[owner]
        limits = [piece[owner] * begins, np.where(ends, end_piece[owner], _ALL)]
        if "token" in self._arrays:
            limits += [token[owner] * begins, np.where(ends & (end_token[owner] > 0), end_token[owner], _ALL)]
        level = None
        for each in used.tolist():
            if len(self._first_passes[each]) > 1:
                level, of_source = np.zeros_like(indexes) if level is None else level, source == each
                level[of_source] = owner_of(np.array(self._first_passes[each]), passes[of_source])
        return Selection(self._shuffle.blocks(indexes), *limits)._replace(level=level)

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
        marks = np.array([block, piece, steps], np.int64)
        return cover(self._shuffle, self._orders[source], self._first_passes[source], marks)

    def holding(self, blocks: Ints) -> Ints:
        found, indexes = [np.zeros(0, np.int64)], self._shuffle.shuffled_indexes_of(blocks)
        sources = owner_of(self._shuffle.group_starts, indexes)
        for source in np.unique(sources[sources < self._arrays["block"].shape[1]]).tolist():
            order, starts = self._orders[source], self._arrays["block"][:, source].astype(np.int64)
            passes = range(starts[0] // len(order.indexes), starts[-1] // len(order.indexes) + 1)
            numbers = order.in_loop(passes, indexes[sources == source])[0]
            numbers = numbers[(starts[0] <= numbers) & (numbers <= starts[-1])]
            found.append(
                ranges(starts[1:].searchsorted(numbers), starts[:-1].searchsorted(numbers, side="right"))
            )
        return np.unique(np.concatenate(found))

    def _needed(self, source: int, first: int, stop: int) -> Ints:
        """Those of the blocks `first` to `stop` of a source's loop in which a piece starts."""
        order, found, first_passes = self._orders[source], [], self._first_passes[source]
        size = len(order.indexes)
        while first < stop:
            number, begin = divmod(first, size)
            level = bisect.bisect_right(first_passes, number) - 1
            if begin or level + 1 < len(first_passes) or stop - first < size:
                blocks = np.arange(first, first := min(stop, (number + 1) * size))
                indexes = order.indexes_at(order.number_of(blocks // size), blocks % size)
                found.append(blocks[self._idle.are_needed(indexes, level)])
            else:
                # A small view can go round thousands of times in one buffer, so whole passes are taken at
                # once.
                needed = self._idle.needed(order.indexes.start, order.indexes.stop, level)
                found.append(order.in_loop(range(number, stop // size), needed)[0])
                first = stop // size * size
        return np.concatenate(found)

    def _loop_points(self, buffer: int) -> Ints:
        """Where a buffer begins in each source's loop, as three rows: the block, the piece and the token."""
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
    sources, layout, (shares, tokens, slopes) = recipe.sources, recipe.layout, blend
    width = max([max(shares) + 1, *(len(plan.totals) for plan in before)])
    begin = np.zeros((3, width), np.int64)
    for row, name in enumerate(("block", "piece", "token")):
        if before and name in before[-1].arrays:
            begin[row, : len(before[-1].totals)] = before[-1].arrays[name][-1]
    idle: dict[int, Array] = {}
    source_loops = {at: SourceLoop(measured, at, LoopPoint(*begin[:, at].tolist()), idle) for at in shares}
    # Without a budget, the stage ends when the first of its sources reaches the end of a pass.
    left = (source_loops[at].rest_of_pass(source_tokens(before, at)) / share for at, share in shares.items())
    budget = Fraction(tokens or min(left))
    buffers = max(1, int(budget) // mixture_buffer_tokens(sources, layout))
    fine = sorted(shares, key=lambda source: (shares[source], source))[:_FINE_SOURCES]

    block, piece = (np.tile(row, (buffers + 1, 1)) for row in begin[:2])
    token = np.tile(begin[2], (2, 1))
    counts, totals = [], []
    for first in range(0, buffers, _BUFFERS_AT_ONCE):
        ends = np.arange(first, min(first + _BUFFERS_AT_ONCE, buffers)) + 1
        sizes, moves, group_totals = [], [], np.zeros((len(ends), width, 4), np.int64)
        for phase, (source, share) in enumerate(shares.items()):
            quota = int(budget * share)
            targets = quota // buffers * ends + quota % buffers * ends // buffers
            if source in slopes:
                targets -= _behind(budget * slopes[source], ends, buffers)
            whole_blocks = (ends < buffers) & (source not in fine)
            # Each source's targets are shifted by another fraction of a block. Otherwise sources with equal
            # shares would all round up in the same buffers.
            shift = phase * sources.block_tokens // len(shares)
            targets = np.minimum(targets + whole_blocks * shift, quota)
            taken = source_loops[source].take(targets, whole_blocks, quota, bool(ends[-1] == buffers))
            block[ends, source], piece[ends, source], token[1, source] = taken.block, taken.piece, taken.token
            group_totals[:, source] = taken.sizes.totals_between(taken.bounds)
            sizes.append((taken.sizes.size, taken.sizes.first))
            moves.append(taken.bounds)
        totals.append(narrowed(group_totals))
        # The pieces lie source by source. Regroup them buffer by buffer, for the layout to count.
        bounds = np.array(moves) + starts_of([len(size) for size, _ in sizes])[:-1, None]
        chosen = ranges(bounds[:, :-1].T.ravel(), bounds[:, 1:].T.ravel())
        size, side = join_fields(sizes)
        side = side[chosen] if recipe.cutting.second else side
        counts.append(recipe.count_items(size[chosen], side, starts_of(np.diff(bounds).sum(axis=0))))
    marks = {"block": block, "piece": piece} | ({"token": token} if token.any() else {})
    arrays = {name: narrowed(values) for name, values in marks.items()}
    arrays |= idle_arrays(idle) if recipe.skips_blocks else {}
    arrays |= {REORDERS: np.ones(1, np.uint8)} if any(each.reorders for each in source_loops.values()) else {}
    by_buffer = np.concatenate(totals)
    return Plan(np.concatenate(counts), by_buffer.sum(axis=0, dtype=np.int64), arrays), by_buffer


def _behind(rise: Fraction, ends: Ints, buffers: int) -> Ints:
    """How many tokens a source of a ramp is behind an even pace, after so many buffers."""
    return np.array([int(rise * end * (buffers - end) / buffers**2) for end in ends.tolist()])


def begins_a_pass(recipe: Recipe, plan: Plan, before: Sequence[Plan]) -> bool:
    """Whether a source ends one pass and goes on with the next, inside this stage."""
    used = np.zeros(len(plan.totals), np.int64)
    for each in before:
        used[: len(each.totals)] += stored_tokens(each.totals, recipe.cutting)
    for source, taken in enumerate(stored_tokens(plan.totals, recipe.cutting).tolist()):
        levels = recipe.levels(source)
        sizes = [int(level.tokens.sum()) for level in levels]
        if taken > left_in_pass(levels, sizes.__getitem__, int(used[source])):
            return True
    return False
