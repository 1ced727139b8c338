"""An input and its target, for encoder-decoder models."""

from collections import Counter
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
from ..tokenizing.searching import spells
from ..tokenizing.tokens import Tokens, interleave, sizes_of, wrap
from .encoder import EMPTY, SPECIALS_AS_TEXT, SPELLS_SPECIAL, TRIMMED, UNKNOWN_TOKENS, Encoded, Encoder
from .structured import missing, read_each, text_at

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
        paths = self.field, self.target
        return tuple(dict.fromkeys(name for path in paths for name in (path.partition(".")[0], path)))

    def identity(self, record: Any) -> bytes:
        # An input with several targets stays on one side of a holdout.
        return text_at(record, self.field).encode()

    def refuse_templated(self, first_records: list[Any]) -> None:
        super().refuse_templated(
            [value_at(each, self.field) for each in first_records if isinstance(each, dict)]
        )

    def encode(self, records: list[Any]) -> Encoded:
        good, bad = read_each(records, self._read)
        given = [text if text and not text.isspace() else "" for pair in good.values() for text in pair]
        texts = list(map(self._trimmed, given)) if self._parses else given
        sizes, lines = sizes_of(texts), np.fromiter(good, np.int64)
        has_target = np.array([target is not None for _, target in good.values()], bool)
        tokens = self._load().encode(texts, sizes)
        source_size, target_size = tokens.lengths.reshape(-1, 2).T
        kept = (source_size > 0) & ((target_size > 0) | ~has_target)
        reasons = [EMPTY_TARGET if size else EMPTY for size in source_size[~kept].tolist()]
        documents = self._documents(tokens, kept, lines[kept])

        spelled = (
            spells(texts, sizes, self.tokenizer.specials).reshape(-1, 2).sum(axis=1)[kept] if texts else sizes
        )
        noted = Counter({NO_TARGET: int(np.sum(kept & ~has_target))})
        noted[TRIMMED] = int(np.count_nonzero((sizes_of(given) - sizes).reshape(-1, 2)[kept].sum(axis=1)))
        noted[SPELLS_SPECIAL] = int(np.count_nonzero(spelled))
        noted[SPECIALS_AS_TEXT] = 0 if self._parses else int(spelled.sum())
        noted[UNKNOWN_TOKENS] = self._count_unknown(documents.ids)
        skipped = list(zip(lines[~kept].tolist(), reasons, strict=True))
        engine = self.engine if texts else None
        return Encoded(documents=documents, bad=bad, skipped=skipped, noted=dict(+noted), engine=engine)

    def _read(self, record: dict[str, Any]) -> tuple[str, str | None]:
        if value_at(record, self.field) is None:
            raise missing(f'"{self.field}" field', record, f"Name the input's field with {option('field')}")
        target = value_at(record, self.target)
        # Data frames write NaN for a missing value.
        absent = target is None or (isinstance(target, float) and isnan(target))
        return text_at(record, self.field), None if absent else text_at(record, self.target)

    def _documents(self, tokens: Tokens, kept: Array, lines: Ints) -> Documents:
        """`tokens` has each record's input and then its target, with no special tokens."""
        dtype, tail = self.tokenizer.info.dtype, self._tail()
        own = self.tokenizer.wrapping
        before, after = map(tuple, self.tokenizer.around_target or (own.prefix, tail))
        around = (own.prefix, tail), (before, after)
        sides = []
        for side, (head, end) in enumerate(around):
            wanted = np.outer(kept, np.arange(2) == side).ravel()
            ids, lengths = tokens.ids[wanted.repeat(tokens.lengths)].astype(dtype), tokens.lengths[wanted]
            filled = lengths > 0
            ids, lengths[filled] = wrap(ids, lengths[filled], head, end, once=self._parses)
            sides.append(Tokens(ids, lengths))
        source, target = sides
        text_stop = source.lengths - len(tail)
        delimiters = np.minimum(len(own.prefix), text_stop), text_stop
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
