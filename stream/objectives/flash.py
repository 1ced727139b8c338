"""The keys that tell flash attention where a packed batch's documents begin.

Without them, transformers finds documents in `position_ids` only if the batch has one row. With more rows it
lets each row's documents attend to each other, and raises nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...shards.arrays import Ints
from ..core.batch import Batch, Constant
from ..core.rows import Rows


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


def with_flash_keys(collate: Callable[[Rows], Batch], pad_to: int | None, rows: Rows) -> Batch:
    batch = collate(rows)
    batch.update(flash_keys(batch["position_ids"].numpy(), pad_to))
    return batch
