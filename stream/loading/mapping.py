"""Passing batches through the functions of `TokenStream.map`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...shards import UsageError
from ..core.batch import IGNORE, Batch, Constant, copy_attributes, has_attributes
from ..objectives import Objective, Preference
from ..objectives.finishing import keep_loss_finite
from ..planning.timeline import Timeline

#: Returns the changed batch, or changes it in place and returns None.
BatchFunction = Callable[[Batch], Mapping[str, Any] | None]
#: The first of these that a batch has is what its loss is computed from.
_LABEL_KEYS = ("shift_labels", "labels", "targets", "start_positions")


def apply_maps(timeline: Timeline, functions: tuple[BatchFunction, ...], batch: Batch) -> Batch:
    """A batch of the timeline, after each of the functions."""
    objective = timeline.at(batch.epoch, batch.position).objective
    for function in functions:
        batch = _apply(function, batch)
        _count_again(batch, objective)
    return batch


def _apply(function: BatchFunction, batch: Batch) -> Batch:
    try:
        result = function(batch)
    except StopIteration as error:
        # A loop would take it for the end of the epoch.
        raise RuntimeError(f"stream.map's function {function!r} raised StopIteration.") from error
    if result is None or result is batch:
        return batch
    if not isinstance(result, Mapping):
        raise UsageError(
            f"stream.map's function {function!r} returned a {type(result).__name__}. Return a dict of the "
            "model's arguments, or change the batch in place."
        )
    changed = Batch(result)
    # A batch with attributes of its own, such as a context shard, keeps them.
    copy_attributes(result if isinstance(result, Batch) and has_attributes(result) else batch, changed)
    return changed


def _count_again(batch: Batch, objective: Objective | None) -> None:
    """Set `num_labels`, and keep a loss of no terms at zero. With no known key, the count stays."""
    key = next((key for key in _LABEL_KEYS if torch.is_tensor(batch.get(key))), None)
    if key is None:
        return
    labels = batch[key].as_subclass(torch.Tensor)
    if key == "start_positions":
        # A position past the row's end is ignored, and a filler has no question.
        terms = (labels < batch["input_ids"].shape[1]) & bool(len(batch.pieces))
    elif labels.is_floating_point():
        # A regression, or several labels a row. A row without any is NaN.
        terms = ~labels.isnan().reshape(len(labels), -1).all(dim=1)
    elif isinstance(objective, Preference):
        # Its loss has one term for each pair. The chosen rows come first.
        terms = (labels != IGNORE).any(dim=-1).view(2, -1).any(dim=0)
    else:
        # A causal model's own shift drops the label in a row's first cell.
        shifts = objective and objective.causal and key == "labels" and labels.ndim > 1
        terms = (labels[:, 1:] if shifts else labels) != IGNORE
    batch.num_labels = int(terms.count_nonzero())
    if batch.num_labels and isinstance(batch.get("num_items_in_batch"), Constant):
        del batch["num_items_in_batch"]
    keep_loss_finite(batch)
