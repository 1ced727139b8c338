"""Labels that give a loss of zero, for a batch or a row with nothing to predict, such as a filler."""

from collections.abc import Callable
from typing import Any

import torch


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
