"""Inputs that are bytes: local and remote files, members of zip archives, and pipes."""

import contextlib
import dataclasses
import functools
import itertools
import os
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from ...shards.storage.urls import is_http
from .formats import FORMATS, format_of, identify
from .reading import Reading
from .records import Chunk, UnreadableError, naming
from .splitting import count_lines
from .streams import HEAD_BYTES, Stream, as_text, decompressed, encoding_of, plain_name, steps_of, stream_of

STDIN = "-"
# Compression usually makes text smaller by about this factor.
_EXPANSION = 4


class Section(NamedTuple):
    """The lines of a plain UTF-8 file that start in bytes `start` to `stop`."""

    format: str
    start: int
    stop: int

    @property
    def first(self) -> bool:
        return self.start == 0


@dataclass(kw_only=True, slots=True, unsafe_hash=True)
class File:
    #: An absolute path, a URL, or `STDIN`.
    location: str
    #: What messages call it, and what the manifest calls it. Neither holds credentials.
    label: str
    name: str
    #: Its bytes, and a string that changes with them. Both are None for a pipe,
    #: which can be read only once and only by this process.
    size: int | None
    version: str | None
    storage_options: Mapping[str, Any] | None = field(default=None, compare=False)
    section: Section | None = None
    #: The zip archive that holds it. Its location then goes on from the archive's, as if that were a folder.
    archive: "File | None" = None
    #: The file that has the target of each of its lines.
    target: "File | None" = None
    #: Whether other inputs lie in folders beside it.
    beside_folders: bool = False
    #: The bytes read so far, for progress.
    position: int = field(default=0, compare=False)

    @property
    def stamp(self) -> str | None:
        """It changes whenever the records may. It is None if only the content can show that."""
        if self.target is None:
            return self.version
        return self.version and self.target.version and f"{self.version} {self.target.version}"

    @property
    def rereadable(self) -> bool:
        return self.size is not None and (self.target is None or self.target.rereadable)

    @property
    def stored_bytes(self) -> int:
        return self.section.stop - self.section.start if self.section else self.size or 0

    @property
    def text_bytes(self) -> int:
        """About how large it is once decompressed, judged by its name and size alone."""
        packed = self._compressed or format_of(self.name) == "parquet"
        return self.stored_bytes * (_EXPANSION if packed else 1)

    @property
    def _compressed(self) -> bool:
        return plain_name(self.label) != self.label

    def chunks(self, reading: Reading) -> Iterator[Chunk]:
        """Lines count from 1, also in a section. Raises a `DataError` if the file cannot be read."""
        self.position = 0
        if self.section:
            with self._section_text(self.section, reading.step) as text:
                yield from FORMATS[self.section.format].read(text, reading, self)
            return
        found = format_of(self.label, reading)
        with self.seekable() if FORMATS[found].takes == "file" else self.stream(reading.step) as stream:
            if FORMATS[found].takes == "text":
                found, stream = identify(stream, found, reading)
            yield from FORMATS[found].read(stream, reading, self)

    def sections(self, size: int, reading: Reading) -> list["File"]:
        """Sections of at most `size` bytes that can be read alone, or the whole file if there are none."""
        found, total = format_of(self.label, reading), self.size or 0
        if total <= size or FORMATS[found].takes != "text" or not self._can_seek:
            return [self]
        with dataclasses.replace(self).stream() as stream:
            head = stream.peek()
            found, _ = identify(stream, found, reading)
            is_utf8 = encoding_of(head, reading.encoding)[0] == "utf-8"
        # Sections are cut at LF, which a file with old Macintosh line ends does not have.
        has_lines = FORMATS[found].by_line and reading.by_line and (b"\n" in head or b"\r" not in head)
        if not (is_utf8 and has_lines):
            return [self]
        count = -(-total // size)
        bounds = itertools.pairwise(total * at // count for at in range(count + 1))
        return [dataclasses.replace(self, section=Section(found, *each)) for each in bounds]

    def lines_before(self) -> int:
        """The lines before this section. It reads them all, so it is only for an error's message."""
        if self.section is None or self.section.first:
            return 0
        with self._section_text(self.section._replace(start=0, stop=self.section.start), HEAD_BYTES) as text:
            return sum(map(count_lines, steps_of(text)))

    def members(self) -> list["File"]:
        """The files in a zip archive, sorted."""
        if self.version is None:  # It may have changed since an earlier build of this process opened it.
            _open_zip.cache_clear()
        with naming(self.label), _reading():
            entries = _open_zip(self, os.getpid())[0].infolist()
        return [
            File(
                location=f"{self.location}/{each.filename}",
                label=f"{self.label}/{each.filename}",
                name=f"{self.name}/{each.filename}",
                size=each.file_size,
                version=self.version and f"{self.version} {each.CRC}",
                archive=self,
            )
            for each in sorted(entries, key=lambda each: each.filename)
            if not each.is_dir()
        ]

    @contextlib.contextmanager
    def stream(self, step: int = HEAD_BYTES) -> Iterator[Stream]:
        """Its content, decompressed."""
        with self._open() as file:
            yield decompressed(stream_of(self._reads(file, step)), self.label)

    @contextlib.contextmanager
    def seekable(self) -> Iterator[Any]:
        """Its content as a file that can seek, which may have to be a copy."""
        if self._can_seek:
            with self._open() as file:
                yield file
        else:
            with self.stream() as stream, tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(stream, copy)
                copy.seek(0)
                yield copy

    @property
    def _can_seek(self) -> bool:
        return not (self.size is None or self._compressed or self.archive or is_http(self.location))

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with naming(self.label), contextlib.ExitStack() as stack:
            is_local = os.path.isabs(self.location) and not self.archive
            with _reading():
                if self.location == STDIN:
                    file: IO[bytes] = sys.stdin.buffer
                elif self.archive:
                    member = self.location[len(self.archive.location) + 1 :]
                    file = stack.enter_context(_open_zip(self.archive, os.getpid())[0].open(member))
                elif is_local:
                    file = stack.enter_context(open(self.location, "rb"))
                else:
                    from .remote import open_remote

                    file = stack.enter_context(open_remote(self.location, self.storage_options, self.version))
            yield file
            if is_local and self.version and self.version != version_of(os.stat(self.location)):
                raise UnreadableError("changed during the build. Run the build again once it is complete")

    def _reads(self, file: IO[bytes], step: int, count: int | None = None) -> Iterator[bytes]:
        """Read `count` bytes in steps, or all that are left. A file that ends too early is an error."""
        done = 0
        with _reading():
            while data := file.read(step if count is None else min(step, count - done)):
                done += len(data)
                self.position += len(data)
                yield data
        if done < (self.size or 0 if count is None else count):
            raise UnreadableError("ended early: it changed, or its transfer broke off. Run the build again")

    @contextlib.contextmanager
    def _section_text(self, section: Section, step: int) -> Iterator[Stream]:
        def rest_of_line() -> Iterator[bytes]:
            while (data := file.readline(HEAD_BYTES)) and not data.endswith(b"\n"):
                yield data
            yield data

        def reads() -> Iterator[bytes]:
            with _reading():
                if not section.first:
                    # The line that holds the byte before `start` belongs to an earlier section.
                    file.seek(section.start - 1)
                    if section.start - 1 + sum(map(len, rest_of_line())) >= section.stop:
                        return
                    # `as_text` drops this byte order mark, and so keeps any that the line itself starts with.
                    yield "\ufeff".encode()
                yield from self._reads(file, step, section.stop - 1 - file.tell())
                yield from rest_of_line()

        with self._open() as file:
            yield as_text(stream_of(reads()), None)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Names the cause when a local file or an archive cannot be read. Remote errors already do."""
    try:
        yield
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UnreadableError(f"cannot be read: {reason}. Fix that, then run the build again") from None


@functools.lru_cache(4)
def _open_zip(archive: File, process: int) -> tuple[zipfile.ZipFile, contextlib.ExitStack]:
    """An archive stays open, since opening it lists all its members. Processes must not share it."""
    stack = contextlib.ExitStack()
    return zipfile.ZipFile(stack.enter_context(archive.seekable())), stack


def version_of(status: os.stat_result) -> str:
    """It changes with the content, even where a tool puts the old modification time back."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
