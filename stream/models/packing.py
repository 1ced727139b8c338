"""Checking that a model keeps the documents of a packed row apart, and advising where it does not."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

from ...shards.advice import option
from ...shards.arrays import Array
from ..layouts.base import PackedLayout
from ..objectives import Objective
from ..objectives.base import Finding
from .facts import ModelFacts
from .forms import Form, FormTrial
from .isolation import Trial

#: Attention implementations that get a mask from transformers, as the miniature's does. "" is the default.
_MASKED = ("", "eager", "sdpa", "flex_attention")
_NO_CACHE, _BOUNDARIES, _MASK = "use_cache", "cu_seq_lens_q", "attention_mask"
#: A score to which less than this is added gets no attention.
_HIDDEN = -1000


def find_leaks(
    layout: PackedLayout, objective: Objective, facts: ModelFacts, arguments: Mapping[str, Any], pieces: Array
) -> Iterator[Finding]:
    """`arguments` are those that the model gets for a batch of these `pieces`."""
    # A loop may have joined a batch's rows into one.
    shape = getattr(arguments.get("input_ids"), "shape", (0, 0))
    is_flat = shape[0] == 1 and (shape[-1] > layout.width or bool(len(pieces) and pieces["row"][-1]))
    found = list(_leaks(layout, 1 if is_flat else layout.batch_size, objective, facts, arguments, pieces))
    if not found:
        return
    # The trial so far ran on a CPU, with none of the model's kernels.
    trial = FormTrial(facts, layout.batch_size, layout.width, objective.causal)
    has_cache = arguments.get(_NO_CACHE, getattr(facts.config, _NO_CACHE, False))
    has_keys = arguments.keys() >= {"position_ids", _BOUNDARIES, "seq_idx"} and _MASK not in arguments
    flat = Form.CU_SEQLENS if "cu_seqlens" in arguments else Form.FLAT_ROW
    if has_keys and not has_cache and trial.holds(flat if is_flat else Form.SEQ_IDX):
        return
    form, cure = trial.first(), " stream.for_model(model) gives batches that keep them apart."
    # If restarting positions are enough, the fault is the cache or what the loop did with the batch.
    helps = form and (form is not Form.POSITIONS or (has_cache and "position_ids" in arguments))
    cure = cure if helps else "" if form else f" {trial.kernel_advice()}".rstrip()
    yield from (*found[:-1], found[-1]._replace(text=found[-1].text + cure))


def other_layouts(objective: Objective, is_second_choice: bool = False) -> str:
    """The advice that works for every model."""
    concat = f", or Concat with {option('isolate', False)} to let documents see each other"
    return f"{'Or use' if is_second_choice else 'Use'} Bucket or Pad{concat * objective.causal}"


def _leaks(
    layout: PackedLayout,
    rows: int,
    objective: Objective,
    facts: ModelFacts,
    arguments: Mapping[str, Any],
    pieces: Array,
) -> Iterator[Finding]:
    name, kind = facts.config.model_type or "this model", type(layout).__name__
    cure = other_layouts(objective)
    if facts.virtual_tokens:
        yield Finding(
            True,
            f"PEFT puts {facts.virtual_tokens} virtual tokens in front of each row, and the documents that "
            f"{kind} puts in the row then attend to each other. {cure}. LoRA also keeps them apart.",
        )
        return
    # A bare config has not chosen its attention. Flash keys in the batch show what the user will choose.
    flash = "flash" in facts.attention or (not facts.attention and _BOUNDARIES in arguments)
    trial = Trial(facts, rows)
    leak = f"{kind} puts several documents in a row, and {name} lets them attend to each other"
    mask = arguments.get(_MASK)
    if mask is not None and not (flash and torch.is_tensor(mask) and mask.ndim == 2 and (mask == 1).all()):
        if not _separates(mask, pieces, facts):
            wanted = "an additive float mask of 4 dimensions that keeps them apart"
            yield Finding(
                True, f"{leak} under the attention_mask that it got. Leave that out, or give {wanted}."
            )
        elif not flash and trial.isolates({_NO_CACHE, _MASK}, flash=False) is False:
            yield Finding(True, f"{leak} under any mask (transformers {transformers.__version__}). {cure}.")
        return
    best = {_NO_CACHE, _BOUNDARIES} if flash else {_NO_CACHE}
    at_best = trial.isolates(best, flash)
    if at_best is False:
        if flash and trial.isolates({_NO_CACHE}, flash=False):
            cure += ". Or load the model without flash attention"
        elif not flash and trial.offers_flash() and trial.isolates({_NO_CACHE, _BOUNDARIES}, flash=True):
            cure += f". Or load the model with flash attention, and set {option('flash_keys', True)}"
        yield Finding(True, f"{leak} (transformers {transformers.__version__}). {cure}.")
        return
    if not at_best or not (flash or facts.attention in _MASKED):
        yield Finding(
            True,
            f"{kind} needs a model that keeps documents apart where position_ids restart, and that could not "
            f"be confirmed for {name}. {cure}. If you know that it does, give TokenStream check_model=False.",
        )
    if "position_ids" not in arguments and not (flash and _BOUNDARIES in arguments):
        yield Finding(True, f"{leak} unless it gets the batch's position_ids. Call model(**batch). {cure}.")
        return
    has_cache = arguments.get(_NO_CACHE, getattr(facts.config, _NO_CACHE, False))
    if has_cache and not trial.isolates(best - {_NO_CACHE}, flash):
        yield Finding(
            True,
            f"The model does not get use_cache=False, and with a cache {name} lets the documents of a row "
            f"attend to each other. Pass it, set model.config.use_cache = False, or leave out "
            f"{option('shift')}.",
        )
    needs_keys = flash and _BOUNDARIES not in arguments and not trial.isolates(best - {_BOUNDARIES}, flash)
    if needs_keys and (at_best or rows > 1):
        takes = " The model's forward must take the keys, or else use batch_size=1." * facts.own_code
        yield Finding(
            True,
            f"With flash attention, {name} lets the documents of a row attend to each other unless the batch "
            f"has their boundaries. {objective.flash_cure}{takes}",
        )


def _separates(mask: Any, pieces: Array, facts: ModelFacts) -> bool:
    """Whether a mask of the user's own hides each row's first token from the row's later pieces.

    A mask in a form that cannot be read here, such as FlexAttention's, is taken to do so.
    """
    if not torch.is_tensor(mask):
        return True
    if mask.ndim == 2:
        # Zeros and ones mark only padding. Patched flash kernels take a number for each document.
        return "flash" in facts.attention and bool(mask.max() > 1)
    later = pieces[1:][pieces["row"][1:] == pieces["row"][:-1]]
    later = later[(later["row"] < len(mask)) & (later["column"] < mask.shape[-2])]
    grids = mask[:, 0] if mask.ndim == 4 else mask
    cells = grids[later["row"].tolist(), later["column"].tolist(), 0]
    # Eager attention adds a mask of 4 dimensions to its scores, even one of booleans.
    is_added = mask.ndim == 4 and (mask.is_floating_point() or facts.attention == "eager")
    return bool((cells.float() < _HIDDEN if is_added else cells == 0).all())
