"""`Loop`: the iterator of a loader, which reads where the cursor says and moves it with each batch."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import NoReturn

from ..core.batch import Batch
from .cursor import Cursor, Leg, Move
from .replays import OVERTAKEN, may_be_cycled, warn_if_cycled
from .seam import Adapter

_NO_BATCHES: Iterator[Batch] = iter(())


class Loop(Iterator[Batch]):
    """The rest of an epoch or, with a `count`, so many batches across the ends of epochs.

    `connect` gives the number of ranks and the loader's adapter. It is called at the first `next`, since
    trainers call `iter` before they set the epoch. This is no generator, because a generator that has raised
    is finished, and that would pass for the end of an epoch. Here the next `next` tries the batch again.
    """

    def __init__(
        self,
        cursor: Cursor,
        connect: Callable[[], tuple[int, Adapter | None]],
        read: Callable[[Leg], Iterator[Batch]],
        count: int | None = None,
    ) -> None:
        self._cursor, self._connect, self._read = cursor, connect, read
        self._counted, self._left = count is not None, math.inf if count is None else count
        # `Loader.steps` has checked the count against a last epoch, so only a seek can end such a loop early.
        self._may_end_early = cursor.pipeline.is_last(cursor.epoch)
        self._may_be_cycled = cursor.pipeline.shuffle and may_be_cycled()
        self._adapter: Adapter | None = None
        self._leg: Leg | None = None
        #: The batches of `_leg`, and how many more of them to deliver.
        self._batches, self._due, self._ranks = _NO_BATCHES, 0, 0

    def __next__(self) -> Batch:
        leg = self._leg
        if not (leg and self._due and self._cursor.leg is leg):
            leg = self._start_leg()
        # Nothing is due while the batch is made, so that the `next` after an error starts a new leg.
        due, self._due = self._due - 1, 0
        batch = next(self._batches)
        if self._adapter:
            batch = self._adapter.deliver(batch, not due and (self._left == 1 or self._ends_with(leg.epoch)))
        # The cursor moves before the batch is handed over, since a trainer may never ask for another.
        leg.taken, self._left, self._due = leg.taken + 1, self._left - 1, due
        self._cursor.follow(leg)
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
        cursor, old, self._batches, self._due = self._cursor, self._leg, _NO_BATCHES, 0
        if not self._left:
            self._stop()
        if not self._ranks:
            self._begin()
        epoch, position = cursor.epoch, cursor.position
        if old and not self._counted and cursor.skipped and epoch > old.epoch:
            # A loop over one epoch ends with it, and the next loop starts where the skip has led.
            self._stop()
        if old and old.taken < old.steps.count:
            if cursor.leg not in (None, old):
                warnings.warn(OVERTAKEN, stacklevel=3)
            if not cursor.move:
                epoch, position = old.epoch, old.steps.position(old.taken)
        elif old and not self._counted and (cursor.move in (None, Move.SET_EPOCH) or epoch > old.epoch):
            self._stop()
        leg = Leg(epoch, cursor.pipeline.steps(epoch, position, self._ranks))
        if not leg.steps.count:
            cursor.leg = None
            cursor.follow(leg)
            if self._ends_with(epoch):
                self._stop()
            epoch = cursor.pipeline.check_epoch(epoch + 1)
            leg = Leg(epoch, cursor.pipeline.steps(epoch, 0, self._ranks))
        self._leg = cursor.leg = leg
        self._batches, self._due = self._read(leg), int(min(leg.steps.count, self._left))
        return leg

    def _begin(self) -> None:
        ranks, adapter = self._connect()
        if self._may_be_cycled:
            warn_if_cycled(self)
        if not self._counted:
            if adapter:
                adapter.before_rewind(self._cursor, ranks)
            self._cursor.rewind(ranks)
        if adapter:
            adapter.begin_loop()
        self._ranks, self._adapter = ranks, adapter

    def _ends_with(self, epoch: int) -> bool:
        return not self._counted or (self._may_end_early and self._cursor.pipeline.is_last(epoch))

    def _stop(self) -> NoReturn:
        self.close()
        raise StopIteration
