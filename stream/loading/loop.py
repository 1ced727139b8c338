"""`Loop`: the iterator of a loader or a stream. It reads where a cursor says, and moves that cursor."""

import contextlib
import math
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NoReturn

from torch.utils.data import get_worker_info

from ...shards import UsageError
from ..core.batch import Batch, Step
from ..core.rows import Rows
from ..planning.state import write_state
from ..planning.timeline import Timeline
from ..reading.reader import read_steps
from ..reports.notices import warn_of_rereading, warn_of_split_runs
from .adapter import Adapter
from .ahead import Ahead
from .cursor import Cursor, Leg, Move, Place, Reached, Start
from .feed import Feed
from .ranks import Rank

_NO_BATCHES: Iterator[Batch] = iter(())
_REPLACED = (
    "A newer loop over the same loader or stream has replaced this one, so its batches would come twice. "
    "Take all batches from one iterator, as in `batches = iter(loader)`. To look at a batch inside a loop, "
    "use stream.batch_at(position)."
)


class Loop(Iterator[Batch]):
    """The rest of an epoch or, with a `count`, so many batches across the ends of epochs.

    It begins at the first `next`, since trainers call `iter` before they set the epoch. This is no generator,
    because a generator that has raised is finished, and that would pass for the end of an epoch. Here the
    next `next` tries the batch again.
    """

    #: The processes of this rank that each read its blocks for themselves.
    _readers = 1
    #: A worker of a plain `DataLoader` takes only every so many steps.
    _stride = 1
    #: How many batches make one of `Loader.updates`, or 0 in any other loop.
    _accumulation = 0

    def __init__(self, feed: Feed, cursor: Cursor, count: int | None = None) -> None:
        self._feed, self._cursor = feed, cursor
        #: Whether this is a loop of `Loader.steps`, and how many batches it may still deliver.
        self._counted, self._left = count is not None, math.inf if count is None else count
        # `Loader.steps` has checked the count against a last epoch, so only a seek can end such a loop early.
        self._may_end_early = cursor.timeline.is_last(cursor.epoch)
        self._adapter: Adapter | None = None
        self._leg: Leg | None = None
        #: The batches of `_leg`, and how many more of them to deliver.
        self._batches, self._due = _NO_BATCHES, 0
        #: Once the loop has begun, the number of ranks, and the loop's number among those of the cursor.
        self._ranks = self._number = 0
        #: The process that has the threads behind `_batches`. A forked child has to start its own.
        self._process = 0

    def __next__(self) -> Batch:
        leg = self._leg
        if not (leg and self._due and self._cursor.leg is leg and self._process == os.getpid()):
            leg = self._start_leg()
        cursor = self._cursor
        # Nothing is due while the batch is made, so that the `next` after an error starts a new leg.
        due, self._due = self._due - 1, 0
        batch = next(self._batches)
        if self._adapter:
            batch = self._adapter.deliver(batch, not due and (self._left == 1 or self._ends_with(leg.epoch)))
        # The cursor moves before the batch is handed over, since a trainer may never ask for another.
        leg.taken, self._left, self._due = leg.taken + self._stride, self._left - 1, due
        if due and self._feed.progress.leg is leg:
            # The usual case: this leg also gave the stream's previous batch, so only the position changes.
            cursor.position = leg.steps.position(leg.taken)
            return batch
        is_look = not (cursor.has_looped or self._counted)
        cursor.look = Start(cursor.epoch, cursor.position, cursor.move) if is_look else None
        cursor.has_looped = True
        cursor.follow(leg)
        self._record()
        return batch

    def close(self) -> None:
        """End the loop, and with it any workers that are not persistent."""
        adapter, self._adapter, self._batches, self._left, self._due = self._adapter, None, _NO_BATCHES, 0, 0
        if self._cursor.leg is self._leg:
            self._cursor.leg = None
        if adapter:
            adapter.end_loop()

    __del__ = close

    def _start_leg(self) -> Leg:
        """Start to read at the first batch, after a move or an error, or in the next epoch. Or stop."""
        old, self._batches, self._due = self._leg, _NO_BATCHES, 0
        if not self._left:
            self._stop()
        if not self._ranks:
            self._begin()
        cursor = self._cursor
        if cursor.loops != self._number:
            raise UsageError(_REPLACED)
        if cursor.look:
            # The loop has asked for a second batch, so it was a real pass, even over an epoch of one batch.
            cursor.look = None
            self._record()
        epoch, position = cursor.epoch, cursor.position
        if old and not self._counted and cursor.skipped and epoch > old.epoch:
            # A loop over one epoch ends with it, and the next loop starts where the skip has led.
            self._stop()
        if old and not old.is_over:
            if not cursor.move:
                # The batch that raised is tried again.
                epoch, position = old.epoch, old.position
        elif old and not self._counted and (cursor.move in (None, Move.SET_EPOCH) or epoch > old.epoch):
            # The epoch is over, and no seek or state has gone back into it.
            self._stop()
        leg = Leg(cursor.timeline, epoch, cursor.timeline.steps(epoch, position, self._ranks))
        if not leg.steps.count:
            # The cursor stands at the end of an epoch.
            cursor.leg = None
            cursor.follow(leg)
            self._record()
            if self._ends_with(epoch):
                self._stop()
            epoch = cursor.timeline.check_epoch(epoch + 1)
            leg = Leg(cursor.timeline, epoch, cursor.timeline.steps(epoch, 0, self._ranks))
        leg.accumulation = self._accumulation or cursor.accumulation
        self._leg = cursor.leg = leg
        due = int(min(-(-leg.steps.count // self._stride), self._left))
        self._batches, self._due, self._process = self._read(leg, due), due, os.getpid()
        return leg

    def _begin(self) -> None:
        ranks, adapter = self._feed.rank().world_size, self._find_adapter()
        if adapter and not self._counted:
            adapter.before_rewind(self._cursor, ranks)
        # All ranks take part in each update, so each knows where the others have stopped.
        in_step = self._accumulation and self._cursor.timeline.shuffle and self._cursor.remaining(ranks)
        self._cursor.begin(ranks, self._counted or bool(in_step and self._cursor.inherited is None))
        if adapter:
            adapter.begin_loop()
        self._ranks, self._number, self._adapter = ranks, self._cursor.loops, adapter

    def _read(self, leg: Leg, count: int) -> Iterator[Batch]:
        """The leg's next `count` batches."""
        timeline, rank, worker = self._cursor.timeline, self._feed.rank(), get_worker_info()
        if rank.number == 0 and not (worker and worker.id):
            warn_of_rereading(timeline.sequence(leg.epoch), rank.world_size * self._readers, leg.steps.start)
            warn_of_split_runs(timeline, leg.epoch, leg.steps.start, rank.world_size)
        early, late = self._making(timeline)
        batches = _collated(self._read_rows(leg, rank), timeline.collator, early)
        # The workers of a plain DataLoader are ahead of the training loop as it is.
        batches = batches if worker else Ahead(batches, count)
        for step in late:
            batches = map(step, batches)
        return batches

    def _read_rows(self, leg: Leg, rank: Rank) -> Generator[Rows, None, None]:
        wanted = range(0, leg.steps.count, self._stride)
        return read_steps(
            self._cursor.timeline.sequence(leg.epoch), leg.epoch, leg.steps, rank.number, wanted
        )

    def _record(self) -> None:
        self._feed.record(self._cursor)

    def _find_adapter(self) -> Adapter | None:
        return None

    def _making(self, timeline: Timeline) -> tuple[list[Step], list[Step]]:
        return self._feed.making(timeline)

    def _ends_with(self, epoch: int) -> bool:
        """Whether the loop stops at the end of this epoch."""
        return not self._counted or (self._may_end_early and self._cursor.timeline.is_last(epoch))

    def _stop(self) -> NoReturn:
        self.close()
        raise StopIteration


def _collated(
    found: Generator[Rows, None, None], collate: Callable[[Rows], Batch], steps: list[Step]
) -> Iterator[Batch]:
    # This is no method, since a generator that held its loop would keep an abandoned loop's workers alive.
    with contextlib.closing(found):
        for rows in found:
            batch = collate(rows)
            for step in steps:
                batch = step(batch)
            yield batch


class StreamLoop(Loop):
    """A loop over a stream itself: directly, in a plain `DataLoader`, or in torchdata's stateful one.

    It has a cursor of its own, which starts at the stream's place. In a worker it takes that worker's steps.
    """

    def __init__(self, feed: Feed) -> None:
        super().__init__(feed, feed.new_cursor())
        # The first call may fit the lanes to the cluster, which the cursors below must know of.
        feed.rank()
        worker = get_worker_info()
        self._worker, self._stride = (worker.id, worker.num_workers) if worker else (0, 1)
        self._readers, self._in_worker = self._stride, worker is not None
        #: In a worker, the stream's place when the loop was made. Elsewhere it is read at the first batch.
        self._start_place = feed.progress.begin_in_worker(self._worker, self._stride) if worker else None
        if self._start_place:
            self._cursor = feed.new_cursor(self._start_place)
        #: The steps at the start of the loop that belong to other workers.
        self._offset = self._worker
        #: Whether the loop goes on in an epoch that `set_epoch` chose after a state of an earlier one, and
        #: whether it has loaded any state.
        self._passed_state = self._has_loaded = False

    def _begin(self) -> None:
        feed = self._feed
        if not (self._start_place or self._has_loaded):
            self._cursor = feed.new_cursor()
        super()._begin()
        cursor = self._cursor
        if self._in_worker:
            cursor.has_looped = True
            self._leave(cursor.epoch, cursor.position, ended=False)
        cursor.position = self._first_position()
        if earlier := feed.bare_cursor:
            # This makes the earlier loop raise if it is asked for another batch.
            earlier.loops, earlier.leg = 0, None
        feed.bare_cursor = cursor

    def _first_position(self) -> int:
        cursor, ranks = self._cursor, self._feed.rank().world_size
        return cursor.timeline.steps(cursor.epoch, cursor.position, ranks).position(self._offset)

    def _record(self) -> None:
        if not self._in_worker:
            return super()._record()
        place = self._cursor.place
        self._feed.use(self._cursor.timeline, place.epoch)
        if place.reached is Reached.ENDED:
            self._leave(place.epoch, place.position, ended=True)

    def _leave(self, epoch: int, position: int, ended: bool) -> None:
        """Record that the epoch is over, or else that this worker has begun to read ahead."""
        if not self._cursor.timeline.shuffle:
            return
        if ended:
            place = Place(epoch, position, Reached.ENDED)
        elif self._passed_state:
            # torchdata starts workers on the state of a finished loop, drops what they have read, and
            # starts others. Those must still find the epoch that was chosen.
            place = Place(epoch, 0, Reached.CHOSEN)
        else:
            place = Place(epoch, 0, Reached.READ_AHEAD)
        self._feed.progress.write_from_loop(self._worker, place)

    def state_dict(self) -> dict[str, Any]:
        """A loader state, at the step that this worker makes next."""
        cursor = self._cursor
        if cursor.last_leg:
            epoch, position = cursor.last_leg.epoch, cursor.last_leg.position
        else:
            epoch, position = cursor.epoch, cursor.position if self._ranks else self._first_position()
        state = write_state(
            cursor.timeline,
            epoch,
            position,
            cursor.skips,
            cursor.steps_taken() if self._stride == 1 else None,
        )
        return state | {"dp_world_size": self._feed.rank().world_size}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        feed, ranks = self._feed, self._feed.rank().world_size
        if self._stride > 1 and state.get("dp_world_size") != ranks:
            raise UsageError(
                f"This state was saved by workers of {state.get('dp_world_size')} ranks, and there are now "
                f"{ranks}. Only the state of stream.loader() resumes on another cluster size."
            )
        found, before = self._start_place or feed.progress.read(), feed.timeline
        if self._stride > 1 and feed.forks_on_change:
            raise UsageError(
                'Each worker has a state of its own, so on_change="fork" would fork each at another '
                "position. "
                "Use stream.loader(), which has one state for all."
            )
        timeline, epoch, position, *_ = resumed = feed.load(state)
        if self._in_worker and not self._worker and timeline is not before:
            feed.progress.share_state(state)
        self._cursor = cursor = Cursor(timeline, epoch)
        cursor.load(resumed)
        cursor.has_looped = self._has_loaded = True
        self._leg, self._batches, self._due, self._left = None, _NO_BATCHES, 0, math.inf
        self._ranks = self._offset = 0
        # torchdata hands over its state only when the loop starts, which is after the user's `set_epoch`.
        if found.is_chosen and found.epoch < epoch:
            cursor.refusal = (
                f"The loaded state is in epoch {epoch}, so set_epoch({found.epoch}) would train on data "
                f"again. Save the epoch with the state, and go on with set_epoch({epoch})."
            )
        elif found.is_chosen and found.epoch > epoch:
            cursor.set_epoch(found.epoch)
            # torchdata first asks the worker that follows the one that made the saved epoch's last batch.
            self._offset = (self._worker - timeline.steps(epoch, 0, ranks).count) % self._stride
            self._passed_state = True
        elif not cursor.remaining(ranks):
            # If the saved loop had finished, torchdata drops this one at once and starts the next.
            self._leave(epoch, position, ended=True)
