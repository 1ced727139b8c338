"""`CausalLM`: predict each token from those before it."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints
from ...shards.manifest import LOSS_MASK, Column
from ..core.batch import Batch, Constant
from ..core.kernels import copy, fill, kernel
from ..core.rows import Rows
from .base import IGNORE, Context, Objective, Widen
from .frame import Frame

_NO_MASK = np.zeros(0, np.uint8)


@dataclass(frozen=True, kw_only=True)
class CausalLM(Objective):
    """Next-token labels. Padding, a piece's first token, overlap and whatever a loss mask hides get -100.

    `labels` are unshifted, as Hugging Face models take them. `shift=True` gives `targets` in their place: for
    each cell the token that it predicts, also across a cut.

    `flash_keys=True` adds flash attention's `cu_seq_lens_q` and the rest. Their sizes vary, unless
    `flash_pad_to` rounds the number of sequences up to a multiple of it, for `torch.compile`.
    """

    wraps: ClassVar[bool] = False
    shift: bool = False
    flash_keys: bool = False
    flash_pad_to: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_flag("shift")
        self._check_flag("flash_keys")
        self._check_number("flash_pad_to", optional=True)
        if self.flash_pad_to and not self.flash_keys:
            keys = option("flash_keys", True)
            raise UsageError(f"{option('flash_pad_to')} pads flash attention's keys, so it needs {keys}.")

    @property
    def lookahead(self) -> bool:
        return self.shift

    def columns(self, context: Context) -> tuple[Column, ...]:
        return (LOSS_MASK,) if any(context.stores(LOSS_MASK)) else ()

    def bind(self, context: Context) -> Widen:
        layout = context.layout
        if self.flash_keys and not layout.packed:
            raise UsageError(
                "flash_keys needs Pack or Concat. With Bucket and Pad, models use the attention mask."
            )
        if layout.width == 1 and not self.shift:
            raise UsageError("A row of one token has nothing to predict. Make the rows longer.")
        # Left padding moves a piece's tokens, and a model's own numbering would move with them.
        positions = layout.pads_left or self.first_position is not None
        frame = Frame(context, positions=positions, model_keys=not self.shift)
        rules = layout.cutting(False).overlap, layout.isolates, self.shift
        return partial(self._widen, frame, rules, context.first_position)

    def _widen(self, frame: Frame, rules: tuple[int, bool, bool], first_position: int, rows: Rows) -> Batch:
        batch, ids, cells = frame.lay_out(rows)
        labels, mask = np.empty(ids.shape, np.int64), rows.token_columns.get(LOSS_MASK.name, _NO_MASK)
        batch.num_labels = count = _label(rows.pieces, cells, rows.ids, mask, *rules, labels)
        batch["targets" if self.shift else "labels"] = torch.from_numpy(labels)
        if not count and not self.shift:
            # The loss is a sum divided by this, which is otherwise 0 / 0.
            batch["num_items_in_batch"] = Constant(1)
        if len(mask) and not (labels[: rows.row_count] != IGNORE).any(axis=1).all():
            warnings.warn(
                "Some rows have nothing to learn: their labelled tokens were cut into another row, or cut "
                "off. Longer rows would keep prompts with their replies. batch.num_labels counts what is "
                "left.",
                stacklevel=1,
            )
        if self.flash_keys:
            batch.update(self._flash_keys(batch["position_ids"].numpy(), first_position))
        return batch

    def _flash_keys(self, positions: Ints, first: int) -> dict[str, Any]:
        starts = np.flatnonzero(positions == first)
        # Sequences of no tokens make up the fixed number.
        bounds = np.full(len(starts) + -len(starts) % (self.flash_pad_to or 1) + 1, positions.size, np.int32)
        bounds[: len(starts)] = starts
        longest = Constant(positions.shape[1] if self.flash_pad_to else np.diff(bounds).max())
        return {
            "cu_seq_lens_q": torch.from_numpy(bounds),
            "cu_seq_lens_k": torch.from_numpy(bounds.copy()),
            "max_length_q": longest,
            "max_length_k": longest,
        }


@kernel
def _label(
    pieces: Array, cells: Ints, ids: Array, mask: Array, overlap: int, isolates: bool, shift: bool, grid: Ints
) -> int:
    """Fill `grid`, and count the terms of the loss."""
    flat, width = grid.reshape(-1), grid.shape[1]
    done, token, count = 0, 0, 0
    for i in range(len(pieces)):
        cell, size = cells[i], pieces[i]["size"]
        # The piece's tokens from `first` on are labels. The piece before has had the overlap, and
        # with `shift` one token more.
        first = max(int(isolates or shift), overlap + shift if pieces[i]["start"] else 0)
        to = cell + first - shift
        fill(flat, done, to, IGNORE)
        copy(ids, token + first, flat, to, size - first)
        count += size - first
        if len(mask):
            for k in range(size - first):
                if mask[token + first + k] == 0:
                    flat[to + k] = IGNORE
                    count -= 1
        if shift:
            following = pieces[i]["following"]
            flat[cell + size - 1] = following if following >= 0 else IGNORE
            count += following >= 0
        elif not first and cell % width == 0 and flat[cell] != IGNORE:
            # No cell predicts the first of a row.
            count -= 1
        done, token = cell + size, token + size
    flat[done:] = IGNORE
    return count
