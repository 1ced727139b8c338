"""Where tasks run: in a pool on this machine, on the user's executor, or on a Dask cluster."""

import contextlib
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.urls import without_credentials
from .options import Options
from .pool import Pool, usable_cores

_CONNECT_SECONDS = 20
# For an executor that does not tell its size.
_ASSUMED_WIDTH = 64


class Workers(NamedTuple):
    #: None stands for this process.
    executor: Executor | None
    #: How many tasks can run at once.
    width: int


@contextlib.contextmanager
def open_workers(options: Options, in_memory: bool) -> Iterator[Workers]:
    """`in_memory` says that only this process can write the corpus."""
    if options.executor is not None:
        yield Workers(options.executor, getattr(options.executor, "_max_workers", None) or _ASSUMED_WIDTH)
    elif options.scheduler is not None:
        with _dask_client(options.scheduler) as client:
            threads = sum(client.nthreads().values())
            if not threads:
                warnings.warn("The Dask cluster has no workers yet. The build waits for one.", stacklevel=2)
            # A pure task would be hashed, input and all. The scheduler reruns the tasks of a lost worker.
            yield Workers(client.get_executor(pure=False), threads or _ASSUMED_WIDTH)
    elif (size := options.workers or usable_cores()) == 1 or in_memory:
        yield Workers(None, 1)
    else:
        with Pool(size) as pool:
            yield Workers(pool, size)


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
        raise DataError(
            f"No Dask scheduler answers at {shown}. Check the address, and that it runs."
        ) from None
    with client, warnings.catch_warnings():
        # A stream's text has to reach the workers somehow.
        warnings.filterwarnings("ignore", "Sending large graph")
        yield client
