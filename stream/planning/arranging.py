"""Gives each piece of a buffer its batch and row.

Only lengths decide that. So a reader that has the buffer's blocks and a report that has only the indexes get
the same result.
"""

from typing import NamedTuple

import numpy as np

from ...shards import DataError
from ...shards.arrays import Array, Ints, join_fields, owner_of, starts_of
from ..core.cutting import Cutting, Pieces, Segments
from ..core.kernels import in_place, kernel, ranges
from ..core.rows import AT_END, NO_TARGET, PIECE
from ..layouts.shuffler import Shuffler
from .plan import Selection
from .recipe import Recipe
from .stage import Order

#: The fractional parts of the golden ratio and of the square root of 2, scaled to 64 bits. Their multiples
#: spread more evenly than random numbers do, so any few consecutive runs get both cheap and dear batches.
_GOLDEN, _SILVER = np.uint64(0x9E3779B97F4A7C15), np.uint64(0x6A09E667F3BCC909)


class Placed(NamedTuple):
    """One value for each piece of a buffer, in the order in which they are yielded."""

    #: The segment that the piece starts in, and where its body starts in the document.
    segment: Ints
    start: Ints
    size: Ints
    #: The batch, numbered through the stage in buffer order, and the row in it.
    batch: Ints
    row: Ints
    #: After a fork, where the undelivered stretch that the piece was cut from begins and ends in its
    #: document. Otherwise these are empty.
    low: Ints
    high: Ints


def arrange_buffer(order: Order, ordinal: int, selection: Selection, segments: Segments) -> Placed:
    """Cut and place the pieces of the buffer at `ordinal`. `segments` are what its blocks hold."""
    pieces = cut_selection(order.stage.recipe, selection, segments)
    return place_pieces(order, ordinal, selection, segments, pieces)[0]


def cut_selection(recipe: Recipe, selection: Selection, segments: Segments) -> Pieces:
    """The pieces that a buffer takes from its blocks."""
    if selection.first is None or selection.stop is None:
        return recipe.cut(segments, 0)
    blocks = selection.distinct.searchsorted(selection.blocks)
    if selection.level is None or not selection.level.any():
        pieces = recipe.cut(segments, 0)
    else:
        # Cut all the blocks once for each level, and join the results as if each level had its own copy of
        # the blocks.
        levels, which = np.unique(selection.level, return_inverse=True)
        by_level = [recipe.cut(segments, level) for level in levels.tolist()]
        starts = starts_of(np.concatenate([np.diff(cut.starts) for cut in by_level]))
        pieces = Pieces(starts, *join_fields(cut[1 : -1 if cut.first is None else None] for cut in by_level))
        blocks += which * len(segments.counts)
    stops = np.minimum(pieces.starts[blocks] + selection.stop, pieces.starts[blocks + 1])
    firsts = np.minimum(pieces.starts[blocks] + selection.first, stops)
    pieces = pieces.take(ranges(firsts, stops))
    if selection.skip is not None and selection.end is not None:
        bounds, used = starts_of(stops - firsts), stops > firsts
        heads, tails = bounds[:-1][used], bounds[1:][used] - 1
        pieces.size[tails] = np.minimum(pieces.size[tails], selection.end[used])
        pieces.start[heads] += selection.skip[used]
        pieces.size[heads] -= selection.skip[used]
    return pieces


def place_pieces(
    order: Order, ordinal: int, selection: Selection, segments: Segments, pieces: Pieces
) -> tuple[Placed, Ints]:
    """Run the layout on a buffer's pieces.

    Returns the placed pieces, and for each its number in `pieces`. A number can come several times, because
    `Concat` cuts a piece again wherever a row ends.
    """
    recipe, items = order.stage.recipe, order.items(ordinal)
    mixed = selection.first is not None
    sources = owner_of(recipe.sources.first_documents, segments.document[pieces.segment]) if mixed else None
    shuffler = Shuffler(order.key(ordinal), sources)
    arranged = recipe.arrange(pieces, items.start, shuffler) if len(pieces.size) else None
    if arranged is None or arranged.items != len(items):
        raise DataError(
            f"The blocks of {recipe.sources.corpora[0].url} do not hold what the plan says. Run `tokenfeed "
            "verify`, and delete any stored plans."
        )
    numbers = arranged.piece
    segment, start, size = taken = np.empty((3, len(numbers)), np.int64)
    _take((pieces.segment, pieces.start, pieces.size), numbers, taken)
    if arranged.skip is not None and arranged.size is not None:
        start, size = start + arranged.skip, arranged.size
    empty = np.zeros(0, np.int64)
    low, high = (empty if ends is None else ends[numbers] for ends in (pieces.low, pieces.high))
    placed = Placed(segment, start, size, arranged.batch, arranged.row, low, high)
    if not recipe.layout.run:
        return placed, numbers
    moved, batch = balance(order, ordinal, placed.batch, attention_costs(recipe, placed, segments))
    placed = Placed(*(each[moved] if len(each) else each for each in placed))
    return placed._replace(batch=batch), numbers[moved]


@in_place
def _take(fields: tuple[Ints, Ints, Ints], numbers: Ints, taken: Ints) -> None:
    for i in range(len(numbers)):
        at = np.uint64(numbers[i])
        taken[0, i], taken[1, i], taken[2, i] = fields[0][at], fields[1][at], fields[2][at]


def attention_costs(recipe: Recipe, placed: Placed, segments: Segments) -> Ints:
    """What attention costs for each piece: the square of its length, as the model sees it."""
    if not recipe.fuses:
        return np.square(placed.size)
    return np.square(fused_sizes(segments.document[placed.segment], *placed[1:5]))


def describe_pieces(placed: Placed, chosen: Ints, segments: Segments, cutting: Cutting) -> Array:
    """The `PIECE` records of the chosen pieces."""
    pieces = np.empty(len(chosen), PIECE)
    documents = segments.document, segments.length, segments.prefix, segments.suffix
    _describe(pieces, chosen, tuple(placed), documents, cutting.wrap, cutting.overlap, cutting.context)
    if cutting.sides:
        pieces["following"] = AT_END
    return pieces


@in_place
def _describe(
    pieces: Array,
    chosen: Ints,
    placed: tuple[Ints, ...],
    documents: tuple[Ints, ...],
    wrap: bool,
    overlap: int,
    context: int,
) -> None:
    segment, start, size, _, row, lows, highs = placed
    document, lengths, prefix, suffix = documents
    for number in range(len(pieces)):
        piece, i = pieces[number], np.uint64(chosen[number])
        at = np.uint64(segment[i])
        # These reads are scattered, so those that are not needed are left out.
        length, head, tail = lengths[at], prefix[at] if wrap else 0, suffix[at] if wrap else 0
        low, high = (lows[i], highs[i]) if len(lows) else (0, length)
        piece["document"], piece["start"] = document[at], start[i]
        piece["row"], piece["size"], piece["prefix"], piece["suffix"] = row[i], size[i], head, tail
        piece["following"] = NO_TARGET if min(start[i] + size[i] - head, high) < length else AT_END
        begin = min(max(low, head), length - tail)
        is_first = start[i] == max(begin - context, head)
        piece["repeated"] = min(low, head) + begin - start[i] if is_first else head + overlap


def whole_batches(order: Order, ordinal: int) -> Ints:
    """The batches that come from this buffer alone. Only those can change places under `balance`."""
    items, size = order.items(ordinal), order.stage.recipe.layout.batch_items
    return np.arange(-(-items.start // size), items.stop // size)


def balanced_order(order: Order, batches: Ints, costs: Array, run: int) -> Ints:
    """For each of a buffer's whole `batches`, the index of the one that takes its place under `balance`.

    The aim is that all batches in a run of `run` positions cost about the same, so that no rank waits for
    another. Each run is given a quantile. A buffer sorts its batches by cost, and hands them to its positions
    in the order of those positions' quantiles. All buffers have about the same spread of costs, so the
    batches of one run match, though no buffer looks at another.
    """
    stage = order.stage
    runs = (stage.first + stage.positions_of(batches)) // run
    # With more lanes than a run has positions, a lane is in only every `period`-th run. Counting those
    # apart keeps its own quantiles even.
    period = 1 if stage.lanes.number % run else stage.lanes.number // run
    quantiles = (runs // period).astype(np.uint64) * _GOLDEN + (runs % period).astype(np.uint64) * _SILVER
    taken = np.empty_like(batches)
    taken[quantiles.argsort(kind="stable")] = costs.argsort(kind="stable")
    return taken


def balance(order: Order, ordinal: int, batch: Ints, costs: Ints) -> tuple[Ints, Ints]:
    """Reorder a buffer's batches by `balanced_order`, given the batch and the cost of each piece.

    Returns the new order of the pieces, and the batch that each of them is then in.
    """
    batches = whole_batches(order, ordinal)
    if not len(batches):
        return np.arange(len(batch)), batch
    bounds = batch.searchsorted(np.append(batches, batches[-1] + 1))
    totals = np.add.reduceat(costs[: bounds[-1]], bounds[:-1])
    taken = balanced_order(order, batches, totals, order.stage.recipe.layout.run)
    firsts, stops = bounds[taken], bounds[taken + 1]
    moved = ranges(np.r_[0, firsts, bounds[-1]], np.r_[bounds[0], stops, len(batch)])
    return moved, np.concatenate([batch[: bounds[0]], batches.repeat(stops - firsts), batch[bounds[-1] :]])


@kernel
def fused_sizes(document: Ints, start: Ints, size: Ints, batch: Ints, row: Ints) -> Ints:
    """The sizes of pieces once `Concat` has joined those that carry on one document in the same row.

    The first piece of such a group gets the tokens of all, and the others get 0.
    """
    fused, first = size.copy(), 0
    for i in range(1, len(size)):
        same_row = batch[i] == batch[i - 1] and row[i] == row[i - 1]
        if same_row and document[i] == document[i - 1] and start[i] == start[i - 1] + size[i - 1]:
            fused[first] += size[i]
            fused[i] = 0
        else:
            first = i
    return fused
