"""Plain records: a text, or ready token ids."""

from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from ...shards.arrays import Array
from ...shards.documents import Documents
from ..tokenizing.characters import SURROGATES
from ..tokenizing.spelling import spells
from ..tokenizing.tokens import Tokens, from_arrays, interleave, pick, sizes_of
from ..tokenizing.wrapping import wrap
from .encoder import EMPTY, SPELLS_SPECIAL, SURROGATE, SURROGATE_MESSAGE, BadRecordError, Encoded, Encoder
from .ready_ids import checked_ids


@dataclass(frozen=True, kw_only=True)
class TextEncoder(Encoder):
    """A text gets the tokenizer's wrapping, and an EOS if that has no end. Ready ids get nothing."""

    @property
    def fields(self) -> tuple[str, ...]:
        # A column may have a dot in its name.
        return tuple(dict.fromkeys([self.field.partition(".")[0], self.field]))

    def identity(self, record: Any) -> bytes:
        if isinstance(record, str):
            return record.encode("utf-8", "surrogatepass")
        return np.asarray(record, "<u4").tobytes()

    def encode(self, records: list[Any]) -> Encoded:
        bad = []
        is_text = np.frombuffer(bytes(map(isinstance, records, repeat(str))), bool)
        texts = records if is_text.all() else pick(records, is_text)
        broken = SURROGATES.found_in(texts)
        if broken.any():
            bad = [
                (index, SURROGATE, SURROGATE_MESSAGE) for index in np.flatnonzero(is_text)[broken].tolist()
            ]
            texts = ["" if drop else text for text, drop in zip(texts, broken.tolist(), strict=True)]
        tokens, spelled = self._encode_texts(texts)

        if not is_text.all():
            rows = []
            for index in np.flatnonzero(~is_text).tolist():
                try:
                    rows.append(checked_ids(records[index], self.tokenizer.info))
                except BadRecordError as error:
                    bad.append((index, error.reason, error.message))
                    rows.append(np.empty(0, np.uint32))
            tokens = interleave(is_text, tokens, from_arrays(rows))

        empty = tokens.lengths == 0
        stored = np.flatnonzero(~empty)
        empty[[index for index, _, _ in bad]] = False
        return Encoded(
            documents=self._documents(Tokens(tokens.ids, tokens.lengths[stored]), stored),
            bad=sorted(bad),
            skipped=[(index, EMPTY) for index in np.flatnonzero(empty).tolist()],
            noted={SPELLS_SPECIAL: spelled} if spelled else {},
            engine=self.engine if texts else None,
        )

    def _encode_texts(self, texts: list[str]) -> tuple[Tokens, int]:
        """The wrapped ids, none for a text without tokens, and how many texts spell a special token."""
        if not texts:
            return from_arrays([]), 0
        sizes = sizes_of(texts)
        spelled = spells(texts, sizes, self.tokenizer.specials)
        ids, lengths = self._load().encode(texts, sizes)
        filled = lengths > 0
        ids, lengths[filled] = wrap(
            ids.astype(self.tokenizer.info.dtype, copy=False),
            lengths[filled],
            self.tokenizer.wrapping.prefix,
            self._tail(),
            once=self._parses,
        )
        return Tokens(ids, lengths), int((spelled & filled).sum())

    def _documents(self, tokens: Tokens, indexes: Array) -> Documents:
        ids, lengths = tokens
        # Ready ids need not have the wrapping.
        prefix, suffix = self.tokenizer.wrapping.found_in(ids, lengths)
        return Documents(
            ids=ids,
            lengths=lengths,
            prefix=prefix,
            suffix=suffix,
            inputs=np.zeros_like(indexes),
            lines=indexes,
        )
