"""Finding the one type of a column whose values come from many records, files and tasks.

Arrow converts the values, but does not choose the type, because its inference changes values without a word.
It reads the cell 007 as 7, True among fractions as 1.0, and a time that follows a date as a date.
"""

import datetime
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ...shards import DataError, UsageError
from ...shards.views.extras import arrow
from ...shards.views.table import BUILT_IN, MISSING_CELLS, arrow_type, conform
from ..inputs.kept import Cell, NamedPath

# A value's kind is the name of its type in the manifest, such as "int64". A cell of a CSV file has this
# prefix, as in "cell:int64", because it stays text if another cell of its column is no number.
_CELL = "cell:"
# The kind of a value that no column can hold is this prefix, followed by a description for the error.
_UNFIT = "unfit:"
_KINDS = {
    type(None): "null",
    bool: "bool",
    bytes: "binary",
    datetime.date: "date32",
    datetime.datetime: "timestamp[us]",
}
# With a leading zero, a plus sign or too many digits, a number would not give its cell back.
_CELL_KINDS = re.compile(
    r"(?P<int64>-?(0|[1-9]\d{0,17}))"
    r"|(?P<float64>-?(((0|[1-9]\d*)?\.\d+|(0|[1-9]\d*)\.)([eE][-+]?\d+)?|[1-9][eE][-+]\d+|inf))"
    r"|(?P<bool>true|True|TRUE|false|False|FALSE)",
    re.ASCII,
)
# Arrow writes lists of any depth to Parquet, but reads no file whose lists are nested about 50 deep.
DEEPEST_LIST = 32
_WIDENING = ("int64", "uint64", "float32", "float64")
_WORDS = {
    **dict.fromkeys(_WIDENING, "a number"),
    **{"bool": "true or false", "string": "text", "binary": "bytes", "date32": "a date"},
    "timestamp[us]": "a time",
}


class Sighting(NamedTuple):
    """The first value of some kind in a column, with the input's number and the line that it came from."""

    kind: str
    source: int
    line: int


def check_names(names: Sequence[str], beside: Iterable[str] = ()) -> None:
    """Raise a `UsageError` unless these can name new columns. SQL takes no notice of a name's case."""
    taken = {name.lower(): name for name in (*BUILT_IN, *beside)}
    for name in names:
        if name.lower() in taken:
            other = taken[name.lower()]
            finding = (
                f"Every corpus has a column {other}" if other in BUILT_IN else f"Two columns are {other}"
            )
            raise UsageError(f"{finding}. Give this one another name, written as NAME=PATH.")
        taken[name.lower()] = name


def common_type(first: str, second: str) -> str | None:
    """The narrowest kind that holds the values of two kinds, or None if there is none."""
    if "null" in (first, second) or first == second:
        return second if first == "null" else first
    one, other = first.removeprefix(_CELL), second.removeprefix(_CELL)
    if first != one and second != other:
        return _CELL + (common_type(one, other) or "string")
    if first != one or second != other:
        return "string" if "string" in (first, second) else common_type(one, other)
    if one in _WIDENING and other in _WIDENING:
        return "uint64" if {one, other} == {"int64", "uint64"} else "float64"
    if (
        one.startswith("list<")
        and other.startswith("list<")
        and (inner := common_type(one[5:-1], other[5:-1]))
    ):
        return f"list<{inner}>"
    return None


def settle(
    column: NamedPath, sightings: Iterable[Sighting], where: Callable[[int, int], str], kind: str = "null"
) -> str:
    """The kind that holds `kind` and all that was seen. `where` describes an input and line."""
    for seen in sightings:
        wider = None if seen.kind.startswith(_UNFIT) else common_type(kind, seen.kind)
        if wider is None:
            earlier = (
                "no column can hold that"
                if seen.kind.startswith(_UNFIT)
                else f"earlier it is {_describe(kind)}"
            )
            spelled = column.path if column.path.rpartition(".")[2] == column.name else "=".join(column[:2])
            mend = (
                f"Name one of its keys, as {column.path}.KEY" if "object" in seen.kind else "Mend the record"
            )
            raise DataError(
                f'{where(seen.source, seen.line)}: "{column.path}" is {_describe(seen.kind)}, and {earlier}. '
                f"{mend}, or write {spelled}::text to keep every value as text."
            )
        kind = wider
    return kind


def type_of(kind: str) -> str:
    """The column's type, once all its values have been seen."""
    return kind.removeprefix(_CELL)


def to_arrow(
    column: NamedPath,
    values: list[Any],
    origin_of: Callable[[int], tuple[int, int]],
    where: Callable[[int, int], str],
) -> tuple[Any, list[Sighting]]:
    """Values as an Arrow array. `origin_of` gives the input and line of a value, by its index.

    A column that has only cells stays text here, since a cell in another task may turn out to be no number.
    """
    pa = arrow()
    values = list(map(_as_text, values)) if column.as_text else values
    kinds = list(map(_kind, values))
    sightings = [Sighting(kind, *origin_of(kinds.index(kind))) for kind in dict.fromkeys(kinds)]
    kind = settle(column, sightings, where)
    stored = "string" if kind.startswith(_CELL) else kind
    if stored != "string" and any(each.kind.startswith(_CELL) for each in sightings):
        cells = conform(pa.array([each if type(each) is Cell else None for each in values], "string"), stored)
        values = [
            cell if type(each) is Cell else each for each, cell in zip(values, cells.to_pylist(), strict=True)
        ]
    if stored == "float64":
        values = [float(each) if type(each) is int else each for each in values]
    try:
        # `from_pandas` makes NaN null, which is how pandas writes a missing value of any type.
        return pa.array(values, arrow_type(stored), from_pandas=True), sightings
    except (OverflowError, pa.ArrowInvalid):
        last = sightings[-1]._replace(kind=f"{_UNFIT}a number that shares no type with the others")
        settle(column, [last], where)
        raise


def _kind(value: Any, depth: int = 0) -> str:
    if type(value) is str:
        return (
            "string" if value.isascii() or _is_unicode(value) else f"{_UNFIT}text with half a surrogate pair"
        )
    if type(value) is float:
        return "float64" if value == value else "null"
    if type(value) is int:
        fits = "uint64" if 0 <= value < 1 << 64 else f"{_UNFIT}a number of more than 64 bits"
        return "int64" if -(1 << 63) <= value < 1 << 63 else fits
    if type(value) is Cell:
        found = _CELL_KINDS.fullmatch(value)
        return f"{_CELL}{found.lastgroup if found else 'null' if value in MISSING_CELLS else 'string'}"
    if type(value) is list:
        too_deep = f"{_UNFIT}a list nested more than {DEEPEST_LIST} deep"
        if depth == DEEPEST_LIST:
            return too_deep
        inner: str | None = "null"
        for kind in dict.fromkeys(_kind(each, depth + 1) for each in value):
            if kind == too_deep:
                return too_deep
            inner = common_type(inner, kind) if inner and not kind.startswith(_UNFIT) else None
        return f"list<{inner}>" if inner else f"{_UNFIT}a list of objects or of mixed values"
    return _KINDS.get(type(value)) or _UNFIT + (
        "an object" if type(value) is dict else f"a {type(value).__name__}"
    )


def _is_unicode(text: str) -> bool:
    return re.search("[\ud800-\udfff]", text) is None


def _as_text(value: Any) -> str | None:
    if value is None or value != value:
        return None
    is_json = isinstance(value, bool | list | dict)
    text = json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)
    return text.encode(errors="backslashreplace").decode()


def _describe(kind: str) -> str:
    kind = kind.removeprefix(_UNFIT).removeprefix(_CELL)
    return _WORDS.get(kind) or (f"a {kind}" if kind.startswith("list<") else kind)
