"""The global sequence: the stages of an epoch, and the positions that each fills."""

from collections.abc import Iterator, Sequence

from ...shards.arrays import owner_of, starts_of
from ...shards.corpus import save_view
from .mix import Blend
from .plan_cache import save_plan
from .stage import Stage
from .steps import RankGroup, Steps, count_portions


class GlobalSequence:
    """Every batch of an epoch, by position."""

    def __init__(self, stages: list[Stage], blends: Sequence[Blend], drop_last: bool) -> None:
        self.stages, self.blends, self.drop_last, self.mixed = stages, blends, drop_last, bool(blends)
        self.recipe = stages[0].recipe
        #: The first position of each stage, and then the number of positions.
        self.starts: list[int] = starts_of(
            [stage.lanes.full if drop_last else stage.batches for stage in self.stages]
        ).tolist()

    def __len__(self) -> int:
        return self.starts[-1]

    def total(self, column: int) -> int:
        """One column of `Plan.totals`, over all sources and stages."""
        return sum(int(stage.plan.totals[:, column].sum()) for stage in self.stages)

    def save_plans(self) -> list[str]:
        """Store each stage's plan with the first corpus, and each view with its own. Returns the names."""
        views = [name for corpus in self.recipe.sources.corpora for name in save_view(corpus)]
        return views + [save_plan(stage.recipe.store, stage.key, stage.plan) for stage in self.stages]

    def steps(self, start: int, ranks: int) -> Steps:
        return Steps(start, len(self), ranks, self.drop_last)

    def by_stage(self, positions: range) -> Iterator[tuple[Stage, int, range]]:
        """Each stage that has some of the positions, its first position, and those, counted from there."""
        for stage, first, stop in zip(self.stages, self.starts, self.starts[1:], strict=False):
            own = positions[len(range(positions.start, first, positions.step)) :]
            if own := range(own.start - first, min(own.stop, stop) - first, own.step):
                yield stage, first, own

    def planned_portions(self, group: RankGroup) -> list[int] | None:
        """The portions of each batch of a group, or None if only reading them all can tell."""
        batches, ranks = len(group.positions), len(group.ranks)
        has_short = any(
            stage.batches > stage.lanes.full and first + stage.lanes.full in group.positions
            for stage, first in zip(self.stages, self.starts, strict=False)
        )
        rows = [getattr(self.recipe.layout, "batch_size", None) or 0] * batches
        if batches == ranks or (sum(rows) >= ranks and not has_short):
            return count_portions(rows, rows, ranks)
        return None

    def positions_to_read(self, group: RankGroup, rank: int) -> range:
        """What a rank reads for its portion: one batch where the plan tells which, or else the group's."""
        if (portions := self.planned_portions(group)) is None:
            return group.positions
        own = int(owner_of(starts_of(portions), group.ranks.index(rank)))
        return group.positions[own : own + 1]
