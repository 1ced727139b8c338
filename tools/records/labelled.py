"""What the kinds with classes share: their options, and reporting the classes that they meet."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

from ...shards import UsageError
from ...shards.advice import option
from ...shards.format.documents import Documents
from ...shards.format.labels import count_labelled
from ...shards.format.reader import ShardReader
from ..declaring import declare
from ..inputs import class_names
from .encoder import Encoder, RecordBatch
from .label_values import FlagWord, Naming, checked_names

NO_LABEL = "has no label"

#: A fact about the classes that some record showed. The build collects them to number the classes at its end.
#:   ("name", a class): a record has this class.
#:   ("order", the classes, one a line): an input lists its classes in this order, as a `ClassLabel` does.
#:   ("single", "") or ("multi", ""): a label is one class, or a list of them.
#:   ("list", "01" or "10"): a list may be a one-hot row. With "", it cannot be one.
Seen = tuple[Literal["name", "order", "single", "multi", "list"], str]


def _one_or_several(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    return value[0] if len(value) == 1 else list(value)


@dataclass(frozen=True, kw_only=True)
class LabelledEncoder(Encoder):
    """The base of the kinds "classify" and "tag".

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

    def for_append(self, corpus: ShardReader) -> Self:
        """Classes that were declared for the corpus also hold for what is added to it."""
        labels = corpus.manifest.labels
        if labels and labels.declared and not self.label_names:
            return dataclasses.replace(self, label_names=labels.names)
        return self

    def _class_label(self, record: dict[str, Any]) -> tuple[str, ...] | None:
        """The classes in order, if the input names them."""
        return class_names(record, self.label)

    def _naming(self, record: dict[str, Any]) -> Naming:
        """What turns this record's labels into the names of classes."""
        return self._namings(self._class_label(record))

    @functools.cached_property
    def _namings(self) -> Callable[[tuple[str, ...] | None], Naming]:
        return functools.lru_cache(16)(functools.partial(Naming, label_names=self.label_names))

    def _note_labels(self, batch: RecordBatch, documents: Documents, classes: dict[Seen, int]) -> None:
        """Report the classes that were met, after the order of any `ClassLabel`.

        The last item of each of `batch.values` is the record's `Naming`.
        """
        firsts: dict[Naming, int] = {}
        for index, value in zip(batch.indexes.tolist(), batch.values, strict=True):
            firsts.setdefault(value[-1], index)
        orders: dict[Seen, int] = {}
        for naming, index in firsts.items():
            if naming.class_label and self.problem != "regression":
                orders.setdefault(("order", "\n".join(naming.class_label)), index)
        batch.seen = orders | classes
        batch.noted[NO_LABEL] = len(documents) - count_labelled(documents)
