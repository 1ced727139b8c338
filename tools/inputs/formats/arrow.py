"""Parquet, and Arrow in its file and stream forms. Only the columns that are needed are read."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from ....shards import UsageError
from ..fields import CLASS_NAMES, gather, wanted_columns
from ..files import File
from ..reading import Reading
from ..records import BadRecordError, Chunk, UnreadableError
from . import refuse_what_is_no_data

_END_OF_STREAM = b"\xff\xff\xff\xff" + bytes(4)
_MOST_ROWS = 1024
_Restore = Callable[[Any], Any]


@contextlib.contextmanager
def _pyarrow(source: IO[bytes]) -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UsageError("Reading Parquet or Arrow needs pyarrow: pip install 'tokenfeed[arrow]'") from None
    try:
        yield pyarrow
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        source.seek(0)
        refuse_what_is_no_data(source.read(64))
        raise UnreadableError(f"is not readable ({str(error).strip()}). Download or copy it again") from None


def read_parquet(source: IO[bytes], reading: Reading, file: File) -> Iterator[Chunk]:
    def batches() -> Iterator[Any]:
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            rows = max(1, min(_MOST_ROWS, group.num_rows * reading.step // max(1, group.total_byte_size)))
            yield from table.iter_batches(rows, [number], columns, use_threads=False)
            file.position = source.tell()

    with _pyarrow(source) as pa:
        table = pa.parquet.ParquetFile(
            source, buffer_size=reading.step, pre_buffer=False, page_checksum_verification=True
        )
        columns = wanted_columns(table.schema_arrow.names, reading)
        yield from gather(enumerate(_rows(batches(), reading), 1), reading, "row")


def read_arrow(source: IO[bytes], reading: Reading, file: File) -> Iterator[Chunk]:
    def rows() -> Iterator[Any]:
        for batch in _arrow_batches(pa, source):
            file.position = source.tell()
            yield from table_rows(pa.table(batch), reading)

    with _pyarrow(source) as pa:
        yield from gather(enumerate(rows(), 1), reading, "row")


def _arrow_batches(pa: Any, source: IO[bytes]) -> Iterator[Any]:
    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    if is_file:
        reader = pa.ipc.open_file(source)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(source)
        # pyarrow takes a stream that stops between two batches for a whole one.
        source.seek(source.tell() - len(_END_OF_STREAM))
        if source.read(len(_END_OF_STREAM) + 1) != _END_OF_STREAM:
            raise UnreadableError("is cut short or corrupt: it does not end as Arrow does. Copy it again")


def whole_table(source: IO[bytes], format: str) -> Any:
    with _pyarrow(source) as pa:
        if format == "parquet":
            return pa.parquet.ParquetFile(source, page_checksum_verification=True).read(use_threads=False)
        batches = list(_arrow_batches(pa, source))
        return pa.Table.from_batches(batches) if batches else pa.table({})


def table_rows(table: Any, reading: Reading) -> Iterator[Any]:
    selected = table.select(wanted_columns(table.schema.names, reading))
    selected.validate()
    yield from _rows(selected.to_batches(_MOST_ROWS), reading)


def _rows(batches: Iterable[Any], reading: Reading) -> Iterator[Any]:
    import pyarrow

    for batch in batches:
        schema = batch.schema
        try:
            if (
                not reading.keys
                and schema.names == [reading.field]
                and not restorer(schema.types[0])
                and not reading.keep
            ):
                yield from batch.column(0).to_pylist()
            else:
                restore, classes = restorer(pyarrow.struct(schema)) or dict, classes_in(schema, reading)
                # A row keeps its own nulls, so that a null text is not taken for a missing field.
                yield from (row | restore(row) | classes for row in batch.to_pylist())
        except UnicodeDecodeError:
            if len(batch) == 1:
                yield BadRecordError("invalid bytes", "its text is not valid UTF-8")
            else:
                yield from _rows((batch.slice(row, 1) for row in range(len(batch))), reading)


def classes_in(schema: Any, reading: Reading) -> dict[str, Any]:
    """What to add to each record for the columns that `datasets` describes as a `ClassLabel`."""

    def item_of(feature: Any) -> Any:  # Each version of `datasets` spells a list in another way.
        is_list = isinstance(feature, dict) and "_type" in feature and "feature" in feature
        return feature[0] if isinstance(feature, list) else feature["feature"] if is_list else feature

    found = {}
    for path in reading.keys:
        with contextlib.suppress(KeyError, IndexError, TypeError, ValueError):
            feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
            for key in [path] if path in feature else path.split("."):
                feature = item_of(feature[key])
            if "_type" in feature:
                found[path] = tuple(map(str, feature["names"]))
    return {CLASS_NAMES: found} if found else {}


def restorer(kind: Any, *, parse_json: bool = True) -> _Restore | None:
    """A function that gives a value of this Arrow type back as it was written, or None if none is needed.

    Arrow gives every object in a column the keys of all the others, filled with nulls, which a chat template
    would print. `datasets` has already parsed the JSON in its rows, and needs `parse_json=False`.
    """
    from pyarrow import types

    restore: _Restore
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _parsed if parse_json else None
    if types.is_struct(kind):
        inner = {field.name: restorer(field.type, parse_json=parse_json) or _same for field in kind}
        # A key that is null wherever it occurs was written so.
        kept = {field.name for field in kind if types.is_null(field.type)}

        def restore(value: Any) -> Any:
            return {key: inner[key](item) for key, item in value.items() if item is not None or key in kept}
    elif types.is_map(kind):
        of_item = restorer(kind.item_type, parse_json=parse_json) or _same

        def restore(value: Any) -> Any:
            return {key: of_item(item) for key, item in dict(value).items()}
    elif hasattr(kind, "value_field") and (of_each := restorer(kind.value_type, parse_json=parse_json)):

        def restore(value: Any) -> Any:
            return list(map(of_each, value))
    else:
        return None
    return lambda value: None if value is None else restore(value)


def _same(value: Any) -> Any:
    return value


def _parsed(text: str | None) -> Any:
    try:
        return text and json.loads(text)
    except (ValueError, RecursionError):
        return text


def as_lists(value: Any, *, from_arrow: bool = False) -> Any:
    """A value whose Arrow type is unknown, with lists for arrays and without the nulls that Arrow added.

    pandas holds Arrow's lists as NumPy arrays, so whatever is in such an array came from Arrow.
    """
    if isinstance(value, np.ndarray):
        return as_lists(value.tolist(), from_arrow=True) if value.dtype == object else value.tolist()
    if isinstance(value, list):
        is_flat = not value or isinstance(value[0], int)
        return list(value) if is_flat else [as_lists(item, from_arrow=from_arrow) for item in value]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or not from_arrow}
        return {key: as_lists(item, from_arrow=from_arrow) for key, item in kept.items()}
    return value
