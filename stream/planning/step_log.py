"""`StepLog`: which positions a run's steps have had, across resumes, skips, epochs and changes of cluster.

A step here is one batch on every rank. An update is an optimizer step, which may accumulate several of them.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

from ...shards import UsageError
from .period import Point
from .sequence import Steps
from .timeline import Timeline

#: A loop that jumps in every epoch would make the log grow with its steps. So only the latest are kept.
_MOST_STRETCHES = 128


class Stretch(NamedTuple):
    """So many `steps` that followed each other without a jump, from a position of an epoch on."""

    epoch: int
    position: int
    ranks: int
    #: The steps in an update, or 0 where the loader was not told.
    accumulation: int
    steps: int
    #: The epoch of the last step, and its batches at that time. A later fork may have changed their number.
    last_epoch: int
    length: int
    #: The position after the last step, or -1 if that ended its epoch.
    end: int

    def goes_on_with(self, other: "Stretch") -> bool:
        if self.end < 0:
            return (self.last_epoch + 1, 0, *self[2:4]) == other[:4]
        return (self.last_epoch, self.end, *self[2:4], self.length) == (*other[:4], other.length)


class StepLog(NamedTuple):
    """A run's stretches. Where a log is None, the steps that the run has taken are unknown."""

    stretches: tuple[Stretch, ...] = ()
    #: The steps of older stretches, which are no longer listed.
    forgotten: int = 0

    def add(self, stretch: Stretch) -> "StepLog | None":
        if not self.stretches:
            # A loop that begins elsewhere with no state is a run that somebody has resumed by hand.
            return StepLog((stretch,)) if stretch[:2] == (0, 0) else None
        *earlier, last = self.stretches
        if last.goes_on_with(stretch):
            return StepLog(
                (*earlier, Stretch(*last[:4], last.steps + stretch.steps, *stretch[5:])), self.forgotten
            )
        if len(self.stretches) < _MOST_STRETCHES:
            return StepLog((*self.stretches, stretch), self.forgotten)
        oldest, *kept = self.stretches
        return StepLog((*kept, stretch), self.forgotten + oldest.steps) if oldest.accumulation <= 1 else None


class Lap(NamedTuple):
    """The part of a stretch that lies in one epoch, or in each of several whole epochs of one length."""

    epochs: range
    steps: Steps
    #: How many of `steps` the run took, and how many make an update.
    taken: int
    accumulation: int
    #: The number of the update that has the first step, and how many earlier steps that update has.
    update: int
    begun: int

    @property
    def updates(self) -> int:
        """The updates that have a step in one of the epochs."""
        return -(-(self.begun + self.taken) // self.accumulation)


class Numbering(NamedTuple):
    """Numbers a run's updates from 0. Past the log, the run goes on from `point`, on so many `ranks`.

    An update ends with its epoch, as in trainers.
    """

    timeline: Timeline
    ranks: int
    #: For the stretches that do not know their own.
    accumulation: int = 1
    log: StepLog = StepLog()
    point: Point = Point()

    def laps(self) -> Iterator[Lap]:
        if self.log.forgotten and self.accumulation > 1:
            raise self._forgotten()
        latest = self.log.stretches[-1].accumulation if self.log.stretches else 0
        onward = Stretch(*self.point, self.ranks, latest, sys.maxsize, sys.maxsize, 0, -1)
        update, begun, before = self.log.forgotten, 0, None
        for stretch in (*self.log.stretches, onward):
            size = stretch.accumulation or self.accumulation
            for epochs, steps, taken in self._epochs_of(stretch):
                if begun and before != (epochs.start, stretch.ranks, size):
                    update, begun = update + 1, 0
                yield (lap := Lap(epochs, steps, taken, size, update, begun))
                begun = 0 if taken == steps.count else (begun + taken) % size
                update += lap.updates * len(epochs) - bool(begun)
                before = epochs.start, stretch.ranks, size

    def _epochs_of(self, stretch: Stretch) -> Iterator[tuple[range, Steps, int]]:
        timeline, (epoch, position), left = self.timeline, stretch[:2], stretch.steps
        while left:
            length = stretch.length if epoch == stretch.last_epoch else len(timeline.sequence(epoch))
            steps = Steps(position, length, stretch.ranks, timeline.drop_last)
            if not position and epoch != stretch.last_epoch:
                timeline.count_steps(epoch, stretch.ranks)
            taken = min(steps.count, left)
            alike = min(timeline.epochs_alike(epoch), left // max(taken, 1), stretch.last_epoch - epoch)
            epochs = range(epoch, epoch + (1 if position else max(alike, 1)))
            if taken:
                yield epochs, steps, taken
            left, epoch, position = left - taken * len(epochs), epochs.stop, 0
            if epoch > stretch.last_epoch or timeline.is_last(epoch - 1):
                return

    def steps_of(self, update: int) -> list[tuple[int, Steps, int, int]]:
        """Each step of an update: its epoch, that epoch's `Steps`, its number there, and the accumulation."""
        if update < self.log.forgotten:
            raise self._forgotten()
        found, total = [], 0
        for lap in self.laps():
            if lap.update > update:
                break
            passed, number = divmod(update - lap.update, lap.updates)
            if passed < len(lap.epochs):
                first = number * lap.accumulation - lap.begun
                numbers = range(max(first, 0), min(first + lap.accumulation, lap.taken))
                found += [(lap.epochs[passed], lap.steps, each, lap.accumulation) for each in numbers]
            total = lap.update + lap.updates * len(lap.epochs)
        if not found:
            raise UsageError(
                f"There is no step {update:,}: the mixture ends after {total:,}, which count from 0."
            )
        return found

    def in_epoch(self, epoch: int) -> Iterator[Lap]:
        """The laps of one epoch, each with that epoch alone."""
        if self.log.forgotten and epoch <= self.log.stretches[0].epoch:
            raise self._forgotten()
        latest = max([epoch, *(each.last_epoch for each in self.log.stretches)])
        for lap in self.laps():
            if lap.epochs.start > latest:
                return
            if epoch in lap.epochs:
                update = lap.update + (epoch - lap.epochs.start) * lap.updates
                yield lap._replace(epochs=range(epoch, epoch + 1), update=update)

    def update_at(self, epoch: int, position: int) -> int:
        """The first update that has this position or a later one. For an epoch's end, the one after it."""
        for lap in self.laps():
            if lap.epochs.stop > epoch:
                passed = max(epoch - lap.epochs.start, 0)
                number = lap.steps.holding(position) if epoch in lap.epochs else 0
                if number < lap.taken:
                    return lap.update + passed * lap.updates + (lap.begun + number) // lap.accumulation
                if passed + 1 < len(lap.epochs):
                    return lap.update + (passed + 1) * lap.updates
        return lap.update + lap.updates * len(lap.epochs)

    def _forgotten(self) -> UsageError:
        return UsageError(
            f"The state lists only the last {_MOST_STRETCHES} jumps and changes of cluster, and this needs "
            f"an earlier one. Give the state of an earlier checkpoint."
        )
