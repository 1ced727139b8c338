"""The grid of a batch: where each piece lies, and the tensors that every objective shares."""

import numpy as np
import torch

from ...shards.arrays import Array, Ints
from ...shards.corpus import reader_of
from ..core.batch import Batch, Constant, new_batch
from ..core.facts import BatchFacts, StreamFacts
from ..core.kernels import copy, fill, in_place, inlined
from ..core.rows import Rows
from ..core.vectors import VECTOR, count_vector
from .base import Context
from .vocabulary import TextBytes

_NO_CACHE = Constant(0)


class Frame:
    """Lays out the batches of one stream. `lay_out` runs once a batch, so the constructor does all it can.

    Hugging Face models keep packed pieces apart only with restarting positions, no mask and no cache. Padded
    rows get a mask, and positions only on request.
    """

    def __init__(
        self,
        context: Context,
        *,
        positions: bool = False,
        model_keys: bool = True,
        first_label: int = 0,
        text_labels: bool = True,
    ) -> None:
        """Prepare for the batches of one stream.

        Args:
            context: The stream.
            positions: Whether padded rows get `position_ids`. Packed rows always do.
            model_keys: Whether packed batches get `use_cache`, which only Hugging Face models take.
            first_label: The first column whose labels count in the loss.
            text_labels: Whether the labels are tokens, whose bytes `batch.num_bytes` counts.
        """
        layout, sources, tokenizer = context.layout, context.sources, context.sources.tokenizer
        count_bytes = TextBytes(reader_of(sources.widest).store, tokenizer) if text_labels else None
        packing = layout.packing
        self._facts = StreamFacts(
            context.seed, sources.numbers, packing, first_label, count_bytes, context.causal
        )
        self._shape = layout.shape
        self._has_mask, self._has_positions = not layout.packed, layout.packed or positions
        self._stops_cache = layout.packed and model_keys
        align = (packing and packing.align) or 1
        self._rules = tokenizer.pad_id, layout.pads_left, align, layout.isolates, context.first_position

    def lay_out(self, rows: Rows) -> tuple[Batch, Ints, Ints]:
        """A batch with no labels yet, its ids, and where each piece starts in the flattened grid."""
        pieces = rows.pieces
        shape = self._shape(pieces["size"])
        ids = np.empty(shape, np.int64)
        mask = np.empty(shape, np.int64) if self._has_mask else None
        positions = np.empty(shape, np.int64) if self._has_positions else None
        cells = np.empty(len(pieces), np.int64)
        _lay_out(pieces, rows.ids, *self._rules, cells, ids, mask, positions)

        facts = BatchFacts(self._facts, shape, pieces, cells)
        batch = new_batch(torch.from_numpy(ids), rows.epoch, rows.position, facts)
        if mask is not None:
            batch["attention_mask"] = torch.from_numpy(mask)
        if positions is not None:
            batch["position_ids"] = torch.from_numpy(positions)
        if self._stops_cache:
            batch["use_cache"] = _NO_CACHE
        return batch, ids, cells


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
    _fill_ids(pieces, cells, tokens, pad_id, ids)
    if mask is not None:
        _fill_mask(pieces, cells, mask)
    if positions is not None:
        _fill_positions(pieces[: len(pieces) * isolates], cells, first_position, positions)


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
def _fill_ids(pieces: Array, cells: Ints, values: Array, padding: int, grid: Ints) -> None:
    flat = grid.reshape(-1)
    done, token = 0, 0
    for i in range(len(pieces)):
        size = pieces[i]["size"]
        fill(flat, done, cells[i], padding)
        copy(values, token, flat, cells[i], size)
        done, token = cells[i] + size, token + size
    fill(flat, done, len(flat), padding)


@inlined
def _fill_mask(pieces: Array, cells: Ints, grid: Ints) -> None:
    flat = grid.reshape(-1)
    fill(flat, 0, len(flat), 0)
    for i in range(len(pieces)):
        fill(flat, cells[i], cells[i] + pieces[i]["size"], 1)
    # Some attention kernels fail on a batch with nothing to attend to.
    if len(pieces) == 0:
        flat[0] = 1


@inlined
def _fill_positions(pieces: Array, cells: Ints, first: int, grid: Ints) -> None:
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
