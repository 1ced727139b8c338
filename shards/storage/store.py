"""`Store`, the interface to a corpus's files, and `LocalStore`, which keeps them in a folder."""

import functools
import itertools
import operator
import os
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..errors import DataError, UsageError

Location = str | os.PathLike[str]
_RESTORE = "Restore it from a copy, or rebuild the corpus."
_PARTIAL_NAME = re.compile(r".+\.[0-9a-f]{32}\.partial")
#: A temporary file that nobody has written to for this long was left by a process that was killed.
_ABANDONED_SECONDS = 3600


class Range(NamedTuple):
    """`size` bytes of the file `name`, from byte `start`."""

    name: str
    start: int
    size: int


class MissingFileError(DataError):
    """The store has no file of that name."""


class DeniedError(DataError):
    """The server refused access. S3 also answers so for a missing file, if the bucket may not be listed."""


class Store(ABC):
    """Files under one root, named by relative paths with `/`.

    A store can be pickled and used after `fork`. A read that fails raises a `DataError` that names the file.
    """

    #: The root, without credentials, so that it is safe in messages.
    url: str
    #: Whether a request takes long enough that readers should fetch ahead.
    remote: bool

    def path(self, name: str) -> str:
        """The full name of a file, for messages."""
        return f"{self.url}/{name}"

    @abstractmethod
    def read(self, name: str) -> bytes:
        """A whole file. Raises `MissingFileError` if there is none."""

    def read_intact(self, name: str, is_intact: Callable[[bytes], bool], finding: str) -> bytes:
        """Read a whole file. If `is_intact` rejects it, raise a `DataError` with `finding` as the cause."""
        data = self.read(name)
        if not is_intact(data):
            raise self.damaged(name, finding)
        return data

    @abstractmethod
    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        """Exactly the bytes asked for, in order. Safe to call from several threads."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Create or replace a file in one step: a reader sees the old bytes or the new, never a mix."""

    @abstractmethod
    def exists(self, name: str) -> bool:
        """Whether there is a file of that name."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The sorted names, relative to the root, of all files below `folder`. Empty if it is absent."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file if it exists."""

    def missing(self, name: str) -> MissingFileError:
        """The error to raise for a file that is not there."""
        return MissingFileError(f"{self.path(name)} is missing. {_RESTORE}")

    def cut_short(self, wanted: Range) -> DataError:
        """The error to raise for a file that ends before the range `wanted` does."""
        return self.damaged(wanted.name, f"it ends before byte {wanted.start + wanted.size:,}")

    def damaged(self, name: str, finding: str) -> DataError:
        """The error to raise for a file with wrong content. `finding` says what is wrong."""
        return DataError(f"{self.path(name)} is damaged: {finding}. {_RESTORE}")


@contextmanager
def whole_file(target: Path) -> Iterator[BinaryIO]:
    """Write to a temporary file, which becomes `target` if the `with` block ends without an error.

    Where the file system allows it, the file has no name until it is complete, so a process that is killed
    leaves nothing behind. Elsewhere it is named *.partial, and a later writer to the folder deletes it.
    """
    if re.match(r"[a-z][\w+.-]+:/", str(target)):
        raise UsageError(f"{target} is a URL. Write to a local path, then copy the file.")
    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _delete_abandoned_files(target.parent)
        try:
            unnamed = _open_unnamed_file(target.parent)
            with unnamed or partial.open("wb") as file:
                yield file
                file.flush()
                # Without this, a power cut could leave the final name on an empty file.
                os.fsync(file.fileno())
                if unnamed:
                    # A link cannot replace a file, so it takes the temporary name first. Python follows
                    # the symbolic link in /proc only if it is given a descriptor, which is otherwise unused.
                    os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        advice = "Fix that, then run the same command again."
        raise DataError(f"{target} cannot be written: {error.strerror}. {advice}") from None


def _open_unnamed_file(folder: Path) -> BinaryIO | None:
    """A new file on the folder's disk that has no name yet. None where there are none, as on NFS or macOS."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


@functools.cache
def _delete_abandoned_files(folder: Path) -> None:
    """Delete what killed writers left. A process does so once a folder, as listing shards can be slow."""
    for path in folder.glob("*.partial"):
        with suppress(OSError):
            if _PARTIAL_NAME.fullmatch(path.name) and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


class LocalStore(Store):
    """A folder. It holds no file open between calls, so the number of shards never meets `ulimit -n`."""

    remote = False

    def __init__(self, root: Location) -> None:
        self.url = os.path.abspath(os.path.expanduser(root))

    def read(self, name: str) -> bytes:
        try:
            return Path(self.path(name)).read_bytes()
        except OSError as error:
            raise self._unreadable(name, error) from None

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        found: list[bytes] = []
        for name, wanted in itertools.groupby(ranges, operator.attrgetter("name")):
            try:
                descriptor = os.open(self.path(name), os.O_RDONLY)
                try:
                    found += [self._read_range(descriptor, each) for each in wanted]
                finally:
                    os.close(descriptor)
            except OSError as error:
                raise self._unreadable(name, error) from None
        return found

    def _read_range(self, descriptor: int, wanted: Range) -> bytes:
        data = os.pread(descriptor, wanted.size, wanted.start)
        while len(data) < wanted.size:
            if not (more := os.pread(descriptor, wanted.size - len(data), wanted.start + len(data))):
                raise self.cut_short(wanted)
            data += more
        return data

    def _unreadable(self, name: str, error: OSError) -> DataError:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return self.missing(name)
        return DataError(f"{self.path(name)} cannot be read: {error.strerror}. Check the file and its disk.")

    def write(self, name: str, data: bytes) -> None:
        with whole_file(Path(self.path(name))) as file:
            file.write(data)

    def exists(self, name: str) -> bool:
        return os.path.isfile(self.path(name))

    def names(self, folder: str) -> list[str]:
        found = Path(self.url, folder).rglob("*")
        return sorted(path.relative_to(self.url).as_posix() for path in found if path.is_file())

    def delete(self, name: str) -> None:
        path = self.path(name)
        try:
            Path(path).unlink(missing_ok=True)
        except OSError as error:
            raise DataError(f"{path} cannot be deleted: {error.strerror}. Remove it by hand.") from None
