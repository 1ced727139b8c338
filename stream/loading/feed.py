"""`Feed`: the insides of a stream, which its loaders and adapters use and its users do not see."""

import copy
import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from torch.utils.data import IterableDataset, get_worker_info

from ..core.batch import Batch, Step
from ..core.rows import Rows
from ..models import calls
from ..models.guard import Guard
from ..planning.opening import Opener
from ..planning.resuming import Resumed, resume
from ..planning.timeline import Timeline
from ..reports.notices import report_plan
from .cursor import Cursor, Place, Reached
from .device import Transfer
from .loop_record import LoopRecord
from .mapping import BatchFunction, apply_maps
from .ranks import Rank, Ranks

if TYPE_CHECKING:
    from ..models.fitting import Fit


class Follower(Protocol):
    """A `Loader`, whose file imports this one."""

    _cursor: Cursor

    def set_epoch(self, epoch: int) -> None: ...


@dataclasses.dataclass(eq=False)
class Feed:
    """A timeline as one process uses it: with this process's rank, and how far its loops have come."""

    #: The timeline that the stream's arguments describe. A loaded state is compared with this one.
    script: Timeline
    ranks: Ranks
    opener: Opener
    #: Checks the models that get the first batches. It learns of each batch through `making`.
    guard: Guard
    #: Whether a state with other settings makes a fork, and is not refused.
    forks_on_change: bool = False
    #: The epoch of the stream's latest `set_epoch`. The adapters' evaluations repeat it.
    chosen_epoch: int = 0
    #: The functions of `TokenStream.map`. They are no part of the timeline, which is pickled for workers.
    maps: tuple[BatchFunction, ...] = ()
    #: After `TokenStream.for_model`, what gives packed batches the model's form.
    fit: "Fit | None" = None
    #: For `TokenStream.from_state`, where the stream's loops begin.
    start: Resumed | None = None

    def __post_init__(self) -> None:
        place = (
            Place(*self.start[1:3], Reached.LOADED)
            if self.start
            else Place(self.chosen_epoch, 0, Reached.NEW)
        )
        self.progress = LoopRecord(place)
        #: The cursor of the latest loop over the bare stream, which the next such loop replaces.
        self.bare_cursor: Cursor | None = None
        #: The timeline whose batches the position in `progress` counts.
        self._recorded = self.script
        #: The latest state that was loaded, with its ranks and its result. Lightning loads each several
        #: times.
        self._loaded: tuple[Any, Resumed] | None = None
        self.use(self.script, place.epoch)
        #: The loaders that follow `set_epoch`.
        self.loaders: weakref.WeakSet[Follower] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loaders": None, "bare_cursor": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, loaders=weakref.WeakSet())

    def __copy__(self) -> "Feed":
        return self.derive()

    def derive(self, **changes: Any) -> "Feed":
        """A feed that has had no loops, at this one's epoch, with `changes` to its fields."""
        start = self.start if self.progress.read().reached is Reached.LOADED else None
        fields: dict[str, Any] = {
            "script": self.timeline,
            "ranks": copy.copy(self.ranks),
            "chosen_epoch": self.epoch,
            "start": start,
        }
        return dataclasses.replace(self, **fields | changes)

    @property
    def timeline(self) -> Timeline:
        """The timeline in use. A loaded state can bring another seed or a history to one loader alone."""
        if state := self.progress.take_state():
            self._timeline = self._resume(state).timeline
        return self._timeline

    @property
    def epoch(self) -> int:
        """The epoch of the latest loop or `set_epoch`."""
        return self.progress.read().epoch

    @property
    def epoch_in_use(self) -> int:
        """The epoch of the latest batch, `set_epoch` or state, of the stream or any of its loaders."""
        return self._epoch_in_use if self._worker_loops == self.progress.worker_loops else self.epoch

    def use(self, timeline: Timeline, epoch: int) -> None:
        """Make `batch_at`, `explain` and `summary` describe this epoch of this timeline."""
        self.progress.stop_following()
        self._timeline, self._epoch_in_use, self._worker_loops = timeline, epoch, self.progress.worker_loops

    def new_cursor(self, place: Place | None = None) -> Cursor:
        """The cursor of a new loader, or of a loop over the bare stream."""
        place = place or self.progress.read()
        if self.start and place[:2] == self.start[1:3] and place.reached in (Reached.LOADED, Reached.LOOKED):
            cursor = Cursor(self.timeline, place.epoch)
            cursor.load(self.start._replace(timeline=self.timeline))
            return cursor
        is_inside = place.position and place.reached is not Reached.ENDED
        return Cursor.at(self._recorded if is_inside else self.timeline, place)

    def record(self, cursor: Cursor) -> None:
        """Note a cursor's latest batch. An unshuffled stream keeps no place, since its loops start again."""
        place = cursor.place
        if cursor.timeline.shuffle:
            self._recorded = cursor.timeline
            self.progress.write(place)
        self.use(cursor.timeline, place.epoch)
        if cursor.leg and place.reached is Reached.INSIDE:
            self.progress.follow(cursor.leg)

    def making(
        self, timeline: Timeline, transfer: Transfer | None = None, fit: "Fit | None" = None
    ) -> tuple[list[Step], list[Step]]:
        """What happens to a batch of `timeline` after it is collated, in two lists.

        The first may run ahead of the loop, on another thread. The second runs when the loop asks for the
        batch, as a user's function must, since it may draw the model's random numbers. A `fit` takes the
        place of the stream's own.
        """
        fit = fit or self.fit
        on_cpu, on_device = fit.steps(timeline) if fit else ([], [])
        if transfer:
            on_cpu, on_device = [*on_cpu, transfer.send], [transfer.receive, *on_device]
        late = on_device + self.guard.watching()
        return (
            ([], [partial(apply_maps, timeline, self.maps), *on_cpu, *late]) if self.maps else (on_cpu, late)
        )

    def make(self, timeline: Timeline, rows: Rows) -> Batch:
        """The batch of some rows, as a loop would get it."""
        return _apply(itertools.chain(*self.making(timeline)), timeline.collate(rows))

    def check(self, model: Any) -> None:
        """`TokenStream.check`. A model that passes is trusted, unless it is inside a user's module."""
        from ..models.check import check_model
        from ..models.facts import inspect_model

        timeline, facts = self.timeline, inspect_model(model)
        with calls.unseen():
            steps = [
                partial(apply_maps, timeline, self.maps),
                *itertools.chain(*(self.fit.steps(timeline) if self.fit else ())),
            ]
            check_model(timeline, partial(_apply, steps), facts)
        if facts.direct and facts.model is not None:
            self.guard.trust(facts.model)

    def fit_to(self, model: Any, fixed_shapes: bool = True) -> "Fit | None":
        """`check`, but for batches in the form that the model needs. Returns what gives them that form."""
        from ..models.check import fit_model
        from ..models.facts import inspect_model

        timeline, facts = self.timeline, inspect_model(model)
        with calls.unseen():
            fit = fit_model(timeline, partial(apply_maps, timeline, self.maps), facts, fixed_shapes)
        if facts.direct and facts.model is not None:
            self.guard.trust(facts.model)
        return fit

    def set_epoch(self, epoch: int) -> None:
        timeline = self.timeline
        epoch = timeline.check_epoch(epoch)
        if (place := self.progress.read()).reached is Reached.LOADED and epoch <= place.epoch:
            # The loaded position is kept, or an earlier epoch refused, as by a loader.
            return self.new_cursor().set_epoch(epoch)
        if get_worker_info() is None:
            for loader in self.loaders:
                loader.set_epoch(epoch)
        reached = Reached.CHOSEN if self.progress.read().has_looped else Reached.CHOSEN_FIRST
        self.progress.write(Place(epoch, 0, reached))
        self.chosen_epoch = epoch
        self.use(timeline, epoch)

    def take_seed(self, seed: int) -> None:
        """Use a trainer's seed from now on, unless the stream has its own."""
        self._change_script(self.script.with_seed(seed))

    def _change_script(self, script: Timeline) -> None:
        """Put a script in the place of the present one, which nobody has read from yet."""
        old, self.script = self.script, script
        if script is old:
            return
        self._loaded = None
        if self.timeline is old:
            self.progress.stop_following()
            self._timeline = self._recorded = script
        for cursor in map(cursor_of, self.loaders):
            if cursor.timeline is old and not (cursor.last_leg or cursor.loaded):
                cursor.timeline = script

    def _resume(self, state: Any) -> Resumed:
        given = dict(state) if isinstance(state, Mapping) else state, self.ranks.likely_count()
        if not self._loaded or self._loaded[0] != given:
            self._loaded = given, resume(self.script, state, self.opener, self.forks_on_change, given[1])
        return self._loaded[1]

    def load(self, state: Any) -> Resumed:
        """Read a state and put its timeline in use. Loaders that already exist keep their own."""
        resumed = self._resume(state)
        self.use(resumed.timeline, resumed.epoch)
        return resumed

    def rank(self) -> Rank:
        """This process's rank. The first call also tells the user what the plan leaves out or repeats."""
        first_use = self.ranks.resolved is None
        rank, epoch = self.ranks.resolve(), self.epoch_in_use
        if first_use:
            self._change_script(self.script.for_cluster(rank.world_size))
        self.timeline.count_steps(epoch, rank.world_size)
        worker = get_worker_info()
        if first_use and rank.number == 0 and not (worker and (worker.id or epoch)):
            report_plan(self.timeline.last_plan(epoch).sequence, rank.world_size)
        return rank


def _apply(steps: Iterable[Step], batch: Batch) -> Batch:
    for step in steps:
        batch = step(batch)
    return batch


class FedDataset(IterableDataset[Batch]):
    """The base of `TokenStream`. Files that dataset.py imports use this type, to avoid an import circle."""

    _feed: Feed


def feed_of(stream: FedDataset) -> Feed:
    """This is a function, because any member of a stream without an underscore would be public."""
    return stream._feed


def cursor_of(loader: Follower) -> Cursor:
    return loader._cursor


def timeline_of(stream: FedDataset) -> Timeline:
    return stream._feed.timeline
