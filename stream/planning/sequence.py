"""The global sequence: the stages of an epoch, and the positions that each fills."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from ...shards import UsageError
from ...shards.arrays import owner_of, starts_of
from ...shards.manifest import digest
from ..core.randomness import derive_key
from .mix import Blend
from .mixture import MixtureBuffers, deal_sources, plan_stage
from .plan import PLAN_VERSION, CorpusBuffers
from .plan_cache import find_plan, save_plan
from .recipe import Recipe
from .stage import Stage
from .steps import RankGroup, Steps, count_portions


def _key(*facts: Any) -> str:
    return digest(msgspec.json.encode(facts))


class GlobalSequence:
    """Every batch of every epoch, by position. `seed` is None where nothing is shuffled."""

    def __init__(
        self, recipe: Recipe, blends: Sequence[Blend], seed: int | None, lanes: int | None, drop_last: bool
    ) -> None:
        self.recipe, self.blends, self.drop_last, self.mixed = recipe, blends, drop_last, bool(blends)
        sources, layout, cutting = recipe.sources, recipe.layout, recipe.cutting
        self._store = store = sources.readers[0].store
        prints = [corpus.fingerprint for corpus in sources.corpora]
        key = _key(PLAN_VERSION, layout.describe(), cutting, str(seed))
        self.stages: list[Stage] = []
        if blends:
            deal = deal_sources(sources, seed)
            for number, (shares, tokens) in enumerate(blends):
                # Each key covers the stages before, and nothing of those after.
                key = _key(
                    key, [[source, prints[source], str(share)] for source, share in shares.items()], tokens
                )
                before = [stage.plan for stage in self.stages]
                plan = find_plan(
                    key, store, partial(plan_stage, sources, deal, layout, cutting, shares, tokens, before)
                )
                if not plan.counts.any():
                    raise UsageError(
                        f"Stage {number + 1} of the mixture is too small for one piece. Raise its tokens."
                    )
                own_seed = None if seed is None else derive_key(seed, number)
                self.stages.append(
                    Stage(recipe, MixtureBuffers(sources, deal, plan), plan, key, own_seed, lanes)
                )
        else:
            buffers, key = CorpusBuffers(sources, layout, seed), _key(key, prints)
            plan = find_plan(key, store, partial(buffers.plan, cutting))
            self.stages.append(Stage(recipe, buffers, plan, key, seed, lanes))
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
        """Store each stage's plan with the first corpus, and return the files' names."""
        return [save_plan(self._store, stage.key, stage.plan) for stage in self.stages]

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
