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
#: A limit that is past every piece and token of a block.
_ALL = 1 << 62


def shuffle_sources(sources: Sources, seed: int | None) -> BlockShuffle:
    """The block shuffle of a mixture, in which each source is shuffled by itself."""
    groups = [sources.used_shards(source) for source in range(len(sources.corpora))]
    return BlockShuffle(sources, groups, seed, _REGION_SHARDS, _REGION_DOCUMENTS)


def mixture_buffer_tokens(sources: Sources, layout: Layout) -> int:
    return _BUFFER_SCALE * buffer_tokens(sources, layout)


class MixtureBuffers:
    """The buffers of a stage of a mixture.

    The plan's arrays `block` and `piece`, of shape (buffers + 1, sources), say where each buffer begins in
    each source's loop. A stage of `Concat` can begin or end inside a piece. The plan then also has `token`,
    of shape (2, sources), which says how far into those two pieces.
    """

    def __init__(self, recipe: Recipe, shuffle: BlockShuffle, plan: Plan) -> None:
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
        indexes = first_index[source] + numbers % np.diff(first_index)[source]
        begins, ends = numbers == block[owner], numbers == end_block[owner]
        limits = [piece[owner] * begins, np.where(ends, end_piece[owner], _ALL)]
        if "token" in self._arrays:
            limits += [token[owner] * begins, np.where(ends & (end_token[owner] > 0), end_token[owner], _ALL)]
        level = None
        for each in used.tolist():
            if len(self._first_passes[each]) > 1:
                level, of_source = np.zeros_like(indexes) if level is None else level, source == each
                passes = numbers[of_source] // np.diff(first_index)[each]
                level[of_source] = owner_of(np.array(self._first_passes[each]), passes)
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
        indexes = range(*self._shuffle.group_starts[source : source + 2])
        return cover(
            self._shuffle, indexes, self._first_passes[source], np.array([block, piece, steps], np.int64)
        )

    def holding(self, blocks: Ints) -> Ints:
        first_index, marks = self._shuffle.group_starts, self._arrays["block"]
        found = [np.zeros(0, np.int64)]
        indexes = self._shuffle.shuffled_indexes_of(blocks)
        for index, source in zip(indexes.tolist(), owner_of(first_index, indexes).tolist(), strict=True):
            if source < marks.shape[1]:
                buffer_starts, pass_blocks = (
                    marks[:, source].astype(np.int64),
                    first_index[source + 1] - first_index[source],
                )
                numbers = np.arange(
                    buffer_starts[0] + (index - first_index[source] - buffer_starts[0]) % pass_blocks,
                    buffer_starts[-1] + 1,
                    pass_blocks,
                )
                firsts, stops = (
                    buffer_starts[1:].searchsorted(numbers),
                    buffer_starts[:-1].searchsorted(numbers, side="right"),
                )
                found.append(ranges(firsts, stops))
        return np.unique(np.concatenate(found))

    def _needed(self, source: int, first: int, stop: int) -> Ints:
        """Those of the blocks `first` to `stop` of a source's loop in which a piece starts."""
        first_index, stop_index = self._shuffle.group_starts[source : source + 2].tolist()
        pass_blocks, found, first_passes = stop_index - first_index, [], self._first_passes[source]
        while first < stop:
            number, begin = divmod(first, pass_blocks)
            level = bisect.bisect_right(first_passes, number) - 1
            end = min(stop - number * pass_blocks, pass_blocks)
            indexes = self._idle.needed(first_index + begin, first_index + end, level)
            # A small view can go round thousands of times in one buffer, so equal passes are taken at once.
            alone = begin or level + 1 < len(first_passes)
            passes = np.arange(number, number + 1 if alone else max(number + 1, stop // pass_blocks))
            found.append((indexes - first_index + pass_blocks * passes[:, None]).ravel())
            first = (int(passes[-1]) + 1) * pass_blocks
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
    sources, layout, (shares, tokens) = recipe.sources, recipe.layout, blend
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
    by_buffer = np.concatenate(totals)
    return Plan(np.concatenate(counts), by_buffer.sum(axis=0, dtype=np.int64), arrays), by_buffer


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
