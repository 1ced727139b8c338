"""Kernels, which are loops that numba compiles: their decorators, and those that several files use."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from ...shards.arrays import Array, Ints
from .compiling import compile_cached
from .vectors import VECTOR, copy_vector

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile on first use, and keep the result on disk wherever numba finds a folder to write to."""
    return cast(_Function, compile_cached(function, makes_arrays=True))


def in_place(function: _Function) -> _Function:
    """A `kernel` that makes no array. It needs no reference counts, so it is quicker to compile and run."""
    return cast(_Function, compile_cached(function, makes_arrays=False))


def inlined(function: _Function) -> _Function:
    """Compile a function into each kernel that calls it, since a call can cost more than a short loop."""
    return cast(_Function, numba.njit(inline="always")(function))


@inlined
def copy(source: Array, at: int, target: Array, to: int, count: int) -> None:
    """Copy `count` values. Up to 7 more of `target` may be overwritten, so fill it from left to right."""
    done, stop = 0, min(count, min(len(source) - at, len(target) - to) - VECTOR + 1)
    while done < stop:
        copy_vector(source, at + done, target, to + done)
        done += VECTOR
    # Only the end of an array leaves a remainder. Unsigned indices need no check for wrap-around.
    for i in range(min(count - done, VECTOR - 1)):
        target[np.uint64(to + done + i)] = source[np.uint64(at + done + i)]


@inlined
def fill(target: Array, start: int, stop: int, value: int) -> None:
    """`target[start:stop] = value`, without the cost of making a view."""
    for i in range(stop - start):
        target[np.uint64(start + i)] = value


@kernel
def ranges(firsts: Ints, stops: Ints) -> Ints:
    """`range(first, stop)` for each pair, end to end."""
    total = 0
    for i in range(len(firsts)):
        total += stops[i] - firsts[i]
    joined = np.empty(total, np.int64)
    at = 0
    for i in range(len(firsts)):
        for value in range(firsts[i], stops[i]):
            joined[at] = value
            at += 1
    return joined


def longest_first(sizes: Ints, order: Ints) -> Ints:
    """`order`, a permutation, sorted by falling size. Equal sizes keep their order."""
    return group_by_key(order, sizes[order], len(sizes) - np.bincount(sizes).cumsum())


def group_by_key(values: Ints, keys: Ints, starts: Ints) -> Ints:
    """A stable counting sort of `values` by `keys`. The values of key `k` begin at index `starts[k]`."""
    result = np.empty_like(values)
    _group_by_key(values, keys, starts.copy(), result)
    return result


@in_place
def _group_by_key(values: Ints, keys: Ints, starts: Ints, result: Ints) -> None:
    for i in range(len(keys)):
        key = np.uint64(keys[i])
        result[np.uint64(starts[key])] = values[i]
        starts[key] += 1


@kernel
def falling_sizes(sizes: Array) -> Ints:
    """`sizes` sorted from the largest down, by counting."""
    largest = 0
    for size in sizes:
        largest = max(largest, size)
    found = np.zeros(largest + 1, np.int64)
    for size in sizes:
        found[size] += 1
    result = np.empty(len(sizes), np.int64)
    at = 0
    for size in range(largest, 0, -1):
        for _ in range(found[size]):
            result[at] = size
            at += 1
    return result
