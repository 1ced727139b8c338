"""Taking the wanted fields out of a reader's plain records, and checking what they hold."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...shards.advice import option
from .kept import Cell, Kept, plain
from .reading import EVERY_KEY, Reading
from .records import BLANK, BadRecordError, Chunk, Records, Several, UnreadableError, too_large
from .streams import decode

#: Under this key a record may hold, by path, the names that a `ClassLabel` gives to its numbers.
CLASS_NAMES = "\0class names"

_ABSENT = object()
_KEYS_SHOWN = 12
_USUAL_FIELDS = ("text", "content", "body", "code", "document", "sentence", "input_ids", "tokens")
# What a Python object costs beside its content. It keeps a chunk of very short records small.
_OBJECT_BYTES = 64


class Cells(dict[str, str]):
    """A record from CSV or TSV, whose values have no type of their own."""


def class_names(record: Mapping[str, Any], path: str) -> tuple[str, ...] | None:
    """The names that the record's table gives to the numbers at this path, if it gives any."""
    return record[CLASS_NAMES].get(path) if CLASS_NAMES in record else None


def value_at(record: Mapping[Any, Any], path: str, default: Any = None) -> Any:
    """The value under a key, or at a nested path such as `meta.body` or `turns.0.text`.

    Raises a `BadRecordError` if the key "m.b" and the nested `m.b` both exist and differ.
    """
    value = record.get(path, default)
    if "." not in path or (nested := _follow(record, path.split("."), path)) is _ABSENT:
        return value
    if value is default or value is None:
        return nested
    if nested is None or plain(nested) == plain(value):
        return value
    raise BadRecordError("ambiguous field", f"{_quoted(path)} is both a key and a nested path. Rename one")


def _follow(value: Any, keys: Sequence[str], path: str) -> Any:
    for at, key in enumerate(keys):
        if isinstance(value, Mapping):
            value = value.get(key, _ABSENT)
        elif isinstance(value, list) and key.isdecimal():
            value = value[int(key)] if int(key) < len(value) else _ABSENT
        elif isinstance(value, list) and _object_in(value):
            found = [_follow(each, keys[at:], path) for each in value]
            if all(each is _ABSENT for each in found):
                return _ABSENT
            absent = BadRecordError("missing field", f"one object of the list has no {_quoted(path)} field")
            return Several(absent if each is _ABSENT else each for each in found)
        else:
            return _ABSENT
    return value


def _object_in(value: Any) -> Mapping[Any, Any]:
    """An object itself, or the first of a list of objects. Otherwise an empty one."""
    first = value[0] if isinstance(value, list) and value else value
    return first if isinstance(first, Mapping) else {}


def pick(record: Any, reading: Reading) -> Any:
    """What a build needs of a record: its text or ids, or with `keys` the record. Or a `BadRecordError`."""
    if not isinstance(record, Mapping):
        return record if reading.keys else _checked(record, reading)
    try:
        kept = [value_at(record, each.path) for each in reading.kept]
        if type(record) is Cells:
            kept = [Cell(each) if each else None for each in kept]
            if EVERY_KEY in reading.keys:
                return {name: Cell(each) or None for name, each in record.items()}
        if reading.keys:
            for path in reading.keys:
                if "." in path:
                    value_at(record, path)  # An ambiguous path is refused here, alike for all kinds.
            content = dict(record)
        elif (value := value_at(record, reading.field, _ABSENT)) is _ABSENT:
            return BadRecordError(
                "missing field", missing(reading.field, list(_paths(record, reading.field)), reading)
            )
        else:
            content = _checked(value, reading)
    except BadRecordError as error:
        return error.with_traceback(None)
    return _with_kept(content, kept) if kept else content


def _with_kept(content: Any, values: Sequence[Any]) -> Any:
    """Attach kept values. Where a list holds several texts, a path through that list gives each its own."""
    if type(content) is Several:
        count = len(content)
        spread = [each if type(each) is Several and len(each) == count else [each] * count for each in values]
        return Several(map(_with_kept, content, zip(*spread, strict=True)))
    return content if type(content) is BadRecordError else Kept(content, tuple(map(kept_value, values)))


def kept_value(value: Any) -> Any:
    if type(value) is Several:
        return list(map(kept_value, value))
    return None if type(value) is BadRecordError else plain(value)


def _checked(value: Any, reading: Reading) -> Any:
    """A field's value as text or ids that are fit to encode, or a `BadRecordError`."""
    value = decode(value, None) if isinstance(value, bytes) else value
    if isinstance(value, str):
        try:
            return (
                too_large(reading) if len(value.encode()) > reading.max_record_bytes else str(value) or BLANK
            )
        except UnicodeEncodeError:
            message = "the text holds half of a surrogate pair, which is no character"
            return BadRecordError("lone surrogate", message)
    if type(value) is BadRecordError:
        return value
    if type(value) is Several:
        return Several(_checked(each, reading) for each in value)
    if value is None:
        return BadRecordError("null field", f"{_quoted(reading.field)} is null")
    if isinstance(value, list | tuple) and set(map(type, value)) <= {int}:
        return list(value) or BLANK
    listed = isinstance(value, list | tuple) and all(isinstance(each, np.integer) for each in value)
    if listed or hasattr(value, "__array__"):
        ids = np.asarray(value).copy()
        if ids.ndim == 1 and ids.dtype.kind in "iu":
            return ids
    kinds = [(bool, "true or false"), (int | float, "a number"), (Mapping, "an object")]
    found = next((name for kind, name in kinds if isinstance(value, kind)), f"a {type(value).__name__}")
    inner, advice = _object_in(value), ""
    if "0" in inner:
        advice = '. If pandas wrote the file, give to_json() orient="records"'
    elif "role" in inner or "from" in inner:
        advice = f". For conversations, pass {option('kind', 'chat')}"
    elif name := next((name for name in _USUAL_FIELDS if name in inner), None):
        advice = f". Pass {option('field', f'{reading.field}.{name}')}"
    return BadRecordError(
        "not text", f"{_quoted(reading.field)} is {found}, not text or a list of ids{advice}"
    )


def _paths(record: Mapping[Any, Any], field: str) -> Iterator[str]:
    """A record's keys, with those one level down where the field might be."""
    for key, value in record.items():
        inner = _object_in(value)
        if inner and (
            key == field.partition(".")[0] or field.rpartition(".")[2] in inner or len(record) == 1
        ):
            yield from (f"{key}.{name}" for name in inner)
        else:
            yield str(key)


def missing(field: str, keys: Sequence[str], reading: Reading, noun: str = "field") -> str:
    """A message that says which `keys` there are in place of the field, and which option would read them."""
    shown = ", ".join(_quoted(key) for key in keys[:_KEYS_SHOWN]) + ", ..." * (len(keys) > _KEYS_SHOWN)
    names = (field.rpartition(".")[2].casefold(), *_USUAL_FIELDS)
    likely = [key for name in names for key in keys if key.rpartition(".")[2].strip().casefold() == name]
    likely += keys if len(keys) == 1 else []
    if kind := reading.suggest_kind and reading.suggest_kind([key.partition(".")[0] for key in keys]):
        advice = f"Pass {option('kind', kind)}"
    elif likely and likely[0].replace(".", "_").isidentifier():
        advice = f"Pass {option('field', likely[0])}"
    else:
        advice = f"Name the one that holds the text with {option('field')}"
    return f"no {_quoted(field)} {noun} (it has {shown or 'none'}). {advice}"


def _quoted(key: str) -> str:
    return json.dumps(key if len(key) <= 60 else f"{key[:57]}...", ensure_ascii=False)


def wanted_columns(names: Sequence[str], reading: Reading) -> list[str]:
    """Those of a table's columns that have to be read."""
    found = [name for name in names if name in reading.columns or EVERY_KEY in reading.keys]
    if set(names).isdisjoint(reading.needed) and EVERY_KEY not in reading.keys:
        raise UnreadableError(f"has {missing(', '.join(reading.needed), names, reading, 'column')}")
    if twice := [name for name in found if found.count(name) > 1]:
        count = found.count(twice[0])
        raise UnreadableError(f"has {count} columns named {_quoted(twice[0])}. Rename all but one")
    return found


def gather(records: Iterable[tuple[int, Any]], reading: Reading, noun: str = "line") -> Iterator[Chunk]:
    """Chunks of plain records, each given with its line. A record may be a `BadRecordError`."""
    values: list[Any] = []
    lines: list[int] = []
    size = 0
    for line, value in records:
        # Picking at once leaves out the other fields, and copies what a generator may reuse.
        value = value if type(value) is str else pick(value, reading)
        size += len(value) + _OBJECT_BYTES if type(value) is str else _weight(value)
        values.append(value)
        lines.append(line)
        if size >= reading.step:
            yield Chunk(_parse, (values, lines), size, range(lines[0], line + 1), noun)
            values, lines, size = [], [], 0
    if values:
        yield Chunk(_parse, (values, lines), size, range(lines[0], lines[-1] + 1), noun)


def _weight(value: Any) -> int:
    """About how many bytes of memory a record takes."""
    size, unseen = 0, [value]
    while unseen:
        value = unseen.pop()
        size += _OBJECT_BYTES
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, dict):
            unseen += value.values()
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int):
            unseen += value
        elif isinstance(value, list | tuple) or getattr(value, "shape", None):
            size += 16 * len(value)
    return size


def _parse(data: tuple[list[Any], list[int]], first_line: int, reading: Reading) -> Records:
    values, lines = data
    # If all are valid texts and together within the limit of one record, none needs a check of its own.
    try:
        if len("".join(values).encode()) <= reading.max_record_bytes:
            return Records(values, lines)
    except (TypeError, UnicodeEncodeError):
        pass
    return Records.sort([pick(each, reading) if type(each) is str else each for each in values], lines)
