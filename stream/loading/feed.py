"""`Feed`: the insides of a stream, which its loaders and adapters use and its users do not see."""

import copy
import weakref
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, Protocol

from torch.utils.data import IterableDataset, get_worker_info

from ..core.batch import Batch
from ..models.guard import Guard
from ..objectives.base import Widen
from ..reading.pipeline import Pipeline
from ..reports.summary import report_plan
from .cursor import Cursor
from .mapping import BatchFunction, widen_mapped
from .progress import LoopRecord, Place, Reached
from .ranks import Rank, Ranks
from .seeding import with_seed, with_seed_of


class Follower(Protocol):
    def set_epoch(self, epoch: int) -> None: ...


class Feed:
    """A pipeline as one process uses it: with this process's rank, and how far its loops have come."""

    #: The functions of `TokenStream.map`. They are no part of the pipeline, which is pickled for workers.
    maps: tuple[BatchFunction, ...] = ()
    #: Checks the models that get the first batches. Every batch must come from `widener`, which tells it.
    guard: Guard

    #: How many of the run's settings, the stream's and then its forks', take a trainer's or a state's seed.
    unseeded = 0

    def __init__(self, pipeline: Pipeline, ranks: Ranks, epoch: int = 0) -> None:
        self.ranks, self.progress = ranks, LoopRecord(Place(epoch, 0, Reached.NEW))
        #: The epoch of the stream's latest `set_epoch`. The adapters' evaluations repeat it.
        self.chosen_epoch = epoch
        #: The cursor of the latest loop over the bare stream, which the next such loop replaces.
        self.bare_cursor: Cursor | None = None
        #: The pipeline whose batches the position in `progress` counts.
        self._recorded = pipeline
        self.use(pipeline, epoch)
        #: The loaders that follow `set_epoch`.
        self.loaders: weakref.WeakSet[Follower] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loaders": None, "bare_cursor": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, loaders=weakref.WeakSet())

    def __copy__(self) -> "Feed":
        """A feed that has had no loops, at this one's epoch."""
        feed = Feed(self.pipeline, copy.copy(self.ranks), self.epoch)
        feed.maps, feed.guard, feed.unseeded = self.maps, self.guard, self.unseeded
        return feed

    @property
    def pipeline(self) -> Pipeline:
        """The pipeline in use. A loaded state can bring another seed or plan version to one loader alone."""
        if state := self.progress.take_state():
            self._pipeline = self.read_state(state)[0]
        return self._pipeline

    @property
    def epoch(self) -> int:
        """The epoch of the latest loop or `set_epoch`."""
        return self.progress.read().epoch

    @property
    def epoch_in_use(self) -> int:
        """The epoch of the latest batch, `set_epoch` or state, of the stream or any of its loaders."""
        return self._epoch_in_use if self._worker_loops == self.progress.worker_loops else self.epoch

    def use(self, pipeline: Pipeline, epoch: int) -> None:
        """Make `batch_at`, `explain` and `summary` describe this epoch of this pipeline."""
        self._pipeline, self._epoch_in_use, self._worker_loops = pipeline, epoch, self.progress.worker_loops

    def new_cursor(self, place: Place | None = None) -> Cursor:
        """The cursor of a new loader, or of a loop over the bare stream."""
        place = place or self.progress.read()
        is_inside = place.position and place.reached is not Reached.ENDED
        return Cursor.at(self._recorded if is_inside else self.pipeline, place)

    def record(self, cursor: Cursor) -> None:
        """Note the batch that a cursor has just followed. An unshuffled stream's next loop starts again."""
        place = cursor.place
        if cursor.pipeline.shuffle:
            self._recorded = cursor.pipeline
            self.progress.write(place)
        self.use(cursor.pipeline, place.epoch)

    def widener(self, pipeline: Pipeline) -> Widen:
        """Makes the stream's batches from the rows of `pipeline`, which may have another plan version."""
        return self.guard.widener(self._unguarded(pipeline))

    def _unguarded(self, pipeline: Pipeline) -> Widen:
        return partial(widen_mapped, pipeline, self.maps) if self.maps else pipeline.widen

    def check(self, model: Any, added_keys: Collection[str] = ()) -> None:
        """Raise if the batches do not fit a model. `added_keys` are those that a trainer adds to each."""
        self.guard.check(self.pipeline, self._unguarded(self.pipeline), model, added_keys)

    def set_epoch(self, epoch: int) -> None:
        pipeline = self.pipeline
        epoch = pipeline.check_epoch(epoch)
        if get_worker_info() is None:
            for loader in self.loaders:
                loader.set_epoch(epoch)
        reached = Reached.CHOSEN if self.progress.read().has_looped else Reached.CHOSEN_FIRST
        self.progress.write(Place(epoch, 0, reached))
        self.chosen_epoch = epoch
        self.use(pipeline, epoch)

    def take_seed(self, seed: int) -> None:
        """Use a trainer's seed from now on, unless the stream has its own."""
        if (pipeline := with_seed(self.pipeline, self.unseeded, seed)) is not self._pipeline:
            pipeline.prepare()
            self._pipeline = self._recorded = pipeline

    def pipeline_for(self, at: Any) -> Pipeline:
        """The pipeline in which to look for a position or a state. It has the seed that a state brings."""
        return with_seed_of(self.pipeline, self.unseeded, at) if isinstance(at, Mapping) else self.pipeline

    def read_state(self, state: Any) -> tuple[Pipeline, int, int]:
        """The pipeline that goes on from a loader state, and the state's epoch and position."""
        return self.pipeline_for(state).read_state(state)

    def load(self, state: Any) -> tuple[Pipeline, int, int]:
        """Read a state and put its pipeline in use. Loaders that already exist keep their own."""
        pipeline, epoch, position = self.read_state(state)
        self.use(pipeline, epoch)
        return pipeline, epoch, position

    def rank(self) -> Rank:
        """This process's rank. The first call also tells the user what the plan leaves out or repeats."""
        first_use = self.ranks.resolved is None
        rank, epoch = self.ranks.resolve(), self.epoch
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
