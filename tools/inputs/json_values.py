"""JSON whose records are not lines: the elements of an array, or indented objects one after another."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from .chunks import Chunk, Records, UnreadableError, reject
from .jsonl import parse_records
from .reading import Reading
from .splitting import pieces, split
from .streams import Stream, steps_of

_SPACE = b" \t\n"
_Data = tuple[bytes, Sequence[int]]


def read_json_values(stream: Stream, reading: Reading, *, numbered: bool = False) -> Iterator[Chunk]:
    """The records of an array go by their number if it is on one line, or with `numbered`."""
    head = stream.peek().strip(_SPACE)
    ends = _Ends(in_array=head.startswith(b"["))
    parser = _parse if ends.in_array else _parse_whole
    chunks = split(ends.watch(steps_of(stream, reading.step)), ends, parser, reading)
    return _numbered(chunks) if ends.in_array and (numbered or b"\n" not in head) else chunks


class _Ends:
    """Finds where records end by following strings and brackets, so that workers can parse them.

    A streaming parser such as ijson cannot go on after a broken record, refuses the NaN that Python writes,
    and gives no line numbers.
    """

    def __init__(self, in_array: bool) -> None:
        self.in_array = in_array
        self._depth = 0
        self._quotes = 0
        self._escape = b""

    def __call__(self, step: bytes) -> list[int]:
        data, shift = self._escape + step, len(self._escape)
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escape = b"\\" if data.endswith(b"\\") else b""
        codes = np.frombuffer(data, np.uint8)[shift:]
        folded = codes | 0x20  # Makes square brackets curly.
        offsets = np.flatnonzero((codes == 34) | (codes == 44) | (folded == 123) | (folded == 125))
        if not len(offsets):
            return []
        codes, folded = codes[offsets], folded[offsets]
        quotes = self._quotes + np.cumsum(codes == 34)
        outside = quotes % 2 == 0
        opens, closes = outside & (folded == 123), outside & (folded == 125)
        depth = self._depth + np.cumsum(opens) - np.cumsum(closes)
        self._quotes, self._depth = int(quotes[-1]), int(depth[-1])
        if depth.min() < 0:
            raise UnreadableError("is broken JSON: it closes a bracket that is not open. Repair the file")
        ends = closes & (depth == 0)
        if self.in_array:
            ends |= (depth == 1) & (opens | (outside & (codes == 44)))
        return (offsets[ends] + 1).tolist()  # type: ignore[no-any-return]

    def watch(self, steps: Iterator[bytes]) -> Iterator[bytes]:
        """Where a bracket or string stays open, nobody can say how many records it swallowed."""
        yield from steps
        if self._depth or self._quotes % 2:
            raise UnreadableError(
                "is cut short or broken: a JSON bracket or string is still open at its end. "
                "Download or copy it again"
            )


def _elements(data: _Data, first_line: int) -> list[tuple[int, bytes]]:
    """Pieces without the comma or bracket that ends them, and without those that hold nothing else."""
    found = pieces(data, first_line, _SPACE)
    return [(line, text) for line, piece in found if (text := piece[:-1] if piece[-1:] in b",[]" else piece)]


def _parse(data: _Data, first_line: int, reading: Reading) -> Records:
    found = _elements(data, first_line)
    return parse_records([text for _, text in found], [line for line, _ in found], reading)


def _parse_whole(data: _Data, first_line: int, reading: Reading) -> Records:
    found = list(pieces(data, first_line, _SPACE + b","))
    return parse_records([text for _, text in found], [line for line, _ in found], reading)


def _parse_numbered(texts: Sequence[bytes], first: int, reading: Reading) -> Records:
    return parse_records(texts, range(first, first + len(texts)), reading)


def _numbered(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    number = 1
    for chunk in chunks:
        count = 1
        if chunk.parser is not reject:
            texts = [text for _, text in _elements(chunk.data, 0)]
            chunk, count = dataclasses.replace(chunk, parser=_parse_numbered, data=texts), len(texts)
        yield dataclasses.replace(chunk, lines=range(number, number + count), noun="record")
        number += count
