"""Where each piece of a buffer goes. Lengths alone decide it, from its blocks or from the index."""

from typing import NamedTuple

import numpy as np

from ...shards import DataError
from ...shards.arrays import Array, Ints, owner_of, starts_of
from ..core.cutting import Cutting, Segments, cut_pieces
from ..core.kernels import kernel, ranges
from ..core.rows import AT_END, NO_TARGET, PIECE
from ..layouts.shuffler import Shuffler
from .plan import Selection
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


def arrange_buffer(order: Order, turn: int, selection: Selection, segments: Segments) -> Placed:
    """`segments` are those of `selection.distinct`."""
    recipe, items = order.stage.recipe, order.items(turn)
    pieces = cut_pieces(segments, recipe.cutting)
    segment, start, size, sources = pieces.segment, pieces.start, pieces.size, None
    if selection.first is not None and selection.stop is not None:
        blocks = selection.distinct.searchsorted(selection.blocks)
        firsts = pieces.starts[blocks]
        stops = np.minimum(firsts + selection.stop, pieces.starts[blocks + 1])
        firsts = np.minimum(firsts + selection.first, stops)
        chosen = ranges(firsts, stops)
        segment, start, size = segment[chosen], start[chosen], size[chosen]
        if selection.skip is not None and selection.end is not None:
            bounds, used = starts_of(stops - firsts), stops > firsts
            heads, tails = bounds[:-1][used], bounds[1:][used] - 1
            size[tails] = np.minimum(size[tails], selection.end[used])
            start[heads] += selection.skip[used]
            size[heads] -= selection.skip[used]
        sources = owner_of(recipe.sources.first_documents, segments.document[segment])

    shuffler = Shuffler(order.key(turn), sources)
    arranged = recipe.layout.arrange(size, items.start, shuffler) if len(size) else None
    if arranged is None or arranged.items != len(items):
        raise DataError(
            f"The blocks of {recipe.sources.corpora[0].url} do not hold what the plan says. Run `tokenfeed "
            "verify`, and delete any stored plans."
        )
    return Placed(
        segment[arranged.piece],
        start[arranged.piece] + (0 if arranged.skip is None else arranged.skip),
        size[arranged.piece] if arranged.size is None else arranged.size,
        arranged.batch,
        arranged.row,
    )


def describe_pieces(placed: Placed, chosen: Ints, segments: Segments, cutting: Cutting) -> Array:
    """The `PIECE` records of the chosen pieces."""
    pieces = np.empty(len(chosen), PIECE)
    documents = segments.document, segments.length, segments.prefix, segments.suffix
    _describe(
        pieces, chosen, (placed.segment, placed.start, placed.size, placed.row), documents, cutting.wrap
    )
    return pieces


@kernel
def _describe(
    pieces: Array, chosen: Ints, placed: tuple[Ints, ...], documents: tuple[Ints, ...], wrap: bool
) -> None:
    segment, start, size, row = placed
    document, length, prefix, suffix = documents
    for number in range(len(pieces)):
        piece, i = pieces[number], chosen[number]
        own = segment[i]
        piece["document"], piece["start"] = document[own], start[i]
        piece["row"], piece["size"] = row[i], size[i]
        piece["prefix"], piece["suffix"] = (prefix[own], suffix[own]) if wrap else (0, 0)
        piece["following"] = NO_TARGET if start[i] + size[i] - piece["prefix"] < length[own] else AT_END
