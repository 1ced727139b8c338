"""Classification: a text or a pair of texts, with one class, several, or a number."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints
from ...shards.format.columns import FIRST_START, FIRST_STOP, LABEL
from ...shards.format.documents import Documents
from ..declaring import declare
from ..inputs import BadRecordError, value_at
from ..tokenizing.tokens import Tokens, wrap
from .encoder import RecordBatch
from .fields import columns_for, text_at, truth_of
from .label_values import BAD_LABEL, NO_LABEL_MARKS, Naming, as_list, name_of, number_of
from .labelled import LabelledEncoder, Seen

HALF_EMPTY = "pair with an empty text"
# A stream holds each label of a buffer at the size of the longest.
_LONGEST_LIST = 2048

#: The two texts, the label as the column LABEL holds it, the label as the record has it, and its naming.
_Example = tuple[str, str, str, Any, Naming]


@dataclass(frozen=True, kw_only=True)
class ClassifyEncoder(LabelledEncoder):
    """A document is the tokenizer's encoding of the text or pair. A pair's prefix ends at its second."""

    pair: str | None = declare(None, "the field of a second text, such as a hypothesis", "FIELD")
    regression: bool = declare(False, "labels are numbers to predict, and not classes")

    columns = (FIRST_START, FIRST_STOP, LABEL)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.regression and self.label_names:
            raise UsageError(
                f"{option('regression', True)} has no classes. Leave out {option('label_names')}."
            )
        if not isinstance(self.pair, str | None) or self.pair in ("", self.field, *self._label_paths):
            raise UsageError(f"{option('pair')} cannot be {self.pair!r}. Name the field of the second text.")

    @property
    def problem(self) -> Literal["single", "regression"]:
        return "regression" if self.regression else "single"

    @property
    def fields(self) -> tuple[str, ...]:
        return columns_for(self.field, self.pair, *self._label_paths)

    def refuse_templated(self, first_records: list[Any]) -> None:
        super().refuse_templated([value_at(each, self.field) for each in first_records if type(each) is dict])

    def _read(self, record: dict[str, Any]) -> tuple[bytes, _Example]:
        naming, first = self._naming(record), text_at(record, self.field, "field")
        second = text_at(record, self.pair, "pair") if self.pair else ""
        if isinstance(self.label, list):
            value, label = None, self._ticked(record, naming)
        elif self.regression:
            value = value_at(record, self.label)
            label = "" if naming.class_label and value == -1 else number_of(value)
        else:
            value = value_at(record, self.label)
            items = None if type(value) is int else as_list(value)
            label = naming(value) if items is None else _listed(items, naming)
        # The identity has no label, so a text that is labelled twice stays on one side of a holdout.
        identity = f"{first}\0{second}" if self.pair else first
        return identity.encode(), (first, second, label, value, naming)

    def _documents(self, batch: RecordBatch) -> Documents:
        firsts, seconds, labels, given = ([each[at] for each in batch.values] for at in range(4))
        first, spelled = self._tokenize(firsts)
        if self.pair:
            second, also = self._tokenize(seconds)
            filled, spelled = first.lengths + second.lengths > 0, spelled + also
            ids, lengths, prefix, start = self._join_pairs(first, second, filled)
            halves = int(np.count_nonzero((first.lengths > 0) != (second.lengths > 0)))
            stop, suffix = start + first.lengths[filled], self.tokenizer.wrapping.pair[2]
        else:
            filled, wrapping = first.lengths > 0, self.tokenizer.wrapping
            ids, lengths = wrap(
                first.ids, first.lengths[filled], wrapping.prefix, wrapping.suffix, once=False
            )
            prefix, suffix = np.full_like(lengths, len(wrapping.prefix)), wrapping.suffix
            start, stop, halves = np.zeros_like(lengths), np.zeros_like(lengths), 0
        indexes, stored = batch.indexes[filled], np.array(labels, object)[filled]
        documents = Documents(
            ids=ids.astype(self.tokenizer.info.dtype, copy=False),
            lengths=lengths,
            prefix=prefix,
            suffix=np.full_like(lengths, len(suffix)),
            inputs=np.zeros_like(lengths),
            lines=indexes,
            document_columns={FIRST_START.name: start, FIRST_STOP.name: stop, LABEL.name: stored},
        )
        seen = {} if self.regression else _classes_in(stored.tolist(), indexes.tolist())
        if ("multi", "") in seen and isinstance(self.label, str):
            for at in np.flatnonzero(filled)[stored != ""].tolist():
                seen.setdefault(("list", _as_one_hot(given[at])), int(batch.indexes[at]))
                if ("list", "") in seen:
                    break
        batch.noted[HALF_EMPTY] = halves
        self._note_labels(batch, documents, seen)
        self._note_spelled(batch, spelled[filled])
        return documents

    def _class_label(self, record: dict[str, Any]) -> tuple[str, ...] | None:
        return tuple(self.label) if isinstance(self.label, list) else super()._class_label(record)

    def _ticked(self, record: dict[str, Any], naming: Naming) -> str:
        """The label of a record that has a column of 0 or 1 for each class."""
        cells = [name_of(value_at(record, path)) for path in self.label]
        if all(not cell or cell in NO_LABEL_MARKS for cell in cells):
            return ""
        for path, cell in zip(self.label, cells, strict=True):
            if truth_of(cell) is None:
                finding = f'"{path}" holds {repr(cell) if cell else "nothing"}'
                advice = f"Each column that {option('label')} names needs a 0 or a 1"
                raise BadRecordError(BAD_LABEL, f"{finding}. {advice}")
        return _listed([number for number, cell in enumerate(cells) if truth_of(cell)], naming)

    def _join_pairs(self, first: Tokens, second: Tokens, filled: Array) -> tuple[Array, Ints, Ints, Ints]:
        """The ids and lengths of the `filled` pairs, and where their second and their first texts start."""
        before, between, after = self.tokenizer.wrapping.pair
        heads, prefix = wrap(first.ids, first.lengths[filled], before, between, once=False)
        tails, rest = wrap(second.ids, second.lengths[filled], (), after, once=False)
        in_head = np.repeat(np.tile([True, False], len(prefix)), np.stack([prefix, rest], axis=1).ravel())
        ids = np.empty(len(in_head), np.uint32)
        ids[in_head], ids[~in_head] = heads, tails
        return ids, prefix + rest, prefix, np.full_like(prefix, len(before))


def _listed(items: Any, naming: Naming) -> str:
    """A list of labels as it is stored: the sorted names of its classes, each with a newline after it."""
    names = list(map(naming, items))
    spelled = set(map(str, items))
    is_flags = len(set(names)) < len(names) and spelled <= {"0", "1", "0.0", "1.0"}
    if is_flags or (len(names) > 1 and spelled <= {"True", "False"}):
        advice = "List the classes that apply, by name or number"
        raise BadRecordError(BAD_LABEL, f"the label is a row of 0s and 1s. {advice}")
    if names and not any(names):
        return ""
    text = "\n".join(sorted(set(names) - {""})) + "\n"
    if len(text) > _LONGEST_LIST:
        finding = f"the names in its list of labels have more than {_LONGEST_LIST:,} characters"
        raise BadRecordError(BAD_LABEL, f"{finding}. Use shorter names")
    return text


def _as_one_hot(value: Any) -> str:
    """Spells [0, 1] as "01" and [1, 0] as "10". Only the other records can tell what such a list means."""
    names = list(map(name_of, as_list(value) or ()))
    return "".join(names) if sorted(names) == ["0", "1"] else ""


def _classes_in(labels: list[str], indexes: list[int]) -> dict[Seen, int]:
    seen: dict[Seen, int] = {}
    firsts = dict(zip(reversed(labels), reversed(indexes), strict=True))
    for label in filter(None, dict.fromkeys(labels)):
        seen.setdefault(("multi" if label.endswith("\n") else "single", ""), firsts[label])
        for name in filter(None, label.split("\n")):
            seen.setdefault(("name", name), firsts[label])
    return seen
