"""Handing work to the workers in bounded memory, and stopping cleanly when some of it fails.

Usually a worker gets a whole job and reads the files itself. If only this process can read an input, or if
one file would keep one worker busy while the others idle, this process reads it and sends out its tasks.
"""

import functools
import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from ...shards import DataError
from ...shards.advice import Spelling, current_spelling, option, set_spelling
from ..inputs import Source
from ..progress import show_progress
from ..tokenizing import EngineMismatchError
from ..tokenizing.fast import FAST_ENGINES
from .jobs import Job
from .journal import Done, Journal, in_order
from .pool import Pool
from .tasks import BuildRecipe, cut_tasks, run_job, run_task
from .workers import WorkerSet

# The most input that this process holds for unfinished tasks, on an executor other than `Pool`.
_HELD_BYTES = 384 << 20
# A job holds only file names, so such an executor is given many at once, in case its cluster grows.
_JOBS_AHEAD = 1024
# One process decompresses about as fast as this many workers tokenize with a fast engine.
_FED_BY_ONE = 6
# How often the journal is asked how far the long jobs have got.
_LOOK_SECONDS = 2.0
_AGAIN = "Run the same build again: the work done so far is kept."
_T = TypeVar("_T")


@dataclass
class Work:
    """A job, and those of its tasks that are finished."""

    job: Job
    key: str
    done: dict[int, Done]


@dataclass
class _Running:
    """A job or task that a worker has been given."""

    #: How many were given out before it.
    order: int
    work: Work
    #: The bytes of its input that the progress bar has not counted yet.
    progress: int
    #: The bytes of input that this process keeps in memory for it.
    held: int
    #: For a job of many tasks, the number of the first that has not been reported.
    next_task: int | None


class Runner:
    def __init__(self, recipe: BuildRecipe, workers: WorkerSet, advance: Callable[[int, bool], None]) -> None:
        """`advance` is told each number of input bytes that is done, and whether an earlier run did it."""
        self._recipe, self._workers, self._advance = recipe, workers, advance
        self._is_own_pool = isinstance(workers.executor, Pool)
        self._running: dict[Future[dict[int, Done]], _Running] = {}
        self._submitted = 0
        self._looked = time.monotonic()
        self._failures: list[tuple[int, BaseException]] = []
        #: The tasks that an earlier run had finished.
        self.reused = 0

    def run(self, works: Sequence[Work]) -> None:
        """Fill in each `done`. Of several errors, raise the one that comes first in the inputs."""
        todo = []
        for work in works:
            if work.job.local or in_order(work.done) is None:
                todo.append(work)
            else:
                self.reused += len(work.done)
                self._advance(work.job.stored_bytes, True)
        try:
            try:
                self._start(todo)
            except Exception as error:
                self._failures.append((self._submitted, error))
            while any(
                not self._failures or each.order < self._first_failure[0] for each in self._running.values()
            ):
                self._collect()
        finally:
            for future in self._running:
                future.cancel()
        if self._failures:
            # No task may write after the error is raised, so wait for those that run. A `Pool` is killed
            # instead, except after an engine's mismatch, when the build goes on with the same workers.
            if not self._is_own_pool or isinstance(self._first_failure[1], EngineMismatchError):
                wait([future for future in self._running if future.running()])
            raise _explained(self._first_failure[1])

    @property
    def _first_failure(self) -> tuple[int, BaseException]:
        return min(self._failures, key=lambda failure: failure[0])

    def _start(self, todo: Sequence[Work]) -> None:
        total = sum(work.job.text_bytes for work in todo)
        for work in todo:
            job = work.job
            if job.local or len(todo) == 1 or self._workers.executor is None or self._outweighs(job, total):
                self._read_here(work, alone=len(todo) == 1)
            else:
                self.reused += len(work.done)
                self._submit(work, job.stored_bytes, 0, run_job, job, work.key, set(work.done))
            if self._failures:
                return

    def _outweighs(self, job: Job, total: int) -> bool:
        """Whether a job is so large that this process should read it and send its tasks to all workers."""
        if not job.is_long or job.text_bytes * self._workers.width <= total:
            return False
        return job.text_bytes * _FED_BY_ONE > total or self._recipe.encoder.engine not in FAST_ENGINES

    def _read_here(self, work: Work, alone: bool) -> None:
        earlier, work.done = work.done, {}
        changed = False
        for task in cut_tasks(work.job, work.key, self._recipe.reading):
            done = earlier.get(task.number)
            if done and done.content == task.content:
                work.done[task.number] = done
                self.reused += 1
                self._advance(task.progress, True)
                continue
            if done and not changed:
                changed = True
                label = work.job.sources[0].label
                warnings.warn(f"{label} has changed since the unfinished build read it.", stacklevel=2)
            # Starting a process for the only task of a build would just take longer.
            if self._workers.executor is None or (
                self._is_own_pool and alone and task.last and not task.number
            ):
                work.done |= run_task(self._recipe, task)
                self._advance(task.progress, False)
            else:
                self._submit(work, task.progress, sum(chunk.size for _, chunk in task.chunks), run_task, task)
            if self._failures:
                return

    def _submit(
        self, work: Work, progress: int, held: int, function: Callable[..., Any], *arguments: Any
    ) -> None:
        assert self._workers.executor is not None
        if held:
            self._collect(block=False)
        while self._running and not self._failures and self._is_full(held):
            self._collect()
        if not self._failures:
            future = self._workers.executor.submit(function, self._recipe, *arguments)
            next_task = 0 if function is run_job and work.job.is_long else None
            self._running[future] = _Running(self._submitted, work, progress, held, next_task)
            self._submitted += 1

    def _is_full(self, held: int) -> bool:
        if self._is_own_pool:
            return len(self._running) > self._workers.width
        if not held:
            return len(self._running) >= max(_JOBS_AHEAD, 2 * self._workers.width)
        holding = [each.held for each in self._running.values() if each.held]
        return bool(holding) and (len(holding) > self._workers.width or sum(holding) + held > _HELD_BYTES)

    def _collect(self, block: bool = True) -> None:
        for future in wait(self._running, _LOOK_SECONDS if block else 0, FIRST_COMPLETED).done:
            running = self._running.pop(future)
            try:
                running.work.done |= future.result()
            except Exception as error:
                self._failures.append((running.order, error))
            else:
                self._advance(running.progress, False)
        if time.monotonic() - self._looked >= _LOOK_SECONDS:
            self._report_long_jobs()
            self._looked = time.monotonic()

    def _report_long_jobs(self) -> None:
        """Read progress from the journal. An executor reports only whole jobs, which can take hours."""
        journal = Journal(self._recipe.stores[0])
        for running in itertools.islice(self._running.values(), self._workers.width):
            while running.next_task is not None and (
                done := journal.task(running.work.key, running.next_task)
            ):
                self._advance(done.progress, running.next_task in running.work.done)
                running.progress -= done.progress
                running.next_task += 1


def map_inputs(workers: WorkerSet, read: Callable[[Source], _T], sources: Sequence[Source]) -> list[_T]:
    """`read` for each input, in order. Where there are several files, the workers share them."""
    size = max(len(sources) // (4 * workers.width), 1)
    groups = [sources[first : first + size] for first in range(0, len(sources), size)]
    executor = workers.executor if len(groups) > 1 and all(each.stamp for each in sources) else None
    work = functools.partial(_read_each, read, current_spelling())
    results: list[_T] = []
    with show_progress("Comparing with the corpus", sum(each.stored_bytes for each in sources)) as advance:
        try:
            found: Iterator[list[_T]] = executor.map(work, groups) if executor else map(work, groups)
            for group, some in zip(groups, found, strict=True):
                results += some
                advance(sum(each.stored_bytes for each in group))
        except Exception as error:
            raise _explained(error) from error.__cause__
    return results


def _read_each(read: Callable[[Source], _T], spelling: Spelling, sources: Sequence[Source]) -> list[_T]:
    set_spelling(spelling)
    return list(map(read, sources))


def _explained(error: BaseException) -> BaseException:
    """Turn the failure of a worker or an executor into an error that says what to do."""
    if isinstance(error, MemoryError):
        limits = f"{option('workers')} or {option('max_record_bytes')}"
        return DataError(f"The build ran out of memory. Lower {limits}. {_AGAIN}")
    if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":
        cause = str(error).partition(". ")[0].rstrip(".")
        return DataError(f"A worker died ({cause}). If memory ran out, use fewer workers. {_AGAIN}")
    if isinstance(error, CancelledError) or type(error).__module__.startswith("distributed."):
        return DataError(f"The executor gave up a task ({type(error).__name__}). {_AGAIN}")
    return error
