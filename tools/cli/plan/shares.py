"""Each source's share of the tokens as the epoch goes on, for the plot of `plan --html`.

The epoch is divided into windows of positions. Their tokens are counted by reading a few buffers of each.
"""

from typing import NamedTuple

import numpy as np

from ....shards.arrays import Array, Ints, owner_of
from ....stream.planning.plan import TOKENS
from ....stream.planning.sequence import GlobalSequence
from ....stream.planning.stage import Order
from ....stream.planning.step_log import Numbering
from ....stream.reading.buffer import read_buffer
from .forks import epoch_stretches

_WINDOWS = 32
_BUFFERS_A_WINDOW = 3


class Shares(NamedTuple):
    #: (windows + 1,) positions. No window spans two stages.
    bounds: Array
    #: (windows, sources) the tokens that were counted.
    tokens: Array
    #: Whether those were all the tokens.
    exact: bool


def count_shares(sequence: GlobalSequence, epoch: int = 0) -> Shares:
    bounds, tokens, exact = [np.zeros(1, np.int64)], [], True
    sources = len(sequence.recipe.sources.corpora)
    for stage, first, positions in sequence.by_stage(range(len(sequence))):
        windows = min(len(positions), -(-_WINDOWS * len(positions) // len(sequence)))
        edges = positions.start + np.arange(windows + 1) * len(positions) // windows
        order = Order(stage, epoch)
        ordinals = _choose_buffers(order, edges)
        bounds.append(first + edges[1:])
        tokens.append(sum(_count(order, ordinal, edges, sources) for ordinal in ordinals))
        exact &= len(ordinals) == np.count_nonzero(stage.plan.counts)
    return Shares(np.concatenate(bounds), np.concatenate(tokens), exact)


def count_run_shares(numbering: Numbering) -> Shares:
    """The shares up to the end of the last fork's epoch. Here the bounds are steps, not positions."""
    timeline, bounds, tokens, exact = numbering.timeline, [np.zeros(1)], [], True
    changing = {period.start.epoch for period in timeline.since()}
    for epochs in epoch_stretches(timeline):
        sequence = timeline.sequence(epochs.start)
        if epochs.start in changing:
            shares = count_shares(sequence, epochs.start)
        else:
            # The epochs between two forks make one window. The plan has their tokens, so nothing is read.
            totals = sequence.stages[0].plan.totals[None, :, TOKENS] * len(epochs)
            shares = Shares(np.array([0, len(sequence)]), totals, True)
        bounds.append(np.array([numbering.update_at(epochs[-1], at) for at in shares.bounds[1:].tolist()]))
        # Sources that a later fork adds have no tokens yet.
        tokens.append(
            np.pad(shares.tokens, [(0, 0), (0, len(timeline.last.corpora) - shares.tokens.shape[1])])
        )
        exact &= shares.exact
    return Shares(np.concatenate(bounds), np.concatenate(tokens), exact)


def _choose_buffers(order: Order, bounds: Ints) -> list[int]:
    """The buffers to read: all if they are few, or else those at the middle of each window."""
    stage, count = order.stage, len(order.stage.plan.counts)
    if count <= _WINDOWS * _BUFFERS_A_WINDOW:
        return [ordinal for ordinal in range(count) if order.items(ordinal)]
    lanes, ordinals = stage.lanes, set()
    for window in range(len(bounds) - 1):
        first, stop = bounds[window : window + 2].tolist()
        # Neighbouring positions lie in different lanes, and so in different buffers.
        for position in range(first, stop)[(stop - first) // 2 :][:_BUFFERS_A_WINDOW]:
            batch = lanes.tracks(range(position, position + 1))[0].batches[0]
            ordinals.add(order.ordinal_of(batch * stage.recipe.layout.batch_items))
    return sorted(ordinals)


def _count(order: Order, ordinal: int, bounds: Ints, source_count: int) -> Array:
    sources, buffer = order.stage.recipe.sources, read_buffer(order, ordinal)
    source = owner_of(sources.first_documents, buffer.decoded.segments.document[buffer.placed.segment])
    # One more window takes the batches outside the bounds, which a fork or `drop_last` leaves out.
    tokens = np.zeros((len(bounds), source_count), np.int64)
    positions = order.stage.lanes.positions_of(buffer.placed.batch)
    np.add.at(tokens, (owner_of(bounds, positions), source), buffer.placed.size)
    return tokens[:-1]
