"""`Fit`: gives a stream's packed batches the form that one model needs. This is `TokenStream.for_model`."""

import copy
import dataclasses
import os
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from ...shards import UsageError
from ...shards.advice import option
from ..core.batch import Batch, Constant, Step, facts_of, set_facts
from ..planning.period import Period
from ..planning.stage import Order
from ..planning.timeline import Timeline
from ..reading.buffer import read_buffer
from .facts import ModelFacts
from .forms import Form, FormTrial, add_keys, add_mask
from .miniature import windows_of
from .packing import other_layouts

_BUFFERS_SAMPLED = 8
#: A mask may take this share of its device's memory. Attention's scores need as much again for each head.
_MASK_SHARE = 1 / 16
_NO_CACHE = Constant(0)


class MaskTooLargeError(UsageError):
    """A form holds, but not for batches of this size."""


def needs_form(period: Period) -> bool:
    return period.layout.packed and period.layout.isolates


def can_take_form(batch: Batch) -> bool:
    """False if a function of `stream.map` has reshaped the batch, or keeps its documents apart by itself."""
    shapes = (getattr(batch.get(key), "shape", None) for key in ("input_ids", "position_ids"))
    return all(shape == facts_of(batch).shape for shape in shapes) and "attention_mask" not in batch


class Fit:
    """It keeps what a miniature is made from, so that it can serve a later fork without the model."""

    def __init__(self, facts: ModelFacts, fixed_shapes: bool = True) -> None:
        configs = copy.deepcopy({"config": facts.config, "whole_config": facts.whole_config})
        self._facts = dataclasses.replace(facts, model=None, **configs)
        self._fixed_shapes = fixed_shapes
        #: The form that holds, or why none does, for each kind of batch that a trial tells apart.
        self._forms: dict[tuple[int, int, bool], Form | str] = {}
        #: For a period's start and layout, the number of sequences that its flash keys are padded to.
        self._sequences: dict[tuple[Any, ...], int] = {}

    def form_of(self, period: Period) -> Form:
        """The form of a packed period's batches. Raises if none holds."""
        facts, causal = self._facts, period.effective_objective.causal
        rows, width = period.layout.shape(np.empty(0))
        kind = min(rows, 2), sum(window < width for window in windows_of(facts.whole_config)), causal
        if kind not in self._forms:
            trial = FormTrial(facts, rows, width, causal)
            self._forms[kind] = trial.first() or trial.kernel_advice()
        name, form = facts.config.model_type or "this model", self._forms[kind]
        if isinstance(form, str):
            raise UsageError(
                f"No packed batch was found under which each document gets from {name} the logits that it "
                f"has alone (transformers {transformers.__version__}). {form}{' ' * bool(form)}"
                f"{other_layouts(period.effective_objective, bool(form))}."
            )
        size, most = rows * width**2 * facts.dtype.itemsize, _MASK_SHARE * _memory(facts.device)
        if form is Form.MASK and size > most:
            fewer = f"{option('batch_size', rows * int(most) // size)}, " * (size // rows <= most)
            raise MaskTooLargeError(
                f"{name} keeps packed documents apart only under a mask of 4 dimensions, which takes "
                f"{size / 1e9:,.1f} GB for {period.layout.describe()}. Use {fewer}shorter rows, or Bucket."
            )
        return form

    def steps(self, timeline: Timeline) -> tuple[list[Step], list[Step]]:
        """What to do with each batch on the CPU, and what on its device. Any trial is run now."""
        forms = {period: self.form_of(period) for period in timeline.since() if needs_form(period)}
        masks = [partial(self._add_mask, timeline, forms)] if Form.MASK in forms.values() else []
        return [partial(self._add_keys, timeline, forms)], list(masks)

    def _add_keys(self, timeline: Timeline, forms: dict[Period, Form], batch: Batch) -> Batch:
        form = forms.get(period := timeline.at(batch.epoch, batch.position))
        if form and "use_cache" not in batch and "use_cache" in self._facts.keys and "input_ids" in batch:
            batch["use_cache"] = _NO_CACHE
        if not form or form is Form.POSITIONS:
            return batch
        if not can_take_form(batch):
            raise UsageError(
                "for_model adds its keys after the functions of stream.map, and one of those has removed or "
                "reshaped input_ids or position_ids, or added an attention_mask. Do that in your loop."
            )
        if form is not Form.MASK:
            facts = facts_of(batch)
            add_keys(batch, form, facts.stretches(), self._pad_to(timeline, period))
            if form >= Form.FLAT_ROW:
                set_facts(batch, facts.flattened())
        return batch

    def _add_mask(self, timeline: Timeline, forms: dict[Period, Form], batch: Batch) -> Batch:
        if forms.get(timeline.at(batch.epoch, batch.position)) is Form.MASK:
            facts = facts_of(batch)
            add_mask(batch, facts.stretches(), facts.stream.causal, self._facts.dtype)
        return batch

    def _pad_to(self, timeline: Timeline, period: Period) -> int | None:
        """A power of two that is at least twice the sequences of the fullest batch in some buffers.

        The plan does not know the fullest batch of all. One that exceeds this is padded to a multiple of it.
        """
        if not self._fixed_shapes:
            return None
        if (key := (period.start, period.layout)) not in self._sequences:
            stages = timeline.plan_of(timeline.periods.index(period), period.start.epoch).sequence.stages
            most, share = 0, max(1, _BUFFERS_SAMPLED // len(stages))
            for order in (Order(stage, 0) for stage in stages):
                for ordinal in {order.ordinal_of(order.stage.items * at // share) for at in range(share)}:
                    batches = read_buffer(order, ordinal).placed.batch
                    most = max(most, int(np.bincount(batches - batches[0]).max()))
            assert period.layout.packing
            (rows, width), align, _ = period.layout.packing
            # Each stretch of padding is a sequence too.
            sequences = most + (most if (align or 1) > 1 else 0) + rows
            self._sequences[key] = min(1 << (2 * sequences - 1).bit_length(), rows * width)
        return self._sequences[key]


def _memory(device: torch.device | None) -> int:
    """The bytes of the GPU that the model is on or will be on, or else of the host."""
    if torch.cuda.is_available():
        on_gpu = device is not None and device.type == "cuda"
        return int(torch.cuda.get_device_properties(device if on_gpu else None).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
