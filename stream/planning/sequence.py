"""The global sequence of an epoch: which stage each position lies in, and which rank takes it when."""

import bisect
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...shards.arrays import owner_of, starts_of
from .mixtures.mix import Blend
from .stage import Stage

#: In the last two steps, a rank may have to read its neighbours' batches to find which can be split. Ranks
#: form groups that have at most this many batches, so that this stays cheap on a large cluster.
_GROUP = 32


class Steps:
    """How the positions from `start` to `stop` are divided into steps for so many ranks.

    In an even step, each rank takes one batch. If the positions do not divide evenly, the last two steps
    share what is left, and ranks split batches between them. For example, 10 batches on 4 ranks make steps of
    4, 3 and 3 batches.
    """

    def __init__(self, start: int, stop: int, ranks: int, drop_last: bool) -> None:
        self.start, self.ranks = start, ranks
        whole, rest = divmod(max(stop - start, 0), ranks)
        uneven = bool(rest) and not drop_last
        self.count = whole + uneven
        #: The number of even steps, which come first.
        self.even = max(whole - 1, 0) if uneven else whole
        self._stop = stop if uneven else start + whole * ranks

    def position(self, step: int) -> int:
        """The first position of a step. For a step past the last, the position at which the last one ends."""
        if step >= self.count:
            return self._stop
        if step <= self.even:
            return self.start + step * self.ranks
        return (self.position(self.even) + self._stop + 1) // 2

    def holding(self, position: int) -> int:
        """The step that has a position. It is 0 before the first step, and `count` after the last."""
        return max(bisect.bisect_right(range(self.count + 1), position, key=self.position) - 1, 0)

    def even_positions(self, rank: int, steps: range) -> range:
        """A rank's positions at those of `steps` in which it has a batch to itself."""
        of_rank = range(self.start + rank, self.start + self.even * self.ranks, self.ranks)
        return of_rank[steps.start : steps.stop : steps.step]

    def group(self, step: int, rank: int) -> "RankGroup":
        """In an uneven step, the group that a rank belongs to."""
        first = self.position(step)
        batches = self.position(step + 1) - first
        groups = -(-batches // _GROUP)
        for number in range(groups):
            low, high = batches * number // groups, batches * (number + 1) // groups
            ranks = range(self.ranks * low // batches, self.ranks * high // batches)
            if rank in ranks:
                break
        return RankGroup(range(first + low, first + high), ranks)


class RankGroup(NamedTuple):
    """Ranks that split some batches between them, in a step that has fewer batches than ranks."""

    positions: range
    ranks: range


def count_portions(rows: Sequence[int], pieces: Sequence[int], ranks: int) -> list[int]:
    """Into how many portions to split each of some batches, so that every rank gets one.

    `rows` and `pieces` say how many each batch has. Batches are split by rows as long as any can be, and then
    by pieces. The portions add up to `ranks`, or to the number of pieces if that is less.
    """
    portions = [1] * len(rows)
    spare = ranks - len(rows)
    for limits in (rows, pieces):
        queue = [(-limit / portions[i], i) for i, limit in enumerate(limits) if portions[i] < limit]
        heapq.heapify(queue)
        while spare and queue:
            i = heapq.heappop(queue)[1]
            portions[i] += 1
            spare -= 1
            if portions[i] < limits[i]:
                heapq.heappush(queue, (-limits[i] / portions[i], i))
    return portions


class Span(NamedTuple):
    """The part of a stage that an epoch has. That is all of it, unless the run forks inside the stage."""

    stage: Stage
    #: The position in the epoch that the stage's position 0 corresponds to.
    first: int
    #: The positions, counted from the stage's start.
    positions: range


class GlobalSequence:
    """Every batch of an epoch by its position, as the spans of one or more stages end to end.

    If the run forks inside the epoch, `blends` and `recipe` are those that hold at its end.
    """

    def __init__(self, spans: list[Span], blends: Sequence[Blend], drop_last: bool) -> None:
        self.spans, self.blends, self.drop_last, self.mixed = spans, blends, drop_last, bool(blends)
        self.stages, self.recipe = [span.stage for span in spans], spans[-1].stage.recipe
        #: The first position of each span, and then the number of positions.
        self.starts: list[int] = starts_of([len(span.positions) for span in spans]).tolist()

    @staticmethod
    def of(stages: list[Stage], blends: Sequence[Blend], drop_last: bool) -> "GlobalSequence":
        """The sequence that has these whole stages, one after another."""
        lengths = [stage.lanes.full if drop_last else stage.batches for stage in stages]
        firsts = starts_of(lengths).tolist()
        spans = map(Span, map(Stage.starting_at, stages, firsts), firsts, map(range, lengths))
        return GlobalSequence(list(spans), blends, drop_last)

    def then(self, position: int, other: "GlobalSequence", origin: int) -> "GlobalSequence":
        """This sequence before `position`, and from there on `other`, whose positions count from `origin`."""
        spans = list(self.by_stage(range(position)))
        for stage, first, in_stage in other.spans:
            if origin + first + in_stage.stop > position or origin + first == position:
                spans.append(Span(stage, origin + first, in_stage[max(position - origin - first, 0) :]))
        return GlobalSequence(spans, other.blends, self.drop_last)

    def __len__(self) -> int:
        return self.starts[-1]

    def total(self, column: int) -> int:
        """One column of `Plan.totals`, over all sources. A stage that a fork cuts counts in proportion."""
        total = 0
        for span in self.spans:
            whole = int(span.stage.plan.totals[:, column].sum())
            total += whole * len(span.positions) // span.stage.batches if self.is_cut(span) else whole
        return total

    def is_cut(self, span: Span) -> bool:
        """Whether a fork has left the epoch only a part of the span's stage."""
        return len(span.positions) < (span.stage.lanes.full if self.drop_last else span.stage.batches)

    def steps(self, start: int, ranks: int) -> Steps:
        return Steps(start, len(self), ranks, self.drop_last)

    def by_stage(self, positions: range) -> Iterator[Span]:
        """Divide positions of the epoch by the stage that they lie in."""
        for stage, first, whole in self.spans:
            in_stage = positions[len(range(positions.start, first + whole.start, positions.step)) :]
            if in_stage := range(
                in_stage.start - first, min(in_stage.stop - first, whole.stop), in_stage.step
            ):
                yield Span(stage, first, in_stage)

    def planned_portions(self, group: RankGroup) -> list[int] | None:
        """Into how many portions each batch of a group is split, or None if the plan cannot tell."""
        # The plan does not know the rows of a short batch, or of one of `Bucket(max_tokens=...)`. Those count
        # as 0 here.
        rows = [
            (getattr(stage.recipe.layout, "batch_size", None) or 0) * (position < stage.lanes.full)
            for stage, _, in_stage in self.by_stage(group.positions)
            for position in in_stage
        ]
        ranks = len(group.ranks)
        known = len(rows) == ranks or (all(rows) and sum(rows) >= ranks)
        return count_portions(rows, rows, ranks) if known else None

    def positions_to_read(self, group: RankGroup, rank: int) -> range:
        """The batches that a rank must read to get its portion: one if the plan tells which, or else all."""
        if (portions := self.planned_portions(group)) is None:
            return group.positions
        batch = int(owner_of(starts_of(portions), group.ranks.index(rank)))
        return group.positions[batch : batch + 1]
