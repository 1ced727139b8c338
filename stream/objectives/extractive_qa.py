"""`ExtractiveQA`: point at the answer in a window of the context."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Ints
from ...shards.format.columns import ANSWER_START, ANSWER_STOP
from ...shards.format.manifest import Column
from ...shards.format.records import holds_questions
from ..core.batch import Batch, facts_of
from ..core.rows import AT_END, Rows
from ..layouts.base import PaddedLayout
from .base import Collate, Context, Objective
from .frame import Frame


@dataclass(frozen=True, kw_only=True)
class ExtractiveQA(Objective):
    """For a corpus built with `--kind qa`. A row is the whole question and one window of the context.

    `start_positions` and `end_positions` are the columns of the answer's first and last token. Both are 0
    where the window does not hold the whole answer, or there is none. `token_type_ids` come with tokenizers
    whose models take them.

    Args:
        first_position: Add `position_ids` that start here. By default the model numbers the row itself.
        flash_keys: Of no use here, since rows are never packed. True is refused.
        flash_pad_to: Likewise.

    Raises:
        UsageError: An argument has a wrong value.

    Examples:
        >>> from tokenfeed.stream import ExtractiveQA, Pad, TokenStream
        >>> from tokenfeed.tools import build
        >>> answers = {"text": ["Paris"], "answer_start": [3]}
        >>> record = {"question": "Where?", "context": "In Paris.", "answers": answers}
        >>> corpus = build([record], "questions/", tokenizer="google-bert/bert-base-uncased", kind="qa")
        >>> batch = TokenStream(corpus, Pad(16, batch_size=1), objective=ExtractiveQA()).batch_at(0)
        >>> batch["start_positions"].tolist(), batch["end_positions"].tolist()
        ([5], [5])
    """

    wraps: ClassVar[bool] = True
    label_key: ClassVar[str] = "start_positions"

    def columns(self, context: Context) -> tuple[Column, ...]:
        return ANSWER_START, ANSWER_STOP

    def collator(self, context: Context) -> Collate:
        require_qa(context)
        layout = context.layout
        if not isinstance(layout, PaddedLayout):
            raise UsageError("ExtractiveQA has one answer a row, so it cannot be packed. Use Pad or Bucket.")
        if layout.pads_left:
            raise UsageError(
                f'ExtractiveQA keeps column 0 for "no answer". Leave out {option("padding_side")}.'
            )
        frame = Frame(context, positions=self.first_position is not None, text_labels=False)
        return partial(self._collate, frame, layout, context.sources.tokenizer.token_types)

    def _collate(self, frame: Frame, layout: PaddedLayout, token_types: bool, rows: Rows) -> Batch:
        batch, ids, cells = frame.lay_out(rows)
        pieces, (height, width) = rows.pieces, ids.shape
        if token_types:
            add_token_types(batch, rows, cells)
        # QA heads turn -100 into 0. What they ignore is a position past the row's end.
        positions = np.full((2, height), width)
        positions[:, : len(pieces)] = _answer_columns(rows, layout)
        if not len(pieces) and layout.pad_to_multiple_of != layout.max_len:
            # A filler that may have any shape is one column wide, so that any loss of it is zero.
            batch.update({key: grid[:, :1].clone() for key, grid in batch.items()})
            positions[:] = 0
        batch["start_positions"], batch["end_positions"] = map(torch.from_numpy, positions)
        batch.num_labels, facts_of(batch).labels_per_row = len(pieces), True
        return batch


def add_token_types(batch: Batch, rows: Rows, cells: Ints) -> None:
    """1 on each row's context, and 0 on its question and padding. `cells` is from `Frame.lay_out`."""
    height, width = batch["input_ids"].shape
    first = np.zeros((height, 1), np.int64)
    first[: len(cells), 0] = cells % width + rows.pieces["prefix"]
    batch["token_type_ids"] = torch.from_numpy(np.arange(width) >= first) * batch["attention_mask"]


def require_qa(context: Context) -> None:
    for reader in (context.sources.readers[source] for source in context.used):
        if not holds_questions(reader.manifest):
            raise UsageError(
                f"{reader.store.url} holds no questions and answers. Build it with {option('kind', 'qa')}."
            )


def _answer_columns(rows: Rows, layout: PaddedLayout) -> Ints:
    """The columns of each answer's first and last token, as an array of shape (2, pieces)."""
    pieces = rows.pieces
    start, stop = (rows.document_columns[each.name].astype(np.int64) for each in (ANSWER_START, ANSWER_STOP))
    window_stop = pieces["start"] + pieces["size"] - pieces["prefix"] - pieces["suffix"]
    # A record with no answer stores 0 as the answer's start, which lies before every window.
    ahead, beyond = start >= pieces["start"], stop > window_stop
    missed_by_the_next = (layout.overflow == "truncate") | (start < window_stop - (layout.overlap or 0))
    if (ahead & beyond & missed_by_the_next & (pieces["following"] != AT_END)).any():
        warnings.warn(
            'Some answers are whole in no window, so their questions are taught "no answer". Use '
            f"{option('overflow', 'split')}, with an overlap as long as the longest answer.",
            stacklevel=1,
        )
    columns: Ints = (np.stack([start, stop - 1]) - pieces["start"] + pieces["prefix"]) * (ahead & ~beyond)
    return columns
