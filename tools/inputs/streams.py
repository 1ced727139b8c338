"""Inputs as Python's buffered streams, whose start can be looked at without reading past it."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

#: How much of an input's start is looked at to tell what it is.
HEAD_BYTES = 1 << 16

Stream = io.BufferedReader


class _Concatenation(io.RawIOBase):
    """Reads are full until the end, so what is cut from a stream never depends on how its bytes arrived."""

    def __init__(self, reads: Iterable[bytes]) -> None:
        self._reads = filter(None, reads)
        self._current = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        size = self._current.readinto(view)
        while size < len(view) and (data := next(self._reads, None)):
            self._current = io.BytesIO(data)
            size += self._current.readinto(view[size:])
        return size


def stream_of(reads: Iterable[bytes]) -> Stream:
    """A stream of these bytes, joined. Before the first read, its `peek()` gives the first `HEAD_BYTES`."""
    return io.BufferedReader(_Concatenation(reads), HEAD_BYTES)


def steps_of(stream: io.BufferedIOBase, size: int = HEAD_BYTES) -> Iterator[bytes]:
    """The rest of a stream, `size` bytes at a time."""
    return iter(lambda: stream.read(size), b"")
