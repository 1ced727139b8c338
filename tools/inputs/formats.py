"""The formats, and telling which one an input has."""

import json
import posixpath
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, Literal, NamedTuple

from ...shards import UsageError
from ...shards.advice import option
from .arrow import ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC, read_arrow, read_parquet
from .chunks import Chunk, UnreadableError
from .compression import decompressed, named_compressed, plain_name
from .delimited import is_table, read_table
from .encoding import as_text, is_utf8
from .json_values import read_json_values
from .jsonl import read_jsonl
from .reading import Reading
from .streams import HEAD_BYTES, Stream
from .text import by_line, read_text
from .webdataset import read_webdataset
from .wrappers import unwrapped


class Format(NamedTuple):
    read: Callable[[Any, Reading], Iterator[Chunk]]
    #: What `read` is given: UTF-8 text or raw bytes as a `Stream`, or a file that can seek.
    takes: Literal["text", "bytes", "file"]
    extensions: tuple[str, ...]
    magic: bytes | None = None


FORMATS = {
    "text": Format(read_text, "text", (".txt", ".text")),
    "jsonl": Format(read_jsonl, "text", (".jsonl", ".ndjson", ".jsonlines", ".jl")),
    "json": Format(read_json_values, "text", (".json",)),
    "csv": Format(read_table, "text", (".csv",)),
    "tsv": Format(partial(read_table, is_tsv=True), "text", (".tsv", ".tab")),
    "parquet": Format(read_parquet, "file", (".parquet", ".pq"), PARQUET_MAGIC + rb"\x15"),
    "arrow": Format(
        read_arrow, "file", (".arrow", ".arrows", ".feather"), ARROW_FILE_MAGIC + b"|" + ARROW_STREAM_MAGIC
    ),
    "webdataset": Format(read_webdataset, "bytes", (".tar",), rb"(?s).{257}ustar(\x0000|  \x00)"),
}
_BY_EXTENSION = {extension: key for key, entry in FORMATS.items() for extension in entry.extensions}
_BINARY = {key: re.compile(entry.magic) for key, entry in FORMATS.items() if entry.magic}

_NOT_INPUTS = {
    rb"PK\x03\x04": "is a zip archive or an Office file. Unpack it, or save it as CSV or text",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "is packed with 7z, RAR or LZ4. Unpack it first",
    rb"%PDF-\d": "is a PDF. Extract its text first",
    rb"version https://git-lfs\.": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}
# Excel and Python's `csv` end rows with CRLF and leave a bare LF inside a cell, which shows the quoting.
_QUOTED_LINE_END = re.compile(rb'\r\n"[^"\r\n]*\n[^"\r]*"\r\n')


def format_named(name: str) -> str | None:
    """The format that a file's extension stands for."""
    return _BY_EXTENSION.get(posixpath.splitext(plain_name(name))[1])


def identify(stream: Stream, name: str, reading: Reading) -> tuple[str, Stream]:
    """The format of a decompressed stream, and the stream as that format takes it."""
    head = stream.peek()
    for magic, finding in _NOT_INPUTS.items():
        if re.match(magic, head):
            raise UnreadableError(finding)
    found = _binary_format(head) or reading.format or format_named(name)
    if found and FORMATS[found].takes != "text":
        return found, stream
    text = as_text(stream, reading.encoding)
    if found in ("json", "jsonl"):
        return _json_form(text.peek(), found) or found, text
    if found in (None, "text") and not reading.format and by_line(reading):
        if found is None or reading.wants_fields:
            found = _json_form(text.peek(), None) or found
        # Excel saves a table with tabs as .txt.
        if found in (None, "text") and is_table(text.peek(), reading):
            found = "tsv"
    if found == "tsv" and _QUOTED_LINE_END.search(head):
        found = "csv"
    # One field can serve a build that has .txt files too. Any other file is more likely misread.
    if (found is None and reading.wants_fields) or (found == "text" and reading.keys):
        raise UsageError(
            f"{name} is plain text, which has no fields. If it is not, name its {option('format')}."
        )
    return found or "text", text


def _binary_format(head: bytes) -> str | None:
    return next((key for key, magic in _BINARY.items() if magic.match(head)), None)


def _json_form(head: bytes, named: str | None) -> str | None:
    """People put lines in .json files and arrays in .jsonl files, so the content decides."""
    first, _, rest = head.lstrip().partition(b"\n")
    first = first.rstrip()
    if first.startswith(b"["):
        if re.match(rb"\[\s*\{\s*\"", head.lstrip()):
            return "json"
        lines_of_ids = first.endswith(b"]") and (named == "jsonl" or rest.lstrip().startswith(b"["))
        return named and ("jsonl" if lines_of_ids else "json")
    if re.match(rb"\{\s*\"", head.lstrip()) is None:
        return named and "jsonl"
    if not rest.strip() and (named or len(head) >= HEAD_BYTES):
        return "jsonl"
    try:
        json.loads(first.decode(errors="replace"))
    except (ValueError, RecursionError):
        # Either the object goes on, or this is a broken line with more lines like it below.
        like_lines = named == "jsonl" or rest.lstrip(b"\n").startswith(b"{")
        return "jsonl" if like_lines and first != b"{" else named and "json"
    return "jsonl"


def has_lines(found: str, reading: Reading) -> bool:
    """Whether each line is a record, so that a file can be read from the middle."""
    return found == "jsonl" or (found == "text" and by_line(reading))


def read_stream(raw: Stream, name: str, reading: Reading, file: IO[bytes] | None) -> Iterator[Chunk]:
    """The chunks of a whole input. `file` is the same input, if it can seek."""
    plain = decompressed(raw)
    if plain is raw and named_compressed(name) and not _is_plain(raw.peek()):
        raise UnreadableError("is corrupt: it does not start as a compressed file does. Copy it again")
    found, stream = identify(plain, name, reading)
    entry = FORMATS[found]
    if found in ("json", "jsonl") and stream.peek().lstrip().startswith(b"{"):
        yield from unwrapped(entry.read(stream, reading), reading)
    elif entry.takes != "file":
        yield from entry.read(stream, reading)
    elif file is not None and plain is raw:
        file.seek(0)
        yield from entry.read(file, reading)
    else:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield from entry.read(copy, reading)


def _is_plain(head: bytes) -> bool:
    """Browsers unpack a download and keep its name. A failed one leaves nothing, or zeros."""
    return bool(_binary_format(head)) or (len(head) > 10 and is_utf8(head) and b"\0" not in head[:16])
