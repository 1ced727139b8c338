"""Where each piece of a buffer goes. Lengths alone decide it, from its blocks or from the index."""

from typing import NamedTuple

import numpy as np

from ...shards import DataError
from ...shards.arrays import Array, Ints, join_fields, owner_of, starts_of
from ..core.cutting import Cutting, Pieces, Segments
from ..core.kernels import in_place, ranges
from ..core.rows import AT_END, NO_TARGET, PIECE
from ..layouts.shuffler import Shuffler
from .balancing import balance, fused_sizes
from .plan import Selection
from .recipe import Recipe
from .stage import Order


class Placed(NamedTuple):
    """One value for each piece of a buffer, in the order in which they are yielded."""

    #: The segment that the piece starts in, and where its body starts in the document.
    segment: Ints
    start: Ints
    size: Ints
    #: The batch, numbered through the stage in buffer order, and the row in it.
    batch: Ints
    row: Ints
    #: After a fork, the offsets of the unseen stretch that the piece was cut from. Empty otherwise.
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
        # Each level's pieces of all the blocks, end to end, as if they were so many more blocks.
        levels, which = np.unique(selection.level, return_inverse=True)
        each = [recipe.cut(segments, level) for level in levels.tolist()]
        starts = starts_of(np.concatenate([np.diff(own.starts) for own in each]))
        pieces = Pieces(starts, *join_fields(own[1 : -1 if own.first is None else None] for own in each))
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
    """Where the layout puts a buffer's pieces, and which of `pieces` each placed one is, or is a cut of."""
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
    return Placed(*(each[moved] if len(each) else each for each in placed))._replace(batch=batch), numbers[
        moved
    ]


@in_place
def _take(fields: tuple[Ints, Ints, Ints], numbers: Ints, taken: Ints) -> None:
    for i in range(len(numbers)):
        at = np.uint64(numbers[i])
        taken[0, i], taken[1, i], taken[2, i] = fields[0][at], fields[1][at], fields[2][at]


def attention_costs(recipe: Recipe, placed: Placed, segments: Segments) -> Ints:
    """The square of each piece's tokens, as a model sees them."""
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
        own = np.uint64(segment[i])
        # These reads are scattered, so those that are not needed are left out.
        length, head, tail = lengths[own], prefix[own] if wrap else 0, suffix[own] if wrap else 0
        low, high = (lows[i], highs[i]) if len(lows) else (0, length)
        piece["document"], piece["start"] = document[own], start[i]
        piece["row"], piece["size"], piece["prefix"], piece["suffix"] = row[i], size[i], head, tail
        piece["following"] = NO_TARGET if min(start[i] + size[i] - head, high) < length else AT_END
        begin = min(max(low, head), length - tail)
        is_first = start[i] == max(begin - context, head)
        piece["repeated"] = min(low, head) + begin - start[i] if is_first else head + overlap
