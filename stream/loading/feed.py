"""`Feed`: the insides of a stream, which its loaders and adapters use and its users do not see."""

import weakref
from collections.abc import Collection
from functools import partial
from typing import Any, Protocol

from torch.utils.data import IterableDataset, get_worker_info

from ..core.batch import Batch
from ..models.guard import Guard
from ..objectives.base import Widen
from ..reading.pipeline import Pipeline
from ..reports.summary import report_plan
from .mapping import BatchFunction, widen_mapped
from .ranks import Rank, Ranks
from .shared_epoch import SharedEpoch


class Follower(Protocol):
    def set_epoch(self, epoch: int) -> None: ...


class Feed:
    """A pipeline as one process uses it: with this process's rank, and the epoch that was chosen."""

    #: The functions of `TokenStream.map`. They are no part of the pipeline, which is pickled for workers.
    maps: tuple[BatchFunction, ...] = ()
    #: Checks the models that get the first batches. Every batch must come from `widener`, which tells it.
    guard = Guard(enabled=False)

    def __init__(self, pipeline: Pipeline, ranks: Ranks, epoch: int = 0) -> None:
        self.pipeline, self.ranks, self.epoch = pipeline, ranks, SharedEpoch(epoch)
        #: The epoch of the latest batch, `set_epoch` or state, of the stream or any of its loaders.
        self.epoch_in_use = epoch
        #: The loaders that follow `set_epoch`.
        self.loaders: weakref.WeakSet[Follower] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loaders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, loaders=weakref.WeakSet())

    def widener(self, pipeline: Pipeline) -> Widen:
        """Makes the stream's batches from the rows of `pipeline`, which may have another plan version."""
        return self.guard.widener(pipeline, self._unguarded(pipeline))

    def _unguarded(self, pipeline: Pipeline) -> Widen:
        return partial(widen_mapped, pipeline, self.maps) if self.maps else pipeline.widen

    def check(self, model: Any, added_keys: Collection[str] = ()) -> None:
        """Raise if the batches do not fit a model. `added_keys` are those that a trainer adds to each."""
        self.guard.check(self.pipeline, self._unguarded(self.pipeline), model, added_keys)

    def set_epoch(self, epoch: int) -> None:
        epoch = self.pipeline.check_epoch(epoch)
        if get_worker_info() is None:
            for loader in self.loaders:
                loader.set_epoch(epoch)
        self.epoch.set(epoch)
        self.epoch.uses, self.epoch_in_use = 0, epoch

    def load(self, state: Any) -> tuple[int, int]:
        """The epoch and position of a loader state. From here on, `pipeline` has the state's plan version."""
        self.pipeline, epoch, position = self.pipeline.read_state(state)
        self.epoch_in_use = epoch
        return epoch, position

    def rank(self) -> Rank:
        """This process's rank. The first call also tells the user what the plan leaves out or repeats."""
        first_use = self.ranks.resolved is None
        rank, epoch = self.ranks.resolve(), self.epoch.value
        self.epoch.adopt()
        self.pipeline.require_a_step(epoch, rank.world_size)
        worker = get_worker_info()
        if first_use and rank.number == 0 and not (worker and (worker.id or epoch)):
            report_plan(self.pipeline.course(epoch).sequence, rank.world_size)
        return rank


class FedDataset(IterableDataset[Batch]):
    """The base of `TokenStream`. Files that dataset.py imports use this type, to avoid an import circle."""

    _feed: Feed


def feed_of(stream: FedDataset) -> Feed:
    """A function and not a member, because every member of a stream without an underscore is public."""
    return stream._feed


def pipeline_of(stream: FedDataset) -> Pipeline:
    return stream._feed.pipeline
