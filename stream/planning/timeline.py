"""`Timeline`: a run as a flat list of periods. It says which settings and which plan hold at a position."""

import bisect
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...shards import UsageError
from ...shards.advice import option
from ...shards.corpus import save_view
from ..core.batch import Batch
from ..core.rows import Rows
from ..core.settings import whole_number
from .forks.history import History, PeriodPlan
from .lanes import cluster_lanes
from .mixtures.mix import blends_after
from .period import Period, Point
from .sequence import GlobalSequence, Span, Steps

#: What a run has seen is worked out through each earlier fork by recursion, which Python limits.
MOST_FORKS = 128


class Timeline:
    """All that decides a stream's batches. It never changes, and knows nothing of ranks or of loops.

    The first period is the stream's own, and each fork adds one. A period lasts until the next one starts,
    so it has no batches if that is at the same point.
    """

    def __init__(
        self, periods: Sequence[Period], fork_version: int, planned: Sequence[PeriodPlan] = ()
    ) -> None:
        """`fork_version` is the plan version that the stream was asked for, which its new forks take."""
        self.periods, self.fork_version = tuple(periods), fork_version
        self.first, self.last = self.periods[0], self.periods[-1]
        self.shuffle, self.drop_last = self.last.shuffle, self.last.drop_last
        self.is_forked = len(periods) > 1
        self._starts = [period.start for period in periods]
        #: Each period's plan for the epoch in which it starts. They are made in order when first needed,
        #: since each depends on what the ones before it deliver.
        self._plans = list(planned)
        #: The sequences of the epochs in which a period starts, which are joined from several plans.
        self._sequences: dict[int, GlobalSequence] = {}
        #: What a state records of the first so many periods. A trainer may ask for a state at every step.
        self.records: dict[int, Any] = {}

    def with_periods(self, periods: Sequence[Period]) -> "Timeline":
        """A timeline of these periods. Leading periods that are the same objects are not planned again."""
        if tuple(periods) == self.periods:
            return self
        kept = itertools.takewhile(lambda pair: pair[0] is pair[1], zip(self.periods, periods, strict=False))
        return Timeline(periods, self.fork_version, self._plans[: len(list(kept))])

    def with_seed(self, seed: int) -> "Timeline":
        """This timeline, with a trainer's or a state's seed wherever it has none of its own."""
        return self.with_periods(
            [
                each if each.has_own_seed or each.seed == seed else dataclasses.replace(each, seed=seed)
                for each in self.periods
            ]
        )

    def for_cluster(self, ranks: int) -> "Timeline":
        """This timeline for a new run. More than 128 ranks decide any lanes that were not given."""
        if self.first.is_settled or self.first.version < 3 or not self.shuffle:
            return self
        lanes = cluster_lanes(ranks)
        return self.with_periods(
            [
                each if each.has_own_lanes or each.lanes == lanes else dataclasses.replace(each, lanes=lanes)
                for each in self.periods
            ]
        )

    def version_after(self, period: Period) -> int:
        """The plan version of a new fork of a period. It is never older, and version 1 had no forks."""
        return max(self.fork_version, period.version, 2)

    def number_at(self, epoch: int, position: int) -> int:
        """The index in `periods` of the one that makes the batch at a position."""
        return bisect.bisect_right(self._starts, (epoch, position)) - 1

    def at(self, epoch: int, position: int) -> Period:
        return self.periods[self.number_at(epoch, position)]

    def since(self, epoch: int = 0, position: int = 0) -> list[Period]:
        """The periods that make the batches from a position on."""
        periods = self.periods[self.number_at(epoch, position) :]
        return [*(each for each, then in itertools.pairwise(periods) if each.start < then.start), self.last]

    def collate(self, rows: Rows) -> Batch:
        return self.at(rows.epoch, rows.position).collate(rows)

    @property
    def collator(self) -> Callable[[Rows], Batch]:
        """`collate`, without the search for the period where there is only one."""
        return self.collate if self.is_forked else self.last.collate

    def prepare(self) -> None:
        """Make the plan now, and raise if the settings cannot work together."""
        _ = self.last.collate, self.plan_of(len(self.periods) - 1, self.last.start.epoch)

    def sequence(self, epoch: int) -> GlobalSequence:
        """The stages and positions of an epoch. Its `len` is the epoch's number of batches."""
        if self._period_ending(epoch).start.epoch < epoch:
            return self._period_ending(epoch).whole_epoch
        if epoch not in self._sequences:
            first = max(bisect.bisect_left(self._starts, (epoch, 0)) - 1, 0)
            sequence = self.plan_of(first, epoch).sequence
            for number in range(first + 1, self.number_at(epoch, sys.maxsize) + 1):
                plan = self.plan_of(number, epoch)
                sequence = sequence.then(self._starts[number].position, plan.sequence, plan.origin)
            self._sequences[epoch] = sequence
        return self._sequences[epoch]

    def plan_of(self, number: int, epoch: int) -> PeriodPlan:
        """The plan of the period with this number for an epoch, as if no fork came after it."""
        while len(self._plans) <= number:
            self._plans.append(self._plan_start(len(self._plans)))
        period, opening = self.periods[number], self._plans[number]
        if epoch == period.start.epoch:
            return opening
        first, past = 0, None
        if number:
            first, past = period.start.epoch + 1, opening.history(opening.origin + len(opening.sequence))
        if epoch > first:
            # drop_last leaves out other tokens in each epoch. Once an epoch is over, they count as seen too.
            whole = GlobalSequence.of(period.whole_epoch.stages, (), drop_last=False)
            past = History(past, whole, first, len(whole), times=epoch - first)
        return PeriodPlan(period.whole_epoch, epoch, 0, past)

    def last_plan(self, epoch: int) -> PeriodPlan:
        """The plan of the period with which an epoch ends."""
        return self.plan_of(self.number_at(epoch, sys.maxsize), epoch)

    def history(self, epoch: int, position: int, lasting: bool) -> History:
        """What the run has delivered before a position. If `lasting`, what is worked out of it is cached."""
        return self.plan_of(self.number_at(epoch, position), epoch).history(position, lasting)

    def _plan_start(self, number: int) -> PeriodPlan:
        """A period's plan for the epoch in which it starts. The earlier periods are planned already."""
        period = self.periods[number]
        if not number:
            return PeriodPlan(period.whole_epoch, 0)
        epoch, position = period.start
        earlier = self.plan_of(number - 1, epoch)
        plan = None
        if _keeps_order(self.periods[number - 1], period, earlier):
            plan = earlier.for_objective(period.planner.recipe)
        plan = plan or _plan_rest(period, earlier)
        is_over = plan is None or plan.origin + len(plan.sequence) <= position
        if is_over and period.is_edit and not period.blends and position:
            # Nobody watches an edited run, so where its epoch has nothing left it goes on with the next.
            nothing = GlobalSequence([Span(period.whole_epoch.stages[0], 0, range(0))], (), period.drop_last)
            return PeriodPlan(nothing, epoch, position, earlier.history(position))
        if plan is None or is_over:
            raise UsageError(
                f"A fork at position {position:,} of epoch {epoch} leaves nothing to deliver: the run has "
                "had all that this source gives. Give another source, a Mix with more tokens, or fork in "
                "the next epoch."
            )
        return plan

    def save_plans(self) -> list[str]:
        """Store each plan with the first corpus, and each view with its own. Returns the files' names."""
        names = []
        for number, period in enumerate(self.periods):
            plan = self.plan_of(number, period.start.epoch)
            stages = plan.sequence.stages + ([] if period.blends else period.whole_epoch.stages)
            pasts = [plan.past, *(stage.recipe.remains.past for stage in stages if stage.recipe.remains)]
            names += [name for view in (*period.corpora, *period.sources.corpora) for name in save_view(view)]
            names += [name for past in dict.fromkeys(pasts) if past for name in past.save()]
            names += [name for stage in stages for name in stage.save()] + period.overlaps.save()
        return list(dict.fromkeys(names))

    def steps(self, epoch: int, start: int, ranks: int) -> Steps:
        """How so many ranks take the positions from `start` to the end of an epoch."""
        return self.sequence(epoch).steps(start, ranks)

    def count_steps(self, epoch: int, ranks: int) -> int:
        """The steps of a whole epoch. Raises if there are none."""
        if count := self.steps(epoch, 0, ranks).count:
            return count
        raise UsageError(
            f"{option('drop_last', True)} leaves no step: there are {len(self.sequence(epoch)):,} full "
            f"batches for {ranks:,} ranks. Use {option('drop_last', False)}, or a smaller batch."
        )

    def _period_ending(self, epoch: int) -> Period:
        return self.at(epoch, sys.maxsize)

    def is_last(self, epoch: int) -> bool:
        """Whether no epoch follows this one, as none follows a mixture."""
        return bool(self._period_ending(epoch).blends)

    def check_epoch(self, epoch: int) -> int:
        epoch = whole_number("epoch", epoch, least=0)
        if epoch and self.is_last(epoch - 1):
            raise UsageError("A mixture is one epoch. To train for longer, raise its tokens or add a stage.")
        return epoch

    def epochs_alike(self, epoch: int) -> int:
        """How many epochs in a row, from this one on, are sure to have its length."""
        number = self.number_at(epoch, sys.maxsize)
        if self._starts[number].epoch == epoch:
            return 1
        return sys.maxsize if self.periods[number] is self.last else self._starts[number + 1].epoch - epoch

    def pass_epochs(self, epoch: int, amount: int, size_of: Callable[[int], int]) -> tuple[int, int]:
        """Go on from the start of `epoch` by an amount of steps, of which an epoch has `size_of(epoch)`.

        Returns the epoch that this leads into, and the amount that is left for it. That is less than its
        size, unless it is the last epoch.
        """
        while not self.is_last(epoch) and amount >= (size := size_of(epoch)):
            passed = min(amount // size, self.epochs_alike(epoch))
            epoch, amount = epoch + passed, amount - passed * size
        return epoch, amount

    def point_after(self, amount: int, size_of: Callable[[Period], int]) -> tuple[Point, int]:
        """The first batch that has at least `amount` rows or tokens before it, given the size of a batch.

        Also returns by how much they exceed `amount`. If the run is over sooner, the point is its end and
        that number is negative.
        """
        epoch = 0
        while True:
            if (alike := self.epochs_alike(epoch)) > 1:
                size = self.count_steps(epoch, 1) * size_of(self.at(epoch, 0))
                passed = min(max(amount, 0) // size, alike - 1)
                epoch, amount = epoch + passed, amount - passed * size
            for period, positions in self._periods_of(epoch):
                batches = -(-max(amount, 0) // size_of(period))
                if batches < len(positions):
                    return Point(epoch, positions[batches]), batches * size_of(period) - amount
                amount -= len(positions) * size_of(period)
            if self.is_last(epoch):
                return Point(epoch, len(self.sequence(epoch))), -amount
            epoch += 1

    def _periods_of(self, epoch: int) -> Iterator[tuple[Period, range]]:
        """The periods of an epoch, each with its positions."""
        periods = [each for each in self.since(epoch, 0) if each.start.epoch <= epoch]
        bounds = [0, *(each.start.position for each in periods[1:]), len(self.sequence(epoch))]
        return zip(periods, itertools.starmap(range, itertools.pairwise(bounds)), strict=True)

    def run_boundary(self, epoch: int, position: int) -> int:
        """With `balance`, the first position from this one on at which a run of batches begins."""
        period = self.at(epoch, position)
        return position + -period.into_run(epoch, position) % (period.layout.run or 1)


def _keeps_order(before: Period, fork: Period, earlier: PeriodPlan) -> bool:
    """Whether a fork changes at most the objective, so that the batches can stay in their order."""
    old, new = ((each.keyed_layout.describe(), each.seed, each.lanes) for each in (before, fork))
    # Balanced runs count from the fork, so the order stays only if one of them begins there.
    same = fork.keeps_source and old == new and not before.into_run(*fork.start)
    return same and not (before.version == 1 and earlier.differs_by_version())


def _plan_rest(fork: Period, earlier: PeriodPlan) -> PeriodPlan | None:
    """The stages that follow what the run has had before a fork, or None if nothing is left."""
    epoch, position = fork.start
    past = earlier.history(position)
    past = past.related_by(fork.overlaps.kinship) if fork.version >= 3 else past
    planner = fork.planner._replace(past=past)
    blends = (
        earlier.rest_of_mixture(position, past)
        if fork.keeps_source
        else blends_after(fork.blends, fork.spent)
    )
    if fork.blends:
        stages = planner.of_mixture(blends, first_may_vanish=fork.keeps_source or bool(fork.spent))
    else:
        if dropping := planner.recipe.dropping:
            recipe = planner.recipe._replace(dropping=dropping._replace(seen=past.seen))
            planner = planner._replace(recipe=recipe)
        stages = planner.of_corpora(fork.members)
    if not stages:
        return None
    sequence = GlobalSequence.of(stages, blends[len(blends) - len(stages) :], fork.drop_last)
    return PeriodPlan(sequence, epoch, position, past)
