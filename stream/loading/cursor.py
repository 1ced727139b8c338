"""`Cursor`: the epoch and position of the next batch, and the rules by which they move. It reads no data.

A loader has one cursor for all its loops, and a loop over a bare stream has one of its own. Three files build
on this one. loop.py reads the batches at a cursor. feed.py hands the `Place` that one cursor has reached to
the stream's next cursor. loop_record.py carries that place to and from the workers of a plain `DataLoader`.

A "look" is a first loop that takes only one batch, as in `next(iter(loader))`. People do that to see a batch
before they train, so it uses up nothing, and the next loop starts with the same batch.
"""

import dataclasses
import enum
from functools import partial
from typing import Any, NamedTuple

from ...shards import UsageError
from ..core.settings import whole_number
from ..planning.resuming import Resumed
from ..planning.sequence import Steps
from ..planning.state import Skip, Skips, write_state
from ..planning.step_log import StepLog, Stretch
from ..planning.timeline import Timeline


class Reached(enum.IntEnum):
    """How a stream came to its place."""

    #: The stream has had no loop.
    NEW = 0
    #: `set_epoch` chose the epoch, and the stream has had no loop.
    CHOSEN_FIRST = 1
    #: `set_epoch` chose the epoch after some loop.
    CHOSEN = 2
    #: The first loop only looked at the batch at this place.
    LOOKED = 3
    #: A loop stopped, or is still running, before this position.
    INSIDE = 4
    #: A loop has had the epoch's last batch.
    ENDED = 5
    #: The workers of a plain `DataLoader` have read a part of the epoch, and an unknown amount was used.
    READ_AHEAD = 6
    #: The stream was made from a state of this place, and has had no loop.
    LOADED = 7


class Place(NamedTuple):
    """How far the loops over a stream have come. The stream's next cursor starts from here."""

    epoch: int
    position: int
    reached: Reached

    @staticmethod
    def of(cells: Any) -> "Place":
        return Place(int(cells[0]), int(cells[1]), Reached(cells[2]))

    @property
    def is_chosen(self) -> bool:
        return self.reached in (Reached.CHOSEN_FIRST, Reached.CHOSEN)

    @property
    def has_looped(self) -> bool:
        return self.reached not in (Reached.NEW, Reached.CHOSEN_FIRST, Reached.LOADED)


class Move(enum.Enum):
    """What has moved a cursor since its latest batch."""

    SET_EPOCH = enum.auto()
    SEEK = enum.auto()
    LOAD = enum.auto()
    #: A state was loaded, and then `set_epoch` named the state's own epoch.
    LOAD_CONFIRMED = enum.auto()


@dataclasses.dataclass(slots=True, eq=False)
class Leg:
    """What a loop reads without a jump: the `steps` from some position to the end of `epoch`."""

    timeline: Timeline
    epoch: int
    steps: Steps
    #: How many of the steps the loop has delivered.
    taken: int = 0
    #: How many steps make an optimizer step, or 0 if that is unknown.
    accumulation: int = 0

    @property
    def position(self) -> int:
        return self.steps.position(self.taken)

    @property
    def is_over(self) -> bool:
        return self.taken >= self.steps.count

    @property
    def place(self) -> Place:
        return Place(self.epoch, self.position, Reached.ENDED if self.is_over else Reached.INSIDE)

    def stretch(self) -> Stretch:
        """The steps that have been delivered, for the log."""
        where = self.epoch, self.steps.start, self.steps.ranks, self.accumulation, self.taken
        end = -1 if self.is_over else self.position
        return Stretch(*where, self.epoch, len(self.timeline.sequence(self.epoch)), end)


class Start(NamedTuple):
    """Where a loop began, and what had moved the cursor there."""

    epoch: int
    position: int
    move: Move | None


@dataclasses.dataclass(eq=False)
class Cursor:
    """The place of the next batch, for a loader or for one loop over a bare stream.

    A cursor follows the batches of one `leg`, until a `move` takes it elsewhere. A running loop then jumps
    to the cursor, and a new loop starts there. With no move, `begin` says where a new loop starts.
    """

    timeline: Timeline
    epoch: int
    position: int = 0
    move: Move | None = None
    #: The steps that the running loop reads.
    leg: Leg | None = None
    #: The steps that the latest batch came from. They are kept after its loop ends.
    last_leg: Leg | None = None
    skips: Skips = Skips()  # noqa: RUF009
    #: The run's steps before those of `unlogged`, which is the latest leg that gave a batch.
    log: StepLog | None = StepLog()  # noqa: RUF009
    unlogged: Leg | None = None
    #: How many steps a trainer makes one optimizer step of, if its adapter has said so.
    accumulation: int = 0
    #: Whether the latest move was a skip. `move` is then that of a seek.
    skipped: bool = False
    #: How the stream's earlier loops had ended when this cursor was made. The first move or batch clears it.
    inherited: Reached | None = None
    #: Whether any loop has had a batch, counting the stream's loops before this cursor was made.
    has_looped: bool = False
    #: Where a look began, until its loop asks for a second batch.
    look: Start | None = None
    #: The number of loops that have begun. Only the latest may go on.
    loops: int = 0
    #: Why no loop may begin until a state is loaded or a position is sought.
    refusal: str = ""

    @staticmethod
    def at(timeline: Timeline, place: Place) -> "Cursor":
        """A cursor that goes on from a stream's place."""
        cursor = Cursor(timeline, place.epoch, place.position)
        cursor.inherited, cursor.has_looped = place.reached, place.has_looped
        if place.reached is Reached.ENDED:
            cursor.epoch, cursor.position = cursor.after_epoch(place.epoch, place.position)
        return cursor

    @property
    def place(self) -> Place:
        """What the stream records once this cursor has followed a batch."""
        assert self.last_leg
        if self.look:
            return Place(self.look.epoch, self.look.position, Reached.LOOKED)
        return self.last_leg.place

    @property
    def loaded(self) -> bool:
        return self.move in (Move.LOAD, Move.LOAD_CONFIRMED)

    def load(self, resumed: Resumed) -> None:
        self.timeline, self.skips, self.log, self.unlogged = (
            resumed.timeline,
            resumed.skips,
            resumed.steps,
            None,
        )
        self.go_to(resumed.epoch, resumed.position, Move.LOAD)

    def steps_taken(self) -> StepLog | None:
        leg = self.unlogged
        return self.log.add(leg.stretch()) if self.log is not None and leg and leg.taken else self.log

    def state(self) -> dict[str, Any]:
        return write_state(self.timeline, self.epoch, self.position, self.skips, self.steps_taken())

    def undo_look(self) -> None:
        assert self.look
        self.unlogged = None
        self.go_to(*self.look)

    def remaining(self, ranks: int) -> int:
        """The steps to the end of the epoch. A look at one batch has used none, once its loop is over."""
        start = self.look if self.look and not self.leg else self
        return self.timeline.steps(start.epoch, start.position, ranks).count

    def go_to(self, epoch: int, position: int, move: Move | None) -> None:
        self.epoch, self.position, self.move, self.leg, self.skipped = epoch, position, move, None, False
        self.inherited = self.look = None
        if move in (Move.LOAD, Move.SEEK):
            self.refusal = ""

    def set_epoch(self, epoch: int) -> None:
        epoch = self.timeline.check_epoch(epoch)
        if self.look and self.look.epoch == epoch:
            # A look at one batch must not use up a position that was loaded.
            self.undo_look()
        if self.skipped and epoch < self.epoch:
            raise UsageError(
                f"The loader has skipped to epoch {self.epoch}, so set_epoch({epoch}) would go back to data "
                "that it has had or passed over. Before it, write `if epoch < loader.epoch: continue`."
            )
        if self.loaded and epoch < self.epoch:
            raise UsageError(
                f"The loaded state is in epoch {self.epoch}, so set_epoch({epoch}) would train on data "
                "again. Write `for epoch in range(loader.epoch, epochs)`."
            )
        if not self.move or epoch != self.epoch:
            self.go_to(epoch, 0, Move.SET_EPOCH)
        elif self.loaded:
            self.move = Move.LOAD_CONFIRMED

    def seek(self, position: int) -> None:
        # During an epoch's last batch the cursor is already in the next epoch, and the loop is not.
        epoch = self.leg.epoch if self.leg else self.epoch
        position, end = whole_number("position", position, least=0), len(self.timeline.sequence(epoch))
        if position > end:
            raise UsageError(f"There is no position {position:,}: the epoch ends at {end:,}.")
        self.go_to(epoch, position, self.move if self.loaded else Move.SEEK)

    def skip(self, count: int, ranks: int) -> None:
        """Go to where so many more steps would leave the cursor, and record that."""
        if self.look and not self.leg:
            self.undo_look()
        timeline, epoch, left = self.timeline, self.epoch, whole_number("steps", count, least=0)
        if not left:
            return
        skip, steps = Skip(epoch, self.position, left), timeline.steps(epoch, self.position, ranks)
        if left > steps.count and not timeline.is_last(epoch):
            # This finds the epoch of the last step that is skipped.
            size_of = partial(timeline.count_steps, ranks=ranks)
            epoch, left = timeline.pass_epochs(epoch + 1, left - steps.count - 1, size_of)
            steps, left = timeline.steps(epoch, 0, ranks), left + 1
        if left > steps.count:
            raise UsageError(
                f"The mixture ends after {skip.steps - left + steps.count:,} more steps, so {skip.steps:,} "
                "cannot be skipped. Skip at most that many."
            )
        if self.log == StepLog() and not self.unlogged:
            # The log must show where the run began, though it took no step there.
            self.log = self.log.add(Leg(timeline, skip.epoch, timeline.steps(*skip[:2], ranks)).stretch())
        self.go_to(*self._after(Leg(timeline, epoch, steps, left)), self.move if self.loaded else Move.SEEK)
        self.skips, self.skipped = self.skips.add(skip), True

    def begin(self, ranks: int, counted: bool) -> None:
        """Go to where a new loop starts, or raise. A `counted` loop is one of `Loader.steps`."""
        if self.refusal:
            raise UsageError(self.refusal)
        if self.look:
            self.undo_look()
        elif not self.move and self.timeline.shuffle:
            self._require_known_place(ranks, counted)
        elif not self.move and not counted:
            self.position = 0
        self.loops, self.leg = self.loops + 1, None

    def _require_known_place(self, ranks: int, counted: bool) -> None:
        """Raise unless every rank is sure to go on from this place, with batches that it has not had."""
        if self.inherited is Reached.READ_AHEAD:
            raise UsageError(
                f"An earlier loop over a plain DataLoader stopped inside epoch {self.epoch}. Its workers "
                "read ahead, so the stream cannot know which batches were used. Call stream.set_epoch(epoch) "
                "to start an epoch, or use stream.loader(), which goes on at the next batch."
            )
        if self.position and not counted and not self.remaining(ranks):
            # Only a last epoch leaves a shuffling cursor at its end, so this raises.
            self.timeline.check_epoch(self.epoch + 1)
        if ranks == 1:
            return
        cause = f"and one of {ranks:,} ranks cannot know whether the others ran that loop too."
        if self.inherited is Reached.ENDED:
            raise UsageError(
                f"This stream has been looped over before, {cause} Call stream.set_epoch(epoch) on every "
                "rank before each loop, or keep one stream.loader(), which counts its own epochs."
            )
        if self.inherited is Reached.INSIDE or (self.position and not self.inherited and not counted):
            raise UsageError(
                f"An earlier loop stopped inside epoch {self.epoch}, {cause} To start an epoch, call "
                "set_epoch(epoch) on every rank. To go on at the next batch, keep one stream.loader() and "
                "loop over loader.steps(n)."
            )

    def follow(self, leg: Leg) -> None:
        """Move to just after the steps of `leg` that have been delivered."""
        if leg is not self.unlogged:
            self.log, self.unlogged = self.steps_taken(), leg
        self.epoch, self.position = self._after(leg)
        self.move, self.last_leg, self.skipped, self.inherited = None, leg, False, None

    def _after(self, leg: Leg) -> tuple[int, int]:
        return self.after_epoch(leg.epoch, leg.position) if leg.is_over else (leg.epoch, leg.position)

    def after_epoch(self, epoch: int, end: int) -> tuple[int, int]:
        """Where a cursor stands after an epoch. A shuffled one goes on to the next, if there is one."""
        return (epoch + 1, 0) if self.timeline.shuffle and not self.timeline.is_last(epoch) else (epoch, end)
