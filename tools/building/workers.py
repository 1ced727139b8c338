"""Where tasks run: in a pool on this machine, on the user's executor, or on a Dask cluster."""

import contextlib
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.storage.urls import without_credentials
from .options import Options
from .pool import Pool, usable_cores

_CONNECT_SECONDS = 20
# How many tasks are taken to run at once on an executor that does not tell its size.
_ASSUMED_WIDTH = 64


class WorkerSet(NamedTuple):
    #: None means that tasks run in this process.
    executor: Executor | None
    #: How many tasks can run at once.
    width: int


@contextlib.contextmanager
def open_workers(options: Options, in_memory: bool) -> Iterator[WorkerSet]:
    """Start or connect to the workers. A corpus `in_memory` can be written only by this process."""
    if options.executor is not None:
        yield WorkerSet(options.executor, getattr(options.executor, "_max_workers", None) or _ASSUMED_WIDTH)
    elif options.scheduler is not None:
        with _dask_client(options.scheduler) as client:
            threads = sum(client.nthreads().values())
            if not threads:
                warnings.warn("The Dask cluster has no workers yet. The build waits for one.", stacklevel=2)
            # With pure=True, Dask would hash every task's input to give the task a name.
            yield WorkerSet(client.get_executor(pure=False), threads or _ASSUMED_WIDTH)
    elif (size := options.workers or usable_cores()) == 1 or in_memory:
        yield WorkerSet(None, 1)
    else:
        with Pool(size) as pool:
            yield WorkerSet(pool, size)


@contextlib.contextmanager
def _dask_client(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise UsageError(f"{option('scheduler')} needs Dask: pip install 'tokenfeed[dask]'") from None
    shown = without_credentials(address)
    connect: Any = Client
    try:
        client = connect(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except ValueError:
        raise UsageError(f"{option('scheduler')} cannot be {shown!r}. Write it as tcp://HOST:PORT.") from None
    except OSError:
        advice = "Check the address, and that it runs."
        raise DataError(f"No Dask scheduler answers at {shown}. {advice}") from None
    with client, warnings.catch_warnings():
        # Dask warns of large tasks, but a task from stdin or an iterable has to carry its text.
        warnings.filterwarnings("ignore", "Sending large graph")
        yield client
