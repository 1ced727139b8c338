"""Context parallelism: which cells of a packed batch each member of a group takes.

A sequence here is what attends to itself: a piece, or a whole row where documents see each other. Its padded
length reaches to the next sequence, so the padded sequences of a row fill it.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints, owner_of, starts_of
from .kernels import ranges
from .settings import whole_number

ContextOrder = Literal["zigzag", "contiguous"]


class Packing(NamedTuple):
    """What all batches of a packed layout have in common."""

    shape: tuple[int, int]
    #: Each piece starts at a multiple of this. None for a layout that cannot align its pieces.
    align: int | None
    isolates: bool

    def check_group(self, size: int, order: str) -> None:
        """Raise unless a group of `size` members can split every such batch."""
        size, width = whole_number("A context group's size", size), self.shape[1]
        if order not in ("zigzag", "contiguous"):
            raise UsageError(f'order must be "zigzag" or "contiguous", not {order!r}.')
        zigzag = order == "zigzag" and size > 1
        chunks = 2 * size if zigzag else size
        finding = f"A context group of {size:,} cuts each {{}} into {chunks:,} equal chunks"
        if zigzag and self.isolates and (self.align or 1) % chunks:
            if self.align is None:
                raise UsageError(
                    f"{finding.format('piece')}, and Concat's pieces have any length. Use Pack with "
                    f'{option("align", chunks)}, or order="contiguous".'
                )
            longer = f" and {option('seq_len', width + -width % chunks)}" if width % chunks else ""
            raise UsageError(
                f"{finding.format('piece')}, and the pieces start at multiples of {self.align:,}. "
                f"Give Pack {option('align', chunks)}{longer}."
            )
        if width % chunks:
            longer = option("seq_len", width + -width % math.lcm(chunks, self.align or 1))
            raise UsageError(f"{finding.format('row')}, and a row has {width:,} tokens. Use {longer}.")


class Split(NamedTuple):
    """One member's part of a batch. Cells are counted over the whole flattened batch."""

    #: The running sum of the sequences' tokens, from 0 to the total.
    real: Ints
    #: The cell at which each sequence starts, and then the number of cells.
    padded: Ints
    #: The member's chunks of cells, in rising order.
    firsts: Ints
    stops: Ints
    #: The size of the group.
    members: int


def split_cells(packing: Packing, cells: Ints, sizes: Array, rank: int, size: int, order: str) -> Split:
    """The part that member `rank` takes. `cells` and `sizes` have each piece's first cell and length."""
    packing.check_group(size, order)
    if whole_number("rank", rank, least=0) >= size:
        raise UsageError(f"A context group of {size:,} has the ranks 0 to {size - 1:,}, not {rank:,}.")
    rows = np.arange(packing.shape[0] + 1) * packing.shape[1]
    padded = np.union1d(rows, cells) if packing.isolates else rows
    real = starts_of(sizes)[cells.searchsorted(padded)]
    if order == "zigzag" and size > 1:
        # Late tokens attend to more, so each member gets an early chunk and its mirror image.
        bounds, chunks, taken = padded, 2 * size, [rank, 2 * size - 1 - rank]
    else:
        bounds, chunks, taken = rows, size, [rank]
    lengths = np.diff(bounds)[:, None] // chunks
    firsts = bounds[:-1, None] + lengths * taken
    return Split(real, padded, firsts.ravel(), (firsts + lengths).ravel(), size)


def pieces_within(pieces: Array, split: Split, width: int) -> Array:
    """From the whole batch's `Batch.pieces`, a member's: each part of a piece that lies in one chunk."""
    begins = pieces["row"] * width + pieces["column"]
    ends = begins + pieces["length"]
    low, high = split.stops.searchsorted(begins, side="right"), split.firsts.searchsorted(ends)
    chunk = ranges(low, high)
    piece = owner_of(starts_of(high - low), np.arange(len(chunk)))
    first, stop = np.maximum(begins[piece], split.firsts[chunk]), np.minimum(ends[piece], split.stops[chunk])
    found: Array = pieces[piece]
    found["offset"] += first - begins[piece]
    found["length"] = stop - first
    cells = starts_of(split.stops - split.firsts)[chunk] + first - split.firsts[chunk]
    found["column"] = cells % (width // split.members)
    return found
