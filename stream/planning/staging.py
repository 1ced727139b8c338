"""`StagePlanner`: turns a period's settings into stages, each with a plan that is loaded or made."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...shards import UsageError
from ...shards.arrays import Ints
from ..core.memory import keep_freed_memory
from ..core.sources import Sources
from ..layouts import Layout
from . import keys
from .forks.history import History
from .forks.overlaps import Overlaps
from .forks.remains import Remains, epoch_levels, mixture_levels
from .mixtures.loops import MeasuredSources
from .mixtures.mix import Blend
from .mixtures.planner import (
    REORDERS,
    MixtureBuffers,
    begins_a_pass,
    mixture_buffer_tokens,
    pass_orders,
    plan_stage,
    shuffle_sources,
)
from .plan import CorpusBuffers, buffer_tokens, plan_corpora, shuffle_corpora
from .plan_cache import find_plan
from .recipe import Recipe
from .sequence import GlobalSequence
from .stage import Ordering, Stage

#: The most tokens of one document that `Concat` keeps together, since a piece's size must fit in 32 bits.
_LONGEST_SPAN = 1 << 30
_MANY_DOCUMENTS = 1 << 20
#: Each carry-over adds a link to the run's `History`. That chain is followed by recursion, which Python
#: limits.
_MOST_CARRY_OVERS = 64


class StagePlanner(NamedTuple):
    """Plans the stages for a list of corpora or for a mixture, under one period's settings."""

    recipe: Recipe
    #: None where nothing is shuffled.
    seed: int | None
    lanes: int | None
    version: int
    overlaps: Overlaps
    #: The epoch in which these stages begin.
    epoch: int
    #: After a fork, what the run has delivered before it.
    past: History | None = None

    def of_corpora(self, members: Sequence[int]) -> list[Stage]:
        """The stages of an epoch that goes once through these sources. Usually that is one stage.

        After a fork they hold only what is left of the epoch, which can be nothing. There is then a stage for
        each `Level`, so that the tokens which the run has seen least come first.
        """
        # Without shuffling, the parts of a long document follow each other anyway.
        recipe = self._keeping_documents(buffer_tokens) if self.seed is not None else self.recipe
        corpora, past = recipe.sources.corpora, self.past
        members = [source for source in members if len(corpora[source])]
        levels = [epoch_levels(past.histogram(corpora[source])) for source in members] if past else []
        if self.past is None or all(len(each) == 1 and each[0].values is None for each in levels):
            return [self._epoch_stage(recipe, members)]
        stages = []
        for number, row in enumerate(itertools.zip_longest(*levels)):
            stage_levels = {source: [level] for source, level in zip(members, row, strict=True) if level}
            remains = Remains(recipe.sources, stage_levels, self.past)
            rest = self._only_remains(recipe, remains)
            key = keys.rest_of_epoch_key(self._corpora_key(rest, members), self.past.key, number)
            stages.append(self._corpora_stage(rest, remains.shard_tokens(0), key))
        return stages

    def _epoch_stage(self, recipe: Recipe, members: Sequence[int]) -> Stage:
        sources, key = recipe.sources, self._corpora_key(recipe, members)
        owners = np.repeat(range(len(sources.corpora)), np.diff(sources.shard_starts))
        tokens = sources.shard_tokens * np.isin(owners, members)
        return self._corpora_stage(recipe, tokens, key)

    def _corpora_stage(self, recipe: Recipe, tokens: Ints, key: str) -> Stage:
        shuffle = shuffle_corpora(recipe.sources, tokens, self.seed)
        plan, stored = find_plan(key, recipe.store, partial(plan_corpora, recipe, shuffle))
        buffers = CorpusBuffers(recipe, shuffle, plan)
        return Stage(recipe, buffers, plan, key, stored, Ordering(self.seed, self.lanes))

    def _corpora_key(self, recipe: Recipe, members: Sequence[int]) -> str:
        fingerprints = [corpus.fingerprint for corpus in recipe.sources.corpora]
        return keys.corpora_key(
            keys.settings_key(recipe.layout, recipe.cutting, self.seed), fingerprints, members
        )

    def of_mixture(self, blends: Sequence[Blend], first_may_vanish: bool = False) -> list[Stage]:
        """The stages of a mixture, one for each blend.

        A stage that is too small for one piece is an error. But after a fork, the first blend can be the last
        few tokens of a stage that was under way. With `first_may_vanish`, such a stage is left out.
        """
        stages: list[Stage] = []
        past = self.past
        for first, stop in itertools.pairwise([*self._carry_overs(blends), len(blends)]):
            planned = self._consecutive(blends[first:stop], past)
            for number, stage in enumerate(planned, first):
                if not stage.items and (number or not first_may_vanish):
                    finding = f"Stage {number + 1} of the mixture is too small for one piece"
                    raise UsageError(f"{finding}. Raise its tokens.")
            stages += (planned := [stage for stage in planned if stage.items])
            if planned and stop < len(blends):
                # What drop_last leaves out of a stage counts as seen, as it does between any two stages.
                whole = GlobalSequence.of(planned, blends[first:stop], drop_last=False)
                past = History(past, whole, self.epoch, len(whole)).related_by(self.overlaps.kinship)
        return stages

    def _carry_overs(self, blends: Sequence[Blend]) -> list[int]:
        """The numbers of the stages that must be planned from all that the run has seen, and of the first.

        Usually a stage just goes on in each source where the one before stopped. That is not enough if one of
        its sources has documents that came through another, as when a run anneals on the best of its corpus.
        Such a stage is planned like a fork, and is called a carry-over.
        """
        firsts, earlier = [0], set[int]()
        for number, (shares, *_) in enumerate(blends):
            if self.version >= 3 and self.overlaps.between(shares, earlier):
                firsts.append(number)
                earlier = set()
            earlier |= shares.keys()
        if len(firsts) > _MOST_CARRY_OVERS + 1:
            raise UsageError(
                f"{len(firsts) - 1:,} stages of this mixture have documents that an earlier stage had "
                f"through another source, and at most {_MOST_CARRY_OVERS} can. Use fewer stages, or sources "
                "with no document in common."
            )
        return firsts

    def _consecutive(self, blends: Sequence[Blend], past: History | None) -> list[Stage]:
        """Stages of a mixture, each of which goes on in each source where the one before stopped."""
        recipe = self._keeping_documents(mixture_buffer_tokens)
        shuffle, corpora = shuffle_sources(recipe.sources, self.seed), recipe.sources.corpora
        # Even a short stage is slow to plan if its sources are large, because that reads many of their
        # indexes.
        worth_caching = len(blends) > 1 or recipe.sources.document_starts[-1] >= _MANY_DOCUMENTS
        if past:
            used = sorted({source for shares, *_ in blends for source in shares})
            levels = {source: mixture_levels(past.histogram(corpora[source])) for source in used}
            recipe = self._only_remains(recipe, Remains(recipe.sources, levels, past))
        past_key, fingerprints = past.key if past else None, [corpus.fingerprint for corpus in corpora]
        key = keys.mixture_key(keys.settings_key(recipe.layout, recipe.cutting, self.seed), past_key)
        keep_freed_memory()
        stages: list[Stage] = []
        reorders = self.version >= 3 and self.seed is not None
        orders = pass_orders(recipe, shuffle, self.seed if reorders else None)
        measured = MeasuredSources(recipe, shuffle, orders)
        for number, blend in enumerate(blends):
            key = keys.stage_key(key, fingerprints, *blend)
            before = [stage.plan for stage in stages if stage.items]
            make = partial(plan_stage, measured, blend, before)
            # Only the plan tells whether a new order of a pass matters. If it does not, the stage keeps the
            # key of plan version 2, since that seeds the order after a fork.
            name = keys.reordered_key(key) if reorders else key
            plan, stored = find_plan(name, recipe.store, make, always_cache=worth_caching)
            key = name if REORDERS in plan.arrays else key
            seed = None if self.seed is None else keys.stage_seed(self.seed, number, past_key)
            repeats = begins_a_pass(recipe, plan, before)
            ordering = Ordering(
                seed,
                self.lanes,
                in_order=(repeats and self.version > 1) or bool(blend.slopes),
                repeats=repeats,
            )
            buffers = MixtureBuffers(recipe, shuffle, orders, plan)
            stages.append(Stage(recipe, buffers, plan, key, stored, ordering))
        return stages

    def _only_remains(self, recipe: Recipe, remains: Remains) -> Recipe:
        """The recipe that cuts pieces only from the tokens that the run has yet to deliver.

        Where the rest of a document is cut off from its delivered start, the layout's `overlap` repeats some
        tokens in front of it, as it does at any other cut.
        """
        context = recipe.cutting.overlap if self.version >= 3 else 0
        return recipe._replace(remains=remains, cutting=recipe.cutting._replace(context=context))

    def _keeping_documents(self, tokens_of: Callable[[Sources, Layout], int]) -> Recipe:
        """The recipe in which `Concat` keeps a long document together, up to one buffer's worth of tokens."""
        recipe = self.recipe
        if self.version == 1 or not recipe.fuses:
            return recipe
        span = min(tokens_of(recipe.sources, recipe.layout), _LONGEST_SPAN)
        return recipe._replace(cutting=recipe.cutting._replace(span=span))
