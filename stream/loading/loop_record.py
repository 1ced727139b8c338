"""`LoopRecord`: how far the loops over a stream have come, so that the next loop repeats nothing.

A plain `DataLoader` runs its loops in worker processes and tells the dataset nothing. So the record lies in
memory that the training process shares with its workers. Each process writes only its own part of it, and
none takes a lock. The memory has three parts:

1. A header, with the place that the training process wrote last. Each write raises its version.
2. Two tables, with a row for each worker. A worker notes there where its loop began and how it ended. Only
   the rows of loops that began after the header's latest write count.
3. A loader state that a worker has loaded, as compressed JSON.

An ordinary loop does not write for each batch. The record keeps the loop's `Leg`, works out the position from
it when asked, and writes that before a worker can start.
"""

import json
import multiprocessing
import multiprocessing.context
import os
import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from ...shards import UsageError
from ...shards.arrays import Ints
from .cursor import Leg, Place, Reached

MOST_WORKERS = 256
_STATE_BYTES = 1 << 15
#: The first cells of the shared memory: the number and the fields of the training process's latest `Place`,
#: a count that rises when a worker begins a loop, and another that rises when a worker loads a state.
_VERSION, _PLACE, _BEGUN, _LOADS, _HEADER = 0, slice(1, 4), 4, 5, 6
#: The cells of a worker's row: the loop's number and workers, the place that the worker leaves, and the
#: number and starting place of its first loop. A worker that starts late must begin with that one, even if
#: the others have gone on to later loops.
_LOOP, _WORKERS, _LEFT, _FIRST, _FOUND, _ROW = 0, 1, slice(2, 5), 5, slice(6, 9), 9
#: The number of a loop in workers has the header's version in its high bits. These low bits count the loops
#: since that version.
_LOOP_BITS = 24


class LoopRecord:
    """A stream's place. A copy, or another rank that was forked from this process, goes on by itself."""

    def __init__(self, place: Place, version: int = 0, shared: Any = None) -> None:
        self._place, self._version, self._shared = place, version, shared
        #: The leg that gave the latest batch, while its loop need not report each further one.
        self.leg: Leg | None = None
        #: The id of the process that made the shared memory. Only that process writes the header.
        self._owner: int | None = None
        #: In a worker, the number of its latest loop.
        self._loop = 0
        #: The header's two counts, as they were at the latest `write` and `take_state`.
        self._begun_seen = self._loads_seen = 0
        if shared is None:
            self.write(place)
        _ALL.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is None:
            return LoopRecord, (self.read(),)
        self.before_new_process()
        return LoopRecord, (self._place, self._version, self._shared)

    def before_new_process(self) -> None:
        """Bring the shared memory up to date for a process that is about to start."""
        self.stop_following()
        # A rank that inherited its parent's memory needs its own, or the workers of all ranks would share it.
        if self._owner != os.getpid() and get_worker_info() is None:
            self.write(self._place)

    def follow(self, leg: Leg) -> None:
        """Take the position from `leg` from now on, unless persistent workers may read it at any time."""
        if not self.worker_loops:
            self.leg = leg

    def stop_following(self) -> None:
        if self.leg and self.leg.timeline.shuffle:
            self.write(self.leg.place)
        self.leg = None

    def write(self, place: Place) -> None:
        """Record a place. What workers have done until now no longer counts."""
        self.leg = None
        if self._owner != os.getpid():
            cells = _HEADER + 2 * MOST_WORKERS * _ROW + _STATE_BYTES // 8
            self._owner, self._shared, self._loads_seen = os.getpid(), multiprocessing.RawArray("q", cells), 0
        self._place, self._version, self._begun_seen = place, self._version + 1, self._shared[_BEGUN]
        self._shared[:_BEGUN] = self._version, *place

    def read(self) -> Place:
        """The place after the latest loop, whether this process or its workers ran it."""
        if self.leg and self.leg.timeline.shuffle:
            return self.leg.place
        if self.worker_loops == self._begun_seen or not len(rows := self._latest_rows()):
            return self._place
        left = [Place.of(row[_LEFT]) for row in rows]
        # The place is known only if all workers agree on it.
        if len(left) == rows[0, _WORKERS] and len(set(left)) == 1:
            return left[0]
        return Place(max(left).epoch, 0, Reached.READ_AHEAD)

    @property
    def worker_loops(self) -> int:
        """A number that changes whenever a worker begins a loop."""
        return int(self._shared[_BEGUN])

    @property
    def _is_reporting_worker(self) -> bool:
        """Whether this is a worker that reports to the training process. Its own `set_epoch` ends that."""
        return self._owner != os.getpid() and get_worker_info() is not None

    def begin_in_worker(self, worker: int, workers: int) -> Place:
        """The place at which a worker's loop begins. All workers of one loop get the same."""
        if not self._is_reporting_worker:
            return self._place
        if workers > MOST_WORKERS:
            raise UsageError(
                f"A plain DataLoader of a stream can have at most {MOST_WORKERS} workers, and this one has "
                f"{workers:,}. Use fewer, or stream.loader(num_workers={workers})."
            )
        # A new worker keeps the place that was copied when it started, since the training process may have
        # chosen another epoch by the time that it runs. A persistent worker looks again for each later loop.
        if self._loop:
            self._place, self._version = Place.of(self._shared[_PLACE]), self._shared[_VERSION]
        table, rows = self._table(), self._latest_rows()
        latest = int(rows[0, _LOOP]) if len(rows) else self._version << _LOOP_BITS
        earlier = table[table[:, worker, _LOOP].argmax(), worker].copy()
        goes_on = earlier[_LOOP] == self._loop and self._loop >> _LOOP_BITS == self._version
        if goes_on:
            # A dataset that wraps the stream may loop again while the other workers are still busy.
            loop, found = self._loop + 1, Place.of(earlier[_LEFT])
        elif len(rows) and rows[0, _WORKERS] == workers and earlier[_LOOP] < rows[0, _FIRST]:
            # Another worker has begun, so start where that one did.
            loop, found = int(rows[0, _FIRST]), Place.of(rows[0, _FOUND])
        else:
            # This worker is the first, so it reads how the previous loop ended.
            self._begun_seen = -1
            loop, found = latest + 1, self.read()
            # Another worker may have begun this same loop in the meantime.
            if len(now := self._latest_rows()) and now[0, _FIRST] == loop:
                found = Place.of(now[0, _FOUND])
        # Successive loops use two tables in turn, so that a slower worker can still read the earlier one.
        self._loop, row = loop, table[loop % 2, worker]
        if row[_LOOP] < loop:
            row[_WORKERS:] = workers, *found, *(earlier[_FIRST:] if goes_on else (loop, *found))
            row[_LOOP] = loop
        self._shared[_BEGUN] += 1
        return found

    def write_from_loop(self, worker: int, place: Place) -> None:
        """Record the place that a loop leaves. A worker writes to its row, unless a later loop has that."""
        if not self._is_reporting_worker:
            return self.write(place)
        row = self._table()[self._loop % 2, worker]
        if row[_LOOP] == self._loop:
            row[_LEFT] = place

    def share_state(self, state: Mapping[str, Any]) -> None:
        """Pass on a state that a worker has loaded, since later loops need its seed and its history."""
        if len(data := zlib.compress(json.dumps(dict(state)).encode())) > _STATE_BYTES:
            raise UsageError("This state is too large for a plain DataLoader's workers. Use stream.loader().")
        memoryview(self._shared).cast("B")[-_STATE_BYTES:] = data.ljust(_STATE_BYTES)
        self._shared[_LOADS] += 1

    def take_state(self) -> dict[str, Any] | None:
        """The state that a worker has shared since the last call, if there is one."""
        if self._shared[_LOADS] == self._loads_seen:
            return None
        self._loads_seen = self._shared[_LOADS]
        return dict(json.loads(zlib.decompress(bytes(self._shared)[-_STATE_BYTES:])))

    def _table(self) -> Ints:
        cells = np.frombuffer(self._shared, np.int64, 2 * MOST_WORKERS * _ROW, _HEADER * 8)
        return cells.reshape(2, MOST_WORKERS, _ROW)

    def _latest_rows(self) -> Ints:
        """The rows of the workers that have begun the latest loop since the place was written."""
        rows = self._table().reshape(-1, _ROW)
        rows = rows[rows[:, _LOOP] >> _LOOP_BITS == self._version]
        latest: Ints = rows[rows[:, _LOOP] == rows[:, _LOOP].max(initial=0)]
        return latest


_ALL: "weakref.WeakSet[LoopRecord]" = weakref.WeakSet()


def _before_fork() -> None:
    for record in list(_ALL):
        record.before_new_process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
