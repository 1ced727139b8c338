"""Two files with a text on each line and its target on the same line. A record has `text` and `target`."""

import itertools
from collections.abc import Iterator
from typing import Any

from ....shards.advice import option
from ..fields import gather
from ..files import File
from ..reading import Reading
from ..records import BadRecordError, Chunk, UnreadableError, too_large
from ..streams import Stream, as_text, decode
from . import refuse_what_is_no_data


def read(stream: Stream, reading: Reading, file: File) -> Iterator[Chunk]:
    if file.target is None or not reading.keys:
        advice = f"Pass both {option('target_file')} and {option('kind', 'seq2seq')}"
        raise UnreadableError(f"would be stored without its targets. {advice}")
    return gather(enumerate(_pairs(stream, reading, file, file.target), 1), reading)


def _pairs(stream: Stream, reading: Reading, file: File, targets: File) -> Iterator[Any]:
    def target_lines() -> Iterator[Any]:
        with targets.stream() as other:
            yield from _lines(other, reading)

    for number, pair in enumerate(itertools.zip_longest(_lines(stream, reading), target_lines()), 1):
        if None not in pair:
            bad = [each for each in pair if isinstance(each, BadRecordError)]
            yield bad[0] if bad else dict(zip(("text", "target"), pair, strict=True))
        elif any(each is not None and str(each).strip() for each in pair):
            finding = (
                f"{file.label if pair[0] is None else targets.label} has ended, and the other file goes on"
            )
            raise UnreadableError(f"{finding}. Give {file.label} and {targets.label} as many lines", number)


def _lines(stream: Stream, reading: Reading) -> Iterator[Any]:
    refuse_what_is_no_data(stream.peek())
    # Parallel corpora have stray CRs inside lines. Ending a line there would shift every later pair.
    for line in as_text(stream, reading.encoding, "\n" if b"\n" in stream.peek() else None):
        is_large = len(line) > reading.max_record_bytes
        yield too_large(reading) if is_large else decode(line.rstrip(b"\r\n"), reading.encoding)
