"""What a stage has delivered before a position. It reads indexes, and no token.

At any position, each lane has delivered its first few batches. So nearly every buffer is either finished or
untouched, and the plan says what it held. About two buffers in each lane are open, which means partly
delivered. The layout is run on those alone, to see which of their pieces have come.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....shards.arrays import Array, Ints, owner_of, starts_of
from ....shards.lazy import cached_property
from ...core.cutting import Pieces, Segments, owned_offsets
from ..arranging import cut_selection, place_pieces
from ..shuffle import PieceSizes
from ..stage import Order
from .coverage import Coverage
from .seen import Runs, end_keys, token_keys


class _Delivered(NamedTuple):
    """The delivered pieces of an open buffer, each with its document and that document's length."""

    document: Ints
    length: Ints
    #: The offsets in the document of the piece's new tokens, without those that it repeats from another
    #: piece.
    begin: Ints
    end: Ints
    sizes: PieceSizes


class Progress:
    """What the positions before `position` of one stage have delivered, in one epoch's order."""

    def __init__(self, order: Order, position: int) -> None:
        self._order, self._stage = order, order.stage
        stage = order.stage
        spans = [track.batches for track in stage.lanes.tracks(range(min(position, stage.lanes.full)))]
        spans += [range(0), range(stage.lanes.full, max(position, stage.lanes.full))]
        #: The stretches of batches, in buffer order, that have been delivered.
        self._firsts, self._stops = np.array(sorted((each.start, each.stop) for each in spans)).T
        firsts, sizes = np.array([self._firsts, self._stops - self._firsts]) * stage.recipe.layout.batch_items
        span = owner_of(firsts, order.starts)
        items = np.diff(starts_of(sizes)[span] + np.minimum(order.starts - firsts[span], sizes[span]))
        #: For each buffer, the items that have come.
        self._items = np.empty_like(items)
        self._items[order.buffers] = items

    def totals(self) -> Ints:
        """(sources, 4) the delivered tokens, pieces, documents cut, and tokens repeated or truncated."""
        plan, sources = self._stage.plan, self._stage.recipe.sources
        finished = self._items == plan.counts
        if finished.all() or not self._items.any():
            return plan.totals if finished.all() else np.zeros_like(plan.totals)
        totals: Ints = self._stage.buffer_totals()[finished].sum(axis=0, dtype=np.int64)
        for delivered in self._open(~finished):
            owner = owner_of(sources.first_documents, delivered.document)
            for source in np.unique(owner).tolist():
                of_source = owner == source
                totals[source] += PieceSizes(*(values[of_source] for values in delivered.sizes)).totals()
        return totals

    def times(self, source: int) -> Iterator[tuple[int, Runs]]:
        """Yield shards of a source, each with how often its tokens have come.

        A shard can be yielded more than once. Its counts then add up.
        """
        stage, sources = self._stage, self._stage.recipe.sources
        if source >= len(stage.plan.totals) or not stage.plan.totals[source].any():
            return
        shards = range(*sources.shard_starts[source : source + 2])
        for coverage in stage.buffers.coverage(self._whole, source):
            yield from ((shard - shards.start, runs) for shard, runs in self._finished(coverage, shards))
        yield from ((at - shards.start, runs) for at, runs in self._open_runs.items() if at in shards)

    @cached_property
    def _whole(self) -> Array:
        """For each buffer, whether it is finished and took only whole pieces. Those need no arranging."""
        whole: Array = (self._items == self._stage.plan.counts) & self._stage.buffers.whole_pieces()
        return whole

    @cached_property
    def _open_runs(self) -> dict[int, Runs]:
        """What has come of the buffers that are not `_whole`, by the shard's number through all sources."""
        starts, keys = self._stage.recipe.sources.document_starts, [np.zeros((3, 0), np.int64)]
        for document, length, begin, end, _ in self._open(~self._whole):
            shard = owner_of(starts, document)
            numbers = document - starts[shard]
            keys.append(np.array([shard, token_keys(numbers, begin), end_keys(numbers, end, length)]))
        found = np.concatenate(keys, axis=1)
        found = found[:, found[0].argsort()]
        groups = np.split(found, np.flatnonzero(np.diff(found[0])) + 1, axis=1)
        return {int(shard[0]): Runs.covering(begins, ends) for shard, begins, ends in groups if len(shard)}

    def _open(self, unfinished: Array) -> Iterator[_Delivered]:
        order, recipe = self._order, self._stage.recipe
        for ordinal in order.ordinals_of(np.flatnonzero(unfinished & (self._items > 0))).tolist():
            selection = order.select(ordinal)
            segments = recipe.sources.segments_in(selection.distinct)
            pieces = cut_selection(recipe, selection, segments)
            placed, numbers = place_pieces(order, ordinal, selection, segments, pieces)
            come = placed.batch < self._stops[owner_of(self._firsts, placed.batch)]
            segment, start, size, numbers = (values[come] for values in (*placed[:3], numbers))
            if recipe.fuses:
                begin, end = start, start + size
            else:
                begin, end = owned_offsets(pieces, numbers, segments, recipe.cutting)
            sizes = PieceSizes(size, pieces.extra[numbers], pieces.cut[numbers], 0 * size)
            yield _Delivered(segments.document[segment], segments.length[segment], begin, end, sizes)

    def _finished(self, coverage: Coverage, wanted: range) -> Iterator[tuple[int, Runs]]:
        """Turn a region's counts for blocks into counts for tokens, for those of its shards in `wanted`."""
        level, blocks, times, changes = coverage
        recipe, sources = self._stage.recipe, self._stage.recipe.sources
        shards = np.unique(owner_of(sources.block_starts, np.append(blocks[times > 0], changes[0])))
        to_cut = {}
        for shard in filter(wanted.__contains__, shards.tolist()):
            first, stop = sources.block_starts[shard : shard + 2]
            shard_times = times[slice(*blocks.searchsorted([first, stop]))]
            shard_changes = changes[:, (first <= changes[0]) & (changes[0] < stop)]
            if shard_times.min() == shard_times.max() and not shard_changes.size and not recipe.filters:
                yield shard, Runs.constant(shard_times[0])
            else:
                to_cut[shard] = shard_times, shard_changes - [[first], [0], [0]]
        # Where only whole blocks count, their first pieces are enough. Those start in the first two segments.
        most = None if recipe.filters or changes.size else 2
        for shard, segments in zip(to_cut, sources.segments_of(list(to_cut), most), strict=True):
            pieces = recipe.cut(segments, level)
            if len(pieces.size):
                yield shard, self._shard_runs(shard, level, segments, pieces, *to_cut[shard])

    def _shard_runs(
        self, shard: int, level: int, segments: Segments, pieces: Pieces, times: Ints, changes: Ints
    ) -> Runs:
        recipe, (block, piece, step) = self._stage.recipe, changes
        first_document, stop_document = recipe.sources.document_starts[shard : shard + 2]
        # The count changes only at a block's first piece, or where a buffer ends inside a block.
        numbers = np.concatenate([pieces.starts[:-1], pieces.starts[block] + piece, pieces.starts[block + 1]])
        steps = np.concatenate([np.diff(times, prepend=0), step, -step])
        order = numbers.argsort()[: np.count_nonzero(numbers < len(pieces.size))]
        begins = owned_offsets(pieces, numbers[order], segments, recipe.cutting)[0]
        documents = segments.document[pieces.segment[numbers[order]]] - first_document
        runs = Runs.of(token_keys(documents, begins), steps[order].cumsum())
        # A count so far also covers the tokens between its pieces, which were not delivered. Those are the
        # documents outside a view, and the tokens that came before a fork. Set their counts to 0.
        if any(recipe.sources.choices):
            has_pieces = np.zeros(stop_document - first_document, bool)
            has_pieces[segments.document - first_document] = True
            runs = runs.combine(Runs.by_document(has_pieces), np.multiply)
        if recipe.remains:
            runs = runs.combine(Runs.covering(*recipe.remains.taken(shard, level)), np.multiply)
        return runs
