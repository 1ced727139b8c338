"""`balance=N`: an order of each buffer's batches in which every run of N positions costs about the same.

Each run has a quantile. A buffer sorts its batches by the cost of their attention, and hands them to its
positions in the order of those positions' quantiles. All buffers have about the same spread of costs, so
the batches of one run match, though no buffer looks at another.
"""

import numpy as np

from ...shards.arrays import Array, Ints
from ..core.kernels import kernel, ranges
from .stage import Order

#: The fractions of the golden ratio and of the square root of 2, in 64 bits. The multiples of either spread
#: more evenly than random numbers do, over any stretch of runs.
_GOLDEN, _SILVER = np.uint64(0x9E3779B97F4A7C15), np.uint64(0x6A09E667F3BCC909)


def whole_batches(order: Order, ordinal: int) -> Ints:
    """The batches that lie in one buffer alone. Only those can change places."""
    items, size = order.items(ordinal), order.stage.recipe.layout.batch_items
    return np.arange(-(-items.start // size), items.stop // size)


def balanced_order(order: Order, batches: Ints, costs: Array, run: int) -> Ints:
    """For each of a buffer's whole `batches`, the index of the one that takes its place."""
    stage = order.stage
    runs = (stage.first + stage.positions_of(batches)) // run
    # With more lanes than a run has positions, a lane is in only every `period`-th run. Counting those
    # apart keeps its own quantiles even.
    period = 1 if stage.lanes.number % run else stage.lanes.number // run
    quantiles = (runs // period).astype(np.uint64) * _GOLDEN + (runs % period).astype(np.uint64) * _SILVER
    taken = np.empty_like(batches)
    taken[quantiles.argsort(kind="stable")] = costs.argsort(kind="stable")
    return taken


def balance(order: Order, ordinal: int, batch: Ints, costs: Ints) -> tuple[Ints, Ints]:
    """For a buffer's pieces, each with its batch and cost: their balanced order, and their batches then."""
    batches = whole_batches(order, ordinal)
    if not len(batches):
        return np.arange(len(batch)), batch
    bounds = batch.searchsorted(np.append(batches, batches[-1] + 1))
    totals = np.add.reduceat(costs[: bounds[-1]], bounds[:-1])
    taken = balanced_order(order, batches, totals, order.stage.recipe.layout.run)
    firsts, stops = bounds[taken], bounds[taken + 1]
    moved = ranges(np.r_[0, firsts, bounds[-1]], np.r_[bounds[0], stops, len(batch)])
    return moved, np.concatenate([batch[: bounds[0]], batches.repeat(stops - firsts), batch[bounds[-1] :]])


@kernel
def fused_sizes(document: Ints, start: Ints, size: Ints, batch: Ints, row: Ints) -> Ints:
    """Concat shows pieces that carry on one document in a row as one. The first gets the tokens of all."""
    fused, first = size.copy(), 0
    for i in range(1, len(size)):
        same_row = batch[i] == batch[i - 1] and row[i] == row[i - 1]
        if same_row and document[i] == document[i - 1] and start[i] == start[i - 1] + size[i - 1]:
            fused[first] += size[i]
            fused[i] = 0
        else:
            first = i
    return fused
