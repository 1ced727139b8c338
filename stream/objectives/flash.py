"""The keys that tell flash attention where a packed batch's documents begin.

Without them, transformers finds documents in `position_ids` only if the batch has one row. With more rows it
lets each row's documents attend to each other, and raises nothing.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from ...shards.arrays import Ints
from ..core.batch import Batch, Constant
from ..core.rows import Rows

_warns = ContextVar("warns", default=True)


def flash_keys(positions: Ints, pad_to: int | None = None) -> dict[str, Any]:
    """The boundaries of a grid of restarting positions, counted over the flattened grid."""
    starts = np.flatnonzero(positions == positions[0, 0])
    # Sequences of no tokens, all at the end, bring the count up to a multiple of `pad_to`.
    bounds = np.full(len(starts) + -len(starts) % (pad_to or 1) + 1, positions.size, np.int32)
    bounds[: len(starts)] = starts
    longest = Constant(positions.shape[1] if pad_to else np.diff(bounds).max())
    return {
        "cu_seq_lens_q": torch.from_numpy(bounds),
        "cu_seq_lens_k": torch.from_numpy(bounds.copy()),
        "max_length_q": longest,
        "max_length_k": longest,
    }


def with_flash_keys(widen: Callable[[Rows], Batch], pad_to: int | None, rows: Rows) -> Batch:
    batch = widen(rows)
    batch.update(flash_keys(batch["position_ids"].numpy(), pad_to))
    return batch


def with_flash_warning(widen: Callable[[Rows], Batch], cure: str, rows: Rows) -> Batch:
    """A stream cannot see the model. It can see that transformers has loaded a flash kernel for one."""
    module = sys.modules.get("transformers.modeling_flash_attention_utils")
    # transformers 4 keeps only the kernel, and not its name.
    if module and vars(module).get("_loaded_implementation", vars(module).get("_flash_fn")) and _warns.get():
        warnings.warn(
            "A model in this process uses flash attention. If these batches are for it, the documents of a "
            f"row attend to each other, since the batches have several rows and no flash keys. {cure}",
            stacklevel=1,
        )
    return widen(rows)


@contextlib.contextmanager
def no_flash_warning() -> Iterator[None]:
    """For code that has the model, and adds the keys or checks for them itself."""
    before = _warns.set(False)
    try:
        yield
    finally:
        _warns.reset(before)
