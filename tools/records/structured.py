"""What the kinds share whose records are objects, and whose columns come from character offsets."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...shards.advice import option
from ...shards.arrays import Array
from ...shards.format.documents import Documents
from ..inputs import CLASS_NAMES, BadRecordError, value_at
from .encoder import (
    SPECIALS_AS_TEXT,
    SPELLS_SPECIAL,
    SURROGATE,
    SURROGATE_MESSAGE,
    UNKNOWN_TOKENS,
    Encoded,
    Encoder,
)

MISSING_FIELD = "missing field"
WRONG_SHAPE = "wrong shape"
FURTHER_DOCUMENTS = "further documents of a record"

_Result = TypeVar("_Result")


class Document(NamedTuple):
    """A record's tokens. `columns` has an array for each token column and a value for each other."""

    ids: Array
    prefix: int
    suffix: int
    columns: dict[str, Any]
    notes: tuple[str, ...] = ()


class Draft(NamedTuple):
    """A record whose texts wait to be tokenized with those of other records, which is much faster."""

    texts: list[str]
    #: Takes the ids and offsets of each text, as a pair, and does the rest of `_encode_one`'s work.
    finish: Callable[..., Document | list[Document] | str]


@dataclass(frozen=True, kw_only=True)
class StructuredEncoder(Encoder):
    #: A kind that calls the reference for each record has no use for a fast engine.
    fast: bool = False

    @abstractmethod
    def _encode_one(self, record: dict[str, Any]) -> Document | Draft | str:
        """A document, or the reason to skip the record. Raises `BadRecordError`."""

    def encode(self, records: list[Any]) -> Encoded:
        stored: list[tuple[int, Document]] = []
        skipped = []
        noted: Counter[str] = Counter()
        results, bad = read_each(records, self._encode_one)
        texts = [text for result in results.values() if isinstance(result, Draft) for text in result.texts]
        located = iter(self._load().locate(texts) if texts else ())
        for index, begun in results.items():
            try:
                result = (
                    begun.finish(*islice(located, len(begun.texts))) if isinstance(begun, Draft) else begun
                )
            except BadRecordError as error:
                bad.append((index, error.reason, error.message))
                continue
            if isinstance(result, str):
                skipped.append((index, result))
                continue
            own = result if isinstance(result, list) else [result]
            stored += [(index, each) for each in own]
            # The last document has every message, and so every note.
            noted.update(own[-1].notes)
            noted[FURTHER_DOCUMENTS] += len(own) - 1
        documents = self._join(stored)
        noted[UNKNOWN_TOKENS] = self._count_unknown(documents.ids)
        return Encoded(
            documents=documents, bad=sorted(bad), skipped=skipped, noted=dict(+noted), engine=self.engine
        )

    def _join(self, stored: list[tuple[int, Document]]) -> Documents:
        documents = [document for _, document in stored]

        def joined(rows: list[Array], dtype: str) -> Array:
            return np.concatenate([np.empty(0, dtype), *rows]).astype(dtype, copy=False)

        per_token, per_document = {}, {}
        for column in self.columns:
            values = [each.columns[column.name] for each in documents]
            if column.per == "token":
                per_token[column.name] = joined(values, column.dtype)
            else:
                dtype = "object" if column.dtype == "text" else column.dtype
                per_document[column.name] = np.array(values, dtype)
        return Documents(
            ids=joined([each.ids for each in documents], self.tokenizer.info.dtype),
            lengths=np.array([len(each.ids) for each in documents], np.int64),
            prefix=np.array([each.prefix for each in documents], np.int64),
            suffix=np.array([each.suffix for each in documents], np.int64),
            inputs=np.zeros(len(stored), np.int64),
            lines=np.array([index for index, _ in stored], np.int64),
            token_columns=per_token,
            document_columns=per_document,
        )

    def _notes(self, *texts: str) -> tuple[str, ...]:
        """One note if the texts spell any special token, and one more for each that stays text."""
        count = sum(len(self._specials.findall(text)) for text in texts)
        return (SPELLS_SPECIAL,) * bool(count) + (SPECIALS_AS_TEXT,) * (0 if self._parses else count)


def read_each(
    records: list[Any], read: Callable[[dict[str, Any]], _Result]
) -> tuple[dict[int, _Result], list[tuple[int, str, str]]]:
    """What `read` gives for each good record, by its index, and the bad records as `Encoded` lists them."""
    good, bad = {}, []
    for index, record in enumerate(records):
        try:
            if not isinstance(record, dict):
                raise BadRecordError(WRONG_SHAPE, "the record is not an object with named fields")
            good[index] = read(record)
        except BadRecordError as error:
            bad.append((index, error.reason, error.message))
        except RecursionError:
            bad.append((index, WRONG_SHAPE, "the record is nested too deeply"))
    return good, bad


def require_unicode(*texts: str) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise BadRecordError(SURROGATE, SURROGATE_MESSAGE) from None


def missing(wanted: str, record: dict[str, Any], advice: str = "") -> BadRecordError:
    keys = (key for key, value in record.items() if value is not None and key != CLASS_NAMES)
    present = ", ".join(f'"{key}"' for key in keys) or "no fields"
    return BadRecordError(MISSING_FIELD, f"no {wanted} (it has {present})" + f". {advice}" * bool(advice))


def text_at(record: dict[str, Any], key: str, named_by: str = "") -> str:
    """The text under a key that the record must have. `named_by` is the option that gave the key."""
    value = value_at(record, key)
    if value is None:
        raise missing(f'"{key}" field', record, named_by and f"Name the right one with {option(named_by)}")
    if not isinstance(value, str):
        raise BadRecordError(WRONG_SHAPE, f'"{key}" is not text')
    require_unicode(value)
    return value
