"""The grid of a batch: where each piece lies, and the tensors that every objective shares."""

from functools import partial

import numpy as np
import torch

from ...shards.arrays import Array, Ints, owner_of
from ...shards.corpus import reader_of
from ..core.batch import Batch, Constant, new_batch
from ..core.kernels import copy, fill, in_place, inlined
from ..core.rows import Rows, own_stretches
from ..core.vectors import VECTOR, count_vector
from .base import Context
from .text_bytes import TextBytes

_NO_CACHE = Constant(0)
_PUBLIC_PIECE = np.dtype(
    [(name, np.int64) for name in ("row", "column", "source", "document", "offset", "length")]
)


class Frame:
    """Lays out the batches of one stream. `lay_out` runs once a batch, so the constructor does all it can.

    Hugging Face models keep packed pieces apart only with restarting positions, no mask and no cache. Padded
    rows get a mask, and positions only on request.
    """

    def __init__(
        self, context: Context, *, positions: bool = False, model_keys: bool = True, first_label: int = 0
    ) -> None:
        """`first_label` is the first column whose labels are terms of the loss."""
        layout = context.layout
        tokenizer = context.sources.tokenizer
        self._count_bytes = TextBytes(reader_of(context.sources.widest).store, tokenizer, first_label)
        self._shape, self._first_documents = layout.shape, context.sources.first_documents
        self._masks, self._numbers = not layout.packed, layout.packed or positions
        self._stops_cache = layout.packed and model_keys
        self._packing = packing = layout.packing
        align = (packing and packing.align) or 1
        self._rules = tokenizer.pad_id, layout.pads_left, align, layout.isolates, context.first_position
        self._first_label, self._seed = first_label, context.seed

    def lay_out(self, rows: Rows) -> tuple[Batch, Ints, Ints]:
        """A batch with no labels yet, its ids, and where each piece starts in the flattened grid."""
        pieces = rows.pieces
        shape = self._shape(pieces["size"])
        ids = np.empty(shape, np.int64)
        mask = np.empty(shape, np.int64) if self._masks else None
        positions = np.empty(shape, np.int64) if self._numbers else None
        cells = np.empty(len(pieces), np.int64)
        _lay_out(pieces, rows.ids, *self._rules, cells, ids, mask, positions)

        find_pieces = partial(_public_pieces, pieces, cells, shape[1], self._first_documents)
        tensor = torch.from_numpy(ids)
        batch = new_batch(tensor, rows.epoch, rows.position, find_pieces, self._count_bytes, self._seed)
        if self._packing:
            vars(batch)["_packed"] = self._packing, cells, pieces, self._first_label
        if mask is not None:
            batch["attention_mask"] = torch.from_numpy(mask)
        if positions is not None:
            batch["position_ids"] = torch.from_numpy(positions)
        if self._stops_cache:
            batch["use_cache"] = _NO_CACHE
        return batch, ids, cells


def _public_pieces(pieces: Array, cells: Ints, width: int, first_documents: Ints) -> Array:
    public = np.empty(len(pieces), _PUBLIC_PIECE)
    repeated, public["offset"], public["length"] = own_stretches(pieces)
    public["row"], public["column"] = np.divmod(cells + repeated, width)
    public["source"] = source = owner_of(first_documents, pieces["document"])
    public["document"] = pieces["document"] - first_documents[source]
    return public


@in_place
def _lay_out(
    pieces: Array,
    tokens: Array,
    pad_id: int,
    left: bool,
    align: int,
    isolates: bool,
    first_position: int,
    cells: Ints,
    ids: Ints,
    mask: Ints | None,
    positions: Ints | None,
) -> None:
    """Fill `cells` with each piece's flat index, and then the grids."""
    _find_cells(pieces, ids.shape[1], left, align, cells)
    _spread(pieces, cells, tokens, pad_id, ids)
    if mask is not None:
        _mark(pieces, cells, mask)
    if positions is not None:
        _number(pieces[: len(pieces) * isolates], cells, first_position, positions)


@inlined
def _find_cells(pieces: Array, width: int, left: bool, align: int, cells: Ints) -> None:
    at = 0
    for i in range(len(pieces)):
        row, size = pieces[i]["row"], pieces[i]["size"]
        cells[i] = (row + 1) * width - size if left else max(at, row * width)
        at = cells[i] + size
        if align > 1:
            at += -at % align


@inlined
def _spread(pieces: Array, cells: Ints, values: Array, padding: int, grid: Ints) -> None:
    flat = grid.reshape(-1)
    done, token = 0, 0
    for i in range(len(pieces)):
        size = pieces[i]["size"]
        fill(flat, done, cells[i], padding)
        copy(values, token, flat, cells[i], size)
        done, token = cells[i] + size, token + size
    fill(flat, done, len(flat), padding)


@inlined
def _mark(pieces: Array, cells: Ints, grid: Ints) -> None:
    flat = grid.reshape(-1)
    fill(flat, 0, len(flat), 0)
    for i in range(len(pieces)):
        fill(flat, cells[i], cells[i] + pieces[i]["size"], 1)
    # Some attention kernels fail on a batch with nothing to attend to.
    if len(pieces) == 0:
        flat[0] = 1


@inlined
def _number(pieces: Array, cells: Ints, first: int, grid: Ints) -> None:
    """Positions that restart at each row, piece and stretch of padding."""
    flat, width = grid.reshape(-1), grid.shape[1]
    at, i = 0, 0
    while at < len(flat):
        if i < len(pieces) and cells[i] == at:
            stop = at + pieces[i]["size"]
            i += 1
        else:
            stop = (at // width + 1) * width
            if i < len(pieces):
                stop = min(stop, cells[i])
        done = at
        while done < stop and done + VECTOR <= len(flat):
            count_vector(flat, done, first + done - at)
            done += VECTOR
        for cell in range(done, min(stop, done + VECTOR - 1)):
            flat[np.uint64(cell)] = first + cell - at
        at = stop
