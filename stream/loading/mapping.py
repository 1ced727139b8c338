"""Passing batches through the functions of `TokenStream.map`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from ...shards import UsageError
from ...shards.arrays import Ints
from ..core.batch import IGNORE, Batch, Constant
from ..core.rows import Rows
from ..objectives import Objective, Preference
from ..objectives.zero_loss import ZeroLossLabels
from ..planning.timeline import Timeline

#: Returns the changed batch, or changes it in place and returns None.
BatchFunction = Callable[[Batch], Mapping[str, Any] | None]
#: The first of these that a batch has is what its loss is computed from.
_LABEL_KEYS = ("shift_labels", "labels", "targets", "start_positions")


def collate_mapped(timeline: Timeline, functions: tuple[BatchFunction, ...], rows: Rows) -> Batch:
    """The timeline's batch of these rows, after each of the functions."""
    batch, objective = timeline.collate(rows), timeline.at(rows.epoch, rows.position).objective
    for function in functions:
        before = batch.copy()
        batch = _apply(function, batch)
        old, new = (getattr(each.get("input_ids"), "shape", None) for each in (before, batch))
        if old != new and vars(batch)["_find_pieces"] is vars(before)["_find_pieces"]:
            # `pieces` still names the stream's own cells, so `source_ids` must keep their shape.
            vars(batch).setdefault("_find_sources", partial(_sources_of, before))
        _count_again(batch, objective)
    return batch


def _sources_of(batch: Batch) -> Ints:
    return batch.source_ids.cpu().numpy()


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
    own = isinstance(result, Batch) and "position" in vars(result)
    vars(changed).update(vars(result if own else batch))
    return changed


def _count_again(batch: Batch, objective: Objective | None) -> None:
    """Set `num_labels`, and keep a loss of no terms at zero. With no known key, the count stays."""
    key = next((key for key in _LABEL_KEYS if torch.is_tensor(batch.get(key))), None)
    if key is None:
        return
    labels = batch[key].as_subclass(torch.Tensor)
    if key == "start_positions":
        # A position past the row's end is ignored. A filler has one cell, whose loss is zero.
        terms = labels < (batch["input_ids"].shape[1] if len(batch.pieces) else 0)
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
    elif not batch.num_labels and key == "labels" and "num_items_in_batch" not in batch:
        batch[key] = batch[key] if labels.is_floating_point() else labels.as_subclass(ZeroLossLabels)
