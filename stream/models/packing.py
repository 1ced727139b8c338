"""Checking that a model keeps the documents of a packed row apart, and advising where it does not."""

from collections.abc import Collection, Iterator

import transformers

from ...shards.advice import option
from ..layouts.base import PackedLayout
from ..objectives import Objective
from ..objectives.base import Finding
from .facts import ModelFacts
from .isolation import Trial

#: Attention implementations that get a mask from transformers, as the miniature's does. "" is the default.
_MASKED = ("", "eager", "sdpa", "flex_attention")
_NO_CACHE, _BOUNDARIES = "use_cache", "cu_seq_lens_q"


def find_leaks(
    layout: PackedLayout, objective: Objective, keys: Collection[str], facts: ModelFacts
) -> Iterator[Finding]:
    """`keys` are those that the batches have when they reach the model."""
    name, kind = facts.config.model_type or "this model", type(layout).__name__
    cure = "Use Bucket or Pad"
    if objective.causal:
        cure += f", or Concat with {option('isolate', False)} to let documents see each other"
    if facts.virtual_tokens:
        yield Finding(
            True,
            f"PEFT puts {facts.virtual_tokens} virtual tokens in front of each row, and the documents that "
            f"{kind} puts in the row then attend to each other. {cure}. LoRA also keeps them apart.",
        )
        return
    # A bare config has not chosen its attention. Flash keys in the batch show what the user will choose.
    flash = "flash" in facts.attention or (not facts.attention and _BOUNDARIES in keys)
    trial, sure = Trial(facts, layout.batch_size), not facts.own_code
    best = {_NO_CACHE, _BOUNDARIES} if flash else {_NO_CACHE}
    at_best = trial.isolates(best, flash)
    if at_best is False and sure:
        if flash and trial.isolates({_NO_CACHE}, flash=False):
            cure += ". Or load the model without flash attention"
        elif not flash and trial.offers_flash() and trial.isolates({_NO_CACHE, _BOUNDARIES}, flash=True):
            cure += f". Or load the model with flash attention, and set {option('flash_keys', True)}"
        yield Finding(
            True,
            f"{kind} puts several documents in a row, and {name} lets them attend to each other "
            f"(transformers {transformers.__version__}). {cure}.",
        )
        return
    if not at_best or not (flash or facts.attention in _MASKED):
        yield Finding(
            False,
            f"{kind} needs a model that keeps documents apart where position_ids restart, and that "
            f"could not be confirmed for {name}. If it does not: {cure[0].lower()}{cure[1:]}.",
        )

    def needs(key: str) -> bool:
        return key not in keys and not trial.isolates(best - {key}, flash)

    if getattr(facts.config, "use_cache", False) and needs(_NO_CACHE):
        yield Finding(
            sure,
            f"These batches have no use_cache=False, and with a cache {name} lets the documents of a row "
            f"attend to each other. Set model.config.use_cache = False, or leave out {option('shift')}.",
        )
    if flash and needs(_BOUNDARIES) and (at_best or layout.batch_size > 1):
        takes = " The model's forward must take the keys, or else use batch_size=1." * facts.own_code
        yield Finding(
            sure,
            f"With flash attention, {name} lets the documents of a row attend to each other unless the batch "
            f"has their boundaries. {objective.flash_cure}{takes}",
        )
