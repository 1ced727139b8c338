"""`TokenClassification`: a tag for each word."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from ...shards.format.columns import TAG
from ...shards.format.labels import tag_key
from ...shards.format.manifest import Column
from ..core.batch import Batch
from ..core.kernels import ranges
from ..core.rows import Rows
from .base import IGNORE, Collate, Context, Finding, Objective
from .classes import Numbering, head_misfits, no_bytes, no_labels, shared_labels
from .frame import Frame
from .zero_loss import ZeroLossLabels


@dataclass(frozen=True, kw_only=True)
class TokenClassification(Objective):
    """For a corpus built with `--kind tag`, and its default. It works with `Bucket`, `Pad` and `Pack`.

    `labels` has each word's index in `corpus.label_names` on the word's first token, and -100 elsewhere. A
    record that is too long is split, and each word is labelled in one of its pieces.

    Args:
        first_position: The position of each piece's first token. The default is the tokenizer's.
        flash_keys: Add the document boundaries that flash attention needs with `Pack`.
        flash_pad_to: Round the number of sequences in the flash keys up to a multiple of this.

    Raises:
        UsageError: An argument has a wrong value.

    Example:
        >>> from tokenfeed.stream import Pad, TokenClassification, TokenStream
        >>> from tokenfeed.tools import build
        >>> record = {"text": ["Visit", "Timbuktu"], "label": ["O", "B-LOC"]}
        >>> corpus = build([record], "places/", tokenizer="openai-community/gpt2", kind="tag")
        >>> batch = TokenStream(corpus, Pad(8, batch_size=1), objective=TokenClassification()).batch_at(0)
        >>> batch["labels"][0, :3].tolist()
        [1, 0, -100]
    """

    wraps: ClassVar[bool] = True
    default_for: ClassVar[str | None] = "tag"

    def columns(self, context: Context) -> tuple[Column, ...]:
        return (TAG,)

    def lacks_labels(self, context: Context) -> str | None:
        return no_labels(context)

    def misfits(self, head: str, config: Any, context: Context) -> Iterator[Finding]:
        return head_misfits("ForTokenClassification", head, config, shared_labels(context, "tag"))

    def collator(self, context: Context) -> Collate:
        context.require_kind("tag", "tagged words")
        keys = list(map(tag_key, shared_labels(context, "tag").names))
        number = None if no_labels(context) else Numbering(keys, 0, TAG.dtype)
        frame = Frame(context, positions=context.layout.pads_left or self.first_position is not None)
        return partial(_collate, frame, number, context.sources.tokenizer.token_types)


def _collate(frame: Frame, number: Numbering | None, token_types: bool, rows: Rows) -> Batch:
    batch, ids, cells = frame.lay_out(rows)
    vars(batch)["_count_bytes"] = no_bytes
    if token_types:
        batch["token_type_ids"] = torch.from_numpy(np.zeros_like(ids))
    if number:
        labels = np.full_like(ids, IGNORE)
        labels.ravel()[ranges(cells, cells + rows.pieces["size"])] = number(rows.token_columns[TAG.name])
        # The words that a piece repeats are labelled in the piece before it.
        labels.ravel()[ranges(cells, cells + rows.pieces["repeated"])] = IGNORE
        batch["labels"], batch.num_labels = torch.from_numpy(labels), int(np.count_nonzero(labels != IGNORE))
        if not batch.num_labels:
            batch["labels"] = batch["labels"].as_subclass(ZeroLossLabels)
    return batch
