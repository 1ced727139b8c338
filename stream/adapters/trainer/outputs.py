"""What a model gave for the real rows of batches, and how these outputs join across steps and ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map, tree_map_only

from ....shards.arrays import Array
from ...core.batch import Batch
from ...objectives.base import IGNORE


class Outputs(NamedTuple):
    #: (rows, 3): the source, document and offset of each row's first piece.
    origins: Array
    #: Nested arrays, by the names that `EvalPrediction` takes.
    values: dict[str, Any]


def real_rows(batch: Batch, values: dict[str, Any]) -> Outputs:
    """Copy tensors to the host without the rows that only fill the batch. Those always come last."""
    pieces, height = batch.pieces, len(batch["input_ids"])
    firsts = pieces[np.unique(pieces["row"], return_index=True)[1]]

    def trim(tensor: torch.Tensor) -> Array:
        kept = tensor[: len(firsts)] if tensor.shape[:1] == (height,) else tensor.reshape(tensor.shape or 1)
        dtype = torch.float32 if kept.dtype == torch.bfloat16 else kept.dtype  # numpy has no bfloat16.
        return kept.to("cpu", dtype, copy=True).numpy()

    origins = np.stack([firsts[name] for name in ("source", "document", "offset")], axis=1)
    return Outputs(origins, tree_map_only(torch.Tensor, trim, values))


def join(outputs: Sequence[Outputs], pad_left: bool) -> dict[str, Any]:
    """All rows in corpus order, padded with -100 to the widest, on the side where the layout pads."""
    outputs = [each for each in outputs if len(each.origins)]
    order = np.lexsort(np.concatenate([each.origins for each in outputs]).T[::-1])
    destinations = np.argsort(order)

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

    joined: dict[str, Any] = tree_map(stack, *(each.values for each in outputs))
    return joined
