"""From a label as a file spells it to the name of a class, a list of them, or a number."""

import ast
import functools
import math
import os
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from ...shards import Corpus, UsageError
from ...shards.advice import option
from ...shards.format.labels import listed
from ...shards.views.table import MISSING_CELLS
from ..inputs import BadRecordError

BAD_LABEL = "bad label"
UNKNOWN_LABEL = "unknown label"
#: More classes than this come from a column of ids or texts, and would swell the manifest.
MOST_CLASSES = 100_000
#: What data sets write where a record has no label.
NO_LABEL_MARKS = frozenset({"-1", "-100", *MISSING_CELLS, "<NA>", "\\N", "-", "?", "unlabeled", "unlabelled"})
_LONGEST_NAME = 256
_LARGEST = float(np.finfo(np.float32).max)

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
# "007" and "1.10" stay as they are, since such codes differ from "7" and "1.1".
_WHOLE = re.compile(r"([-+]?(?:0|[1-9]\d*))(?:\.0*)?", re.ASCII)
# As numpy's savetxt and spreadsheets write numbers. Without the sign, as in "1E5", it may be a code.
_SCIENTIFIC = re.compile(r"[-+]?\d(\.\d+)?[eE][-+]\d\d?", re.ASCII)
_UNFIT = re.compile("[\0\n\ud800-\udfff]")
# One item of a list as JSON, Python or numpy prints it. numpy puts no commas between them.
_ITEM = re.compile(
    r"""\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[-+]?\d+\.?\d*|null|None|nan|True|False)\s*(?:,|(?<=\s)|\Z)\s*""",
    re.DOTALL,
)


class FlagWord(str):
    """A word after `--label-names`. One alone is a corpus, or several names with commas between them."""

    __slots__ = ()


def checked_names(given: Any) -> list[str]:
    """The option `label_names` as a list of names."""
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], FlagWord):
        given = str(given[0])
    if isinstance(given, str) and "," in given and not os.path.isdir(given):
        given = given.split(",")
    if isinstance(given, str | os.PathLike):
        given = Corpus(given)
    if isinstance(given, Corpus):
        if not given.label_names:
            raise UsageError(f"{given.url} has no classes. Give {option('label_names')} the training corpus.")
        return given.label_names
    given = getattr(given, "names", given)  # A ClassLabel.
    if not isinstance(given, list | tuple | np.ndarray) or not len(given):
        advice = "Give a list of the classes in order, or the training corpus"
        raise UsageError(f"{option('label_names')} cannot be {given!r}. {advice}.")
    try:
        return list(distinct_names(given))
    except BadRecordError as error:
        raise UsageError(f"{option('label_names')}: {error.message}.") from None


def distinct_names(values: Any) -> tuple[str, ...]:
    if len(values) > MOST_CLASSES:
        raise BadRecordError(BAD_LABEL, f"there are more than {MOST_CLASSES:,} classes")
    names: dict[str, None] = {}
    for name in map(name_of, values):
        if not name or name in names:
            finding = f"two classes are named {name!r}" if name else "a class has no name"
            raise BadRecordError(BAD_LABEL, f"{finding}. Give each its own")
        names[name] = None
    return tuple(names)


def name_of(value: Any) -> str:
    """The name of a class, which is the same for 1, 1.0 and "1". It is "" for a missing value."""
    value = unwrapped(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float | Decimal):
        if math.isinf(value):
            raise BadRecordError(BAD_LABEL, f"the label is {value}")
        value = "" if math.isnan(value) else int(value) if value == int(value) else float(value)
    if not isinstance(value, str | int | float | None):
        raise BadRecordError(BAD_LABEL, f"a label is a {type(value).__name__}, not a name or a number")
    name = "" if value is None else str(value).strip()
    if len(name) > _LONGEST_NAME or _UNFIT.search(name):
        finding = f"the label {name[:40]!r} is not one line of at most {_LONGEST_NAME} characters"
        raise BadRecordError(BAD_LABEL, f"{finding}. Check {option('label')}")
    if _SCIENTIFIC.fullmatch(name) and float(name).is_integer():
        return str(int(float(name)))
    # The same accented letter has two spellings, which no reader can tell apart.
    return str(int(whole[1])) if (whole := _WHOLE.fullmatch(name)) else unicodedata.normalize("NFC", name)


def unwrapped(value: Any) -> Any:
    """Python's own value for an array, a tensor or one of their elements."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_number(name: str) -> bool:
    return bool(_NUMBER.fullmatch(name))


def in_order(names: Any) -> list[str]:
    """Numbers by value, and then other names by their characters."""
    return sorted(names, key=lambda name: (0, Decimal(name), name) if is_number(name) else (1, 0, name))


def as_list(value: Any) -> Sequence[Any] | None:
    """The items of a list, also of one that is written out in a table's cell. None for anything else."""
    if not isinstance(value, str):
        value = unwrapped(value)
        return value if isinstance(value, list | tuple) else None
    text = value.strip()
    if not (text.startswith("[") and text.endswith("]")):
        return None
    try:
        return msgspec.json.decode(text, type=list)
    except (ValueError, RecursionError):
        pass
    items, at, text = [], 0, text[1:-1].strip()
    while found := _ITEM.match(text, at):
        try:
            items.append(None if found[1] in ("null", "nan") else ast.literal_eval(found[1]))
        except (SyntaxError, ValueError):
            return None
        at = found.end()
    return items if at == len(text) else None


def number_of(value: Any) -> str:
    """A label for regression, as the text that is stored. It is "" for a missing value."""
    value = unwrapped(value)
    if isinstance(value, str) and is_number(value := value.strip()):
        value = float(value)
    if value is None or value != value or (isinstance(value, str) and (not value or value in MISSING_CELLS)):
        return ""
    if not isinstance(value, int | float | Decimal) or not -_LARGEST <= value <= _LARGEST:
        finding = f"the label {repr(value)[:40]} is not one number that float32 can hold"
        raise BadRecordError(BAD_LABEL, f"{finding}. Write it as 1234.5, or leave out {option('regression')}")
    return repr(float(value) + 0.0)


class Naming:
    """Names the labels of the records that have one `ClassLabel`, or none.

    A whole number is an index into the `ClassLabel`, or else into `label_names` if none of those is a number.
    Where either gives the classes, a mark such as -1 or NA that is none of them stands for no label.
    """

    def __init__(self, class_label: Sequence[str] | None, label_names: Sequence[str] | None) -> None:
        self.class_label = None if class_label is None else distinct_names(class_label)
        self._allowed = dict.fromkeys(label_names or ())
        self._by_number = self.class_label or (None if any(map(is_number, self._allowed)) else label_names)
        self._cached = functools.lru_cache(maxsize=MOST_CLASSES, typed=True)(self._name)

    def __call__(self, value: Any) -> str:
        """Raises `BadRecordError`."""
        return self._cached(value) if type(value) in (str, int) else self._name(value)

    def _name(self, value: Any) -> str:
        name = name_of(value)
        classes = self.class_label or self._allowed
        if classes and name in NO_LABEL_MARKS and name not in classes:
            return ""
        if self._by_number and _WHOLE.fullmatch(name):
            if not -1 <= int(name) < len(self._by_number):
                known = f"{listed(self._by_number)} are numbered 0 to {len(self._by_number) - 1:,}"
                raise BadRecordError(UNKNOWN_LABEL, f"the label is {name}, and the classes {known}")
            name = "" if name == "-1" else self._by_number[int(name)]
        if name and self._allowed and name not in self._allowed:
            finding = f"the label {name!r} is not among the classes {listed(list(self._allowed))}"
            raise BadRecordError(
                UNKNOWN_LABEL, f"{finding}. Correct it, or add it to {option('label_names')}"
            )
        return name
