"""Plain text: a document is a line, a paragraph, a file, or what stands between two separators."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from ....shards.advice import option
from ..fields import pick
from ..files import File
from ..reading import Reading
from ..records import BLANK, BadRecordError, Chunk, Parser, Records, UnreadableError, reject, too_large
from ..splitting import Cut, line_ends, split
from ..streams import Stream, decode

_BLANK_LINE = re.compile(rb"\n[ \t]*(?=\n)")


def read(stream: Stream, reading: Reading, file: File) -> Iterable[Chunk]:
    if reading.keys and reading.unit != "file":
        advice = f"Name its {option('format')}, or pass {option('unit', 'file')} if it is one record"
        raise UnreadableError(f"is plain text, which has no fields. {advice}")
    if "folder" in reading.keys and file.beside_folders:
        raise UnreadableError(
            "lies beside the folders of the classes. Leave it out with a pattern such as */*.txt"
        )
    if not stream.peek() and not file.section:
        return [Chunk(reject, BLANK, 0, range(1, 2))]
    if reading.separator is not None:
        separator = re.sub("\r\n?", "\n", reading.separator).encode("utf-8", "surrogateescape")
        chunks = separated(stream, separator, reading)
    elif reading.unit == "file":
        chunks = split(stream, lambda step: (), _parse_file, reading)
    else:
        chunks = (lines if reading.unit == "line" else paragraphs)(stream, reading)
    if not (reading.keys or reading.keep):
        return chunks
    folder = posixpath.basename(posixpath.dirname(file.location.partition("::")[0]))
    return with_fields(chunks, partial(_record, reading.field, {"path": file.name, "folder": folder}))


def _record(field: str, place: dict[str, str], text: str) -> dict[str, str]:
    return {field: text, **place}


def with_fields(chunks: Iterable[Chunk], to_record: Callable[[str], Any]) -> Iterator[Chunk]:
    """Chunks whose texts are made into records by a function, which must be one that can be pickled."""
    return (chunk._replace(parser=partial(_parse_fields, chunk.parser, to_record)) for chunk in chunks)


def _parse_fields(
    parser: Parser, to_record: Callable[[str], Any], data: Any, line: int, reading: Reading
) -> Records:
    texts = parser(data, line, reading)
    found = Records.sort([pick(to_record(text), reading) for text in texts.values], texts.lines)
    return Records(found.values, found.lines, texts.rejected + found.rejected, texts.empty + found.empty)


def document(data: bytes, reading: Reading) -> str | BadRecordError:
    if len(data) > reading.max_record_bytes:
        return too_large(reading)
    return decode(data, reading.encoding) if data.strip(b" \t\n") else BLANK


def _parse_file(data: Cut, first_line: int, reading: Reading) -> Records:
    return Records.sort([document(data[0], reading)], [first_line])


def lines(stream: Stream, reading: Reading) -> Iterator[Chunk]:
    return split(stream, line_ends, _parse_lines, reading)


def _parse_lines(data: Cut, first_line: int, reading: Reading) -> Records:
    content = data[0]
    text = decode(content, None) if len(content) <= reading.max_record_bytes else None
    if not isinstance(text, str):
        values = [document(line, reading) for line in content.removesuffix(b"\n").split(b"\n")]
        return Records.sort(values, range(first_line, first_line + len(values)))
    found = text.removesuffix("\n").split("\n")
    kept = [at for at, line in enumerate(found) if line.strip(" \t")]
    if len(kept) == len(found):
        return Records(found, range(first_line, first_line + len(found)))
    return Records([found[at] for at in kept], [first_line + at for at in kept], empty=len(found) - len(kept))


def paragraphs(stream: Stream, reading: Reading) -> Iterator[Chunk]:
    """A paragraph ends after each line that has only spaces and tabs."""
    before = b"\n"  # A line end if the current line is blank so far, else any other byte.

    def ends(step: bytes) -> list[int]:
        nonlocal before
        data = before + step
        before = b"\n" if data.rstrip(b" \t").endswith(b"\n") else b"x"
        return [found.end() for found in _BLANK_LINE.finditer(data)]

    return split(stream, ends, partial(_parse_pieces, None), reading)


def separated(stream: Stream, separator: bytes, reading: Reading, *, keep: bool = False) -> Iterator[Chunk]:
    """With `keep`, each document still ends with its separator."""
    before = b""  # The end of the last step, where a separator may have begun.

    def ends(step: bytes) -> list[int]:
        nonlocal before
        data, shift = before + step, len(before)
        found = [each.end() for each in re.finditer(re.escape(separator), data)]
        before = data[max(found[-1] if found else 0, len(data) - len(separator) + 1) :]
        return [end - shift for end in found]

    return split(stream, ends, partial(_parse_pieces, b"" if keep else separator), reading)


def _parse_pieces(separator: bytes | None, data: Cut, line: int, reading: Reading) -> Records:
    """Documents without their separator and the line ends around it. None stands for a blank line."""
    content, ends = data
    values, numbers = [], []
    for start, end in zip([0, *ends], ends, strict=False):
        piece = content[start:end]
        if separator is None:
            stop = piece.find(b"\n", len(piece.rstrip(b" \t\n")))
            body = piece if stop < 0 else piece[:stop]
        else:
            body = piece.removesuffix(separator)
        # Nothing between two separators is an empty record. Blank lines and the end of the file are none.
        if body.strip(b" \t\n") or (separator and len(body) < len(piece)):
            values.append(document(body.strip(b"\n"), reading))
            numbers.append(line + len(body) - len(body.lstrip(b"\n")))
        line += piece.count(b"\n")
    return Records.sort(values, numbers)
