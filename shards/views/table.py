"""A shard's documents as rows: the built-in columns, and the annotations in its Parquet files."""

import difflib
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from ..arrays import Array, Ints, load_arrays
from ..errors import UsageError
from ..format.index import ShardIndex
from ..format.manifest import Manifest, annotation_file, digest, hashes_file
from ..format.reader import ShardReader
from ..lazy import cached_property
from ..storage.store import Store
from .extras import arrow

#: The columns that every corpus has, with their types. They come from the index.
BUILT_IN = {"document": "int64", "tokens": "int64", "input": "string", "line": "int64"}
#: How CSV files spell a missing number. In a column of text, they are text.
MISSING_CELLS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None")


def column_types(manifest: Manifest) -> dict[str, str]:
    """Every column of a corpus's table, in order."""
    return BUILT_IN | {each.name: each.type for each in manifest.annotations}


def require_columns(reader: ShardReader, names: Iterable[object]) -> None:
    known = list(column_types(reader.manifest))
    for name in names:
        if name not in known:
            raise unknown_column(reader.store.url, str(name), known)


def unknown_column(url: str, name: str, known: Sequence[str]) -> UsageError:
    close = difflib.get_close_matches(name, known, n=1)
    advice = f"Did you mean {close[0]}?" if close else "Keep it in the build, or add it with annotate."
    return UsageError(f"{url} has no column {name!r}. Its columns are {', '.join(known)}. {advice}")


def columns_digest(manifest: Manifest, names: Sequence[str]) -> str:
    """A hash that changes with the values of these columns, which the corpus's fingerprint does not cover."""
    facts: list[Any] = [
        [each.name, each.type, [shard.annotation_hash(each.file) for shard in manifest.shards]]
        for each in manifest.annotations
        if each.name in names
    ]
    if "input" in names or "line" in names:
        facts += [[each.index, each.input_base, each.line_base] for each in manifest.shards]
        facts += manifest.provenance.inputs
    return digest(msgspec.json.encode(facts))


def arrow_type(name: str) -> Any:
    """The Arrow type for a type's name in the manifest."""
    if name.startswith("list<"):
        return arrow().list_(arrow_type(name[5:-1]))
    return arrow().type_for_alias(name)


def empty_table(manifest: Manifest, names: Sequence[str]) -> Any:
    """An Arrow table with these columns and no rows."""
    types = column_types(manifest)
    return arrow().schema({name: arrow_type(types[name]) for name in names}).empty_table()


def conform(values: Any, type_name: str) -> Any:
    """An Arrow array in the given type. NaN becomes null, because in SQL it is larger than every number."""
    pa = arrow()
    if type_name == "null":
        return pa.nulls(len(values))
    if values.type == pa.string() and type_name != "string":
        values = pa.compute.if_else(pa.compute.is_in(values, pa.array(MISSING_CELLS)), None, values)
    values = values.cast(arrow_type(type_name), safe="int" in type_name)
    if pa.types.is_floating(values.type):
        values = pa.compute.if_else(pa.compute.is_nan(values), None, values)
    return values


def write_annotations(store: Store, table: Any) -> str:
    """Store an Arrow table with a row for each document of one shard. Returns the file's hash."""
    pa = arrow()
    sink = pa.BufferOutputStream()
    pa.parquet.write_table(table.combine_chunks().replace_schema_metadata(), sink, compression="zstd")
    data = sink.getvalue().to_pybytes()
    store.write(annotation_file(digest(data)), data)
    return digest(data)


def can_show_annotations(manifest: Manifest) -> bool:
    """Whether the corpus has annotations and pyarrow is installed. If only pyarrow is missing, it warns."""
    try:
        return bool(manifest.annotations and arrow())
    except UsageError as error:
        warnings.warn(f"The values of the corpus's columns are left out. {error}", stacklevel=2)
        return False


def as_json(value: Any) -> Any:
    """A column's value as JSON can hold it: a time, bytes or infinity become text."""
    if isinstance(value, list):
        return list(map(as_json, value))
    fits = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if fits else value.hex() if isinstance(value, bytes) else str(value)


class ShardTable:
    """The rows of one shard. Each of its files is read when first needed, and only once."""

    def __init__(self, reader: ShardReader, number: int) -> None:
        self.reader, self.number = reader, number
        self.shard = reader.manifest.shards[number]
        self._files: dict[str, Any] = {}

    @cached_property
    def index(self) -> ShardIndex:
        return self.reader.index(self.number)

    def documents(self) -> Ints:
        """Each document's number in the corpus."""
        return np.arange(*self.reader.document_starts[self.number : self.number + 2], dtype=np.int64)

    def hashes(self) -> Array | None:
        """Each document's stored hash, as uint64. A shard from before version 0.3.0 has none."""
        if (file_hash := self.shard.hashes) is None:
            return None
        data = self.reader.read_checked(hashes_file(file_hash), file_hash)
        return load_arrays(data)["hash"].astype(np.uint64)

    def inputs(self) -> Ints:
        """Each document's input, as its number in the manifest's list."""
        return self.index.input.astype(np.int64) + self.shard.input_base

    def lines(self) -> Ints:
        return self.index.lines() + self.shard.line_base

    def read(self, names: Sequence[str]) -> Any:
        """These columns, as an Arrow table."""
        return arrow().table({name: self.column(name) for name in names})

    def annotations_of(self, numbers: Sequence[int] | Ints) -> list[dict[str, Any]]:
        """For reports: the annotations of some documents, given by their numbers in the shard."""
        if not can_show_annotations(self.reader.manifest):
            return [{} for _ in numbers]
        names = [each.name for each in self.reader.manifest.annotations]
        return list(self.read(names).take(numbers).to_pylist())

    def column(self, name: str) -> Any:
        pa = arrow()
        if name == "input":
            used, indexes = np.unique(self.inputs(), return_inverse=True)
            names = [self.reader.manifest.provenance.inputs[each].name for each in used.tolist()]
            return pa.array(names, pa.string()).take(indexes)
        if name == "tokens":
            return pa.array(self.index.length.astype(np.int64))
        if name in BUILT_IN:
            return pa.array(self.documents() if name == "document" else self.lines())
        annotation = next(each for each in self.reader.manifest.annotations if each.name == name)
        file_hash = self.shard.annotation_hash(annotation.file)
        if file_hash and file_hash not in self._files:
            data = self.reader.read_checked(annotation_file(file_hash), file_hash)
            self._files[file_hash] = pa.parquet.ParquetFile(pa.BufferReader(data))
        if not file_hash or name not in self._files[file_hash].schema_arrow.names:
            return pa.nulls(self.shard.documents, arrow_type(annotation.type))
        return conform(self._files[file_hash].read([name], use_threads=False)[name], annotation.type)
