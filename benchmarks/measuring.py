"""Timing, interleaving and peak memory. Memory is read from Linux's /proc."""

import contextlib
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

import psutil

Key = TypeVar("Key")
Result = TypeVar("Result")
CORES = len(os.sched_getaffinity(0))


class Samples(tuple[float, ...]):
    """One figure from each run. Dividing two pairs them run by run, so that drift in speed cancels."""

    @property
    def median(self) -> float:
        return statistics.median(self)

    def __truediv__(self, other: "Samples | float") -> "Samples":
        divisors = other if isinstance(other, Samples) else [other] * len(self)
        return Samples(value / divisor for value, divisor in zip(self, divisors, strict=True))


def interleave(contenders: Mapping[Key, Callable[[], Result]], runs: int) -> dict[Key, list[Result]]:
    """Call each once in every run. Each run starts with the next contender."""
    names = list(contenders)
    results: dict[Key, list[Result]] = {name: [] for name in names}
    for run in range(runs):
        first = run % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(contenders[name]())
    return results


def compare(contenders: Mapping[Key, Callable[[], float]], runs: int) -> dict[Key, Samples]:
    """`interleave` for contenders that return one figure."""
    return {name: Samples(values) for name, values in interleave(contenders, runs).items()}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class PeakMemory:
    """Watches a process and its descendants during a `with` block. Watching takes CPU, so do not time it.

    `largest` is the peak resident size of any one process. `total` is the peak of their heaps and shared
    memory together, with shared pages counted once. It leaves out mapped files, which are page cache.
    """

    def __init__(self, pid: int | None = None, interval: float = 0.05) -> None:
        self.largest = self.total = 0
        self._root, self._interval = psutil.Process(pid), interval
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self._look()

    def _watch(self) -> None:
        while not self._done.wait(self._interval):
            self._look()

    def _look(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            pids = [process.pid for process in (self._root, *self._root.children(recursive=True))]
            self.largest = max(self.largest, *(_proc_bytes(pid, "status", ["VmHWM"]) for pid in pids))
            total = sum(_proc_bytes(pid, "smaps_rollup", ["Pss_Anon", "Pss_Shmem"]) for pid in pids)
            self.total = max(self.total, total)


def _proc_bytes(pid: int, file: str, fields: Iterable[str]) -> int:
    try:
        lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return sum(1024 * int(line.split()[1]) for line in lines if line.partition(":")[0] in fields)


def run_command(words: Sequence[object]) -> tuple[float, str]:
    """A whole command's seconds and output."""
    start = time.perf_counter()
    output = _finish(_start(words))
    return time.perf_counter() - start, output


def command_memory(words: Sequence[object]) -> PeakMemory:
    process = _start(words)
    with PeakMemory(process.pid) as memory:
        _finish(process)
    return memory


def watch_command(words: Sequence[object]) -> tuple[float, str, int]:
    """`run_command`, and the peak bytes of the largest process, at which it looks only once a second."""
    start = time.perf_counter()
    process = _start(words)
    with PeakMemory(process.pid, interval=1) as memory:
        output = _finish(process)
        taken = time.perf_counter() - start
    return taken, output, memory.largest


def _start(words: Sequence[object]) -> subprocess.Popen[str]:
    return subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def _finish(process: subprocess.Popen[str]) -> str:
    output, errors = process.communicate()
    if process.returncode:
        print(errors, file=sys.stderr)
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return output
