"""A model of how long ranks wait for the one with the longest documents. It reads indexes, and no token.

In one layer of width d, a cell costs 24·d² operations in the dense parts, and a piece of n tokens costs
4·d·n² in attention, or half of that if it is causal. A step lasts as long as its dearest batch.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from ...shards.arrays import Array, Ints, owner_of
from ..core.kernels import ranges
from ..layouts.base import PackedLayout
from ..planning.arranging import arrange_buffer, attention_costs, balanced_order, whole_batches
from ..planning.sequence import Span
from ..planning.stage import Order

_BUFFERS_ARRANGED = 16
#: Of a longer stage, only the start is modelled: so many positions, or so many steps if that is more.
_POSITIONS, _STEPS = 1 << 16, 32


class IdleShares(NamedTuple):
    """The share of the ranks' time that they spend waiting, without `balance` and with `balance=run`."""

    unbalanced: float
    balanced: float
    run: int


def idle_share(times: Array, ranks: int) -> float:
    """`times` has the cost of each of some consecutive batches, from the start of a step."""
    steps = times[: len(times) // ranks * ranks].reshape(-1, ranks)
    return float((steps.max(axis=1, keepdims=True) - steps).mean() / steps.max(axis=1).mean())


def dense_cost(layout: PackedLayout, model_width: int, causal: bool) -> float:
    """What a batch costs outside attention, in units in which a piece of n tokens costs n²."""
    return (12.0 if causal else 6.0) * model_width * layout.batch_size * layout.seq_len


def estimate_idle(span: Span, epoch: int, ranks: int, model_width: int, causal: bool) -> IdleShares | None:
    """How long ranks wait in a span. None if its layout is not packed, or it has no whole step.

    If the layout has no `balance`, the balanced figure is for `balance=ranks`.
    """
    stage, layout = span.stage, span.stage.recipe.layout
    first = span.positions.start + -(stage.first + span.positions.start) % ranks
    positions = range(
        first, min(span.positions.stop, stage.lanes.full, first + max(_POSITIONS, _STEPS * ranks))
    )
    if not isinstance(layout, PackedLayout) or len(positions) < ranks:
        return None
    run = layout.balance or ranks
    if not layout.isolates:
        return IdleShares(0.0, 0.0, run)
    order = Order(stage.under(stage.recipe._replace(layout=dataclasses.replace(layout, balance=None))), epoch)
    batch_at = np.empty(len(positions), np.int64)
    for track_positions, batches in stage.lanes.tracks(positions):
        batch_at[track_positions.start - first : track_positions.stop - first : track_positions.step] = (
            batches
        )
    items = batch_at * layout.batch_items
    ends = owner_of(order.starts, items), owner_of(order.starts, items + layout.batch_items - 1) + 1
    ordinals = [ordinal for ordinal in np.unique(ranges(*ends)).tolist() if order.items(ordinal)]

    numbers, usual = _batch_costs(order, ordinals, layout)
    balanced = usual.copy()
    for ordinal in ordinals:
        whole = numbers.searchsorted(movable := whole_batches(order, ordinal))
        balanced[whole] = usual[whole][balanced_order(order, movable, usual[whole], run)]
    dense, at = dense_cost(layout, model_width, causal), numbers.searchsorted(batch_at)
    return IdleShares(idle_share(dense + usual[at], ranks), idle_share(dense + balanced[at], ranks), run)


def _batch_costs(order: Order, ordinals: list[int], layout: PackedLayout) -> tuple[Ints, Array]:
    """The batches that some buffers yield, in rising order, and what attention costs in each.

    Only a few of the buffers are arranged. Each of the others borrows the rows' costs from one of those.
    """
    count, recipe = min(len(ordinals), _BUFFERS_ARRANGED), order.stage.recipe
    found: dict[int, tuple[Ints, Array]] = {}
    for ordinal in (ordinals[len(ordinals) * number // count] for number in range(count)):
        selection = order.select(ordinal)
        segments = recipe.sources.segments_in(selection.distinct)
        placed = arrange_buffer(order, ordinal, selection, segments)
        rows = placed.batch * layout.batch_size + placed.row
        costs = np.bincount(rows - rows[0], attention_costs(recipe, placed, segments))
        found[ordinal] = np.arange(rows[0], rows[-1] + 1), costs
    # Concat's first and last row can lie partly in another buffer.
    lent = [costs[1:-1] if len(costs) > 2 else costs for _, costs in found.values()]
    row_items = layout.batch_items // layout.batch_size
    for number, ordinal in enumerate(sorted(set(ordinals) - set(found))):
        items = order.items(ordinal)
        rows = np.arange(-(-items.start // row_items), -(-items.stop // row_items))
        # Each borrower starts at another row, or two that share a step would cost the same all through.
        found[ordinal] = rows, np.resize(np.roll(lent[number % count], 1 + number // count), len(rows))
    rows, costs = map(np.concatenate, zip(*found.values(), strict=True))
    numbers, batch = np.unique(rows // layout.batch_size, return_inverse=True)
    return numbers, np.bincount(batch, costs)
