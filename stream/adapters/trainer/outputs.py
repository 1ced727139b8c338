"""What a model gave for the real rows of batches, and how these outputs join across steps and ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils._pytree import tree_map, tree_map_only
from transformers.trainer_utils import PredictionOutput

from ....shards.arrays import Array, starts_of
from ...core.batch import Batch
from ...core.sides import Sides
from ...objectives.base import IGNORE


class Outputs(NamedTuple):
    #: As `Batch.pieces`, with the rows numbered as in `values`.
    pieces: Array
    #: Nested arrays, by the names that `EvalPrediction` takes.
    values: dict[str, Any]
    #: For each row: whether it is a preference's rejected side, and whether the metrics should get it.
    rejected: Array
    scored: Array

    def for_metrics(self) -> dict[str, Any]:
        """The values without the records that have no label."""
        if self.scored.all():
            return self.values
        height = len(self.scored)
        return dict(
            tree_map_only(np.ndarray, lambda a: a[self.scored] if len(a) == height else a, self.values)
        )


class StreamPrediction(PredictionOutput):
    """What `predict` returns for a stream: the usual three fields, and which piece lay in which row."""

    pieces: Array | list[Array] | None = None

    def _replace(self, **fields: Any) -> Self:
        changed = super()._replace(**fields)
        changed.pieces = self.pieces
        return changed


def real_rows(batch: Batch, values: dict[str, Any], sides: Sides) -> Outputs:
    """Copy tensors to the host without the rows that only fill the batch."""
    pieces, height = np.array(batch.pieces), len(batch["input_ids"])
    rows, pieces["row"] = np.unique(pieces["row"], return_inverse=True)

    def trim(tensor: torch.Tensor) -> Array:
        kept = tensor[rows.tolist()] if tensor.shape[:1] == (height,) else tensor.reshape(tensor.shape or 1)
        dtype = torch.float32 if kept.dtype == torch.bfloat16 else kept.dtype  # numpy has no bfloat16.
        return kept.to("cpu", dtype, copy=True).numpy()

    rejected, scored = (np.arange(len(rows)) >= len(rows) // 2) & (sides == "rows"), np.ones(len(rows), bool)
    if sides in ("joined", "target") and "labels" in batch:
        # A record with no label has -100 for a class or a target, and NaN for numbers.
        labels = trim(batch["labels"])
        known = ~np.isnan(labels) if labels.dtype.kind == "f" else labels != IGNORE
        scored[:] = known.any(axis=tuple(range(1, known.ndim)))
    return Outputs(pieces, tree_map_only(torch.Tensor, trim, values), rejected, scored)


def join(outputs: Sequence[Outputs], pad_left: bool) -> Outputs:
    """All rows in corpus order, padded with -100 to the widest, on the side where the layout pads.

    As in a batch of preferences, all chosen rows come first, and then the rejected in the same order.
    """
    outputs = [each for each in outputs if len(each.pieces)]
    pieces = np.concatenate([each.pieces for each in outputs])
    starts = starts_of(np.array([each.pieces["row"].max() + 1 for each in outputs]))
    pieces["row"] += starts[:-1].repeat([len(each.pieces) for each in outputs])
    firsts = pieces[np.unique(pieces["row"], return_index=True)[1]]
    rejected = np.concatenate([each.rejected for each in outputs])
    scored = np.concatenate([each.scored for each in outputs])
    order = np.lexsort([firsts["offset"], firsts["document"], firsts["source"], rejected])
    destinations = np.argsort(order)
    pieces["row"] = destinations[pieces["row"]]

    def stack(*arrays: Any) -> Any:
        if not isinstance(arrays[0], np.ndarray):
            return arrays[0]
        total = sum(map(len, arrays))
        rest = np.max([array.shape[1:] for array in arrays], axis=0).astype(int)
        whole = np.full((total, *rest), IGNORE * (arrays[0].dtype.kind in "if"), arrays[0].dtype)
        # An output that is not by row, such as a router's loss, stays in the order of the steps.
        rows, first = destinations if total == len(order) else np.arange(total), 0
        for array in arrays:
            cells: list[Any] = [
                slice(full - size, full) if pad_left else slice(size)
                for size, full in zip(array.shape[1:], rest, strict=True)
            ]
            whole[(rows[first : first + len(array)], *cells)] = array
            first += len(array)
        return whole

    values = tree_map(stack, *(each.values for each in outputs))
    return Outputs(pieces[np.argsort(pieces["row"], kind="stable")], values, rejected[order], scored[order])
