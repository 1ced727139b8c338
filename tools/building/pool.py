"""The default executor: worker processes on this machine, which get pickled calls through their pipes.

The processes are started here because each ready-made pool fails a build in some way:

- `ProcessPoolExecutor` either forks, which hangs once a tokenizer has started threads, or runs the user's
  script again, which fails without a `__main__` guard.
- `loky` starts a process for every core at once, even for two tasks, and two more to track semaphores.
- The workers of both outlive a killed parent, and get the terminal's Ctrl-C.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import IO, Any

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def usable_cores() -> int:
    """The cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())
        cores = min(cores, -(-quota // period))
    return cores


class Pool(Executor):
    """Up to `size` processes, started when needed. Shutting down kills them at once."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._threads = ThreadPoolExecutor(size)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()

    def start(self, count: int) -> None:
        """Have this many processes load their modules while the caller does something else."""
        self._grow(count, threads=max(2, -(-self.size // count)))

    def _grow(self, count: int, threads: int = 2) -> None:
        # `tokenizers` gets several threads in each worker, to use the cores that idle when tasks are few.
        threads = threads if self.size >= usable_cores() else 1
        environment = {"RAYON_NUM_THREADS": str(threads), **os.environ, "OPENBLAS_NUM_THREADS": "1"}
        while len(self._processes) < min(count, self.size):
            process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                process_group=0,  # Ctrl-C is for the parent alone.
            )
            self._processes.append(process)
            self._idle.put(process)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        self._grow(len(self._processes) + 1)
        return self._threads.submit(self._call, [pickle.dumps((function, arguments, keywords), protocol=5)])

    def _call(self, request: list[bytes]) -> Any:
        """Run a pickled call on an idle worker. It comes in a list, so that popping it frees its memory."""
        process = self._idle.get()
        assert process.stdin is not None and process.stdout is not None
        try:
            _send(process.stdin, request.pop())
            worked, result = pickle.loads(pickle.load(process.stdout))
        except (EOFError, pickle.UnpicklingError, BrokenPipeError):
            status = process.wait()
            cause = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"
            raise BrokenExecutor(cause) from None
        finally:
            self._idle.put(process)
        if not worked:
            raise result
        return result

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError), process:
                pass  # Leaving the block closes the pipes and waits.


def _send(pipe: IO[bytes], message: bytes) -> None:
    # The message is a pickle already. It travels as bytes, so one that fails to load leaves the pipe usable.
    pickle.dump(message, pipe, protocol=5)
    pipe.flush()


def serve() -> None:
    """A worker's main function. It ends as soon as the parent's pipe closes, even in the middle of a task."""
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    from . import tasks  # noqa: F401 (so that the modules are loaded before the first task comes)

    while True:
        try:
            function, arguments, keywords = pickle.loads(requests.get())
            reply = pickle.dumps((True, function(*arguments, **keywords)))
        except BaseException as error:  # A panic in Rust is not an `Exception`.
            reply = _failure(error)
        arguments = None
        try:
            _send(replies, reply)
        except BrokenPipeError:
            os._exit(0)


def _failure(error: BaseException) -> bytes:
    trace = "".join(traceback.format_exception(error))
    if not type(error).__module__.startswith("tokenfeed"):
        error.add_note(f"In a worker:\n{trace}")
    try:
        pickle.loads(reply := pickle.dumps((False, error)))
    except Exception:
        return pickle.dumps((False, RuntimeError(trace)))
    return reply
