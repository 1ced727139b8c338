"""Plain records: a text, or ready token ids."""

import dataclasses
import numbers
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ....shards import UsageError
from ....shards.advice import option
from ....shards.arrays import Array
from ....shards.format.documents import Documents
from ....shards.format.reader import ShardReader
from ....shards.format.tokenizer import FIM_SPAN
from ....shards.scan import scan
from ....shards.views.query import Query
from ...declaring import declare, declared
from ...inputs import BadRecordError, value_at
from ...tokenizing.searching import SURROGATES
from ...tokenizing.tokens import Tokens, from_arrays, interleave, pick, sizes_of, wrap
from ..encoder import INNER_TERMINATORS, TRIMMED, Encoder, RecordBatch, part_names
from ..fields import require_unicode
from ..ready_ids import checked_ids, keys_beside, mask_advice, read_ready

if TYPE_CHECKING:
    from .infilling import Infiller

_LEAVE_OUT_HELP = "parts of a record that its document may lack, such as images, reasoning or labels"
_FIM_OPTIONS = ("fim_span", "fim_tokens", "fim_suffix_first", "fim_seed")

#: A record's ready ids as they are stored, and a note for each of its masks that was left out.
_ReadyIds = tuple[Array, list[str]]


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
    #: It is no option. `for_append` sets it.
    middles_end_with_tail: bool = False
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
        if not (closing := self._tail() if self.middles_end_with_tail else ids[3:] or self._tail()):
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

    def for_append(self, corpus: ShardReader) -> Self:
        """A corpus whose middles end as its documents do goes on in that way, whatever the model's custom."""
        if self._infiller and self._infiller.is_ended_by_tail(each.ids for each in scan(Query(corpus))):
            return dataclasses.replace(self, middles_end_with_tail=True)
        return self

    def _read_all(self, batch: RecordBatch) -> None:
        # Plain texts need no work one by one, which would be slow where they are short.
        if set(map(type, batch.values)) != {str} or SURROGATES.found_in(batch.values).any():
            batch.read(self._read)

    def _read(self, record: Any) -> tuple[bytes, str | _ReadyIds]:
        # A field that is named as ids are, such as "tokens", may hold a text after all.
        text = value_at(record, self.field) if isinstance(record, dict) and self.fields else record
        if isinstance(text, str):
            require_unicode(text)
            return text.encode(), text
        if isinstance(record, dict):
            ready = read_ready(record, self.field, self.tokenizer.info)
            advice = f"To store which tokens are labels, pass {option('kind', 'chat')}"
            lost = mask_advice(ready.unusable) | dict.fromkeys(ready.hiding(), advice)
            ids, notes = ready.ids, self._allow_loss(lost)
        else:
            ids, notes = checked_ids(record, self.tokenizer.info), []
        return ids.astype("<u4").tobytes(), (self._opened(ids), notes)

    def _documents(self, batch: RecordBatch) -> Documents:
        is_text = np.frombuffer(bytes(map(isinstance, batch.values, repeat(str))), bool)
        texts = batch.values if is_text.all() else pick(batch.values, is_text)
        batch.needs_engine = bool(texts)
        tokens = self._encode_texts(texts, batch)
        if not is_text.all():
            ready: list[Any] = pick(batch.values, ~is_text)
            batch.noted.update(note for _, notes in ready for note in notes)
            tokens = interleave(is_text, tokens, from_arrays([ids for ids, _ in ready]))
        filled = tokens.lengths > 0
        documents = self.tokenizer.wrapping.documents(
            tokens.ids, tokens.lengths[filled], 0, batch.indexes[filled]
        )
        batch.noted[INNER_TERMINATORS] += self._count_inner_terminators(documents)
        return documents

    def has_mask(self, record: Any) -> bool:
        """Whether a record has ready ids with a mask that is to be used, which this kind cannot store."""
        try:
            hiding = read_ready(record, self.field, self.tokenizer.info).hiding()
        except BadRecordError:
            return False
        return bool(set(hiding).difference(self.leave_out or ()))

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

    def _encode_texts(self, texts: list[str], batch: RecordBatch) -> Tokens:
        """The ids with the special tokens round them. A text that has no tokens gets none of those."""
        if not texts:
            return from_arrays([])
        if self._parses:
            given, texts = texts, list(map(self._trimmed, texts))
            batch.noted[TRIMMED] = int(np.count_nonzero(sizes_of(texts) < sizes_of(given)))
        (ids, lengths), spelled = self._tokenize(texts)
        changed = self._infiller.fill(texts, Tokens(ids, lengths), batch.noted) if self._infiller else {}
        filled, ids = lengths > 0, ids.astype(self.tokenizer.info.dtype, copy=False)
        ids, lengths[filled] = wrap(ids, lengths[filled], self._head(), self._tail(), once=self._parses)
        self._note_spelled(batch, spelled[filled])
        if not changed:
            return Tokens(ids, lengths)
        plain = np.isin(np.arange(len(texts)), list(changed), invert=True)
        return interleave(
            plain, Tokens(ids[plain.repeat(lengths)], lengths[plain]), from_arrays([*changed.values()])
        )
