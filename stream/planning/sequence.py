"""The global sequence: the stages of an epoch, and the positions that each fills."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...shards.arrays import owner_of, starts_of
from .mixtures.mix import Blend
from .stage import Stage
from .steps import RankGroup, Steps, count_portions


class Span(NamedTuple):
    """Some positions of a stage: `own` counts from the stage's start, which is position `first` of the epoch.

    An epoch has all of a stage's positions, unless it forks inside that stage.
    """

    stage: Stage
    first: int
    own: range


class GlobalSequence:
    """Every batch of an epoch, by position. `blends` and `recipe` are those of its end, after any forks."""

    def __init__(self, spans: list[Span], blends: Sequence[Blend], drop_last: bool) -> None:
        self.spans, self.blends, self.drop_last, self.mixed = spans, blends, drop_last, bool(blends)
        self.stages, self.recipe = [span.stage for span in spans], spans[-1].stage.recipe
        #: The first position of each span, and then the number of positions.
        self.starts: list[int] = starts_of([len(span.own) for span in spans]).tolist()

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
            total += whole * len(span.own) // span.stage.batches if self.is_cut(span) else whole
        return total

    def is_cut(self, span: Span) -> bool:
        return len(span.own) < (span.stage.lanes.full if self.drop_last else span.stage.batches)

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
