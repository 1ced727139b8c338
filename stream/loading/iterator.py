"""Iterating over a stream itself: directly, in a plain `DataLoader`, or in torchdata's stateful one."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import get_worker_info

from ...shards import UsageError
from ..core.batch import Batch
from ..planning.skips import Skips
from ..planning.state import skips_of
from ..reports.summary import warn_of_rereading
from ..reports.waiting import warn_of_split_runs
from .feed import Feed
from .replays import SAME_EPOCH, may_be_cycled, warn_if_cycled


class StreamIterator(Iterator[Batch]):
    """One worker's steps. Its state is a loader state, at the step that this worker makes next."""

    #: The steps that each count as one use of the epoch. A loop that loaded a state has none.
    _counted_steps: tuple[int, ...]

    def __init__(self, feed: Feed) -> None:
        self._feed, self._rank = feed, feed.rank()
        worker, epoch = get_worker_info(), feed.epoch.for_iterator()
        self._workers = worker.num_workers if worker else 1
        self._begin(epoch, 0, worker.id if worker else 0)
        self._may_be_cycled, self._skips = may_be_cycled(), Skips()
        if self._rank.number == 0 and not (worker and worker.id):
            warn_of_rereading(feed.pipeline.sequence(epoch), self._rank.world_size * self._workers)
            warn_of_split_runs(feed.pipeline, epoch, 0, self._rank.world_size)
            if feed.pipeline.shuffle:
                # A worker reads ahead of the loop, so only its last step shows more than a look at a batch.
                self._counted_steps = (0, range(0, self._steps.count, self._workers)[-1] if worker else 1)

    def _begin(self, epoch: int, position: int, step: int) -> None:
        self._pipeline = pipeline = self._feed.pipeline
        self._epoch, self._step, self._widen = epoch, step, self._feed.widener(pipeline)
        self._steps = steps = pipeline.steps(epoch, position, self._rank.world_size)
        wanted = range(step, steps.count, self._workers)
        self._rows = pipeline.read_steps(epoch, steps, self._rank.number, wanted)
        self._failure: BaseException | None = None
        self._counted_steps = ()

    def __next__(self) -> Batch:
        # A generator that has raised is finished, and that would pass for the end of a short epoch.
        if self._failure:
            raise self._failure
        if self._step >= self._steps.count:
            self._rows.close()
            raise StopIteration
        if self._step in self._counted_steps:
            self._count_use()
        try:
            batch = self._widen(next(self._rows))
        except BaseException as error:
            self._failure = error
            raise
        self._step += self._workers
        self._feed.epoch_in_use = self._epoch
        return batch

    def _count_use(self) -> None:
        """Warn of a loop that repeats another. One look at a first batch is free, except on a mixture."""
        if not self._step and self._feed.epoch.uses > (0 if self._pipeline.is_last(self._epoch) else 1):
            warnings.warn(SAME_EPOCH, stacklevel=3)
        if not self._step and self._may_be_cycled:
            warn_if_cycled(self)
        self._feed.epoch.uses += 1

    def state_dict(self) -> dict[str, Any]:
        state = self._pipeline.write_state(self._epoch, self._steps.position(self._step), self._skips)
        return state | {"dp_world_size": self._rank.world_size}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        epoch, position = self._feed.load(state)
        if self._workers > 1 and state.get("dp_world_size") != self._rank.world_size:
            raise UsageError(
                f"This state was saved by workers of {state.get('dp_world_size')} ranks, and there are now "
                f"{self._rank.world_size}. Only the state of stream.loader() resumes on another cluster size."
            )
        self._skips = skips_of(state)
        self._begin(epoch, position, 0)
