"""Inputs that are bytes: local and remote files, and pipes."""

import contextlib
import dataclasses
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from ...shards import DataError
from ...shards.urls import is_http
from .chunks import Chunk, UnreadableError
from .compression import decompressed, is_compressed, named_compressed
from .encoding import as_utf8, encoding_of
from .formats import FORMATS, format_named, has_lines, identify, read_stream
from .reading import Reading
from .splitting import count_lines
from .streams import HEAD_BYTES, steps_of, stream_of
from .wrappers import may_be_wrapped

STDIN = "-"
# Text usually shrinks about this much.
_EXPANSION = 4
_LINE_END = re.compile(rb"[\r\n]")


@dataclass(frozen=True, slots=True)
class Section:
    """The lines of a plain UTF-8 file that start in bytes `start` to `stop`."""

    format: str
    start: int
    stop: int
    #: Whether `start` is that of the first line.
    first: bool


@dataclass(kw_only=True, slots=True)
class File:
    #: An absolute path, a URL, or `STDIN`.
    location: str
    #: For messages, and for the manifest. Neither holds credentials.
    label: str
    name: str
    #: Both are None for a pipe, which can be read only once and only by this process.
    size: int | None
    stamp: str | None
    storage_options: Mapping[str, Any] | None = None
    section: Section | None = None
    #: The bytes read so far, for progress.
    position: int = field(default=0, compare=False)

    @property
    def rereadable(self) -> bool:
        return self.size is not None

    @property
    def stored_bytes(self) -> int:
        return self.section.stop - self.section.start if self.section else self.size or 0

    @property
    def text_bytes(self) -> int:
        """A guess from the name and size alone."""
        packed = named_compressed(self.name) or format_named(self.name) == "parquet"
        return self.stored_bytes * (_EXPANSION if packed else 1)

    def chunks(self, reading: Reading) -> Iterator[Chunk]:
        """Lines count from 1, also in a section."""
        self.position = 0
        with self._open() as file:
            if self.section:
                text = as_utf8(stream_of(self._section_reads(file, self.section, reading.step)))
                yield from FORMATS[self.section.format].read(text, reading)
            else:
                reads = self._reads(file, reading.step)
                can_seek = self.size is not None and not is_http(self.location) and file.seekable()
                for chunk in read_stream(stream_of(reads), self.label, reading, file if can_seek else None):
                    self.position = file.tell() if can_seek else self.position
                    yield chunk
        if self.stamp and os.path.isabs(self.location) and self.stamp != stamp_of(os.stat(self.location)):
            raise UnreadableError("changed during the build. Run the build again once it is complete")

    def format(self, reading: Reading) -> str:
        """The name of its format, for which it reads its start."""
        with self._open() as file:
            return identify(decompressed(stream_of(self._reads(file, HEAD_BYTES))), self.label, reading)[0]

    def table(self, reading: Reading) -> Any:
        """A Parquet or Arrow file as a pyarrow table with all its columns. None for any other format."""
        from .arrow import whole_table

        try:
            found = self.format(reading) if self.rereadable else None
            return (
                whole_table(self.start(self.stored_bytes), found) if found in ("parquet", "arrow") else None
            )
        except UnreadableError as error:
            raise DataError(f"{self.label} {error}.") from None

    def start(self, size: int) -> bytes:
        """Its first `size` bytes."""
        with self._open() as file:
            return stream_of(self._reads(file, HEAD_BYTES)).read(size)

    def sections(self, size: int, reading: Reading) -> list["File"]:
        """Sections of at most `size` bytes that can be read alone, or the whole file if there are none."""
        if not self.size or named_compressed(self.name) or is_http(self.location):
            return [self]
        # Enough for a whole head of text, also if the file is UTF-32.
        head = self.start(4 * HEAD_BYTES + 4)
        if is_compressed(head) or may_be_wrapped(head):
            return [self]
        found, _ = identify(stream_of([head]), self.label, reading)
        if not has_lines(found, reading):
            return [self]
        encoding, mark = encoding_of(head[:HEAD_BYTES], reading.encoding)
        count = -(-(self.size - mark) // size)
        if encoding != "utf-8" or count < 2:
            return [self]
        bounds = [mark + (self.size - mark) * at // count for at in range(count + 1)]
        return [
            dataclasses.replace(self, section=Section(found, start, stop, at == 0))
            for at, (start, stop) in enumerate(itertools.pairwise(bounds))
        ]

    def lines_before(self) -> int:
        """The lines before this section. It reads them all, so it is only for an error's message."""
        if self.section is None or self.section.first:
            return 0
        before = Section(self.section.format, 0, self.section.start, first=True)
        with self._open() as file:
            text = as_utf8(stream_of(self._section_reads(file, before, HEAD_BYTES)))
            return sum(map(count_lines, steps_of(text)))

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        if self.location == STDIN:
            yield sys.stdin.buffer
            return
        file: IO[bytes]
        with contextlib.ExitStack() as stack:
            with self._reading():
                if os.path.isabs(self.location):
                    file = stack.enter_context(open(self.location, "rb"))
                else:
                    from ...shards.download import open_remote

                    file = stack.enter_context(open_remote(self.location, self.storage_options, self.stamp))
            yield file

    def _reads(self, file: IO[bytes], step: int, count: int | None = None) -> Iterator[bytes]:
        """`count` bytes, or all that are left."""
        expected = self.size if count is None else count
        done = 0
        while count is None or done < count:
            with self._reading():
                data = file.read(step if count is None else min(step, count - done))
            if not data:
                break
            done += len(data)
            self.position += len(data)
            yield data
        if expected is not None and done < expected:
            raise UnreadableError("ended early: it changed, or its transfer broke off. Run the build again")

    def _section_reads(self, file: IO[bytes], section: Section, step: int) -> Iterator[bytes]:
        start = section.start
        if not section.first:
            for data in self._rest_of_line(file, section.start):
                start += len(data)
                if start >= section.stop:
                    return
        file.seek(start)
        yield from self._reads(file, step, section.stop - start)
        yield from self._rest_of_line(file, section.stop)

    def _rest_of_line(self, file: IO[bytes], at: int) -> Iterator[bytes]:
        """The bytes from `at` to the first start of a line at or after it."""
        with self._reading():
            file.seek(at - 1)
            last = file.read(1)
            while last not in (b"\r", b"\n", b""):
                data = file.read(HEAD_BYTES)
                end = _LINE_END.search(data) if b"\n" in data or b"\r" in data else None
                data = data[: end.end()] if end else data
                at, last = at + len(data), data[-1:]
                yield data
            if last == b"\r":
                file.seek(at)
                if file.read(1) == b"\n":
                    yield b"\n"

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Names the cause when a local file cannot be read. A remote file's errors already do."""
        try:
            yield
        except OSError as error:
            reason = error.strerror or error
            raise UnreadableError(f"cannot be read: {reason}. Fix that, then run the build again") from None


def stamp_of(status: os.stat_result) -> str:
    """It changes with the content, even where a tool puts the old modification time back."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
