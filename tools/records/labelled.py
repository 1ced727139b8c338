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
from ...shards.format.documents import Documents
from ...shards.format.labels import count_labelled
from ..declaring import declare
from ..inputs import class_names
from ..tokenizing.searching import spells
from ..tokenizing.tokens import Tokens, from_arrays, sizes_of
from .encoder import EMPTY, SPECIALS_AS_TEXT, SPELLS_SPECIAL, UNKNOWN_TOKENS, Encoded, Encoder
from .label_values import FlagWord, Naming, checked_names
from .structured import read_each

NO_LABEL = "has no label"

#: What some record showed. "name" comes with a class, and "order" with a `ClassLabel`'s, one a line. "single"
#: and "multi" are the shapes of a label, and come with "". "list" comes with "01" or "10" for a list that may
#: be a one-hot row, and with "" for any other.
Seen = tuple[Literal["name", "order", "single", "multi", "list"], str]
_Read = TypeVar("_Read")


def _one_or_several(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    return value[0] if len(value) == 1 else list(value)


@dataclass(frozen=True, kw_only=True)
class EncodedLabels(Encoded):
    #: For each thing seen, the index of the first record that showed it.
    seen: dict[Seen, int]


@dataclass(frozen=True, kw_only=True)
class LabelledEncoder(Encoder):
    """Checks records one by one, and tokenizes them together.

    A document has the tokenizer's own special tokens and no added EOS, as the model's head was made for.
    """

    #: It is a list only for a classifier that has a column for each class.
    label: Any = declare(
        "label",
        "the key, column or nested.path of the label or tags (default: label), or a 0/1 column per class",
        "PATH",
        convert=_one_or_several,
        many=True,
    )
    label_names: list[str] | None = declare(
        None,
        "the classes in order, or a corpus to take them from (default: those found, sorted)",
        "NAME|CORPUS",
        parse=FlagWord,
        convert=checked_names,
        many=True,
    )

    def __post_init__(self) -> None:
        paths = self._label_paths
        named = all(isinstance(path, str) and path not in ("", self.field) for path in paths)
        if not paths or not named or len(set(paths)) < len(paths):
            advice = "Name the field that holds the label, which is not that of the text"
            raise UsageError(f"{option('label')} cannot be {self.label!r}. {advice}.")

    @property
    def _label_paths(self) -> list[str]:
        return self.label if isinstance(self.label, list) and self.problem == "single" else [self.label]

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
        namings = functools.cache(lambda names: Naming(names, self.label_names))

        def read_one(record: dict[str, Any]) -> tuple[_Read, Naming]:
            naming = namings(self._class_label(record))
            return read(record, naming), naming

        good, bad = read_each(records, read_one)
        firsts = {naming: index for index, (_, naming) in reversed(good.items())}
        seen: dict[Seen, int] = {}
        for naming, index in sorted(firsts.items(), key=lambda pair: pair[1]):
            if naming.class_label and self.problem != "regression":
                seen.setdefault(("order", "\n".join(naming.class_label)), index)
        return {index: value for index, (value, _) in good.items()}, bad, seen

    def _class_label(self, record: dict[str, Any]) -> tuple[str, ...] | None:
        """The classes in order, if the input names them."""
        return class_names(record, self.label)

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
