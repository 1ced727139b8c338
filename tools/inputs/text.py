"""Plain text: a document is a line, a paragraph, a file, or what stands between two separators."""

import re
from collections.abc import Iterator, Sequence

from .chunks import BLANK, Chunk, Problem, Records, too_large
from .encoding import decode
from .reading import Reading
from .splitting import line_ends, pieces, split
from .streams import Stream, steps_of

_BLANK_LINE = re.compile(rb"\n[ \t]*(?=\n)")
_Data = tuple[bytes, Sequence[int]]


def by_line(reading: Reading) -> bool:
    return reading.unit == "line" and reading.separator is None


def read_text(stream: Stream, reading: Reading) -> Iterator[Chunk]:
    steps = steps_of(stream, reading.step)
    if by_line(reading):
        return split(steps, line_ends, _parse_lines, reading)
    if reading.separator is not None:
        return split(steps, _SeparatorEnds(_separator(reading)), _parse_separated, reading)
    if reading.unit == "paragraph":
        return split(steps, _ParagraphEnds(), _parse_paragraphs, reading)
    if not stream.peek():
        return iter([Chunk(_parse_file, (b"", [0]), 0, range(1, 2))])
    return split(steps, lambda step: (), _parse_file, reading)


def _document(data: bytes, reading: Reading) -> str | Problem:
    if len(data) > reading.max_record_bytes:
        return too_large(reading)
    return decode(data, reading.encoding) if data.strip(b" \t\n") else BLANK


def _parse_lines(data: _Data, first_line: int, reading: Reading) -> Records:
    content = data[0]
    text = decode(content, None) if len(content) <= reading.max_record_bytes else None
    if not isinstance(text, str):
        values = [_document(line, reading) for line in content.removesuffix(b"\n").split(b"\n")]
        return Records.sort(values, range(first_line, first_line + len(values)))
    lines = text.removesuffix("\n").split("\n")
    kept = [at for at, line in enumerate(lines) if line.strip(" \t")]
    if len(kept) == len(lines):
        return Records(lines, range(first_line, first_line + len(lines)))
    return Records([lines[at] for at in kept], [first_line + at for at in kept], empty=len(lines) - len(kept))


def _parse_file(data: _Data, first_line: int, reading: Reading) -> Records:
    return Records.sort([_document(data[0], reading)], [first_line])


class _ParagraphEnds:
    """A record ends after each line that has only spaces and tabs."""

    def __init__(self) -> None:
        self._before = b"\n"  # A line end if the current line is blank so far, else any other byte.

    def __call__(self, step: bytes) -> list[int]:
        data = self._before + step
        self._before = b"\n" if data.rstrip(b" \t").endswith(b"\n") else b"x"
        return [found.end() for found in _BLANK_LINE.finditer(data)]


def _parse_paragraphs(data: _Data, first_line: int, reading: Reading) -> Records:
    values, lines = [], []
    for line, piece in pieces(data, first_line, b""):
        if end := len(piece.rstrip(b" \t\n")):
            stop = piece.find(b"\n", end)
            values.append(_document(piece if stop < 0 else piece[:stop], reading))
            lines.append(line)
    return Records.sort(values, lines)


def _separator(reading: Reading) -> bytes:
    return re.sub("\r\n?", "\n", reading.separator or "").encode("utf-8", "surrogateescape")


class _SeparatorEnds:
    def __init__(self, separator: bytes) -> None:
        self._pattern = re.compile(re.escape(separator))
        self._reach = len(separator) - 1
        self._before = b""  # The end of the last step, where a separator may have begun.

    def __call__(self, step: bytes) -> list[int]:
        data, shift = self._before + step, len(self._before)
        ends = [found.end() for found in self._pattern.finditer(data)]
        self._before = data[max(ends[-1] if ends else 0, len(data) - self._reach) :]
        return [end - shift for end in ends]


def _parse_separated(data: _Data, first_line: int, reading: Reading) -> Records:
    separator = _separator(reading)
    values, lines = [], []
    for line, piece in pieces(data, first_line, b""):
        body = piece.removesuffix(separator)
        # A line end after the last separator is not a record.
        if len(body) < len(piece) or body.strip(b" \t\n"):
            document = body.lstrip(b"\n")
            values.append(_document(document.rstrip(b"\n"), reading))
            lines.append(line + len(body) - len(document))
    return Records.sort(values, lines)
