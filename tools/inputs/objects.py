"""Inputs that are Python objects: an iterable of texts or dicts, a Hugging Face dataset, or a table."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from .arrow import table_values
from .chunks import Chunk
from .class_names import ClassNames, class_names_in
from .columnar import Restore, as_lists, restorer
from .fields import check, gather, pick, wanted_columns
from .reading import Reading

_BATCH_ROWS = 256
# The classes that hold columns, by module, and what a message calls them.
_TABLES = {
    "<dataset>": ("datasets", ("Dataset", "IterableDataset")),
    "<data frame>": ("pandas", ("DataFrame",)),
    "<table>": ("pyarrow", ("Table",)),
}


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

    def chunks(self, reading: Reading) -> Iterator[Chunk]:
        self.position = 0
        for chunk in gather(enumerate(self._values(reading), 1), reading, "record"):
            self.position += chunk.size
            yield chunk

    def lines_before(self) -> int:
        return 0

    def _values(self, reading: Reading) -> Iterator[Any]:
        name, records = table_name(self.records), self.records
        if name == "<table>":
            return table_values(records, reading)
        if name:
            records = (_dataset_rows if name == "<dataset>" else _frame_rows)(records, reading)
        # Checking here copies what a generator may reuse, and stops what could not be sent to a worker.
        return (each if type(each) is str else check(pick(each, reading), reading) for each in records)


def table_name(value: object) -> str | None:
    """What messages call a table of a known library, or None for anything else. It imports no library."""
    for name, (module, classes) in _TABLES.items():
        if any(isinstance(value, getattr(sys.modules.get(module), each, ())) for each in classes):
            return name
    return None


def _dataset_rows(dataset: Any, reading: Reading) -> Iterator[dict[str, Any]]:
    """A dataset's rows, without the cost of decoding its other columns, which may be images."""
    restore: Restore | None = None
    classes: dict[str, ClassNames] = {}
    if reading.label and dataset.features:
        classes = class_names_in(dataset.features.arrow_schema, reading)
    if getattr(dataset, "format", {}).get("type") != "custom":
        dataset = dataset.with_format(None)
        # A streamed dataset forgets its columns and their types in `map`.
        restore = partial(as_lists, from_arrow=True)
        if names := dataset.column_names:
            dataset = dataset.select_columns(wanted_columns(names, reading))
            restore = restorer(dataset.features.type, parse_json=False)
    rows = dataset
    if hasattr(dataset, "__len__"):
        batches = dataset.iter(_BATCH_ROWS)
        rows = (
            dict(zip(each, row, strict=True)) for each in batches for row in zip(*each.values(), strict=True)
        )
    rows = (row | restore(row) for row in rows) if restore else rows
    yield from (row | classes for row in rows) if classes else rows


def _frame_rows(frame: Any, reading: Reading) -> Iterator[dict[str, Any]]:
    """A pandas frame's rows, without the cells that pandas counts as missing."""
    names = wanted_columns(list(map(str, frame.columns)), reading)
    for first in range(0, len(frame), _BATCH_ROWS):
        batch = frame.iloc[first : first + _BATCH_ROWS].rename(columns=str)
        columns = [_cells(batch[name]) for name in names]
        yield from (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def _cells(column: Any) -> list[Any]:
    kind = getattr(column.dtype, "pyarrow_dtype", None)
    restore = (kind is not None and restorer(kind)) or as_lists
    return [
        None if gone else restore(cell) for cell, gone in zip(column.tolist(), column.isna(), strict=True)
    ]
