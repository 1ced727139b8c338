"""From a stream's settings to its stages, each with a plan that is found or made."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from ...shards import UsageError
from ...shards.manifest import digest
from ..core.randomness import derive_key
from .deal import Deal
from .mix import Blend
from .mixture import MixtureBuffers, begins_a_pass, deal_sources, mixture_buffer_tokens, plan_stage
from .plan import PIECES, CorpusBuffers, Plan, buffer_tokens, deal_corpora, plan_corpora
from .plan_cache import find_plan, stored_plan
from .recipe import Recipe
from .stage import Stage

#: A piece's size must fit in 32 bits.
_LONGEST_SPAN = 1 << 30


def make_stages(
    recipe: Recipe, blends: Sequence[Blend], seed: int | None, lanes: int | None, version: int
) -> list[Stage]:
    """`seed` is None where nothing is shuffled."""
    # Unshuffled, the segments of a corpus follow each other anyway.
    if version > 1 and recipe.fuses and (blends or seed is not None):
        tokens = (mixture_buffer_tokens if blends else buffer_tokens)(recipe.sources, recipe.layout)
        recipe = recipe._replace(cutting=recipe.cutting._replace(span=min(tokens, _LONGEST_SPAN)))
    return _mixture(recipe, blends, seed, lanes, version) if blends else [_corpora(recipe, seed, lanes)]


def _key(*facts: Any) -> str:
    return digest(msgspec.json.encode(facts))


def _settings_key(recipe: Recipe, seed: int | None) -> str:
    # The 1 is the plan version that first made such counts. Later versions share them, and the stored plans.
    return _key(1, recipe.layout.describe(), recipe.cutting.key, str(seed))


def _corpora_key(recipe: Recipe, seed: int | None) -> str:
    return _key(_settings_key(recipe, seed), [corpus.fingerprint for corpus in recipe.sources.corpora])


def _corpora(recipe: Recipe, seed: int | None, lanes: int | None) -> Stage:
    deal, key = deal_corpora(recipe.sources, seed), _corpora_key(recipe, seed)
    plan = find_plan(key, recipe.store, partial(_plan_corpora, recipe, deal, seed))
    return Stage(recipe, CorpusBuffers(recipe, deal, plan), plan, key, seed, lanes)


def _plan_corpora(recipe: Recipe, deal: Deal, seed: int | None) -> Plan:
    if recipe.cutting.span:
        # Version 1's plan has the same counts if it has one piece a document: then none is longer than a
        # block.
        by_segment = recipe._replace(cutting=recipe.cutting._replace(span=0))
        plan = stored_plan(_corpora_key(by_segment, seed), recipe.store)
        if plan and plan.totals[:, PIECES].sum() == sum(map(len, recipe.sources.corpora)):
            return plan
    return plan_corpora(recipe, deal)


def _mixture(
    recipe: Recipe, blends: Sequence[Blend], seed: int | None, lanes: int | None, version: int
) -> list[Stage]:
    deal, key, corpora = (
        deal_sources(recipe.sources, seed),
        _settings_key(recipe, seed),
        recipe.sources.corpora,
    )
    stages: list[Stage] = []
    for number, (shares, tokens) in enumerate(blends):
        # Each key covers the stages before, and nothing of those after.
        key = _key(
            key,
            [[source, corpora[source].fingerprint, str(share)] for source, share in shares.items()],
            tokens,
        )
        before = [stage.plan for stage in stages]
        plan = find_plan(key, recipe.store, partial(plan_stage, recipe, deal, (shares, tokens), before))
        if not plan.counts.any():
            raise UsageError(
                f"Stage {number + 1} of the mixture is too small for one piece. Raise its tokens."
            )
        own_seed = None if seed is None else derive_key(seed, number)
        in_order = version > 1 and begins_a_pass(recipe, plan, before)
        stages.append(Stage(recipe, MixtureBuffers(deal, plan), plan, key, own_seed, lanes, in_order))
    return stages
