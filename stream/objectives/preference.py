"""`Preference`: a chosen and a rejected reply to each prompt, for DPO and its relatives."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Array
from ...shards.format.manifest import LOSS_MASK, Column
from ..core.batch import Batch, facts_of
from ..core.cutting import Cutting
from ..core.kernels import ranges
from ..core.rows import Rows
from ..layouts import Layout, Pad
from ..layouts.base import PaddedLayout
from .base import IGNORE, Collate, Context, Finding, Objective
from .frame import Frame


@dataclass(frozen=True, kw_only=True)
class Preference(Objective):
    """For a corpus built with `--kind preference`, and its default. Each pair has two rows of one batch.

    The first half of the rows are the chosen ones, and the second half the rejected in the same order.
    `labels` are unshifted, and cover the replies. `batch_size` and `batch.num_labels` count pairs. A side
    longer than `max_len` is refused. With `overflow="drop"` its pair is left out, and counted.

    Args:
        first_position: Add `position_ids` that start here. Rows that are padded on the left have them anyway.
        flash_keys: Of no use here, since rows are never packed. True is refused.
        flash_pad_to: Likewise.

    Raises:
        UsageError: An argument has a wrong value.

    Examples:
        >>> from tokenfeed.stream import Pad, Preference, TokenStream
        >>> from tokenfeed.tools import build
        >>> record = {"prompt": "The sky is", "chosen": " blue", "rejected": " green"}
        >>> corpus = build([record], "skies/", tokenizer="openai-community/gpt2", kind="preference")
        >>> batch = TokenStream(corpus, Pad(5, batch_size=1), objective=Preference()).batch_at(0)
        >>> batch["labels"].tolist()
        [[-100, -100, -100, 4171, 50256], [-100, -100, -100, 4077, 50256]]
    """

    wraps: ClassVar[bool] = True
    causal: ClassVar[bool] = True
    default_for: ClassVar[str | None] = "preference"

    def cutting(self, layout: Layout) -> Cutting:
        if getattr(layout, "overflow", None) == "truncate":
            raise UsageError(
                "Two replies cannot be compared once they are cut off, so Preference cannot truncate. "
                f"Make the rows longer, or leave long pairs out with {option('overflow', 'drop')}."
            )
        return self.whole_records(layout, "rows", layout.width)

    def columns(self, context: Context) -> tuple[Column, ...]:
        return (LOSS_MASK,)

    def check_model(self, head: str, config: Any, context: Context) -> Iterator[Finding]:
        if config.is_encoder_decoder:
            yield Finding(
                True,
                f"{config.model_type} has an encoder and a decoder, and Preference puts a prompt and its "
                "reply in one row. Train a decoder-only model on these batches.",
            )
        elif head.endswith("ForMaskedLM"):
            yield Finding(True, f"{head} sees the replies that it is to score. Use a causal model.")

    def collator(self, context: Context) -> Collate:
        context.require_kind("preference", "preferences")
        layout = context.layout
        assert isinstance(layout, PaddedLayout)
        pairs = layout.full_records(layout.max_len)
        padding = {"padding_side": layout.padding_side, "pad_to_multiple_of": layout.pad_to_multiple_of}
        grid = _BothSides(layout.max_len, batch_size=2 * pairs, **padding)  # type: ignore[arg-type]
        positions = layout.pads_left or self.first_position is not None
        frame = Frame(context._replace(layout=grid), positions=positions)
        return partial(_collate, frame, pairs if layout.one_shape else None)


@dataclass(frozen=True, kw_only=True)
class _BothSides(Pad):
    """The grid of a batch of pairs. Even a filler has two halves."""

    def shape(self, sizes: Array) -> tuple[int, int]:
        rows, width = super().shape(sizes)
        return max(rows, 2), width


def _collate(frame: Frame, fixed_pairs: int | None, rows: Rows) -> Batch:
    chosen, rejected = rows.sides()
    rejected.pieces["row"] += fixed_pairs or len(rows.pieces)
    both = Rows.join([chosen, rejected])
    batch, ids, cells = frame.lay_out(both)
    labels, is_reply = np.full_like(ids, IGNORE), both.token_columns[LOSS_MASK.name] != 0
    labels.ravel()[ranges(cells, cells + both.pieces["size"])[is_reply]] = both.ids[is_reply]
    batch["labels"], batch.num_labels = torch.from_numpy(labels), len(rows.pieces)
    facts_of(batch).inputs = both
    return batch
