"""`CausalLM`: predict each token from those before it."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints
from ...shards.format.manifest import LOSS_MASK, Column
from ...shards.format.records import holds_prompts
from ..core.batch import Batch
from ..core.kernels import copy, fill, in_place
from ..core.rows import Rows
from .base import IGNORE, NO_MASK, Collate, Context, Finding, Objective
from .frame import Frame


@dataclass(frozen=True, kw_only=True)
class CausalLM(Objective):
    """Next-token labels. Padding, a piece's first token, overlap and whatever a loss mask hides get -100.

    `labels` are unshifted, as Hugging Face models take them.

    Args:
        shift: Give `targets` in place of `labels`, already shifted, for a nanoGPT-style model. Each cell has
            the token that it predicts, also where a document is cut. These batches have no `use_cache`, so
            a Hugging Face model needs `config.use_cache = False` to keep packed documents apart.
        flash_keys: Add the document boundaries that flash attention needs with `Pack` and `Concat`. The keys
            are `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`.
        flash_pad_to: Round the number of sequences in the flash keys up to a multiple of this. Their sizes
            then stay the same, for `torch.compile`.
        first_position: The position of each piece's first token. The default is the tokenizer's.

    Raises:
        UsageError: An argument has a wrong value.

    Examples:
        >>> from tokenfeed.stream import CausalLM, Pack, TokenStream
        >>> stream = TokenStream("corpus/", Pack(64, batch_size=2), objective=CausalLM(shift=True))
        >>> sorted(stream.batch_at(0))
        ['input_ids', 'position_ids', 'targets']
    """

    wraps: ClassVar[bool] = False
    causal: ClassVar[bool] = True
    shift: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_flag("shift")

    @property
    def lookahead(self) -> bool:
        return self.shift

    def columns(self, context: Context) -> tuple[Column, ...]:
        return context.loss_mask()

    def check_model(self, head: str, config: Any, context: Context) -> Iterator[Finding]:
        if config.is_encoder_decoder:
            yield Finding(
                True,
                f"{config.model_type} has an encoder and a decoder. Its encoder sees the tokens that "
                "CausalLM labels, a completion included, so the decoder learns to copy. Train a decoder-only "
                "model on these batches.",
            )
        elif head.endswith("ForMaskedLM"):
            yield Finding(
                True, f"{head} sees the tokens that CausalLM labels, and learns to copy. Use MaskedLM()."
            )
        if all(holds_prompts(context.sources.readers[source].manifest) for source in context.used):
            yield Finding(
                True,
                "The corpus holds prompts, which have no labels. To generate, pass "
                f"{option('objective', None)}. To train, build it from whole conversations, without "
                f"{option('add_generation_prompt', True)}.",
            )

    def collator(self, context: Context) -> Collate:
        layout = context.layout
        if layout.width == 1 and not self.shift:
            raise UsageError("A row of one token has nothing to predict. Make the rows longer.")
        # A model numbers a row from its first cell, so left padding would shift the tokens' positions.
        positions = layout.pads_left or self.first_position is not None
        unshifted = not self.shift
        frame = Frame(context, positions=positions, model_keys=unshifted, first_label=int(unshifted))
        rules = layout.isolates, self.shift
        return partial(self._collate, frame, rules)

    def _collate(self, frame: Frame, rules: tuple[bool, bool], rows: Rows) -> Batch:
        batch, ids, cells = frame.lay_out(rows)
        labels, mask = np.empty(ids.shape, np.int64), rows.token_columns.get(LOSS_MASK.name, NO_MASK)
        batch.num_labels = _label(rows.pieces, cells, rows.ids, mask, *rules, labels)
        batch["targets" if self.shift else "labels"] = torch.from_numpy(labels)
        if len(mask) and not (labels[: rows.row_count] != IGNORE).any(axis=1).all():
            warnings.warn(
                "Some rows have nothing to learn: their labelled tokens were cut into another row, or cut "
                "off. Longer rows would keep prompts with their replies. batch.num_labels counts what is "
                "left.",
                stacklevel=1,
            )
        return batch


@in_place
def _label(
    pieces: Array, cells: Ints, ids: Array, mask: Array, isolates: bool, shift: bool, grid: Ints
) -> int:
    """Fill `grid` with labels, and return how many there are. `cells` has each piece's flat index in it."""
    flat, width = grid.reshape(-1), grid.shape[1]
    done, token, count = 0, 0, 0
    for i in range(len(pieces)):
        cell, size = cells[i], pieces[i]["size"]
        # The piece's tokens from `first` on are labels. Those of the overlap were labels in the document's
        # previous piece, and with `shift` so was the token after them.
        first = max(int(isolates or shift), pieces[i]["repeated"] + shift)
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
            # The model's own shift drops the label in a row's first cell.
            count -= 1
        done, token = cell + size, token + size
    fill(flat, done, len(flat), IGNORE)
    return count
