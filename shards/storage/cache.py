"""The user's cache folder, for what can be made again: plans, views and resolved tokenizers."""

import contextlib
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import platformdirs

from ..arrays import Array, dump_arrays, load_arrays
from ..errors import DataError, UsageError
from ..sizes import parse_size
from .store import LocalStore, Range, Store

_DEFAULT_LIMIT = "10GB"
# TOKENFEED_CACHE may name a folder that holds other things too. Only the files in these folders that have a
# hash in their name are counted and deleted.
_FOLDERS = ("plans", "totals", "tokenizers", "receipts")
_HASH = re.compile("[0-9a-f]{32}")

#: The bytes that this process may write before it adds up the cache's files again, for each folder and limit.
_allowances: dict[tuple[str, int], int] = {}


class _UserCache(LocalStore):
    """A folder that stays within a limit, by deleting the files that were used longest ago."""

    def read(self, name: str) -> bytes:
        self._mark_used(name)
        return super().read(name)

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        for name in {each.name for each in ranges}:
            self._mark_used(name)
        return super().read_ranges(ranges)

    def exists(self, name: str) -> bool:
        self._mark_used(name)
        return super().exists(name)

    def write(self, name: str, data: bytes) -> None:
        limit = _limit()
        if len(data) > limit:
            raise DataError(f"{self.path(name)} is larger than the cache. Raise TOKENFEED_CACHE_LIMIT.")
        allowed = _allowances.get((self.url, limit), 0)
        if len(data) > allowed:
            allowed = max(len(data), limit // 1000)
            self._shrink_to(limit - allowed)
        _allowances[self.url, limit] = allowed - len(data)
        super().write(name, data)

    def _mark_used(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path(name))

    def _shrink_to(self, size: int) -> None:
        files = []
        for path in (path for folder in _FOLDERS for path in Path(self.url, folder).glob("*")):
            # Another process may delete a file at any moment.
            with contextlib.suppress(OSError):
                if _HASH.search(path.name):
                    facts = path.stat()
                    files.append((facts.st_mtime_ns, facts.st_size, path))
        excess = sum(file_size for _, file_size, _ in files) - size
        for _, file_size, path in sorted(files):
            if excess <= 0:
                break
            with contextlib.suppress(OSError):
                path.unlink(missing_ok=True)
                excess -= file_size


def _limit() -> int:
    given = os.environ.get("TOKENFEED_CACHE_LIMIT") or _DEFAULT_LIMIT
    limit = parse_size(given)
    if limit is None:
        raise UsageError(f"TOKENFEED_CACHE_LIMIT is {given!r}. Set it to a size, such as 20GB.")
    return limit


def user_cache() -> LocalStore:
    """The folder that TOKENFEED_CACHE names, or else the system's usual one, such as ~/.cache/tokenfeed."""
    return _UserCache(os.environ.get("TOKENFEED_CACHE") or platformdirs.user_cache_dir("tokenfeed"))


def _read_arrays(store: Store, name: str, entry: str, key: str) -> dict[str, Array] | None:
    """The arrays in a file, if it exists and its array `entry` holds the text `key`. Damage warns."""
    try:
        data = store.read(name)
    except DataError:
        return None
    with contextlib.suppress(ValueError, KeyError):
        arrays = load_arrays(data)
        if arrays.pop(entry).tobytes() == key.encode():
            return arrays
    warnings.warn(f"{store.path(name)} is damaged, so it is not used. Delete it.", stacklevel=2)
    return None


class StoredArrays:
    """A result, such as a plan or a view, that may lie in the cache folder or be stored with its corpus.

    A cache that is missing, damaged or read-only costs time and nothing else.

    Args:
        corpus: The store of the corpus that the result is about.
        key: Names the file. It holds a hash of everything that the result depends on.
        label: The name and text of an extra array, by which a file that was renamed is noticed. By default
            the array "key" holds the key.
        cache_folder: The folder inside the cache. With a corpus, the file is always in "plans".
    """

    def __init__(
        self, corpus: Store, key: str, label: tuple[str, str] | None = None, cache_folder: str = "plans"
    ) -> None:
        self._corpus, self._label = corpus, label or ("key", key)
        self._stored_name, self._cached_name = f"plans/{key}.zst", f"{cache_folder}/{key}.zst"

    def find(self) -> dict[str, Array] | None:
        """The arrays from the cache folder, or else from the corpus. Damage gives a warning."""
        cached = _read_arrays(user_cache(), self._cached_name, *self._label)
        return cached or _read_arrays(self._corpus, self._stored_name, *self._label)

    def cache(self, arrays: dict[str, Array]) -> bool:
        """Keep the arrays in the cache folder. Returns whether that worked."""
        try:
            user_cache().write(self._cached_name, self._dump(arrays))
        except DataError:
            return False
        return True

    def save(self, arrays: dict[str, Array]) -> str:
        """Store the arrays with the corpus, where every rank finds them. Returns the file's full name."""
        self._corpus.write(self._stored_name, self._dump(arrays))
        return self._corpus.path(self._stored_name)

    def _dump(self, arrays: dict[str, Array]) -> bytes:
        name, text = self._label
        return dump_arrays({name: np.frombuffer(text.encode(), np.uint8), **arrays})
