"""Plain records: a text, or ready token ids."""

import dataclasses
import numbers
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from ....shards import UsageError
from ....shards.advice import option
from ....shards.arrays import Array
from ....shards.format.documents import Documents
from ....shards.format.tokenizer import FIM_SPAN
from ...declaring import declare, declared
from ...inputs import BadRecordError, value_at
from ...tokenizing.searching import SURROGATES, spells
from ...tokenizing.tokens import Tokens, from_arrays, interleave, pick, sizes_of, wrap
from ..encoder import (
    EMPTY,
    INNER_TERMINATORS,
    SPECIALS_AS_TEXT,
    SPELLS_SPECIAL,
    SURROGATE,
    SURROGATE_MESSAGE,
    TRIMMED,
    UNKNOWN_TOKENS,
    Encoded,
    Encoder,
    part_names,
)
from ..ready_ids import checked_ids, keys_beside, misfits, read_ready

if TYPE_CHECKING:
    from .infilling import Infiller

_LEAVE_OUT_HELP = "parts of a record that its document may lack, such as images, reasoning or labels"
_FIM_OPTIONS = ("fim_span", "fim_tokens", "fim_suffix_first", "fim_seed")


def _share(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise UsageError(f"{option(name)} cannot be {value!r}. Give a share from 0 to 1, as 0.5.")
    return float(value)


def _sentinel_names(value: Any) -> list[str]:
    names = list(value) if isinstance(value, list | tuple) else []
    if not all(isinstance(name, str) and name.strip() for name in names) or not (
        3 <= len(set(names)) == len(names) <= 4
    ):
        raise UsageError(
            f"{option('fim_tokens')} cannot be {value!r}. List three different tokens, for the prefix, the "
            "suffix and the middle. A fourth, if given, ends a middle in place of EOS."
        )
    return names


@dataclass(frozen=True, kw_only=True)
class TextEncoder(Encoder):
    """A text gets the tokenizer's wrapping, and an EOS if that has no end. Ready ids get only `bos`.

    With `fim`, `tokenizer` becomes one that has the sentinels. That is the one for the corpus to store.
    """

    bos: bool = declare(False, "start each document with BOS, or with EOS if the tokenizer has none")
    fim: float | None = declare(
        None,
        "the share of texts, and of long texts' stretches, to fill in the middle",
        "SHARE",
        parse=float,
        convert=partial(_share, "fim"),
    )
    fim_span: int = declare(
        FIM_SPAN,
        f"the tokens in a stretch; rows must be a multiple (default: {FIM_SPAN})",
        "N",
        parse=int,
        least=16,
    )
    fim_tokens: list[str] | None = declare(
        None,
        "the sentinels of the prefix, suffix and middle, added if missing (default: the tokenizer's own)",
        "TOKEN",
        convert=_sentinel_names,
        many=True,
    )
    fim_suffix_first: float = declare(
        0.5,
        "the share of filled stretches whose suffix comes first (default: 0.5)",
        "SHARE",
        parse=float,
        convert=partial(_share, "fim_suffix_first"),
    )
    fim_seed: int = declare(0, "gives other stretches and cuts (default: 0)", "N", parse=int, least=0)
    leave_out: list[str] | None = declare(None, _LEAVE_OUT_HELP, "NAME", convert=part_names, many=True)
    _infiller: "Infiller | None" = dataclasses.field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._head()
        if self.fim is None:
            options = declared(TextEncoder)
            if given := [name for name in _FIM_OPTIONS if getattr(self, name) != options[name].default]:
                raise UsageError(f"{option(given[0])} has no use alone. Pass {option('fim', 0.5)} as well.")
        elif self.fim or self.fim_tokens:
            self._prepare_infilling(self.fim)

    def _prepare_infilling(self, share: float) -> None:
        from .infilling import Infiller
        from .sentinels import continuing, with_sentinels

        if self._parses:
            raise UsageError(
                f"{option('fim')} cuts at any character, also inside a special token's spelling, and no "
                f"text may spell its sentinels. Pass {option('special_tokens', 'text')}."
            )
        tokenizer, ids = with_sentinels(self.tokenizer, self.fim_tokens)
        if not (closing := ids[3:] or self._tail()):
            raise UsageError(f"{option('fim')} ends each middle with EOS. Leave out {option('eos', False)}.")
        infiller = Infiller(
            share=share,
            suffix_first=self.fim_suffix_first,
            span=self.fim_span,
            seed=self.fim_seed,
            tokenizers=(tokenizer, continuing(tokenizer)),
            fast=self.fast,
            sentinels=ids[:3],
            head=self._head(),
            closing=closing,
            tail=self._tail(),
        )
        vars(self).update(tokenizer=tokenizer, _infiller=infiller)

    def _head(self) -> tuple[int, ...]:
        """What goes before a text: the tokenizer's own opening, or else the BOS that we add."""
        info, prefix = self.tokenizer.info, self.tokenizer.wrapping.prefix
        if prefix or not self.bos:
            return prefix
        if (first := info.eos_id if info.bos_id is None else info.bos_id) is None:
            raise UsageError(
                f"The tokenizer {info.name!r} has neither BOS nor EOS to start documents with. Give it one, "
                f"or leave out {option('bos', True)}."
            )
        return (first,)

    @property
    def fields(self) -> tuple[str, ...]:
        return keys_beside(self.field)

    def identity(self, record: Any) -> bytes:
        [record] = self._unwrapped([record])
        if isinstance(record, str):
            return record.encode("utf-8", "surrogatepass")
        return self._ready_ids(record, Counter()).astype("<u4").tobytes()

    def encode(self, records: list[Any]) -> Encoded:
        records, bad = self._unwrapped(records), []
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
                    rows.append(self._opened(self._ready_ids(records[index], noted)))
                except BadRecordError as error:
                    bad.append((index, error.reason, error.message))
                    rows.append(np.empty(0, np.uint32))
            tokens = interleave(is_text, tokens, from_arrays(rows))

        empty = tokens.lengths == 0
        stored = np.flatnonzero(~empty)
        empty[[index for index, _, _ in bad]] = False
        documents = self.tokenizer.wrapping.documents(tokens.ids, tokens.lengths[stored], 0, stored)
        noted[UNKNOWN_TOKENS] = self._count_unknown(documents.ids)
        noted[INNER_TERMINATORS] += self._count_inner_terminators(documents)
        return Encoded(
            documents=documents,
            bad=sorted(bad),
            skipped=[(index, EMPTY) for index in np.flatnonzero(empty).tolist()],
            noted=dict(+noted),
            engine=self.engine if texts else None,
        )

    def _unwrapped(self, records: list[Any]) -> list[Any]:
        """A field that is named as ids are, such as "tokens", may hold a text after all."""
        if not self._reads_masks:
            return records
        values = (value_at(each, self.field) if isinstance(each, dict) else None for each in records)
        return [
            value if isinstance(value, str) else each for value, each in zip(values, records, strict=True)
        ]

    @cached_property
    def _reads_masks(self) -> bool:
        return bool(self.fields)

    def has_mask(self, record: Any) -> bool:
        """Whether a record has ready ids with a mask that is to be used, which this kind cannot store."""
        try:
            hiding = read_ready(record, self.field, self.tokenizer.info).hiding()
        except BadRecordError:
            return False
        return bool(set(hiding).difference(self.leave_out or ()))

    def _ready_ids(self, record: Any, noted: Counter[str]) -> Array:
        """The ids without padding. `noted` counts the masks that are left out."""
        if not isinstance(record, dict):
            return checked_ids(record, self.tokenizer.info)
        ready = read_ready(record, self.field, self.tokenizer.info)
        advice = f"To store which tokens are labels, pass {option('kind', 'chat')}"
        noted.update(self._allow_loss(misfits(ready.unusable) | dict.fromkeys(ready.hiding(), advice)))
        return ready.ids

    def _opened(self, ids: Array) -> Array:
        """Ready ids as they are stored."""
        if self.fim and len(ids):
            finding = f"the record holds token ids, and {option('fim')} cuts a text at its characters"
            raise BadRecordError("not text", finding)
        head = np.array(self._head() if self.bos and len(ids) else (), ids.dtype)
        return ids if np.array_equal(ids[: len(head)], head) else np.concatenate([head, ids])

    def _count_inner_terminators(self, documents: Documents) -> int:
        """How many EOS tokens neither end a document nor, where EOS is also BOS, start one."""
        info, ids, starts = self.tokenizer.info, documents.ids, documents.starts
        if info.eos_id is None:
            return 0
        found = ids == info.eos_id
        found[starts[1:] - 1] = False
        if info.eos_id in (info.bos_id, *self._head()):
            found[starts[:-1]] = False
        return int(np.count_nonzero(found))

    def _encode_texts(self, texts: list[str], noted: Counter[str]) -> Tokens:
        """The wrapped ids, with none for a text without tokens. `noted` counts the special tokens spelled."""
        if not texts:
            return from_arrays([])
        if self._parses:
            given, texts = texts, list(map(self._trimmed, texts))
            noted[TRIMMED] = int(np.count_nonzero(sizes_of(texts) < sizes_of(given)))
        sizes = sizes_of(texts)
        spelled = spells(texts, sizes, self.tokenizer.specials)
        ids, lengths = self._load().encode(texts, sizes)
        changed = self._infiller.fill(texts, Tokens(ids, lengths), noted) if self._infiller else {}
        filled, ids = lengths > 0, ids.astype(self.tokenizer.info.dtype, copy=False)
        ids, lengths[filled] = wrap(ids, lengths[filled], self._head(), self._tail(), once=self._parses)
        noted[SPELLS_SPECIAL] = int(np.count_nonzero(spelled[filled]))
        noted[SPECIALS_AS_TEXT] = 0 if self._parses else int(spelled[filled].sum())
        if not changed:
            return Tokens(ids, lengths)
        plain = np.isin(np.arange(len(texts)), list(changed), invert=True)
        return interleave(
            plain, Tokens(ids[plain.repeat(lengths)], lengths[plain]), from_arrays([*changed.values()])
        )
