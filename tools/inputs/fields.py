"""Taking the field out of a record, and checking what it holds."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...shards.advice import option
from .chunks import BLANK, Chunk, Problem, Records, RejectedError, Several, too_large
from .encoding import decode
from .kept import Kept, plain
from .reading import Reading

_ABSENT = object()
_KEYS_SHOWN = 12
_USUAL_FIELDS = ("text", "content", "body", "code", "document", "sentence", "input_ids", "tokens")
# What a Python object costs beside its content. It keeps a chunk of very short records small.
_OBJECT_BYTES = 64
_LONE_SURROGATE = Problem("lone surrogate", "the text holds half of a surrogate pair, which is no character")


def pick(record: Any, reading: Reading) -> Any:
    """A record's field, or the dict that its kind needs, or a `Problem`. `check` comes next."""
    value = _content(record, reading)
    if reading.keep is None or not isinstance(record, Mapping):
        return value
    return with_kept(value, [value_at(record, each.path) for each in reading.kept])


def value_at(record: Mapping[Any, Any], path: str) -> Any:
    """The value at a nested path, or under a key that has dots in it. None if there is neither."""
    value = _follow(record, path.split("."), path) if "." in path else _ABSENT
    return record.get(path) if value is _ABSENT or value is None else value


def with_kept(content: Any, values: Sequence[Any]) -> Any:
    """Attach kept values. Where a list holds several texts, a path through that list gives each its own."""
    if type(content) is Several:
        lists = [each if type(each) is Several and len(each) == len(content) else None for each in values]
        return Several(
            with_kept(
                text, [each if own is None else own[at] for each, own in zip(values, lists, strict=True)]
            )
            for at, text in enumerate(content)
        )
    return content if type(content) is Problem else Kept(content, tuple(map(kept_value, values)))


def kept_value(value: Any) -> Any:
    if type(value) is Several:
        return list(map(kept_value, value))
    return None if type(value) is Problem else plain(value)


def _content(record: Any, reading: Reading) -> Any:
    if not isinstance(record, Mapping):
        # Ready ids are read with their masks, but a bare list of ids is a record too.
        if reading.keys and not reading.field.endswith("input_ids"):
            return Problem("not a record", f"it is {_describe(record)}, not an object with named fields")
        return record
    if reading.keys:
        return dict(record)
    value = _follow(record, reading.field.split("."), reading.field)
    if value is _ABSENT:
        value = record.get(reading.field, _ABSENT)
    return missing_field(reading.field, list(_paths(record, reading.field))) if value is _ABSENT else value


def _follow(value: Any, path: Sequence[str], field: str) -> Any:
    for at, key in enumerate(path):
        if isinstance(value, Mapping):
            value = value.get(key, _ABSENT)
        elif isinstance(value, list) and key.isdecimal():
            value = value[int(key)] if int(key) < len(value) else _ABSENT
        elif _first_object(value):
            found = [_follow(each, path[at:], field) for each in value]
            if all(each is _ABSENT for each in found):
                return _ABSENT
            absent = Problem("missing field", f"one object of the list has no {_quoted(field)} field")
            return Several(absent if each is _ABSENT else each for each in found)
        else:
            return _ABSENT
    return value


def _first_object(value: Any) -> Mapping[Any, Any] | None:
    """The first of a list of objects."""
    return value[0] if isinstance(value, list) and value and isinstance(value[0], Mapping) else None


def _paths(record: Mapping[Any, Any], field: str) -> Iterator[str]:
    """A record's keys, with those one level down where the field might be."""
    first, last = field.partition(".")[0], field.rpartition(".")[2]
    for key, value in record.items():
        inner = value if isinstance(value, Mapping) else _first_object(value)
        if inner and (key == first or last in inner or len(record) == 1):
            yield from (f"{key}.{name}" for name in inner)
        else:
            yield str(key)


def wanted_columns(names: Sequence[str], reading: Reading) -> list[str]:
    """Those of a table's columns that have to be read. Raises a `RejectedError` if there are none."""
    found = [name for name in names if name in reading.columns]
    if not any(name in reading.needed for name in found):
        problem = missing_field(reading.needed_text, names, "column")
        raise RejectedError(0, problem, skippable=False)
    found += [name for name in names if name in reading.kept_columns and name not in reading.columns]
    if twice := [name for name in found if found.count(name) > 1]:
        raise RejectedError(0, repeated_column(twice[0], found.count(twice[0])), skippable=False)
    return found


def repeated_column(name: str, count: int) -> Problem:
    return Problem("missing field", f"{count} columns are named {_quoted(name)}. Rename all but one")


def missing_field(field: str, keys: Sequence[str], noun: str = "field") -> Problem:
    """Says which `keys` there are instead, and which option would read them."""
    from ..records import suggest_kind

    shown = ", ".join(_quoted(key) for key in keys[:_KEYS_SHOWN]) + ", ..." * (len(keys) > _KEYS_SHOWN)
    names = (field.rpartition(".")[2].casefold(), *_USUAL_FIELDS)
    likely = [key for name in names for key in keys if key.rpartition(".")[2].strip().casefold() == name]
    likely += keys if len(keys) == 1 else []
    if kind := suggest_kind([key.partition(".")[0] for key in keys]):
        advice = f"Pass {option('kind', kind)}"
    elif likely and likely[0].replace(".", "_").isidentifier():
        advice = f"Pass {option('field', likely[0])}"
    else:
        advice = f"Name the one that holds the text with {option('field')}"
    return Problem("missing field", f"no {_quoted(field)} {noun} (it has {shown or 'none'}). {advice}")


def _quoted(key: str) -> str:
    return json.dumps(key if len(key) <= 60 else f"{key[:57]}...", ensure_ascii=False)


def _describe(value: Any) -> str:
    if value is None:
        return "null"
    kinds = [(bool, "true or false"), (int | float, "a number"), (str, "text"), (Mapping, "an object")]
    return next((name for kind, name in kinds if isinstance(value, kind)), f"a {type(value).__name__}")


def check(value: Any, reading: Reading) -> Any:
    """What `pick` gave, as text or ids that are fit to encode, or a `Problem`."""
    if type(value) is Problem or reading.keys:
        return value
    if type(value) is Kept:
        content = check(value.content, reading)
        return content if type(content) is Problem else Kept(content, value.values)
    if type(value) is Several:
        return Several(check(each, reading) for each in value)
    if isinstance(value, bytes):
        value = decode(value, None)
        if isinstance(value, Problem):
            return value
    if isinstance(value, str):
        try:
            size = len(value.encode())
        except UnicodeEncodeError:
            return _LONE_SURROGATE
        return too_large(reading) if size > reading.max_record_bytes else str(value) or BLANK
    if value is None:
        return Problem("null field", f"{_quoted(reading.field)} is null")
    if isinstance(value, list | tuple) and set(map(type, value)) <= {int}:
        return list(value) or BLANK
    listed = isinstance(value, list | tuple) and all(isinstance(each, np.integer) for each in value)
    if listed or hasattr(value, "__array__"):
        ids = np.asarray(value).copy()
        if ids.ndim == 1 and ids.dtype.kind in "iu":
            return ids
    finding = f"{_quoted(reading.field)} is {_describe(value)}, not text or a list of ids"
    return Problem("not text", finding + _advice_for_nested(value, reading.field))


def _advice_for_nested(value: Any, field: str) -> str:
    inner = value if isinstance(value, Mapping) else _first_object(value) or {}
    if "0" in inner:
        return '. If pandas wrote the file, give to_json() orient="records"'
    if "role" in inner or "from" in inner:
        return f". For conversations, pass {option('kind', 'chat')}"
    name = next((name for name in _USUAL_FIELDS if name in inner), None)
    return f". Pass {option('field', f'{field}.{name}')}" if name else ""


def _weight(value: Any) -> int:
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


def gather(numbered: Iterable[tuple[int, Any]], reading: Reading, noun: str) -> Iterator[Chunk]:
    """Chunks of values from `pick`, each with its line, for formats whose reader does the parsing."""
    values: list[Any] = []
    lines: list[int] = []
    size = 0
    for line, value in numbered:
        weight = len(value) + _OBJECT_BYTES if type(value) is str else _weight(value)
        values.append(value)
        lines.append(line)
        size += weight
        if size >= reading.step:
            yield Chunk(_parse, (values, lines), size, range(lines[0], line + 1), noun)
            values, lines, size = [], [], 0
    if values:
        yield Chunk(_parse, (values, lines), size, range(lines[0], lines[-1] + 1), noun)


def _parse(data: tuple[list[Any], list[int]], first_line: int, reading: Reading) -> Records:
    values, lines = data
    if not reading.keys:
        try:
            if len("".join(values).encode()) <= reading.max_record_bytes:
                return Records(values, lines)
        except (TypeError, UnicodeEncodeError):
            pass
    return Records.sort([check(value, reading) for value in values], lines)
