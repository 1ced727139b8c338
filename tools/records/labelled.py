"""What the kinds with classes share: their options, and reporting the classes that they meet."""

import functools
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Ints
from ...shards.documents import Documents
from ...shards.labels import count_labelled
from ..declaring import declare
from ..inputs.class_names import CLASS_NAMES, ClassNames
from ..tokenizing.spelling import spells
from ..tokenizing.tokens import Tokens, from_arrays, sizes_of
from .encoder import EMPTY, SPECIALS_AS_TEXT, SPELLS_SPECIAL, UNKNOWN_TOKENS, BadRecordError, Encoded, Encoder
from .label_values import FlagWord, Naming, checked_names
from .structured import WRONG_SHAPE

NO_LABEL = "has no label"

#: What some record showed. "name" comes with a class, and "order" with a `ClassLabel`'s, one a line. "single"
#: and "multi" are the shapes of a label, and come with "". "list" comes with "01" or "10" for a list that may
#: be a one-hot row, and with "" for any other.
Seen = tuple[Literal["name", "order", "single", "multi", "list"], str]
_Read = TypeVar("_Read")


@dataclass(frozen=True, kw_only=True)
class EncodedLabels(Encoded):
    #: For each thing seen, the index of the first record that showed it.
    seen: dict[Seen, int]


@dataclass(frozen=True, kw_only=True)
class LabelledEncoder(Encoder):
    """Checks records one by one, and tokenizes them together.

    A document has the tokenizer's own special tokens and no added EOS, as the model's head was made for.
    """

    label: str = declare("label", "the key, column or nested.path of the label or tags (default: label)")
    label_names: list[str] | None = declare(
        None,
        "the classes in order, or a corpus to take them from (default: those found, sorted)",
        "NAME|CORPUS",
        parse=FlagWord,
        convert=checked_names,
        many=True,
    )

    def __post_init__(self) -> None:
        if not isinstance(self.label, str) or self.label in ("", self.field):
            advice = "Name the field that holds the label, which is not that of the text"
            raise UsageError(f"{option('label')} cannot be {self.label!r}. {advice}.")

    @property
    @abstractmethod
    def problem(self) -> Literal["single", "regression", "tags"]:
        """The corpus's `Labels.problem`, unless its labels turn out to be lists."""

    @staticmethod
    def _top_level(*paths: str | None) -> tuple[str, ...]:
        return tuple(dict.fromkeys(key for path in paths if path for key in (path, path.partition(".")[0])))

    def _read_all(
        self, records: list[Any], read: Callable[[dict[str, Any], Naming], _Read]
    ) -> tuple[dict[int, _Read], list[tuple[int, str, str]], dict[Seen, int]]:
        """What `read` gives by each record's index, the bad records, and each `ClassLabel` that was met."""
        seen: dict[Seen, int] = {}

        @functools.cache
        def naming_for(own: ClassNames | None) -> Naming:
            return naming_of(own and own.names)

        @functools.cache
        def naming_of(names: tuple[str, ...] | None) -> Naming:
            naming = Naming(names, self.label_names)
            if naming.class_label and self.problem != "regression":
                seen["order", "\n".join(naming.class_label)] = index
            return naming

        good, bad = {}, []
        for index, record in enumerate(records):
            try:
                if not isinstance(record, dict):
                    raise BadRecordError(WRONG_SHAPE, "the record is not an object with named fields")
                good[index] = read(record, naming_for(record.get(CLASS_NAMES)))
            except BadRecordError as error:
                bad.append((index, error.reason, error.message))
        return good, bad, seen

    def _tokenize(self, texts: list[str]) -> tuple[Tokens, Ints]:
        """The texts' ids, and how many special tokens each text spells."""
        if not texts:
            return from_arrays([]), np.zeros(0, np.int64)
        sizes = sizes_of(texts)
        return self._load().encode(texts, sizes), spells(texts, sizes, self.tokenizer.specials)

    def _result(
        self,
        documents: Documents,
        read: Iterable[int],
        bad: list[tuple[int, str, str]],
        seen: dict[Seen, int],
        spelled: Ints,
        notes: dict[str, int],
    ) -> EncodedLabels:
        """`read` has the indexes of the good records, and `spelled` a count for each document."""
        noted = Counter(notes)
        noted[NO_LABEL] = len(documents) - count_labelled(documents)
        noted[SPELLS_SPECIAL] = int(np.count_nonzero(spelled))
        noted[SPECIALS_AS_TEXT] = 0 if self._parses else int(spelled.sum())
        noted[UNKNOWN_TOKENS] = self._count_unknown(documents.ids)
        empty = np.setdiff1d(np.fromiter(read, np.int64), documents.lines, assume_unique=True)
        return EncodedLabels(
            documents=documents,
            bad=bad,
            skipped=[(index, EMPTY) for index in empty.tolist()],
            noted=dict(+noted),
            engine=self.engine,
            seen=seen,
        )
