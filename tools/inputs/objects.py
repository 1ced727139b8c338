"""Inputs that are Python objects, and the rule that tells a list of texts from a list of paths."""

import glob
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...shards import UsageError
from ...shards.storage.urls import is_http, is_url
from .fields import gather, wanted_columns
from .formats.arrow import as_lists, classes_in, restorer, table_rows
from .reading import Reading
from .records import Chunk, naming

_BATCH_ROWS = 256
_STRINGS_THAT_DECIDE = 100
# One word of ASCII, or one line that ends with an extension, a wildcard or a word that has a slash.
_LIKE_A_PATH = re.compile(r"[!-~]+|.*(\.[A-Za-z]\w{0,7}|\*|/[!-.0-~]*(?<![.?!]))")
# The classes that hold columns, by module, and what a message calls them.
_TABLES = {
    "<dataset>": ("datasets", ("Dataset", "IterableDataset")),
    "<data frame>": ("pandas", ("DataFrame",)),
    "<table>": ("pyarrow", ("Table",)),
}


class Locations(list[str]):
    """Strings that are paths, patterns or URLs whatever they look like, as a command's arguments are."""


@dataclass
class Objects:
    """Records in this process. It has the attributes of a `File` that is a pipe."""

    records: Iterable[Any]
    name: str = "<iterable>"
    size = stamp = section = None
    stored_bytes = text_bytes = position = 0

    @property
    def label(self) -> str:
        return self.name

    @property
    def rereadable(self) -> bool:
        return hasattr(self.records, "__len__")

    def lines_before(self) -> int:
        return 0

    def chunks(self, reading: Reading) -> Iterator[Chunk]:
        self.position, records = 0, self.records
        if name := table_name(records):
            rows = {"<table>": table_rows, "<dataset>": _dataset_rows, "<data frame>": _frame_rows}[name]
            records = rows(records, reading)
        elif reading.keys or "." in reading.field:
            records = map(as_lists, records)
        with naming(self.label):
            for chunk in gather(enumerate(records, 1), reading, "record"):
                self.position += chunk.size
                yield chunk


def table_name(value: object) -> str | None:
    """What messages call a table of a known library, or None for anything else. It imports no library."""
    for name, (module, classes) in _TABLES.items():
        if any(isinstance(value, getattr(sys.modules.get(module), each, ())) for each in classes):
            return name
    return None


def _dataset_rows(dataset: Any, reading: Reading) -> Iterator[Any]:
    """A dataset's rows, without the cost of decoding its other columns, which may be images."""
    restore: Any = as_lists
    classes = classes_in(dataset.features.arrow_schema, reading) if dataset.features else {}
    if getattr(dataset, "format", {}).get("type") != "custom":
        dataset = dataset.with_format(None)
        # A streamed dataset forgets its columns and their types in `map`.
        restore = partial(as_lists, from_arrow=True)
        if names := dataset.column_names:
            dataset = dataset.select_columns(wanted_columns(names, reading))
            restore = restorer(dataset.features.type, parse_json=False)
    rows = dataset
    if hasattr(dataset, "__len__"):
        rows = itertools.chain.from_iterable(map(_rows_of, dataset.iter(_BATCH_ROWS)))
    yield from (row | restore(row) | classes for row in rows)


def _frame_rows(frame: Any, reading: Reading) -> Iterator[Any]:
    """A pandas frame's rows, with None in the cells that pandas counts as missing."""

    def cells(column: Any) -> list[Any]:
        kind = getattr(column.dtype, "pyarrow_dtype", None)
        restore = (kind is not None and restorer(kind)) or as_lists
        return [
            None if gone else restore(cell) for cell, gone in zip(column.tolist(), column.isna(), strict=True)
        ]

    names = wanted_columns(list(map(str, frame.columns)), reading)
    for first in range(0, len(frame), _BATCH_ROWS):
        batch = frame.iloc[first : first + _BATCH_ROWS].rename(columns=str)
        yield from _rows_of({name: cells(batch[name]) for name in names})


def _rows_of(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def locations_or_objects(inputs: Any) -> list[str] | Objects:
    """Raises a `UsageError` for what can be neither, or could be both."""
    if isinstance(inputs, Locations):
        return inputs
    if isinstance(inputs, str | os.PathLike):
        return [os.fspath(inputs)]
    if name := table_name(inputs):
        return Objects(inputs, name)
    # Iterating over these gives their keys, which would make a corpus of column names.
    if isinstance(inputs, Mapping):
        raise UsageError(f"The inputs are a {type(inputs).__name__}. Pass one entry, as in data['train'].")
    if hasattr(inputs, "columns"):
        raise UsageError("The inputs are a table. Pass the column that holds the text, as in table['text'].")
    if isinstance(inputs, set | frozenset):
        raise UsageError("The inputs are a set, whose order changes from run to run. Pass sorted(inputs).")
    if isinstance(inputs, bytes) or not (isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")):
        raise UsageError(f"The inputs are a {type(inputs).__name__}. Pass paths, or an iterable of records.")
    rest, first = iter(inputs), []
    for item in itertools.islice(rest, _STRINGS_THAT_DECIDE):
        first.append(item)
        if not isinstance(item, str | os.PathLike):
            break
    items = itertools.chain(first, rest)
    if all(isinstance(item, str | os.PathLike) for item in first) and _are_locations(first):
        paths = [str(os.fspath(each)) for each in items]
        # An iterator such as `glob.iglob` gives another order on each machine.
        return sorted(paths) if rest is inputs else paths
    is_list = isinstance(inputs, list | tuple) or hasattr(inputs, "tolist")
    return Objects(inputs if is_list else items)


def _are_locations(strings: list[Any]) -> bool:
    if any(isinstance(each, os.PathLike) for each in strings):
        return True
    exists = list(map(_names_something, strings))
    if all(exists):
        return True
    other = f"{str(strings[exists.index(False)])[:200]!r} does not exist"
    advice = 'If they are paths, check that one. If they are texts, pass each as {"text": ...}.'
    if any(exists):
        raise UsageError(
            f"Of the inputs, {str(strings[exists.index(True)])!r} is a path, but {other}. {advice}"
        )
    if all(len(each) <= 4096 and _LIKE_A_PATH.fullmatch(each) for each in strings):
        raise UsageError(f"The inputs look like paths, but {other}. {advice}")
    return False


def _names_something(text: str) -> bool:
    if "\n" in text or len(text) > 4096 or not text.isprintable():
        return False
    if is_url(text):
        return " " not in text or not is_http(text)
    path = os.path.expanduser(str(text))
    return text == "-" or os.path.lexists(path) or any(glob.iglob(path, recursive="/" in path))
