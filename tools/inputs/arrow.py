"""Parquet, and Arrow in its file and stream forms. Only the columns that are needed are read."""

from collections.abc import Iterator
from typing import IO, Any

from ...shards import UsageError
from .chunks import Chunk, Problem, UnreadableError
from .class_names import class_names_in
from .columnar import restorer
from .fields import gather, pick, wanted_columns
from .reading import Reading

PARQUET_MAGIC = b"PAR1"
ARROW_FILE_MAGIC = b"ARROW1\0\0"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
_END_OF_STREAM = ARROW_STREAM_MAGIC + bytes(4)
_MOST_ROWS = 1024


def read_parquet(file: IO[bytes], reading: Reading) -> Iterator[Chunk]:
    return gather(enumerate(_values(_parquet_batches(file, reading), "Parquet", reading), 1), reading, "row")


def read_arrow(file: IO[bytes], reading: Reading) -> Iterator[Chunk]:
    return gather(enumerate(_values(_arrow_batches(file, reading), "Arrow", reading), 1), reading, "row")


def table_values(table: Any, reading: Reading) -> Iterator[Any]:
    """What `pick` gives for each row of a pyarrow table."""
    selected = table.select(wanted_columns(table.schema.names, reading))
    yield from _values(iter(selected.to_batches(_MOST_ROWS)), "Arrow", reading)


def _parquet_batches(file: IO[bytes], reading: Reading) -> Iterator[Any]:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(
        file, buffer_size=reading.step, pre_buffer=False, page_checksum_verification=True
    )
    columns = wanted_columns(table.schema_arrow.names, reading)
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        rows = max(1, min(_MOST_ROWS, group.num_rows * reading.step // max(1, group.total_byte_size)))
        yield from table.iter_batches(rows, [number], columns, use_threads=False)


def _arrow_batches(file: IO[bytes], reading: Reading) -> Iterator[Any]:
    import pyarrow.ipc

    is_file = file.read(len(ARROW_FILE_MAGIC)) == ARROW_FILE_MAGIC
    file.seek(0)
    reader = pyarrow.ipc.open_file(file) if is_file else pyarrow.ipc.open_stream(file)
    columns = wanted_columns(reader.schema.names, reading)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        selected = batch.select(columns)
        selected.validate()
        yield from (selected.slice(first, _MOST_ROWS) for first in range(0, len(batch), _MOST_ROWS))
    if not is_file:
        # pyarrow takes a stream that stops between two batches for a whole one.
        file.seek(file.tell() - len(_END_OF_STREAM))
        if file.read(len(_END_OF_STREAM) + 1) != _END_OF_STREAM:
            raise UnreadableError("is cut short or corrupt: it does not end as Arrow does. Copy it again")


def _values(batches: Iterator[Any], format_name: str, reading: Reading) -> Iterator[Any]:
    try:
        import pyarrow
    except ImportError:
        raise UsageError(f"Reading {format_name} needs pyarrow: pip install 'tokenfeed[arrow]'") from None
    try:
        for batch in batches:
            try:
                yield from _picked(batch, reading)
            except UnicodeDecodeError:
                yield from (_one_row(batch.slice(row, 1), reading) for row in range(len(batch)))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UnreadableError(
            f"is not readable {format_name} ({str(error).strip()}). Download or copy it again"
        ) from None


def _picked(batch: Any, reading: Reading) -> list[Any]:
    import pyarrow

    kinds = batch.schema.types
    if not reading.keys and batch.schema.names == [reading.field] and not restorer(kinds[0]):
        return list(batch.column(0).to_pylist())
    restore = restorer(pyarrow.struct(batch.schema)) or dict
    classes = class_names_in(batch.schema, reading)
    # A row keeps its own nulls, so that a null text is counted as that and not as a missing field.
    return [pick(row | restore(row) | classes, reading) for row in batch.to_pylist()]


def _one_row(batch: Any, reading: Reading) -> Any:
    try:
        return _picked(batch, reading)[0]
    except UnicodeDecodeError:
        return Problem("invalid bytes", "its text is not valid UTF-8")


def whole_table(data: bytes, found: str | None) -> Any:
    import pyarrow as pa
    import pyarrow.parquet

    try:
        if found == "parquet":
            return pa.parquet.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read()
        open_ipc = pa.ipc.open_file if data.startswith(ARROW_FILE_MAGIC) else pa.ipc.open_stream
        return open_ipc(data).read_all()
    except (pa.ArrowException, OSError) as error:
        raise UnreadableError(f"is not readable ({str(error).strip()}). Copy it again") from None
