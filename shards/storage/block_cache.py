"""`cache_dir`: copies of a remote corpus's blocks and side files on a local disk.

Any number of processes share the folder with no lock and no temporary file. Whatever is read from it is
checked against a hash, so a write that was killed, raced or damaged is only a miss.

A shard's blocks lie in one file, in the order in which they came. It starts with a table that has an offset
and a hash for each block. A writer appends the block, and then fills in its entry.
"""

import contextlib
import os
import struct
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import xxhash

from ..advice import option
from ..errors import UsageError
from ..format.manifest import Shard, digest
from ..sizes import parse_size
from .cache_space import Space, space_of
from .store import Location
from .urls import is_url

DEFAULT_LIMIT = "100GB"
#: The folder inside `cache_dir`. Files with another layout would need another name.
_FOLDER = "tokenfeed-blocks-1"
_ENTRY = struct.Struct("<QQ")
_LEAST_LIMIT = 10**5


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
        return not self._space().waits()

    def mark_used(self) -> None:
        """Tell other runs that this corpus is being read."""
        with contextlib.suppress(OSError):
            space = self._space()
            space.mark_used(self._corpus)
            space.apply_limit(self._corpus)

    def _space(self) -> Space:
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
    def _writing(self) -> Iterator[Space]:
        space = self._space()
        with space.turn:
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
