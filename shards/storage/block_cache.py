"""`cache_dir`: copies of a remote corpus's blocks and side files on a local disk.

Any number of processes share the folder with no lock and no temporary file. Whatever is read from it is
checked against a hash, so a write that was killed, raced or damaged is only a miss.

A shard's blocks lie in one file, in the order in which they came. It starts with a table that has an offset
and a hash for each block. A writer appends the block, and then fills in its entry.

A full cache keeps what it has of the corpora in use, and takes no more. An epoch reads each block once, so
replacing the least recently used would delete most blocks before they are needed again: a cache of half the
corpus would serve 15% of a shuffled epoch and none of an unshuffled one. Keeping serves 50% of both.
"""

import contextlib
import errno
import os
import re
import shutil
import struct
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from ..advice import option
from ..errors import UsageError
from ..format.manifest import Shard, digest
from ..sizes import parse_size
from .store import Location
from .urls import is_url

DEFAULT_LIMIT = "100GB"
#: The folder inside `cache_dir`. Files with another layout would need another name.
_FOLDER = "tokenfeed-blocks-1"
_ENTRY = struct.Struct("<QQ")
_LEAST_LIMIT = 10**5
#: A cached file is named for its corpus and its own hash. Each corpus also has an empty file whose name ends
#: in "used", and whose date says when the corpus was last read.
_FILE_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32}|used)")
_USED = "used"
#: A corpus that nobody has read for this long gives way to others.
IDLE_SECONDS = 3600
#: A file's date may lag the clock by this much.
_TICK_SECONDS = 0.02
_PAGE = 4096
#: The cache leaves a twentieth of its disk free, or this much if that is less, for checkpoints and logs.
_LEFT_FREE = 10**10


@dataclass(frozen=True)
class CacheDir:
    """A cache's settings. It holds nothing open, so it can be pickled and used after `fork`."""

    folder: str
    limit: int
    #: When the run opened it. A corpus that nobody has read since then may be deleted to make room.
    opened: float = field(default_factory=time.time, compare=False)


def open_cache(cache_dir: Location | None, cache_limit: int | str | None) -> CacheDir | None:
    """Check the two arguments. Nothing is read or written yet."""
    if cache_dir is None:
        if cache_limit is not None:
            raise UsageError(f"{option('cache_limit')} limits a cache, so give {option('cache_dir')} too.")
        return None
    if not isinstance(cache_dir, str | os.PathLike) or not cache_dir or is_url(os.fspath(cache_dir)):
        raise UsageError(f"{option('cache_dir')} must be the path of a local folder.")
    folder = os.path.join(os.path.abspath(os.path.expanduser(cache_dir)), _FOLDER)
    return CacheDir(folder, _bytes(DEFAULT_LIMIT if cache_limit is None else cache_limit))


def _bytes(limit: int | str) -> int:
    size = parse_size(limit) or 0
    if size < _LEAST_LIMIT:
        raise UsageError(
            f"{option('cache_limit')} must be a size of at least 100KB, in bytes or with a unit, and not "
            f"{limit!r}. Pass, for example, {option('cache_limit', '200GB')}."
        )
    return size


class BlockCache:
    """One corpus's files in a cache. No method raises for a fault of the disk.

    Files are named by the corpus's fingerprint and their own hashes. So no URL or credential is stored,
    copies of a corpus share their blocks, and a rebuilt corpus finds none of the old ones.
    """

    def __init__(self, settings: CacheDir, fingerprint: str) -> None:
        self._settings, self._corpus = settings, digest(fingerprint.encode())
        self.mark_used()

    def block(self, shard: Shard, number: int, size: int) -> bytes | None:
        """A block's tar member, which has `size` bytes, if it is here and intact."""
        with contextlib.suppress(OSError), self._open(shard.checksum, "rb") as file:
            return _read_block(file.fileno(), shard, number, size)
        return None

    def add_block(self, shard: Shard, number: int, data: bytes) -> None:
        """Keep a block that has proved to be intact, if there is room."""
        table = _ENTRY.size * shard.blocks
        with self._writing() as space:
            is_new = not os.path.exists(self._path(shard.checksum))
            if not space.take(len(data) + table * is_new, self._corpus, self._settings.opened):
                return
            # A file that is open for appending takes no write in its middle, so it is opened twice.
            with self._open(shard.checksum, "ab") as end, self._open(shard.checksum, "r+b") as file:
                if _read_block(file.fileno(), shard, number, len(data)):
                    return
                if end.tell() < table:
                    end.write(bytes(table - end.tell()))
                end.write(data)
                entry = _ENTRY.pack(max(end.tell() - len(data), 0), _hash(shard, number, data))
                os.pwrite(file.fileno(), entry, _ENTRY.size * number)

    def file(self, file_hash: str) -> bytes | None:
        """The whole file that has this hash, if it is here and intact."""
        with contextlib.suppress(OSError), self._open(file_hash, "rb") as file:
            data = file.read()
            return data if digest(data) == file_hash else None
        return None

    def add_file(self, file_hash: str, data: bytes) -> None:
        with self._writing() as space:
            if space.take(len(data), self._corpus, self._settings.opened):
                # Writers that race write the same bytes to the same places.
                with self._open(file_hash, "wb") as file:
                    file.write(data)

    def has_room(self) -> bool:
        """False while the cache is known to be full, which spares checking blocks that it will not take."""
        return not self._space().is_paused()

    def mark_used(self) -> None:
        """Tell other runs that this corpus is being read."""
        with contextlib.suppress(OSError):
            space = self._space()
            space.mark_used(self._corpus)
            space.apply_limit(self._corpus)

    def _space(self) -> "Space":
        return space_of(self._settings.folder, self._settings.limit)

    def _path(self, file_hash: str) -> Path:
        return self._space().path(self._corpus, file_hash)

    def _open(self, file_hash: str, mode: str) -> BinaryIO:
        def opener(path: str, flags: int) -> int:
            return os.open(path, flags | os.O_NOFOLLOW, 0o666)

        if mode in ("ab", "wb"):
            # Someone may have deleted the folder since the last write.
            os.makedirs(self._settings.folder, exist_ok=True)
        return open(self._path(file_hash), mode, buffering=0, opener=opener)  # type: ignore[return-value]

    @contextlib.contextmanager
    def _writing(self) -> Iterator["Space"]:
        space = self._space()
        with space.lock:
            try:
                yield space
            except OSError as error:
                if space.note_failure():
                    warnings.warn(
                        f"The cache in {space.folder} cannot be written: {error.strerror}. What it lacks is "
                        f"downloaded each time. Fix that, or give another {option('cache_dir')}.",
                        stacklevel=1,
                    )


def _read_block(descriptor: int, shard: Shard, number: int, size: int) -> bytes | None:
    entry = os.pread(descriptor, _ENTRY.size, _ENTRY.size * number)
    offset, expected = _ENTRY.unpack(entry.ljust(_ENTRY.size, b"\0"))
    if not 0 < offset < 1 << 62:
        return None
    data = os.pread(descriptor, size, offset)
    return data if _hash(shard, number, data) == expected else None


def _hash(shard: Shard, number: int, data: bytes) -> int:
    """The seed ties the bytes to their place, so that an entry or a file that was moved is a miss too."""
    return xxhash.xxh3_64_intdigest(data, seed=int(shard.checksum[:16], 16) ^ number)


class _File(NamedTuple):
    """A cached file. In sorted order, the files of the corpus that was read longest ago come first."""

    last_read: float
    corpus: str
    name: str
    size: int


class Space:
    """Keeps a cache's folder within its limit, with any number of writers and no lock between processes.

    The files' sizes are the only record of what is used, so a killed process leaves no count wrong. A process
    adds them up, may then write a thousandth of the limit, and adds them up again.
    """

    def __init__(self, folder: str, limit: int) -> None:
        self.folder, self._limit = Path(folder), limit
        #: Held by the thread of this process that is writing.
        self.lock = threading.Lock()
        #: The bytes that may be written before the files are added up again, and the earliest time to do so.
        self._allowed = 0
        self._next_count = 0.0
        self._applied = self._failed = False

    def path(self, corpus: str, file_hash: str) -> Path:
        return self.folder / f"{corpus}-{file_hash}"

    def mark_used(self, corpus: str) -> None:
        self.path(corpus, _USED).touch()

    def is_paused(self) -> bool:
        """Whether the cache was full or failing a moment ago."""
        return time.monotonic() < self._next_count

    def note_failure(self) -> bool:
        """Stop writing for a while. Returns whether this is the first failure."""
        first, self._failed = not self._failed, True
        self._allowed, self._next_count = 0, time.monotonic() + 1
        return first

    def take(self, size: int, corpus: str, opened: float) -> bool:
        """Whether `size` more bytes of a corpus may be written. `opened` is when its run began."""
        size = _in_pages(size)
        if size > self._allowed and not self.is_paused():
            self.folder.mkdir(parents=True, exist_ok=True)
            self.mark_used(corpus)
            # Only this thread's CPU time counts, since it may wait long for the GIL.
            began, wanted = time.thread_time(), max(size, self._limit // 1000)
            idle_before = max(opened - _TICK_SECONDS, time.time() - IDLE_SECONDS)
            self._allowed = min(wanted, self._make_room(wanted, corpus, idle_before))
            if self._allowed < size:
                # Counting a full cache again and again takes a hundredth of the time at most.
                self._next_count = time.monotonic() + 100 * (time.thread_time() - began)
        if size > self._allowed:
            return False
        self._allowed -= size
        return True

    def apply_limit(self, corpus: str) -> None:
        """On first use, shrink a cache that is over the limit, as it is after a run with a higher one."""
        with self.lock:
            if self._applied:
                return
            self._applied = True
            files = sorted(self._files(), key=lambda file: file.corpus == corpus)
            excess = sum(file.size for file in files) - self._limit
            for file in files:
                if excess <= 0:
                    break
                if file.size > excess:
                    # Shortening the file is enough. The blocks before the cut can still be read.
                    os.truncate(self.folder / file.name, file.size - _in_pages(excess))
                elif file.size:
                    (self.folder / file.name).unlink(missing_ok=True)
                excess -= file.size

    def _make_room(self, wanted: int, corpus: str, idle_before: float) -> int:
        """Delete idle corpora's files until `wanted` bytes are free or none is left. Returns what is free."""
        files, disk = self._files(), shutil.disk_usage(self.folder)
        in_limit = self._limit - sum(file.size for file in files)
        on_disk = disk.free - min(disk.total // 20, _LEFT_FREE)
        free = min(in_limit, on_disk)
        for file in files:
            if free >= wanted or file.last_read >= idle_before:
                break
            if file.corpus != corpus:
                # In a folder that several users share, the file may be another's.
                with contextlib.suppress(PermissionError):
                    (self.folder / file.name).unlink(missing_ok=True)
                    free += file.size
        if free < _PAGE and on_disk < in_limit:
            raise OSError(errno.ENOSPC, "its disk is nearly full")
        return free

    def _files(self) -> list[_File]:
        """The cache's own files. Nothing else in the folder is counted, changed or deleted."""
        found = {}
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if (name := _FILE_NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        found[name[1], name[2]] = entry.stat()
        last_read = {corpus: facts.st_mtime for (corpus, name), facts in found.items() if name == _USED}
        return sorted(
            _File(last_read.get(corpus, 0), corpus, f"{corpus}-{name}", _in_pages(facts.st_size))
            for (corpus, name), facts in found.items()
        )


def _in_pages(size: int) -> int:
    """A size as the disk counts it."""
    return size + -size % _PAGE


# The key includes the process id. A forked child must not spend the bytes that its parent may write, or wait
# for a lock that one of its parent's threads held.
_spaces: dict[tuple[int, str, int], Space] = {}


def space_of(folder: str, limit: int) -> Space:
    key = os.getpid(), folder, limit
    return _spaces.get(key) or _spaces.setdefault(key, Space(folder, limit))
