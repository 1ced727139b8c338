"""`Classification` labels each text or pair of texts, and `TokenClassification` labels each word."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints
from ...shards.format.columns import FIRST_START, FIRST_STOP, LABEL_BYTES, TAG
from ...shards.format.labels import describe_labels, has_labels, listed, tag_key
from ...shards.format.manifest import Column, Labels
from ..core.batch import Batch, facts_of
from ..core.cutting import Cutting
from ..core.kernels import ranges
from ..core.rows import Rows
from ..layouts import Layout
from .base import IGNORE, Collate, Context, Finding, Objective
from .frame import Frame

_PROBLEM_TYPES = {
    "single": "single_label_classification",
    "multi": "multi_label_classification",
    "regression": "regression",
}
_LINE_FEED = 10
_OTHER_HEADS = ("ForCausalLM", "ForMaskedLM", "LMHeadModel", "ForQuestionAnswering", "ForMultipleChoice")
_HEADS = ("ForSequenceClassification", "ForTokenClassification")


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

    Examples:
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
        return _no_labels(context)

    def check_model(self, head: str, config: Any, context: Context) -> Iterator[Finding]:
        labels = shared_labels(context, "classify")
        yield from _check_head("ForSequenceClassification", head, config, labels)
        if labels.labelled != "none":
            yield from _check_problem_type(config, labels)
        if not head or head.endswith("ForSequenceClassification"):
            yield from _check_pooling(config, context)

    def collator(self, context: Context) -> Collate:
        context.require_kind("classify", "labelled texts")
        labels = shared_labels(context, "classify")
        return _Classifier(context, self.first_position is not None, None if _no_labels(context) else labels)


class _Classifier:
    """Makes the batches of one `Classification` stream."""

    def __init__(self, context: Context, positions: bool, labels: Labels | None) -> None:
        self._frame = Frame(context, positions=positions or context.layout.pads_left, text_labels=False)
        self._tokenizer = context.sources.tokenizer
        self._problem, names = labels and labels.problem, labels.names if labels else []
        self._classes, self._number = len(names), _Numbering([name.encode() for name in names], b"", "S")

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
        facts_of(batch).labels_per_row = True
        return batch

    def _labels(self, stored: Array, height: int) -> tuple[torch.Tensor, int]:
        """The labels of a batch of `height` rows, and how many rows have one."""
        count = int(np.count_nonzero(stored))
        if self._problem == "single":
            classes = self._number(stored)
            if len(stored) < height:
                classes = np.append(classes, np.full(height - len(stored), IGNORE))
            return torch.from_numpy(classes), count
        labelled = np.flatnonzero(stored)
        values = np.full((height, self._classes) if self._problem == "multi" else height, np.nan, np.float32)
        if self._problem == "regression":
            values[labelled] = stored[labelled].astype(np.float64)
        elif count:
            values[labelled] = 0
            row, names = _split_lists(stored)
            values[row, self._number(names)] = 1
        return torch.from_numpy(values), count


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

    Examples:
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
        return _no_labels(context)

    def check_model(self, head: str, config: Any, context: Context) -> Iterator[Finding]:
        return _check_head("ForTokenClassification", head, config, shared_labels(context, "tag"))

    def collator(self, context: Context) -> Collate:
        context.require_kind("tag", "tagged words")
        keys = list(map(tag_key, shared_labels(context, "tag").names))
        number = None if _no_labels(context) else _Numbering(keys, 0, TAG.dtype)
        positions = context.layout.pads_left or self.first_position is not None
        frame = Frame(context, positions=positions, text_labels=False)
        return partial(_collate_tags, frame, number, context.sources.tokenizer.token_types)


def _collate_tags(frame: Frame, number: "_Numbering | None", token_types: bool, rows: Rows) -> Batch:
    batch, ids, cells = frame.lay_out(rows)
    if token_types:
        batch["token_type_ids"] = torch.from_numpy(np.zeros_like(ids))
    if number:
        labels = np.full_like(ids, IGNORE)
        labels.ravel()[ranges(cells, cells + rows.pieces["size"])] = number(rows.token_columns[TAG.name])
        # The words that a piece repeats are labelled in the piece before it.
        labels.ravel()[ranges(cells, cells + rows.pieces["repeated"])] = IGNORE
        batch["labels"], batch.num_labels = torch.from_numpy(labels), int(np.count_nonzero(labels != IGNORE))
    return batch


def shared_labels(context: Context, kind: str | None) -> Labels:
    """What the labels of the stream's corpora of this kind mean. Refuses corpora that disagree.

    Corpora from before a fork count too, since the run's model has learnt their numbers.
    """
    manifests = [(reader.store.url, reader.manifest) for reader in context.sources.readers]
    known = [(url, each.labels) for url, each in manifests if each.labels and each.kind == kind]
    first, ours = max(known, key=lambda pair: (pair[1].labelled != "none", bool(pair[1].names)))
    for url, theirs in known:
        other_problem = theirs.labelled != "none" and theirs.problem != ours.problem
        if other_problem or (theirs.names and theirs.names != ours.names):
            cure = f"Build both with one {option('label_names')}, which a copy of a corpus takes too"
            raise UsageError(
                f"A record of {first} has {describe_labels(ours)}, and one of {url} has "
                f"{describe_labels(theirs)}, so a label would have two meanings. "
                f"{'Stream them apart' if other_problem else cure}."
            )
    return ours


def _no_labels(context: Context) -> str | None:
    """A message if no record in use has a label."""
    sources = context.sources
    if any(has_labels(sources.readers[source], sources.choices[source]) for source in context.used):
        return None
    return (
        f"No record that is streamed from {sources.corpora[context.used[0]].url} has a label, so training "
        f"would learn nothing. Build it with {option('label')} naming the field of the labels."
    )


class _Numbering:
    """Turns a class as a corpus stores it, such as its name in bytes, into the class's number."""

    def __init__(self, stored: list[Any], nothing: Any, dtype: str) -> None:
        """`stored` is in the order of the classes. `nothing` is stored where there is no label."""
        keys = np.array([*stored, nothing], dtype)
        order = keys.argsort()
        self._keys, self._numbers = keys[order], np.append(np.arange(len(stored)), IGNORE)[order]

    def __call__(self, values: Array) -> Ints:
        numbers: Ints = self._numbers[self._keys.searchsorted(values)]
        return numbers


def _check_head(wanted: str, head: str, config: Any, labels: Labels) -> Iterator[Finding]:
    """Why a model does not predict these labels. `wanted` is the end of the name of a class that does."""
    if head.endswith(_OTHER_HEADS + _HEADS) and not head.endswith(wanted):
        yield Finding(
            True, f"{head} has another head than these labels need. Load it with AutoModel{wanted}."
        )
        return
    if not labels.names and labels.problem != "regression":
        return
    names, theirs = labels.names, [str(name) for _, name in sorted((config.id2label or {}).items())]
    is_named = theirs != [f"LABEL_{number}" for number in range(len(theirs))]
    # A checkpoint that has no such head gets its size only when it is loaded.
    saved = config.architectures or [wanted]
    sure = head.endswith(wanted) if head else is_named or len(theirs) != 2 or saved[0].endswith(wanted)
    ours_folded, theirs_folded = ([name.casefold() for name in each] for each in (names, theirs))
    renumber = f"build the corpus with {option('label_names')} in the model's order"
    count = len(names) or 1
    # A model may know more classes than a corpus has, as long as the numbers agree.
    has_more = bool(names) and labels.problem != "multi" and theirs_folded[:count] == ours_folded
    if len(theirs) != count and not has_more:
        found = f"The corpus has {count:,} classes ({listed(names)})" if names else "A label is one number"
        yield Finding(
            sure,
            f"{found}, and the model's num_labels is {len(theirs):,}. Load it with num_labels={count}, and "
            f"ignore_mismatched_sizes=True to replace a trained head{f', or {renumber}' * bool(names)}.",
        )
    elif is_named and names and theirs_folded[:count] != ours_folded:
        pairs = enumerate(zip(ours_folded, theirs_folded, strict=True))
        unequal = [number for number, (one, other) in pairs if one != other]
        moved = [number for number in unequal if ours_folded[number] in theirs_folded]
        # Classes that are only numbers say nothing against a model's names.
        if moved or names != list(map(str, range(count))):
            at = (moved or unequal)[0]
            yield Finding(
                sure and bool(moved),
                f"Class {at} is {names[at]!r} in the corpus, and {theirs[at]!r} in the model's id2label. "
                f"For a trained head, {renumber}. For a new one, set "
                "id2label=dict(enumerate(corpus.label_names)).",
            )


def _check_problem_type(config: Any, labels: Labels) -> Iterator[Finding]:
    ours, one_class = _PROBLEM_TYPES[labels.problem], len(labels.names) == config.num_labels == 1
    # Where none is set, a model with one output does regression. Any other goes by the labels' type.
    theirs = getattr(config, "problem_type", None) or ("regression" if one_class else ours)
    if one_class and labels.problem == "single":
        finding = f"Every record has the class {labels.names[0]!r}, so there is nothing to learn"
        yield Finding(True, f"{finding}. List all classes with {option('label_names')}.")
    elif theirs != ours:
        finding = f"The labels are for {ours}, and the model does {theirs}"
        yield Finding(True, f"{finding}. Set problem_type={ours!r}.")


def _check_pooling(config: Any, context: Context) -> Iterator[Finding]:
    """A classifier reads each row at one token. Finds the ways in which padding would hide that token."""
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
