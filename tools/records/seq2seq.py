"""An input and its target, for encoder-decoder models."""

from dataclasses import dataclass
from math import isnan
from typing import Any

import numpy as np

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints
from ...shards.format.columns import FIRST_START, FIRST_STOP
from ...shards.format.documents import Documents
from ..declaring import declare
from ..inputs import value_at
from ..tokenizing.tokens import Tokens, interleave, sizes_of, wrap
from .encoder import TRIMMED, Encoder, RecordBatch, skip
from .fields import columns_for, missing, text_at

NO_TARGET = "has no target"
EMPTY_TARGET = "empty target"


@dataclass(frozen=True, kw_only=True)
class Seq2SeqEncoder(Encoder):
    """A document is the input, which is its prefix, and then the target. Each has its own special tokens."""

    target: str = declare("target", "the field of a seq2seq record's target (default: target)", "PATH")

    columns = (FIRST_START, FIRST_STOP)

    def __post_init__(self) -> None:
        if not isinstance(self.target, str) or not self.target:
            raise UsageError(f"{option('target')} cannot be {self.target!r}. Name the field of the target.")

    @property
    def fields(self) -> tuple[str, ...]:
        return columns_for(self.field, self.target)

    def refuse_templated(self, first_records: list[Any]) -> None:
        super().refuse_templated(
            [value_at(each, self.field) for each in first_records if isinstance(each, dict)]
        )

    def _read(self, record: dict[str, Any]) -> tuple[bytes, tuple[str, str | None]]:
        if value_at(record, self.field) is None:
            raise missing(f'"{self.field}" field', record, f"Name the input's field with {option('field')}")
        source, target = text_at(record, self.field), value_at(record, self.target)
        # Data frames write NaN for a missing value.
        absent = target is None or (isinstance(target, float) and isnan(target))
        # The input is the identity, so that an input with several targets stays on one side of a holdout.
        return source.encode(), (source, None if absent else text_at(record, self.target))

    def _documents(self, batch: RecordBatch) -> Documents:
        given = [text if text and not text.isspace() else "" for pair in batch.values for text in pair]
        texts = list(map(self._trimmed, given)) if self._parses else given
        has_target = np.array([target is not None for _, target in batch.values], bool)
        tokens, spelled = self._tokenize(texts)
        has_input, fills_target = (tokens.lengths > 0).reshape(-1, 2).T
        kept = has_input & (fills_target | ~has_target)
        batch.rejected |= dict.fromkeys(batch.indexes[has_input & ~kept].tolist(), skip(EMPTY_TARGET))
        batch.noted[NO_TARGET] = int(np.sum(kept & ~has_target))
        trimmed = (sizes_of(given) - sizes_of(texts)).reshape(-1, 2).sum(axis=1)
        batch.noted[TRIMMED] = int(np.count_nonzero(trimmed[kept]))
        self._note_spelled(batch, spelled.reshape(-1, 2).sum(axis=1)[kept])
        return self._join_sides(tokens, kept, batch.indexes[kept])

    def _join_sides(self, tokens: Tokens, kept: Array, lines: Ints) -> Documents:
        """`tokens` has each record's input and then its target, with no special tokens."""
        dtype, tail = self.tokenizer.info.dtype, self._tail()
        wrapping = self.tokenizer.wrapping
        before, after = map(tuple, self.tokenizer.around_target or (wrapping.prefix, tail))
        around = (wrapping.prefix, tail), (before, after)
        sides = []
        for side, (head, end) in enumerate(around):
            wanted = np.outer(kept, np.arange(2) == side).ravel()
            ids, lengths = tokens.ids[wanted.repeat(tokens.lengths)].astype(dtype), tokens.lengths[wanted]
            filled = lengths > 0
            ids, lengths[filled] = wrap(ids, lengths[filled], head, end, once=self._parses)
            sides.append(Tokens(ids, lengths))
        source, target = sides
        text_stop = source.lengths - len(tail)
        delimiters = np.minimum(len(wrapping.prefix), text_stop), text_stop
        return Documents(
            ids=interleave(np.arange(2 * len(lines)) % 2 == 0, source, target).ids,
            lengths=source.lengths + target.lengths,
            prefix=source.lengths,
            suffix=np.minimum(len(after), target.lengths),
            inputs=np.zeros_like(lines),
            lines=lines,
            document_columns={
                column.name: values.astype(column.dtype)
                for column, values in zip(self.columns, delimiters, strict=True)
            },
        )
