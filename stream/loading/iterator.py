"""Iterating over a stream itself: directly, in a plain `DataLoader`, or in torchdata's stateful one."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import get_worker_info

from ...shards import UsageError
from ..core.batch import Batch
from ..core.rows import Rows
from ..reports.summary import warn_of_rereading
from .feed import Feed


class StreamIterator(Iterator[Batch]):
    """One worker's steps. Its state is a loader state, at the step that this worker makes next."""

    def __init__(self, feed: Feed) -> None:
        self._feed, self._rank = feed, feed.rank()
        worker, epoch = get_worker_info(), feed.epoch.for_iterator()
        self._workers = worker.num_workers if worker else 1
        if self._rank.number == 0 and not (worker and worker.id):
            warn_of_rereading(feed.pipeline.sequence(epoch), self._rank.world_size * self._workers)
        self._begin(epoch, 0, worker.id if worker else 0)

    def _begin(self, epoch: int, position: int, step: int) -> None:
        self._pipeline = pipeline = self._feed.pipeline
        self._epoch, self._step = epoch, step
        self._steps = steps = pipeline.steps(epoch, position, self._rank.world_size)
        wanted = range(step, steps.count, self._workers)
        self._rows: Iterator[Rows] = pipeline.read_steps(epoch, steps, self._rank.number, wanted)
        self._failure: Exception | None = None

    def __next__(self) -> Batch:
        # A generator that has raised is finished, and that would pass for the end of a short epoch.
        if self._failure:
            raise self._failure
        try:
            rows = next(self._rows, None)
        except Exception as error:
            self._failure = error
            raise
        if rows is None:
            raise StopIteration
        self._step += self._workers
        return self._pipeline.widen(rows)

    def state_dict(self) -> dict[str, Any]:
        state = self._pipeline.write_state(self._epoch, self._steps.position(self._step))
        return state | {"dp_world_size": self._rank.world_size}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        epoch, position = self._feed.load(state)
        if self._workers > 1 and state.get("dp_world_size") != self._rank.world_size:
            raise UsageError(
                f"This state was saved by workers of {state.get('dp_world_size')} ranks, and there are now "
                f"{self._rank.world_size}. Only the state of stream.loader() resumes on another cluster size."
            )
        self._begin(epoch, position, 0)
