"""A hint to the allocator, for work that makes and frees the same large arrays again and again."""

import functools

import numpy as np


@functools.cache
def keep_freed_memory() -> None:
    """Allocate and free 16 MB once, which makes glibc keep freed pages for the next arrays.

    glibc keeps freed memory up to twice the largest allocation that it has freed, if that was under 32 MB.
    Otherwise it gives the pages back to the system, and each buffer that is read, or stage that is planned,
    pays for faulting them in again.
    """
    np.empty(16 << 20, np.uint8)
