"""Whatever happens to numba's cache on disk, a kernel gives its result, and the cache heals if it can."""

import contextlib
import multiprocessing
import os
import resource
import runpy
import shutil
import sys
import types

import numba
import numpy as np
import pytest

SOURCE = """
from tokenfeed.stream.core.kernels import kernel

@kernel
def first(values):
    return values[0] + {}
"""
TYPES = (np.int64, np.float64, np.uint8, np.float32)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fresh(tmp_path, cache, monkeypatch):
    """Makes the kernel anew, as a process does that has only the cache on disk."""
    monkeypatch.setitem(sys.modules, "toy", types.ModuleType("toy"))
    (tmp_path / "toy.py").write_text(SOURCE.format(1))
    return lambda: runpy.run_path(str(tmp_path / "toy.py"), run_name="toy")["first"]


def call(kernel, dtype=np.int64):
    """The result for 7, and whether it came from the cache."""
    before = kernel.stats.cache_hits.total()
    return kernel(np.array([7], dtype)), kernel.stats.cache_hits.total() > before


def files_in(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file())


@contextlib.contextmanager
def quota(size):
    """The system refuses to let a file grow past `size`."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


DAMAGES = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_cache_is_compiled_again_and_healed(fresh, cache, damage):
    assert [call(fresh()), call(fresh())] == [(8, False), (8, True)]
    for path in files_in(cache):
        path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert [call(fresh()), call(fresh())] == [(8, False), (8, True)]


def test_a_full_quota_stops_nothing_and_leaves_nothing(fresh, cache):
    with quota(0):
        result = call(fresh())
    assert (result, files_in(cache)) == ((8, False), [])
    assert [call(fresh()), call(fresh())] == [(8, False), (8, True)]


def test_an_upgrade_under_a_full_quota_never_runs_the_old_code(fresh, tmp_path):
    assert call(fresh()) == (8, False)
    (tmp_path / "toy.py").write_text(SOURCE.format(1000))
    with quota(2000), contextlib.suppress(OSError):
        call(fresh())
    assert call(fresh()) == (1007, False)


def test_a_cache_folder_that_becomes_unusable_stops_nothing(fresh, cache):
    kernel = fresh()
    shutil.rmtree(cache)
    cache.touch()
    assert call(kernel) == (8, False)


def test_ranks_that_race_to_fill_the_cache_each_find_their_own_code_later(fresh, monkeypatch):
    assert call(numba.njit(lambda values: values[0])) == (7, False)  # The ranks inherit a started compiler.
    context = multiprocessing.get_context("fork")
    together, replace = context.Barrier(len(TYPES), timeout=120), os.replace

    def rank(dtype):
        # No rank renames a file into place before all have written theirs.
        os.replace = lambda *paths: (together.wait(), replace(*paths))
        assert call(fresh(), dtype) == (8, False)

    ranks = [context.Process(target=rank, args=(dtype,)) for dtype in TYPES]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * len(TYPES)
    assert [call(fresh(), dtype) for dtype in TYPES] == [(8, True)] * len(TYPES)


def test_a_call_goes_straight_to_numbas_compiled_entry(fresh):
    assert type(fresh()).__call__ is type(numba.njit(lambda: 0)).__call__


def test_a_rename_inside_numba_costs_only_the_cache(fresh, cache, monkeypatch, caplog):
    monkeypatch.delattr("numba.core.caching.FunctionCache")
    for module in ("kernels", "compiling", "numba_cache"):
        monkeypatch.delitem(sys.modules, f"tokenfeed.stream.core.{module}")
        monkeypatch.delattr(f"tokenfeed.stream.core.{module}")
    assert [call(fresh()), call(fresh())] == [(8, False), (8, False)]
    assert (caplog.text.count("cannot keep compiled code"), files_in(cache)) == (1, [])
