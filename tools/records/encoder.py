"""The base class of all kinds of record, with the one loop that turns records into documents.

`Encoder.encode` has two steps, which each kind fills in. `_read` checks one record and picks its fields.
`_documents` then tokenizes all the good ones together, which is much faster than one by one.
"""

import dataclasses
import functools
import re
import shlex
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from ...shards import UsageError
from ...shards.advice import option, spelled
from ...shards.arrays import Ints
from ...shards.format.documents import Documents, hashes_of
from ...shards.format.manifest import Column
from ...shards.format.reader import ShardReader
from ..declaring import declare
from ..inputs import EMPTY as EMPTY
from ..inputs import BadRecordError
from ..tokenizing.searching import any_of, spells
from ..tokenizing.tokens import Tokens, from_arrays, sizes_of
from .fields import WRONG_SHAPE

if TYPE_CHECKING:
    from ..tokenizing import ResolvedTokenizer
    from ..tokenizing.guard import Loaded

# The reasons under which records are counted.
SPELLS_SPECIAL = "spells a special token"
NOT_WHOLE = "not stored whole"
TRIMMED = "white space after the last EOS removed"
# These three count tokens, not records.
UNKNOWN_TOKENS = "unknown tokens"
INNER_TERMINATORS = "terminators inside documents"
SPECIALS_AS_TEXT = "special tokens left as text"


def skip(reason: str) -> BadRecordError:
    """Raise this for a record that holds nothing to store. It is counted, and never stops a build."""
    return BadRecordError(reason, reason, bad=False)


def list_option(name: str, values: Sequence[str]) -> str:
    """An option that takes several words, as the caller would write it."""
    return spelled(python=option(name, list(values)), command=f"{option(name)} {shlex.join(values)}")


def part_names(value: Any) -> list[str]:
    """The option `leave_out` as a sorted list."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        example = list_option("leave_out", ["images", "name"])
        raise UsageError(f"{option('leave_out')} cannot be {value!r}. List names, as in {example}.")
    return sorted(set(names))


@dataclass(frozen=True, kw_only=True)
class Encoded:
    """What became of some records. Each is in exactly one of `documents`, `bad` and `skipped`."""

    #: Its `lines` are the documents' indexes among the records. The documents of one record share an index.
    #: Its `hashes` are None if all records are plain texts, each of which is then its own identity.
    documents: Documents
    #: Index, reason and message of the records that `on_error` decides about, in order.
    bad: list[tuple[int, str, str]]
    #: Index and reason of the records that hold nothing to store, in order.
    skipped: list[tuple[int, str]]
    #: For each reason to mention a stored record, how many have it. Also the counts of odd tokens.
    noted: dict[str, int]
    #: The engine that made the ids, or None if there was no text.
    engine: str | None
    #: For a kind with classes, each thing seen about them, with the index of the first record that showed it.
    seen: dict[Any, int]


class RecordBatch:
    """The records of one call of `encode` as they are worked on, and what is found out about them."""

    def __init__(self, records: list[Any]) -> None:
        #: What has become of each record that is still good, and its index among all the records.
        self.values = records
        self.indexes: Ints = np.arange(len(records))
        #: The identity of each good record, by its index.
        self.identities: dict[int, bytes] | None = None
        self.rejected: dict[int, BadRecordError] = {}
        self.noted: Counter[str] = Counter()
        self.seen: dict[Any, int] = {}
        self.needs_engine = True

    def apply(self, step: Callable[[Any], Any]) -> None:
        """Replace each value by `step(value)`. A record for which that raises `BadRecordError` drops out."""
        good = {}
        for index, value in zip(self.indexes.tolist(), self.values, strict=True):
            try:
                good[index] = step(value)
            except BadRecordError as error:
                self.rejected[index] = error.with_traceback(None)
            except RecursionError:
                self.rejected[index] = BadRecordError(WRONG_SHAPE, "the record is nested too deeply")
        self.values, self.indexes = list(good.values()), np.fromiter(good, np.int64, len(good))

    def read(self, read: Callable[[Any], tuple[bytes, Any]]) -> None:
        """As `apply`, for a step that also returns the record's identity."""
        self.apply(read)
        self.identities = dict(zip(self.indexes.tolist(), (each[0] for each in self.values), strict=True))
        self.values = [each[1] for each in self.values]


@dataclass(frozen=True, kw_only=True)
class Encoder(ABC):
    """Turns one kind of record into documents. Each field made by `declare` is an option of the build.

    It is cheap to pickle: each process loads the engine when it needs it.
    """

    tokenizer: "ResolvedTokenizer"
    #: The reading option of this name. It is "text" when the caller gave none.
    field: str = "text"
    eos: bool = declare(True, "add no EOS to documents")
    special_tokens: str | None = declare(
        None, "what text that spells a special token becomes", choices=("text", "parse")
    )
    fast: bool = True
    #: It is an option only of the kinds that declare it again.
    leave_out: list[str] | None = None

    columns: ClassVar[tuple[Column, ...]] = ()
    #: Whether it needs each token's place in the text, which only some fast engines can give.
    locates: ClassVar[bool] = False
    #: A record with all the keys of one of these is probably of this kind, which an error then suggests.
    telling_keys: ClassVar[tuple[set[str], ...]] = ()

    @property
    @abstractmethod
    def fields(self) -> tuple[str, ...]:
        """The top-level keys or columns that are read where a record has them. With none, only `field` is."""

    @abstractmethod
    def _read(self, record: Any) -> tuple[bytes, Any]:
        """A record's identity, and what `_documents` needs of it. Raises `BadRecordError` or `skip`.

        Records with one identity fall on the same side of a holdout. It is stored, so it must not change.
        """

    @abstractmethod
    def _documents(self, batch: RecordBatch) -> Documents:
        """The documents for `batch.values`, with `batch.indexes` as their `lines`.

        A record that gets no document, and is not put into `batch.rejected`, is counted as empty.
        """

    def encode(self, records: list[Any]) -> Encoded:
        """A record's result does not depend on the others, nor on the engine.

        Raises `EngineMismatchError` if the fast engine gave wrong ids. Redo its work `with_reference()`.
        """
        batch = RecordBatch(records)
        self._read_all(batch)
        documents = self._documents(batch)
        if batch.identities is not None:
            hashes = hashes_of(map(batch.identities.__getitem__, documents.lines.tolist()))
            documents = dataclasses.replace(documents, hashes=hashes)
        if (unknown := self.tokenizer.unknown_id) is not None:
            batch.noted[UNKNOWN_TOKENS] = int(np.count_nonzero(documents.ids == unknown))
        is_empty = np.ones(len(records), bool)
        is_empty[documents.lines] = False
        empty = dict.fromkeys(np.flatnonzero(is_empty).tolist(), skip(EMPTY))
        rejected = sorted((empty | batch.rejected).items())
        return Encoded(
            documents=documents,
            bad=[(index, why.reason, why.message) for index, why in rejected if why.bad],
            skipped=[(index, why.reason) for index, why in rejected if not why.bad],
            noted=dict(+batch.noted),
            engine=self.engine if batch.needs_engine else None,
            seen=batch.seen,
        )

    def _read_all(self, batch: RecordBatch) -> None:
        def read_object(record: Any) -> tuple[bytes, Any]:
            if not isinstance(record, dict):
                raise BadRecordError(WRONG_SHAPE, "the record is not an object with named fields")
            return self._read(record)

        batch.read(read_object)

    def for_append(self, corpus: ShardReader) -> Self:
        """The encoder that continues this corpus, where that takes more than the corpus's options."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        # What this process has cached, such as compiled templates, stays behind.
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    def expand(self, value: Any) -> list[dict[str, Any]] | None:
        """The records nested in one JSON value, or None if it is a record itself."""
        return None

    def refuse_templated(self, first_records: list[Any]) -> None:
        """Raise a `UsageError` if the records look as if they had been through a chat template."""
        texts = [record for record in first_records if isinstance(record, str) and record]
        found = [match[0] for match in map(self._specials.search, texts) if match]
        if self.special_tokens is None and 2 * len(found) > len(texts):
            raise UsageError(
                f"{len(found):,} of the first {len(texts):,} records spell a special token, such as "
                f"{found[0]!r}, so the text was probably templated already. "
                f"Pass {option('special_tokens', 'parse')} to store those as special tokens, "
                f"or {option('special_tokens', 'text')} to keep them as text."
            )

    def with_reference(self) -> Self:
        return dataclasses.replace(self, fast=False)

    @property
    def engine(self) -> str:
        """The engine's name. This loads it."""
        return self._load().name

    def advice(self, engine: str) -> str | None:
        """What to tell the user when `engine` did the work and a faster one could be installed."""
        from ..tokenizing.guard import missing_engines
        from ..tokenizing.reference import REFERENCE

        if engine == REFERENCE and self.fast and missing_engines(self.tokenizer):
            return "Tokenizing is much slower without the fast engines: pip install 'tokenfeed[fast]'."
        return None

    @property
    def _parses(self) -> bool:
        return self.special_tokens == "parse"

    @functools.cached_property
    def _specials(self) -> re.Pattern[str]:
        return any_of(self.tokenizer.specials)

    def _tokenize(self, texts: list[str]) -> tuple[Tokens, Ints]:
        """The texts' ids with nothing round them, and how many special tokens each text spells."""
        if not texts:
            return from_arrays([]), np.zeros(0, np.int64)
        sizes = sizes_of(texts)
        return self._load().encode(texts, sizes), spells(texts, sizes, self.tokenizer.specials)

    def _note_spelled(self, batch: RecordBatch, spelled: Ints) -> None:
        """`spelled` has, for each document, how many special tokens its text spells."""
        batch.noted[SPELLS_SPECIAL] = int(np.count_nonzero(spelled))
        batch.noted[SPECIALS_AS_TEXT] = 0 if self._parses else int(spelled.sum())

    def _allow_loss(self, lost: Mapping[str, str]) -> list[str]:
        """Raise a `BadRecordError` if a document would lack a part that `leave_out` does not name.

        `lost` has advice for each part that it lacks, by the part's name. Returns a note for each.
        """
        if not lost:
            return []
        allowed = self.leave_out or []
        if names := sorted(lost.keys() - allowed):
            parts = ", ".join(f'"{name}"' for name in names)
            advice = " ".join(dict.fromkeys(f"{lost[name]}." for name in names))
            cure = f"To store the rest, pass {list_option('leave_out', allowed + names)}"
            raise BadRecordError(NOT_WHOLE, f"its document would lack {parts}. {advice} {cure}")
        return [f'"{name}" left out' for name in sorted(lost)]

    def _trimmed(self, text: str) -> str:
        """A text that is parsed, without white space after its last terminator.

        Chat templates print a newline there, and the terminator would otherwise be added a second time.
        """
        if not self._parses or not text[-1:].isspace():
            return text
        trimmed = text.rstrip()
        return trimmed if trimmed.endswith(self._terminators) else text

    @functools.cached_property
    def _terminators(self) -> tuple[str, ...]:
        """The spellings of the last token that is added to a text."""
        last = self._tail()[-1:]
        return tuple(name for name, id_ in self.tokenizer.specials.items() if id_ in last)

    def _load(self) -> "Loaded":
        from ..tokenizing.guard import load_engine

        return load_engine(self.tokenizer, parse=self._parses, fast=self.fast, offsets=self.locates)

    def _tail(self) -> tuple[int, ...]:
        """What follows a text: the tokenizer's own terminator, or else the EOS that we add."""
        info, suffix = self.tokenizer.info, self.tokenizer.wrapping.suffix
        if suffix or not self.eos:
            return suffix
        if info.eos_id is None:
            raise UsageError(
                f"The tokenizer {info.name!r} has no EOS token to end documents with. "
                f"Give it one, or pass {option('eos', False)} to store documents without a terminator."
            )
        return (info.eos_id,)
