"""The last step in making any objective's batch: a safe loss where labels are missing, and the flash keys.

A batch can have no labels: it may be a filler, or hold only prompts. A model's mean loss is then 0 / 0, and
one NaN spoils the run. An objective only has to set its labels and `num_labels`, and `finish` does the rest.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...shards.arrays import Ints
from ..core.batch import Batch, Constant
from ..core.rows import Rows


def finish(
    collate: Callable[[Rows], Batch], causal: bool, flash: bool, flash_pad_to: int | None, rows: Rows
) -> Batch:
    """The batch that `collate` makes of the rows, ready for a model. The settings are the objective's."""
    batch = collate(rows)
    if causal and not batch.num_labels and "labels" in batch:
        # Hugging Face's causal models divide their summed loss by this, in place of the number of labels.
        batch["num_items_in_batch"] = Constant(1)
    keep_loss_finite(batch)
    if flash:
        batch.update(flash_keys(batch["position_ids"].numpy(), flash_pad_to))
    return batch


def keep_loss_finite(batch: Batch) -> None:
    """Where labels are missing, give their tensor a type whose loss is zero and not NaN."""
    labels = batch.get("labels")
    if isinstance(labels, torch.Tensor) and labels.is_floating_point():
        if batch.num_labels < len(labels):
            batch["labels"] = labels.as_subclass(GappedLabels)
    elif not batch.num_labels and "num_items_in_batch" not in batch:
        for key in ("labels", "start_positions", "end_positions"):
            if torch.is_tensor(batch.get(key)):
                batch[key] = batch[key].as_subclass(ZeroLossLabels)


class ZeroLossLabels(torch.Tensor):
    """A tensor of ignored labels, whose mean cross entropy is 0 rather than 0 / 0.

    Encoders call `CrossEntropyLoss()` themselves and ignore `num_items_in_batch`, so only the labels can
    keep a NaN out of the loss. A tensor derived from this one may hold real labels, and gets its usual loss.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.nn.functional.cross_entropy:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        with torch._C.DisableTorchFunctionSubclass():
            return torch.where((args[1] != kwargs["ignore_index"]).any(), func(*args, **kwargs), 0)


class GappedLabels(torch.Tensor):
    """A tensor of float labels, in which NaN stands for no label and adds nothing to the loss.

    The losses of regression and of several labels a row have no `ignore_index`.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in (torch.nn.functional.mse_loss, torch.nn.functional.binary_cross_entropy_with_logits):
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        with torch._C.DisableTorchFunctionSubclass():
            known = ~args[1].isnan()
            terms = func(args[0], args[1].nan_to_num(), **kwargs | {"reduction": "none"}) * known
            if kwargs["reduction"] == "none":
                return terms
            return terms.sum() / (known.sum().clamp(min=1) if kwargs["reduction"] == "mean" else 1)


def flash_keys(positions: Ints, pad_to: int | None = None) -> dict[str, Any]:
    """The keys that tell flash attention where documents begin, from positions that restart at each one.

    Without them, transformers finds documents in `position_ids` only if the batch has one row. With more rows
    it lets each row's documents attend to each other, and raises nothing.
    """
    starts = np.flatnonzero(positions == positions[0, 0])
    return flash_keys_of(np.append(starts, positions.size), positions.shape[1], pad_to)


def flash_keys_of(bounds: Ints, width: int, pad_to: int | None) -> dict[str, Any]:
    """`flash_keys`, from the first cell of each sequence and then the number of cells."""
    # Sequences of no tokens, all at the end, bring the count up to a multiple of `pad_to`.
    padded = np.empty(len(bounds) + (1 - len(bounds)) % (pad_to or 1), np.int32)
    padded[: len(bounds)], padded[len(bounds) :] = bounds, bounds[-1]
    longest = Constant(width if pad_to else np.diff(bounds).max())
    return {
        "cu_seq_lens_q": torch.from_numpy(padded),
        "cu_seq_lens_k": torch.from_numpy(padded.copy()),
        "max_length_q": longest,
        "max_length_k": longest,
    }
