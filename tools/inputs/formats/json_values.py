"""JSON whose records are not lines: the elements of an array, or indented objects one after another."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ..fields import gather
from ..files import File
from ..reading import Reading
from ..records import Chunk, UnreadableError, too_large
from ..streams import Stream, decode
from .jsonl import describe

_BETWEEN = re.compile(r"[\s,\ufeff]*")
_decode = json.JSONDecoder().raw_decode


def read(stream: Stream, reading: Reading, file: File) -> Iterator[Chunk]:
    """A record goes by its line. In an array on one line or inside an object, it goes by its number."""
    head = stream.peek().strip()
    values = _values(stream, reading)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and head.startswith(b"{") and (inner := _only_list(first[0][1], reading)):
        return gather(enumerate(inner, 1), reading, "record")
    if head.startswith(b"[") and b"\n" not in head:
        return gather(enumerate((each for _, each in itertools.chain(first, values)), 1), reading, "record")
    return gather(itertools.chain(first, values), reading)


def _only_list(whole: Any, reading: Reading) -> list[Any] | None:
    """In an object such as `{"data": [{"text": "a"}]}`, which is no record, its only list of records."""

    def is_record(value: Any) -> bool:
        return isinstance(value, dict) and not value.keys().isdisjoint(reading.needed)

    if not isinstance(whole, dict) or is_record(whole):
        return None
    lists = [each for each in whole.values() if isinstance(each, list) and any(map(is_record, each))]
    return lists[0] if len(lists) == 1 else None


def _values(stream: Stream, reading: Reading) -> Iterator[tuple[int, Any]]:
    """Each value with its line, parsed by the `json` module from a window that moves through the file.

    ijson would silently turn half of a surrogate pair into "?", and refuses the NaN that Python writes.
    """
    decoder = codecs.getincrementaldecoder("utf-8")()
    text, at, line, in_array, ended = "", 0, 1, False, False
    while True:
        start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        if ended and at == len(text) and not in_array:
            return
        try:
            value, end = _decode(text, at)
            if end < len(text) or ended:  # Otherwise a number may go on.
                yield line, too_large(reading) if end - at > reading.max_record_bytes else value
                line, at = line + text.count("\n", at, end), end
                continue
        except (ValueError, RecursionError) as error:
            if ended or len(text) - at > reading.most_held:
                finding = describe(error) if ended else f"broken JSON, or {too_large(reading).message}"
                line += text.count("\n", at, getattr(error, "pos", at)) * ended
                raise UnreadableError(f"{finding}. If the file is cut short, copy it again", line) from None
        # The window doubles, so that a long record is not parsed many times.
        data = stream.read(max(reading.step, len(text) - at))
        try:
            text, at, ended = text[at:] + decoder.decode(data, final=not data), 0, not data
        except UnicodeDecodeError as error:
            line += text.count("\n", at) + error.object.count(b"\n", 0, error.start)
            invalid: Any = decode(error.object, reading.encoding)
            raise UnreadableError(invalid.message, line) from None
