"""What `annotate` is given, as Arrow arrays of the types that a corpus stores."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...shards import DataError, UsageError
from ...shards.views.extras import arrow
from ..building.column_types import DEEPEST_LIST, settle, to_arrow, type_of
from ..inputs import (
    BadRecordError,
    NamedPath,
    Reading,
    Source,
    find_sources,
    kept_value,
    plain,
    read_records,
    read_table,
    table_name,
    value_at,
)


class Values(NamedTuple):
    """One column. `array` may still need `conform` to get the type, as the cells of a CSV file do."""

    array: Any
    type: str


class Given:
    """A table of values: columns in memory, or the records of files."""

    def __init__(self, given: Any, storage_options: Mapping[str, Any] | None, reading: Reading) -> None:
        # Values for the documents of any split may lie together, since each goes to its own document.
        self._reading = dataclasses.replace(reading, split="all")
        #: Arrow arrays or lists, by name. Records are kept as they are, since paths may lead into them.
        self._columns: dict[str, Any] = {}
        self._records: list[Mapping[str, Any]] = []
        self._origins: list[tuple[int, int]] = []
        self._sources: list[Source] = []
        kind = table_name(given)
        if kind == "<data frame>":
            frame = given.reset_index() if any(given.index.names) else given
            self._columns = {str(name): column for name, column in frame.items()}
        elif kind == "<table>" or (kind and hasattr(given, "__len__")):
            self._add_table(given if kind == "<table>" else given.with_format("arrow")[:])
        elif isinstance(given, Mapping):
            self._columns = {str(name): column for name, column in given.items()}
        elif hasattr(given, "__array__"):
            raise UsageError("The values have no name. Pass a dict, as in {'loss': values}.")
        else:
            self._read(find_sources(given, self._reading, storage_options, []))
        self.names = list(self._columns or dict.fromkeys(itertools.chain.from_iterable(self._records)))

    def _add_table(self, table: Any) -> None:
        # pandas stores a row index that has no name as a column of this kind.
        names = [name for name in table.schema.names if not name.startswith("__index_level_")]
        if twice := [name for name in names if names.count(name) > 1]:
            raise DataError(f"The values have two columns named {twice[0]}. Rename one.")
        self._columns = {name: table[name] for name in names}

    def _read(self, sources: list[Source]) -> None:
        pa, tables, self._sources = arrow(), [], sources
        for number, source in enumerate(sources):
            table = read_table(source, self._reading)
            if table is not None:
                tables.append(table)
                continue
            for records in read_records(source, self._reading):
                bad = [(line, why.message) for line, why in records.rejected if why.bad]
                for line, record in zip(records.lines, records.values, strict=True):
                    if not isinstance(record, Mapping):
                        bad.append((line, "it is not an object with named fields"))
                    self._records.append(record)
                    self._origins.append((number, line))
                if bad:
                    raise DataError(f"{self._where(number, min(bad)[0])}: {min(bad)[1]}.")
        if tables and self._records:
            raise UsageError("The values are in both Parquet or Arrow and text files. Convert one kind.")
        try:
            joined = pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})
            self._add_table(joined)
        except pa.ArrowException as error:
            raise DataError(f"The files of values do not fit together ({error}). Mend that column.") from None

    def _where(self, source: int, line: int) -> str:
        return f"{self._sources[source].label} line {line:,}" if self._sources else f"Value {line:,}"

    def column(self, wanted: NamedPath) -> Values:
        root, *rest = [wanted.path] if wanted.path in self.names else wanted.path.split(".")
        if root not in self.names:
            raise UsageError(
                f"The values have no column {wanted.path!r}. They have {', '.join(self.names) or 'none'}. "
                "To take a column under another name, write NAME=PATH."
            )
        if self._records:
            try:
                items = [kept_value(value_at(each, wanted.path)) for each in self._records]
            except BadRecordError as error:
                raise DataError(f"In the values, {error.message}.") from None
            return self._typed(wanted, items)
        column = self._columns[root]
        if isinstance(column, str | Mapping) or not hasattr(column, "__len__"):
            raise UsageError(
                f"The values of {root} are one {type(column).__name__}. Give a list or an array."
            )
        array = _as_array(column, rest)
        if array is not None and not wanted.as_text and (name := _type_name(array.type)):
            return Values(_in_one_piece(array), name)
        items = column.to_pylist() if hasattr(column, "to_pylist") else plain(column)
        return self._typed(wanted, [kept_value(value_at({root: each}, wanted.path)) for each in items])

    def _typed(self, wanted: NamedPath, items: list[Any]) -> Values:
        origin_of = self._origins.__getitem__ if self._origins else lambda row: (0, row + 1)
        array, sightings = to_arrow(wanted, items, origin_of, self._where)
        return Values(_in_one_piece(array), type_of(settle(wanted, sightings, self._where)))


def _as_array(column: Any, path: Sequence[str]) -> Any:
    """A column that has a type, as an Arrow array. Returns None if each value has to be looked at."""
    pa = arrow()
    if isinstance(column, list | tuple | range):
        return None
    try:
        if not isinstance(column, pa.Array | pa.ChunkedArray):
            column = pa.array(column.numpy() if hasattr(column, "numpy") else column, from_pandas=True)
        return pa.compute.struct_field(column, path) if path else column
    except (pa.ArrowException, OverflowError, TypeError, RuntimeError, UnicodeError):
        return None


def _type_name(kind: Any) -> str | None:
    """The stored type that holds the values of an Arrow type, or None if there is none."""
    types = arrow().types
    if types.is_dictionary(kind):
        return _type_name(kind.value_type)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        inner = _type_name(kind.value_type)
        return f"list<{inner}>" if inner and inner.count("list<") < DEEPEST_LIST else None
    for name, tests in {
        "null": [types.is_null],
        "bool": [types.is_boolean],
        "uint64": [types.is_uint64],
        "int64": [types.is_integer],
        "float64": [types.is_float64, types.is_decimal],
        "float32": [types.is_floating],
        "string": [types.is_string, types.is_large_string],
        "binary": [types.is_binary, types.is_large_binary, types.is_fixed_size_binary],
        "date32": [types.is_date],
        "timestamp[us]": [types.is_timestamp],
    }.items():
        if any(test(kind) for test in tests):
            return name
    return None


def _in_one_piece(array: Any) -> Any:
    """An array from which `take` is quick. Arrow's plain text type holds at most 2 GB in one piece."""
    pa = arrow()
    if isinstance(array, pa.ChunkedArray):
        wide = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(array.type, array.type)
        return array.cast(wide).combine_chunks()
    return array
