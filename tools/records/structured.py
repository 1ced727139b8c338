"""The base of the kinds that make each record's document on its own, from its tokens' offsets."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ...shards.arrays import Array
from ...shards.format.documents import Documents
from .encoder import SPECIALS_AS_TEXT, SPELLS_SPECIAL, Encoder, RecordBatch

FURTHER_DOCUMENTS = "further documents of a record"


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
    #: Takes the ids and offsets of each text, as a pair, and returns a `Document` or a list of them.
    finish: Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class StructuredEncoder(Encoder):
    """Its `_read` returns a record's identity with a `Document`, or with a `Draft` of one."""

    #: A kind that calls the reference for each record has no use for a fast engine.
    fast: bool = False

    def _documents(self, batch: RecordBatch) -> Documents:
        texts = [text for value in batch.values if isinstance(value, Draft) for text in value.texts]
        located = iter(self._load().locate(texts) if texts else ())

        def finish(value: Document | Draft) -> list[Document]:
            made = value.finish(*islice(located, len(value.texts))) if isinstance(value, Draft) else value
            return made if isinstance(made, list) else [made]

        batch.apply(finish)
        documents = [document for each in batch.values for document in each]
        # A record's last document has every message, and so every note.
        batch.noted.update(note for each in batch.values for note in each[-1].notes)
        batch.noted[FURTHER_DOCUMENTS] = len(documents) - len(batch.values)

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
            inputs=np.zeros(len(documents), np.int64),
            lines=batch.indexes.repeat(np.array(list(map(len, batch.values)), np.int64)),
            token_columns=per_token,
            document_columns=per_document,
        )

    def _notes(self, *texts: str) -> tuple[str, ...]:
        """One note if the texts spell any special token, and one more for each that stays text."""
        count = sum(len(self._specials.findall(text)) for text in texts)
        return (SPELLS_SPECIAL,) * bool(count) + (SPECIALS_AS_TEXT,) * (0 if self._parses else count)
