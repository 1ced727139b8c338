"""The global sequence: the stages of an epoch, and the positions that each fills."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...shards.arrays import owner_of, starts_of
from .mixtures.mix import Blend
from .stage import Stage

#: In the last two steps a rank may read up to this many batches, to find the ones that can be split.
_GROUP = 32


class Steps:
    """From position `start` to `stop`, each step takes one batch a rank, but for the last one or two."""

    def __init__(self, start: int, stop: int, ranks: int, drop_last: bool) -> None:
        self.start, self.ranks = start, ranks
        whole, rest = divmod(max(stop - start, 0), ranks)
        uneven = bool(rest) and not drop_last
        self.count = whole + uneven
        #: The steps in which every rank has a batch to itself.
        self.even = max(whole - 1, 0) if uneven else whole
        self._stop = stop if uneven else start + whole * ranks

    def position(self, step: int) -> int:
        """The position before a step. From `count` on, the one after the last step."""
        if step >= self.count:
            return self._stop
        if step <= self.even:
            return self.start + step * self.ranks
        return (self.position(self.even) + self._stop + 1) // 2

    def even_positions(self, rank: int, steps: range) -> range:
        """A rank's positions at those of `steps` in which it has a batch to itself."""
        own = range(self.start + rank, self.start + self.even * self.ranks, self.ranks)
        return own[steps.start : steps.stop : steps.step]

    def group(self, step: int, rank: int) -> "RankGroup":
        """The batches of an uneven step that a rank splits with its neighbours."""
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
    """Into how many portions to split each batch: by rows while any can be, then by pieces.

    The portions add up to `ranks`, or to the number of pieces if that is less.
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
    """Some positions of a stage: `own` counts from the stage's start, which is position `first` of the epoch.

    An epoch has all of a stage's positions, unless it forks inside that stage.
    """

    stage: Stage
    first: int
    positions: range


class GlobalSequence:
    """Every batch of an epoch, by position. `blends` and `recipe` are those of its end, after any forks."""

    def __init__(self, spans: list[Span], blends: Sequence[Blend], drop_last: bool) -> None:
        self.spans, self.blends, self.drop_last, self.mixed = spans, blends, drop_last, bool(blends)
        self.stages, self.recipe = [span.stage for span in spans], spans[-1].stage.recipe
        #: The first position of each span, and then the number of positions.
        self.starts: list[int] = starts_of([len(span.positions) for span in spans]).tolist()

    @staticmethod
    def of(stages: list[Stage], blends: Sequence[Blend], drop_last: bool) -> "GlobalSequence":
        """Whole stages, one after another."""
        lengths = [stage.lanes.full if drop_last else stage.batches for stage in stages]
        firsts = starts_of(lengths).tolist()
        spans = map(Span, map(Stage.starting_at, stages, firsts), firsts, map(range, lengths))
        return GlobalSequence(list(spans), blends, drop_last)

    def then(self, position: int, other: "GlobalSequence", origin: int) -> "GlobalSequence":
        """This sequence before `position`, and from there on `other`, whose positions count from `origin`."""
        spans = list(self.by_stage(range(position)))
        for stage, first, own in other.spans:
            if origin + first + own.stop > position or origin + first == position:
                spans.append(Span(stage, origin + first, own[max(position - origin - first, 0) :]))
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
        return len(span.positions) < (span.stage.lanes.full if self.drop_last else span.stage.batches)

    def steps(self, start: int, ranks: int) -> Steps:
        return Steps(start, len(self), ranks, self.drop_last)

    def by_stage(self, positions: range) -> Iterator[Span]:
        """The spans that have some of the positions, each with only those."""
        for stage, first, whole in self.spans:
            own = positions[len(range(positions.start, first + whole.start, positions.step)) :]
            if own := range(own.start - first, min(own.stop - first, whole.stop), own.step):
                yield Span(stage, first, own)

    def planned_portions(self, group: RankGroup) -> list[int] | None:
        """The portions of each batch of a group, or None if only reading them all can tell."""
        # A short batch, and a batch of `Bucket(max_tokens=...)`, have rows that the plan does not know.
        rows = [
            (getattr(stage.recipe.layout, "batch_size", None) or 0) * (position < stage.lanes.full)
            for stage, _, own in self.by_stage(group.positions)
            for position in own
        ]
        ranks = len(group.ranks)
        known = len(rows) == ranks or (all(rows) and sum(rows) >= ranks)
        return count_portions(rows, rows, ranks) if known else None

    def positions_to_read(self, group: RankGroup, rank: int) -> range:
        """What a rank reads for its portion: one batch where the plan tells which, or else the group's."""
        if (portions := self.planned_portions(group)) is None:
            return group.positions
        own = int(owner_of(starts_of(portions), group.ranks.index(rank)))
        return group.positions[own : own + 1]
