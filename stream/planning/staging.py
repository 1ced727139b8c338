"""From a stream's settings to its stages, each with a plan that is found or made."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...shards import UsageError
from ...shards.arrays import Ints
from ..core.memory import keep_freed_memory
from ..core.randomness import Use, derive_key
from ..core.sources import Sources
from ..layouts import Layout
from .history import History
from .measured import MeasuredSources
from .mix import Blend
from .mixture import MixtureBuffers, begins_a_pass, deal_sources, mixture_buffer_tokens, plan_stage
from .plan import PIECES, CorpusBuffers, buffer_tokens, deal_corpora, plan_corpora
from .plan_cache import find_plan, plan_key, stored_plan
from .recipe import Recipe
from .remains import Remains, epoch_levels, mixture_levels
from .seen import Seen
from .stage import Dealing, Stage

#: A piece's size must fit in 32 bits.
_LONGEST_SPAN = 1 << 30
_MANY_DOCUMENTS = 1 << 20


class Staging(NamedTuple):
    """All that stages are made from, beside the choice of corpora or the mixture."""

    recipe: Recipe
    #: None where nothing is shuffled.
    seed: int | None
    lanes: int | None
    version: int
    #: After a fork, what the run has delivered before it.
    past: History | None = None

    def of_corpora(self, members: Sequence[int]) -> list[Stage]:
        """An epoch of these sources. After a fork, what is left of it, which can be nothing."""
        # Unshuffled, the segments of a document follow each other anyway.
        recipe = self._keeping_documents(buffer_tokens) if self.seed is not None else self.recipe
        corpora, past = recipe.sources.corpora, self.past
        members = [source for source in members if len(corpora[source])]
        levels = [epoch_levels(past.histogram(corpora[source])) for source in members] if past else []
        if self.past is None or all(len(own) == 1 and own[0].values is None for own in levels):
            return [self._epoch_stage(recipe, members)]
        stages = []
        for number, row in enumerate(itertools.zip_longest(*levels)):
            own = {source: [level] for source, level in zip(members, row, strict=True) if level}
            remains = Remains(recipe.sources, own, partial(_seen, self.past, recipe.sources))
            key = plan_key(self._corpora_key(recipe, members), self.past.key, number)
            stages.append(self._corpora_stage(recipe._replace(remains=remains), remains.shard_tokens(0), key))
        return stages

    def _epoch_stage(self, recipe: Recipe, members: Sequence[int]) -> Stage:
        sources, key = recipe.sources, self._corpora_key(recipe, members)
        owners = np.repeat(range(len(sources.corpora)), np.diff(sources.shard_starts))
        tokens = sources.shard_tokens * np.isin(owners, members)
        if recipe.cutting.span and not stored_plan(key, recipe.store):
            # A stored plan of version 1 is the same if it has one piece a document: none outgrows a block.
            earlier = self._corpora_key(self.recipe, members)
            plan = stored_plan(earlier, recipe.store)
            documents = (len(sources.corpora[source]) for source in members)
            if plan and plan.totals[:, PIECES].sum() == sum(documents):
                return self._corpora_stage(self.recipe, tokens, earlier, named=key)
        return self._corpora_stage(recipe, tokens, key)

    def _corpora_stage(self, recipe: Recipe, tokens: Ints, key: str, named: str | None = None) -> Stage:
        deal = deal_corpora(recipe.sources, tokens, self.seed)
        plan, totals = find_plan(key, recipe.store, partial(plan_corpora, recipe, deal))
        buffers = CorpusBuffers(recipe, deal, plan)
        return Stage(recipe, buffers, plan, named or key, totals, Dealing(self.seed, self.lanes))

    def _corpora_key(self, recipe: Recipe, members: Sequence[int]) -> str:
        prints: list[object] = [recipe.sources.corpora[source].fingerprint for source in members]
        if list(members) != list(range(len(recipe.sources.corpora))):
            prints += [members, len(recipe.sources.corpora)]
        return plan_key(self._settings_key(recipe), prints)

    def of_mixture(self, blends: Sequence[Blend], first_may_vanish: bool = False) -> list[Stage]:
        """A stage for each blend.

        After a fork, the first blend can be the rest of a stage, and too small for one piece.
        `first_may_vanish` then leaves it out, where any other empty stage is an error.
        """
        recipe = self._keeping_documents(mixture_buffer_tokens)
        deal, corpora = deal_sources(recipe.sources, self.seed), recipe.sources.corpora
        key = self._settings_key(recipe)
        # However short a stage is, planning it reads a region of each source's indexes.
        worth_caching = len(blends) > 1 or recipe.sources.document_starts[-1] >= _MANY_DOCUMENTS
        if self.past:
            used = sorted({source for shares, _ in blends for source in shares})
            levels = {source: mixture_levels(self.past.histogram(corpora[source])) for source in used}
            remains = Remains(recipe.sources, levels, partial(_seen, self.past, recipe.sources))
            recipe, key = recipe._replace(remains=remains), plan_key(key, self.past.key)
        keep_freed_memory()
        stages: list[Stage] = []
        measured = MeasuredSources(recipe, deal)
        for number, (shares, tokens) in enumerate(blends):
            # Each key covers the stages before, and nothing of those after.
            facts = [[source, corpora[source].fingerprint, str(share)] for source, share in shares.items()]
            key = plan_key(key, facts, tokens)
            before = [stage.plan for stage in stages]
            make = partial(plan_stage, measured, (shares, tokens), before)
            plan, totals = find_plan(key, recipe.store, make, always_cache=worth_caching)
            if not plan.counts.any():
                if first_may_vanish and not number:
                    continue
                finding = f"Stage {number + 1} of the mixture is too small for one piece"
                raise UsageError(f"{finding}. Raise its tokens.")
            forked = [Use.FORK, int(self.past.key, 16)] if self.past else []
            seed = None if self.seed is None else derive_key(self.seed, number, *forked)
            repeats = begins_a_pass(recipe, plan, before)
            dealing = Dealing(seed, self.lanes, in_order=repeats and self.version > 1, repeats=repeats)
            stages.append(Stage(recipe, MixtureBuffers(recipe, deal, plan), plan, key, totals, dealing))
        return stages

    def _keeping_documents(self, tokens_of: Callable[[Sources, Layout], int]) -> Recipe:
        """The recipe in which Concat keeps up to a buffer's tokens of a document together."""
        recipe = self.recipe
        if self.version == 1 or not recipe.fuses:
            return recipe
        span = min(tokens_of(recipe.sources, recipe.layout), _LONGEST_SPAN)
        return recipe._replace(cutting=recipe.cutting._replace(span=span))

    def _settings_key(self, recipe: Recipe) -> str:
        # The 1 was the plan version. It stays 1, so that later versions find the plans that it stored.
        return plan_key(1, recipe.layout.describe(), recipe.cutting.key, str(self.seed))


def _seen(past: History, sources: Sources, source: int) -> Seen:
    return past.seen(sources.corpora[source])
