"""A disk cache for compiled code that can fail without stopping a run.

numba's own cache raises on a damaged file or a full disk. It also keeps one index of numbered files for each
function, so processes that race, or a write that fails, can leave the index pointing at other code. numba has
no public hook for this, so the classes here replace its code for storing files. This is the only file that
uses numba's private names, and only `compiling.py` imports it.
"""

import contextlib
import functools
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import xxhash
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu import CPUTargetOptions
from numba.core.registry import CPUDispatcher
from numba.core.serialize import dumps

from ...shards import DataError
from ...shards.storage.store import whole_file

_CHECKSUM_BYTES = 8

# A reading thread may be compiling a kernel when the process forks. The child would inherit numba's lock with
# no thread to release it, and hang at its own first kernel. So a fork waits for the compiler.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def cached_dispatcher(function: Callable[..., Any], makes_arrays: bool) -> Any:
    """The function as numba compiles it, with `CheckedCache` as its cache."""
    # Both options only save time. No kernel is passed around as a value, and the wrapper for that takes a
    # fifth of the time to compile. A function that makes no array needs no reference counts.
    savings = {"no_cfunc_wrapper": True} | ({} if makes_arrays else {"_nrt": False})
    known = {name: value for name, value in savings.items() if hasattr(CPUTargetOptions, name)}
    compiled = _Dispatcher(function, targetoptions={"nopython": True, "nogil": True} | known)
    # numba raises RuntimeError if it can write to no folder. The function is then compiled in each process.
    with contextlib.suppress(RuntimeError, OSError):
        compiled.enable_caching()
    return compiled


class _Dispatcher(CPUDispatcher):  # type: ignore[misc]
    def enable_caching(self) -> None:
        _replace_attribute(self, "_cache", CheckedCache(self.py_func))


def _replace_attribute(owner: object, name: str, value: object) -> None:
    """Raises `AttributeError` if numba has renamed the attribute, where an assignment would do nothing."""
    getattr(owner, name)
    setattr(owner, name, value)


class CheckedCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        version = (numba.__version__, self._impl.locator.get_source_stamp(), _shared_source())
        files = _CheckedFiles(Path(self.cache_path), self._impl.filename_base, repr(version))
        _replace_attribute(self, "_cache_file", files)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        # With a full disk or quota, this process goes on with the code that it has compiled.
        with contextlib.suppress(OSError, DataError):
            super().save_overload(signature, compiled)


@functools.cache
def _shared_source() -> str:
    """A hash of the files whose functions are compiled into other files' kernels.

    numba notices a change only in the file that defines a kernel, and would keep stale code for these.
    """
    files = (Path(__file__).with_name(name) for name in ("kernels.py", "randomness.py", "vectors.py"))
    return xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in files))


class _CheckedFiles:
    """One file for each key, which numba makes from the argument types and the CPU. There is no index.

    A file starts with a checksum of its content, its key and the version of the code. One that does not match
    counts as absent, so numba compiles again and replaces it. Racing writers each rename a whole file.
    """

    def __init__(self, folder: Path, prefix: str, version: str) -> None:
        self._folder, self._prefix, self._version = folder, prefix, version

    def load(self, key: Any) -> Any:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        content = stored[_CHECKSUM_BYTES:]
        return pickle.loads(content) if stored[:_CHECKSUM_BYTES] == self._checksum(key, content) else None

    def save(self, key: Any, compiled: Any) -> None:
        content = dumps(compiled)
        with whole_file(self._path(key)) as file:
            file.write(self._checksum(key, content) + content)

    def flush(self) -> None:
        for path in self._folder.glob(f"{self._prefix}.*.nbc"):
            path.unlink(missing_ok=True)

    def _path(self, key: Any) -> Path:
        return self._folder / f"{self._prefix}.{xxhash.xxh3_64_hexdigest(repr(key).encode())}.nbc"

    def _checksum(self, key: Any, content: bytes) -> bytes:
        return xxhash.xxh3_64_digest(f"{self._version} {key!r}".encode() + content)
