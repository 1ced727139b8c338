"""What a model gave for the real rows of batches, and how these outputs join across steps and ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils._pytree import tree_map, tree_map_only
from transformers.trainer_utils import PredictionOutput

from ....shards.arrays import Array, starts_of
from ...core.batch import Batch
from ...objectives.base import IGNORE


class Outputs(NamedTuple):
    #: As `Batch.pieces`, with the rows numbered as in `values`.
    pieces: Array
    #: Nested arrays, by the names that `EvalPrediction` takes.
    values: dict[str, Any]


class StreamPrediction(PredictionOutput):
    """What `predict` returns for a stream: the usual three fields, and which piece lay in which row."""

    pieces: Array | list[Array] | None = None

    def _replace(self, **fields: Any) -> Self:  # type: ignore[override]
        changed = super()._replace(**fields)
        changed.pieces = self.pieces
        return changed


def real_rows(batch: Batch, values: dict[str, Any]) -> Outputs:
    """Copy tensors to the host without the rows that only fill the batch."""
    pieces, height = np.array(batch.pieces), len(batch["input_ids"])
    rows, pieces["row"] = np.unique(pieces["row"], return_inverse=True)

    def trim(tensor: torch.Tensor) -> Array:
        kept = tensor[rows.tolist()] if tensor.shape[:1] == (height,) else tensor.reshape(tensor.shape or 1)
        dtype = torch.float32 if kept.dtype == torch.bfloat16 else kept.dtype  # numpy has no bfloat16.
        return kept.to("cpu", dtype, copy=True).numpy()

    return Outputs(pieces, tree_map_only(torch.Tensor, trim, values))


def join(outputs: Sequence[Outputs], pad_left: bool) -> Outputs:
    """All rows in corpus order, padded with -100 to the widest, on the side where the layout pads."""
    outputs = [each for each in outputs if len(each.pieces)]
    pieces = np.concatenate([each.pieces for each in outputs])
    starts = starts_of(np.array([each.pieces["row"].max() + 1 for each in outputs]))
    pieces["row"] += starts[:-1].repeat([len(each.pieces) for each in outputs])
    firsts = pieces[np.unique(pieces["row"], return_index=True)[1]]
    order = np.lexsort([firsts[name] for name in ("offset", "document", "source")])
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
    return Outputs(pieces[np.argsort(pieces["row"], kind="stable")], values)
