"""The values that a build keeps beside a record's text: naming them, and carrying them with the text."""

import datetime
import decimal
import functools
import uuid
from typing import Any, NamedTuple

import numpy as np

from ...shards import UsageError
from ...shards.advice import option

_AS_TEXT = "::text"


class NamedPath(NamedTuple):
    """A column's name, and where its value is in a record, as in `quality=meta.score`."""

    name: str
    path: str
    #: Whether the path ended in "::text", which stores every value as text.
    as_text: bool


class Kept(NamedTuple):
    """A record's text, ids or fields, with one value for each kept column."""

    content: Any
    values: tuple[Any, ...]


class Cell(str):
    """A value from CSV or TSV. It has no type until all the cells of its column have been seen."""

    __slots__ = ()


def joined(given: Any, keyword: str = "keep") -> str | None:
    """A list of paths as one string with commas, which is how the manifest records it."""
    items = [given] if isinstance(given, str) else plain(given)
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise UsageError(
            f"{option(keyword)} cannot be {given!r}. Give a list such as ['id', 'q=meta.score']."
        )
    text = ",".join(path.strip() for item in items for path in item.split(",") if path.strip())
    for each in named_paths(text):
        if not each.name or not each.path:
            raise UsageError(f"{option(keyword)} cannot be {given!r}. Write each as PATH or NAME=PATH.")
    return text or None


@functools.cache
def named_paths(text: str | None) -> tuple[NamedPath, ...]:
    """The paths in what `joined` returns. Without a name of its own, a path's last key names its column."""
    found = []
    for item in text.split(",") if text else ():
        name, equals, path = (word.strip() for word in item.removesuffix(_AS_TEXT).rpartition("="))
        found.append(NamedPath(name if equals else path.rpartition(".")[2], path, item.endswith(_AS_TEXT)))
    return tuple(found)


def plain(value: Any) -> Any:
    """A copy in Python's own types. A time with a zone becomes UTC, so that every machine reads it alike."""
    if value is None or type(value) in (str, int, float, bool, Cell):
        return value
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, datetime.datetime):
        if value != value:  # The missing time of pandas.
            return None
        value = value.astimezone(datetime.UTC) if value.tzinfo else value
        return datetime.datetime.combine(value.date(), value.time())
    if isinstance(value, str | uuid.UUID):
        return str(value)
    return float(value) if isinstance(value, decimal.Decimal) else value
