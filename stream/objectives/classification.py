"""`Classification`: one class, several, or a number for each text or pair."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from ...shards.advice import option
from ...shards.arrays import Array, Ints, owner_of
from ...shards.format.columns import FIRST_START, FIRST_STOP, LABEL_BYTES
from ...shards.format.manifest import Column, Labels
from ..core.batch import Batch
from ..core.cutting import Cutting
from ..core.rows import Rows
from ..layouts import Layout
from .base import IGNORE, Collate, Context, Finding, Objective
from .classes import Numbering, head_misfits, no_bytes, no_labels, shared_labels
from .frame import Frame
from .zero_loss import GappedLabels, ZeroLossLabels

_PROBLEM_TYPES = {
    "single": "single_label_classification",
    "multi": "multi_label_classification",
    "regression": "regression",
}
_LINE_FEED = 10


@dataclass(frozen=True, kw_only=True)
class Classification(Objective):
    """For a corpus built with `--kind classify`, and its default. A row is one record.

    `labels` has each row's index in `corpus.label_names` as int64, or its number for regression as float32.
    For lists of labels it has a float32 0 or 1 for each class. A row without a label has -100 or NaN, and
    adds nothing to a model's loss. A record that is too long is refused, unless the layout has an `overflow`:
    "truncate" cuts it as the tokenizer's `longest_first` does.

    Args:
        first_position: Add `position_ids` that start here. Rows that are padded on the left have them anyway.
        flash_keys: Of no use here, since rows are never packed. True is refused.
        flash_pad_to: Likewise.

    Raises:
        UsageError: An argument has a wrong value.

    Example:
        >>> from tokenfeed.stream import Classification, Pad, TokenStream
        >>> from tokenfeed.tools import build
        >>> records = [{"text": "Fine.", "label": "good"}, {"text": "Dull.", "label": "bad"}]
        >>> corpus = build(records, "moods/", tokenizer="openai-community/gpt2", kind="classify")
        >>> stream = TokenStream(corpus, Pad(16, batch_size=2), objective=Classification(), shuffle=False)
        >>> stream.batch_at(0)["labels"].tolist()
        [1, 0]
    """

    wraps: ClassVar[bool] = True
    default_for: ClassVar[str | None] = "classify"

    def cutting(self, layout: Layout) -> Cutting:
        return self.whole_records(layout)

    def columns(self, context: Context) -> tuple[Column, ...]:
        return FIRST_START, FIRST_STOP, LABEL_BYTES

    def lacks_labels(self, context: Context) -> str | None:
        return no_labels(context)

    def misfits(self, head: str, config: Any, context: Context) -> Iterator[Finding]:
        labels = shared_labels(context, "classify")
        yield from head_misfits("ForSequenceClassification", head, config, labels)
        if labels.labelled != "none":
            yield from _problem_misfits(config, labels)
        if not head or head.endswith("ForSequenceClassification"):
            yield from _pooling_misfits(config, context)

    def collator(self, context: Context) -> Collate:
        context.require_kind("classify", "labelled texts")
        labels = shared_labels(context, "classify")
        return _Classifier(context, self.first_position is not None, None if no_labels(context) else labels)


class _Classifier:
    """Makes the batches of one `Classification` stream."""

    def __init__(self, context: Context, positions: bool, labels: Labels | None) -> None:
        self._frame = Frame(context, positions=positions or context.layout.pads_left)
        self._tokenizer, self._first_documents = context.sources.tokenizer, context.sources.first_documents
        self._problem, names = labels and labels.problem, labels.names if labels else []
        self._classes, self._number = len(names), Numbering([name.encode() for name in names], b"", "S")

    def __call__(self, rows: Rows) -> Batch:
        batch, ids, cells = self._frame.lay_out(rows)
        if not len(cells) and self._tokenizer.eos_id is not None:
            # The heads of BART and T5 read a row at its EOS, and raise where there is none.
            ids[0, 0] = self._tokenizer.eos_id
        if self._tokenizer.token_types:
            batch["token_type_ids"] = torch.from_numpy(_token_types(rows, cells, ids.shape))
        if self._problem:
            batch["labels"], batch.num_labels = self._labels(
                rows.document_columns[LABEL_BYTES.name], len(ids)
            )
        sources = partial(_row_sources, rows.pieces, len(ids), self._first_documents)
        vars(batch).update(_count_bytes=no_bytes, _find_sources=sources)
        return batch

    def _labels(self, stored: Array, height: int) -> tuple[torch.Tensor, int]:
        """The labels of a batch of `height` rows, and how many rows have one."""
        count = int(np.count_nonzero(stored))
        if self._problem == "single":
            classes = self._number(stored)
            if len(stored) < height:
                classes = np.append(classes, np.full(height - len(stored), IGNORE))
            labels = torch.from_numpy(classes)
            return labels if count else labels.as_subclass(ZeroLossLabels), count
        labelled = np.flatnonzero(stored)
        values = np.full((height, self._classes) if self._problem == "multi" else height, np.nan, np.float32)
        if self._problem == "regression":
            values[labelled] = stored[labelled].astype(np.float64)
        elif count:
            values[labelled] = 0
            row, names = _split_lists(stored)
            values[row, self._number(names)] = 1
        labels = torch.from_numpy(values)
        return labels if count == height else labels.as_subclass(GappedLabels), count


def _token_types(rows: Rows, cells: Ints, shape: tuple[int, ...]) -> Ints:
    """1 on a pair's second text and the special tokens after it. A single text has 0 for `first_stop`."""
    types, is_pair = np.zeros(shape, np.int64), rows.document_columns[FIRST_STOP.name][:, None] > 0
    if is_pair.any():
        offsets = np.arange(shape[1]) - cells[:, None] % shape[1]
        is_second = (offsets >= rows.pieces["prefix"][:, None]) & (offsets < rows.pieces["size"][:, None])
        types[: len(cells)] = is_pair & is_second
    return types


def _split_lists(stored: Array) -> tuple[Ints, Array]:
    """The row and the name of each class in some lists, in which a line feed ends each name."""
    text = np.ascontiguousarray(stored).view(np.uint8).reshape(len(stored), -1)
    row, stop = np.nonzero(text == _LINE_FEED)
    start = np.zeros_like(stop)
    start[1:] = (stop[:-1] + 1) * (row[1:] == row[:-1])
    at = start[:, None] + np.arange(max((stop - start).max(), 1))
    names = text[row[:, None], np.minimum(at, stop[:, None])] * (at < stop[:, None])
    return row[stop > start], names.view(f"S{at.shape[1]}").ravel()[stop > start]


def _row_sources(pieces: Array, height: int, first_documents: Ints) -> Ints:
    sources = np.full(height, -1, np.int64)
    sources[: len(pieces)] = owner_of(first_documents, pieces["document"])
    return sources


def _problem_misfits(config: Any, labels: Labels) -> Iterator[Finding]:
    ours, one_class = _PROBLEM_TYPES[labels.problem], len(labels.names) == config.num_labels == 1
    # Where none is set, a model with one output does regression. Any other goes by the labels' type.
    theirs = getattr(config, "problem_type", None) or ("regression" if one_class else ours)
    if one_class and labels.problem == "single":
        finding = f"Every record has the class {labels.names[0]!r}, so there is nothing to learn"
        yield Finding(True, f"{finding}. List all classes with {option('label_names')}.")
    elif theirs != ours:
        finding = f"The labels are for {ours}, and the model does {theirs}"
        yield Finding(True, f"{finding}. Set problem_type={ours!r}.")


def _pooling_misfits(config: Any, context: Context) -> Iterator[Finding]:
    """Whether the head finds the token from which it reads a row."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    text, layout, ours = config.get_text_config(), context.layout, context.sources.tokenizer.pad_id
    name, is_encoder = config.model_type, type(text) in MODEL_FOR_MASKED_LM_MAPPING
    theirs = getattr(text, "pad_token_id", None)
    if config.is_encoder_decoder:
        if layout.shape(np.ones(1, np.int64))[0] > 1:
            finding = (
                f"{name} reads each row at its EOS, and the empty rows of a batch of one shape have none"
            )
            yield Finding(True, f"{finding}. Leave out {option('pad_to_multiple_of')}.")
    elif getattr(config, "summary_type", None) == "last":
        if not layout.pads_left:
            finding = f"{name} reads a row at its last cell, which would be padding"
            yield Finding(True, f"{finding}. Set {option('padding_side', 'left')}.")
    elif is_encoder and layout.pads_left:
        finding = f"{name} reads a row at its first token, which would be padding"
        yield Finding(True, f"{finding}. Leave out {option('padding_side')}.")
    elif not is_encoder and type(text) in MODEL_FOR_CAUSAL_LM_MAPPING and theirs != ours:
        yield Finding(
            True,
            f"{name} reads a row at its last token that is not padding. The batches pad with id {ours}, and "
            f"the model's pad_token_id is {theirs}. Load it with pad_token_id={ours}.",
        )
