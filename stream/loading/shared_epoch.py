"""An epoch number that reaches the persistent workers of a plain `DataLoader`."""

import multiprocessing
import multiprocessing.context
import os
from typing import Any

from torch.utils.data import get_worker_info


class SharedEpoch:
    """An epoch in memory that the process which set it shares with its workers. A copy has its own."""

    def __init__(self, value: int = 0, shared: Any = None) -> None:
        self._value = value
        self._owner = os.getpid() if shared is None else None
        self._shared = multiprocessing.RawArray("q", [value, 0]) if shared is None else shared
        self._fresh = True

    def __reduce__(self) -> tuple[Any, ...]:
        starting_process = multiprocessing.context.get_spawning_popen() is not None
        return SharedEpoch, (self._value, self._shared if starting_process else None)

    @property
    def value(self) -> int:
        return self._value

    @property
    def uses(self) -> int:
        """How far loops have used this epoch since it was set: see `StreamIterator`. Workers write it too."""
        return int(self._shared[1])

    @uses.setter
    def uses(self, count: int) -> None:
        self._shared[1] = count

    def set(self, value: int) -> None:
        if self._owner != os.getpid():
            # Another rank, or a worker that sets its own epoch: it must not write to its parent's.
            self._owner, self._shared = os.getpid(), multiprocessing.RawArray("q", [value, 0])
        self._value = self._shared[0] = value

    def adopt(self) -> None:
        """Make this process the owner, unless it is a worker. A forked rank then has memory of its own."""
        if get_worker_info() is None:
            self.set(self._value)

    def for_iterator(self) -> int:
        """The epoch of a new iterator.

        A worker's first iterator takes the epoch that was copied when the worker started, since the owner may
        have set another by the time it runs. A persistent worker's later iterators read the shared memory.
        """
        if get_worker_info() is not None:
            if not self._fresh:
                self._value = self._shared[0]
            self._fresh = False
        return self._value
