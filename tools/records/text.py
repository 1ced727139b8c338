"""Plain records: a text, or ready token ids."""

from collections import Counter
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
from .encoder import (
    EMPTY,
    INNER_TERMINATORS,
    SPECIALS_AS_TEXT,
    SPELLS_SPECIAL,
    SURROGATE,
    SURROGATE_MESSAGE,
    UNKNOWN_TOKENS,
    BadRecordError,
    Encoded,
    Encoder,
    left_out,
)
from .ready_ids import checked_ids, keys_beside, read_ready


@dataclass(frozen=True, kw_only=True)
class TextEncoder(Encoder):
    """A text gets the tokenizer's wrapping, and an EOS if that has no end. Ready ids get nothing."""

    @property
    def fields(self) -> tuple[str, ...]:
        return keys_beside(self.field)

    def identity(self, record: Any) -> bytes:
        if isinstance(record, str):
            return record.encode("utf-8", "surrogatepass")
        return self._ready_ids(record, Counter()).astype("<u4").tobytes()

    def encode(self, records: list[Any]) -> Encoded:
        bad = []
        noted: Counter[str] = Counter()
        is_text = np.frombuffer(bytes(map(isinstance, records, repeat(str))), bool)
        texts = records if is_text.all() else pick(records, is_text)
        broken = SURROGATES.found_in(texts)
        if broken.any():
            bad = [(at, SURROGATE, SURROGATE_MESSAGE) for at in np.flatnonzero(is_text)[broken].tolist()]
            texts = ["" if drop else text for text, drop in zip(texts, broken.tolist(), strict=True)]
        tokens = self._encode_texts(texts, noted)

        if not is_text.all():
            rows = []
            for index in np.flatnonzero(~is_text).tolist():
                try:
                    rows.append(self._ready_ids(records[index], noted))
                except BadRecordError as error:
                    bad.append((index, error.reason, error.message))
                    rows.append(np.empty(0, np.uint32))
            tokens = interleave(is_text, tokens, from_arrays(rows))

        empty = tokens.lengths == 0
        stored = np.flatnonzero(~empty)
        empty[[index for index, _, _ in bad]] = False
        documents = self.tokenizer.wrapping.documents(tokens.ids, tokens.lengths[stored], 0, stored)
        noted[UNKNOWN_TOKENS] = self._count_unknown(documents.ids)
        noted[INNER_TERMINATORS] = self._count_inner_terminators(documents)
        return Encoded(
            documents=documents,
            bad=sorted(bad),
            skipped=[(index, EMPTY) for index in np.flatnonzero(empty).tolist()],
            noted=dict(+noted),
            engine=self.engine if texts else None,
        )

    def _ready_ids(self, record: Any, noted: Counter[str]) -> Array:
        """The ids without padding. This kind stores no loss mask, so `noted` counts the lost ones."""
        if not isinstance(record, dict):
            return checked_ids(record, self.tokenizer.info)
        ids, masks, unusable = read_ready(record, self.field, self.tokenizer.info)
        # A document's first token is never a label, whatever a mask says.
        lost = unusable + [name for name, mask in masks.items() if not mask[1:].all()]
        noted.update(left_out(f'"{name}"') for name in lost)
        return ids

    def _count_inner_terminators(self, documents: Documents) -> int:
        """How many EOS tokens neither end a document nor, where EOS is also BOS, start one."""
        info, ids, starts = self.tokenizer.info, documents.ids, documents.starts
        if info.eos_id is None:
            return 0
        found = ids == info.eos_id
        found[starts[1:] - 1] = False
        if info.bos_id == info.eos_id:
            found[starts[:-1]] = False
        return int(np.count_nonzero(found))

    def _encode_texts(self, texts: list[str], noted: Counter[str]) -> Tokens:
        """The wrapped ids, with none for a text without tokens. `noted` counts the special tokens spelled."""
        if not texts:
            return from_arrays([])
        sizes = sizes_of(texts)
        spelled = spells(texts, sizes, self.tokenizer.specials)
        ids, lengths = self._load().encode(texts, sizes)
        filled = lengths > 0
        ids, head = ids.astype(self.tokenizer.info.dtype, copy=False), self.tokenizer.wrapping.prefix
        ids, lengths[filled] = wrap(ids, lengths[filled], head, self._tail(), once=self._parses)
        noted[SPELLS_SPECIAL] = int(np.count_nonzero(spelled[filled]))
        noted[SPECIALS_AS_TEXT] = 0 if self._parses else int(spelled[filled].sum())
        return Tokens(ids, lengths)
