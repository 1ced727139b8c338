"""Cutting a stream of text between records, without ever holding much more than one."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from .reading import Reading
from .records import Chunk, Parser, reject, too_large
from .streams import Stream, steps_of

#: Given each step of a stream in turn, it returns the offsets in that step just after a record ends.
FindEnds = Callable[[bytes], Sequence[int]]
#: The data of a chunk: some bytes, and the offsets in them where records end.
Cut = tuple[bytes, Sequence[int]]

# Room for what stands between two records. Parsers apply the exact limit.
_SLACK = 4096


def count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10))


def line_ends(step: bytes) -> Sequence[int]:
    """Where the first and the last line end. A parser of lines splits what lies between them itself."""
    return (step.find(b"\n") + 1, step.rfind(b"\n") + 1) if b"\n" in step else ()


def split(stream: Stream, find_ends: FindEnds, parser: Parser, reading: Reading) -> Iterator[Chunk]:
    """Cut a stream into chunks of whole records, whose data is a `Cut`. Lines count from 1.

    The start of an unfinished record is held until its end arrives. If it grows past the limit of a record,
    the rest of it is read and dropped, and it becomes one bad record.
    """
    held: list[bytes] = []
    held_size = 0
    line = 1
    dropped: int | None = None  # The line ends seen so far in a record that is too large.
    for step in steps_of(stream, reading.step):
        ends = find_ends(step)
        if dropped is not None:
            dropped += count_lines(step[: ends[0]] if ends else step)
            if not ends:
                continue
            yield Chunk(reject, too_large(reading), 0, range(line, line + dropped))
            line, dropped = line + dropped, None
            step, ends = step[ends[0] :], [end - ends[0] for end in ends[1:]]
        if ends:
            data = b"".join([*held, memoryview(step)[: ends[-1]]])
            held = []
            lines = range(line, line + count_lines(data))
            yield Chunk(parser, (data, [held_size + end for end in ends]), len(data), lines)
            line, held_size, step = lines.stop, 0, step[ends[-1] :]
        held.append(step)
        held_size += len(step)
        if held_size > reading.max_record_bytes + _SLACK:
            dropped, held, held_size = sum(map(count_lines, held)), [], 0
            if reading.strict:
                break
    if dropped is not None:
        yield Chunk(reject, too_large(reading), 0, range(line, line + dropped + 1))
    elif held_size:
        data = b"".join(held)
        held = []
        yield Chunk(parser, (data, [held_size]), held_size, range(line, line + count_lines(data) + 1))
