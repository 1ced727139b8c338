"""Compiling a function with numba, with or without a cache on disk.

The cache in `numba_cache.py` is built on classes that numba does not make public. If a new numba has renamed
them, the kernels still work: they are compiled through the public `njit`, again in each process.
"""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from ...shards import UsageError

#: What Python raises for a module, a class, an attribute or a parameter that has been renamed.
_RENAMED = (ImportError, AttributeError, TypeError)


def compile_cached(function: Callable[..., Any], makes_arrays: bool) -> Any:
    """Like `numba.njit(cache=True, nogil=True)`. Nothing is compiled or loaded before the first call."""
    if numba.config.DISABLE_JIT:
        return function
    try:
        from .numba_cache import cached_dispatcher

        return cached_dispatcher(function, makes_arrays)
    except _RENAMED as error:
        _warn_once(_cannot_cache(error))
        return numba.njit(nogil=True)(function)


def cache_folder() -> Path | None:
    """The folder under which compiled code is kept, or None if numba can write nowhere."""
    try:
        from .numba_cache import CheckedCache

        return Path(CheckedCache(cache_folder).cache_path).parents[0 if numba.config.CACHE_DIR else 1]
    except _RENAMED as error:
        raise UsageError(_cannot_cache(error)) from error
    except (RuntimeError, OSError):
        return None


def _cannot_cache(error: Exception) -> str:
    return (
        f"tokenfeed cannot keep compiled code on disk with numba {numba.__version__} ({error}). Batches are "
        "the same, but each process takes longer to start. Upgrade tokenfeed, or install an earlier numba."
    )


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("tokenfeed").warning(message)
