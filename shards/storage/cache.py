"""The user's cache folder, for what can be made again: plans, views and resolved tokenizers."""

import contextlib
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from ..arrays import Array, load_arrays
from ..errors import DataError, UsageError
from ..sizes import parse_size
from .store import LocalStore, Range, Store

_DEFAULT_LIMIT = "10GB"
# TOKENFEED_CACHE may name a folder that holds other things too. Only the files in these folders that have a
# hash in their name are counted and deleted.
_FOLDERS = ("plans", "totals", "tokenizers", "receipts")
_HASH = re.compile("[0-9a-f]{32}")

#: By folder and limit: the bytes that this process may write before it adds up the cache's files again.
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


def find_arrays(store: Store, name: str, entry: str, key: str) -> dict[str, Array] | None:
    """A stored result, if the file exists and its array `entry` spells `key`. Damage gives a warning."""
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
