"""Attention masks, made from where a batch's pieces lie.

A stretch here is what attends to itself: a piece, the padding between two pieces, or a whole row where
documents see each other. The stretches fill the batch, so every cell attends to at least itself.
"""

from typing import Any

import numpy as np
import torch

from ...shards.arrays import Array, Ints
from .kernels import fill, in_place, kernel

#: The side of FlexAttention's blocks.
_BLOCK = 128


@kernel
def stretch_bounds(cells: Ints, sizes: Array, rows: int, width: int) -> Ints:
    """The first cell of each stretch in the flattened batch, and then the number of cells."""
    bounds, count, at, i = np.empty(2 * len(cells) + rows + 1, np.int64), 0, 0, 0
    while at < rows * width:
        bounds[count], count = at, count + 1
        if i < len(cells) and cells[i] == at:
            at, i = at + sizes[i], i + 1
        else:
            row_end = (at // width + 1) * width
            at = min(row_end, cells[i]) if i < len(cells) else row_end
    bounds[count] = at
    return bounds[: count + 1]


def stretch_numbers(bounds: Ints, shape: tuple[int, int]) -> Array:
    """For each cell, the number of its stretch within its row, as int32."""
    numbers = np.empty(shape, np.int32)
    _number_stretches(bounds, numbers)
    return numbers


@in_place
def _number_stretches(bounds: Ints, grid: Array) -> None:
    flat, number = grid.reshape(-1), 0
    for i in range(len(bounds) - 1):
        number = number + 1 if bounds[i] % grid.shape[1] else 0
        fill(flat, bounds[i], bounds[i + 1], number)


def boolean_mask(bounds: Ints, shape: tuple[int, int], causal: bool, device: torch.device) -> torch.Tensor:
    """(rows, 1, width, width) whether each cell attends to each other one."""
    numbers = torch.from_numpy(stretch_numbers(bounds, shape)).to(device)
    mask = numbers[:, None, :, None] == numbers[:, None, None, :]
    return mask.tril_() if causal else mask


def block_mask(bounds: Ints, shape: tuple[int, int], causal: bool, device: torch.device) -> Any:
    """FlexAttention's `BlockMask`. It looks only at the first and the last cell of each block."""
    from torch.nn.attention.flex_attention import BlockMask

    width = shape[1]
    # Kernels look at whole blocks, so the cells past a row's end get a stretch of their own.
    numbers = np.pad(stretch_numbers(bounds, shape), [(0, 0), (0, -width % _BLOCK)], constant_values=width)
    first, last = numbers[:, ::_BLOCK], numbers[:, _BLOCK - 1 :: _BLOCK]
    real_last = numbers[:, np.minimum(np.arange(_BLOCK, numbers.shape[1] + 1, _BLOCK), width) - 1]
    # Numbers only rise along a row, so two blocks share a stretch if their ranges of numbers meet.
    touched = (first[:, :, None] <= real_last[:, None, :]) & (first[:, None, :] <= real_last[:, :, None])
    full = touched & (first == last)[:, :, None] & (first == last)[:, None, :]
    if causal:
        touched, full = np.tril(touched), np.tril(full, -1)

    def listed(blocks: Array) -> list[torch.Tensor]:
        counts, indexes = blocks.sum(-1), (~blocks).argsort(-1, kind="stable")
        return [torch.from_numpy(each[:, None].astype(np.int32)).to(device) for each in (counts, indexes)]

    on_device = torch.from_numpy(numbers).to(device)

    def attends(row: Any, head: Any, query: Any, key: Any) -> Any:
        together = on_device[row, query] == on_device[row, key]
        return together & (key <= query) if causal else together

    (counts, indexes), (full_counts, full_indexes) = listed(touched & ~full), listed(full)
    return BlockMask.from_kv_blocks(
        counts, indexes, full_counts, full_indexes, _BLOCK, attends, (width, width)
    )
