"""`Cursor`: a loader's epoch and position, and the rules by which they move. It reads no data."""

import dataclasses
import enum
import warnings

from ...shards import UsageError
from ..core.settings import whole_number
from ..planning.skips import Skip, Skips
from ..planning.steps import Steps
from ..reading.pipeline import Pipeline
from .replays import RESTARTED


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

    epoch: int
    steps: Steps
    taken: int = 0


@dataclasses.dataclass(eq=False)
class Cursor:
    """The epoch and position of a loader's next batch.

    A cursor follows the batches of one `leg`, until a `move` takes it elsewhere. A running loop then jumps
    to the cursor, and a new loop starts there. With no move, a new loop starts the epoch again.
    """

    pipeline: Pipeline
    epoch: int
    position: int = 0
    move: Move | None = None
    #: The leg of the running loop, and the leg that was followed last, which outlives its loop.
    leg: Leg | None = None
    followed: Leg | None = None
    #: The epoch in which a loop has looked at the first batch and stopped.
    peeked_in: int | None = None
    skips: Skips = Skips()  # noqa: RUF009
    #: Whether the latest move was a skip. `move` is then that of a seek.
    skipped: bool = False

    @property
    def loaded(self) -> bool:
        return self.move in (Move.LOAD, Move.LOAD_CONFIRMED)

    def remaining(self, ranks: int) -> int:
        return self.pipeline.steps(self.epoch, self.position, ranks).count

    def go_to(self, epoch: int, position: int, move: Move | None) -> None:
        self.epoch, self.position, self.move, self.leg, self.skipped = epoch, position, move, None, False

    def set_epoch(self, epoch: int) -> None:
        epoch = self.pipeline.check_epoch(epoch)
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
        position, end = whole_number("position", position, least=0), len(self.pipeline.sequence(epoch))
        if position > end:
            raise UsageError(f"There is no position {position:,}: the epoch ends at {end:,}.")
        self.go_to(epoch, position, self.move if self.loaded else Move.SEEK)

    def skip(self, count: int, ranks: int) -> None:
        """Go to where so many more steps would leave the cursor, and record that."""
        pipeline, epoch, left = self.pipeline, self.epoch, whole_number("steps", count, least=0)
        if not left:
            return
        skip, steps = Skip(epoch, self.position, left), pipeline.steps(epoch, self.position, ranks)
        while left > steps.count:
            left -= steps.count
            if pipeline.is_last(epoch):
                raise UsageError(
                    f"The mixture ends after {skip.steps - left:,} more steps, so {skip.steps:,} cannot be "
                    "skipped. Skip at most that many."
                )
            epoch += 1
            pipeline.require_a_step(epoch, ranks)
            steps = pipeline.steps(epoch, 0, ranks)
            if epoch > pipeline.start[0]:
                # The epochs after that of the last fork are all of one length.
                passed = (left - 1) // steps.count
                epoch, left = epoch + passed, left - passed * steps.count
        self.go_to(*self._after(Leg(epoch, steps, left)), self.move if self.loaded else Move.SEEK)
        self.skips, self.skipped = self.skips.add(skip), True

    def rewind(self, ranks: int) -> None:
        """Go to where a new loop over an epoch starts."""
        if self.move or not self.position:
            return
        if not self.remaining(ranks):
            if self.pipeline.shuffle:
                # Only a last epoch leaves a shuffling cursor at its end, so this raises.
                self.pipeline.check_epoch(self.epoch + 1)
        elif not self._meant_to_restart():
            warnings.warn(RESTARTED, stacklevel=5)
        self.position = 0

    def _meant_to_restart(self) -> bool:
        """A partial evaluation is meant to start again, and so is a loop after one look at a first batch."""
        if not self.followed or self.followed.steps.start or self.pipeline.is_last(self.epoch):
            return False
        first_look, self.peeked_in = self.followed.taken == 1 and self.peeked_in != self.epoch, self.epoch
        return first_look or not self.pipeline.shuffle

    def follow(self, leg: Leg) -> None:
        """Stand after the steps that were taken of `leg`."""
        self.epoch, self.position = self._after(leg)
        self.move, self.followed, self.skipped = None, leg, False

    def _after(self, leg: Leg) -> tuple[int, int]:
        """A shuffled epoch's end is the next one's start."""
        if leg.taken == leg.steps.count and self.pipeline.shuffle and not self.pipeline.is_last(leg.epoch):
            return leg.epoch + 1, 0
        return leg.epoch, leg.steps.position(leg.taken)
