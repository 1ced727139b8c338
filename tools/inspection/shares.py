"""Each source's share of the tokens as the epoch goes on, counted in real buffers."""

from typing import NamedTuple

import numpy as np

from ...shards.arrays import Array, Ints, owner_of
from ...stream.planning.sequence import GlobalSequence
from ...stream.planning.stage import Order
from ...stream.reading.fetching import read_buffer

_WINDOWS = 32
_BUFFERS_A_WINDOW = 3


class Shares(NamedTuple):
    #: (windows + 1,) positions. No window spans two stages.
    bounds: Ints
    #: (windows, sources) the tokens that were counted.
    tokens: Array
    #: Whether those were all the tokens.
    exact: bool


def count_shares(sequence: GlobalSequence) -> Shares:
    bounds, tokens, exact = [np.zeros(1, np.int64)], [], True
    for stage, first, stop in zip(sequence.stages, sequence.starts, sequence.starts[1:], strict=False):
        if batches := stop - first:
            windows = min(batches, -(-_WINDOWS * batches // len(sequence)))
            own = np.arange(windows + 1) * batches // windows
            order = Order(stage, 0)
            turns = _choose_turns(order, own)
            bounds.append(first + own[1:])
            tokens.append(sum(_count(order, turn, own) for turn in turns))
            exact &= len(turns) == np.count_nonzero(stage.plan.counts)
    return Shares(np.concatenate(bounds), np.concatenate(tokens), exact)


def _choose_turns(order: Order, bounds: Ints) -> list[int]:
    """All buffers if they are few, or else those that some positions of each window begin in."""
    stage, count = order.stage, len(order.stage.plan.counts)
    if count <= _WINDOWS * _BUFFERS_A_WINDOW:
        return [turn for turn in range(count) if order.items(turn)]
    lanes, turns = stage.lanes, set()
    for window in range(len(bounds) - 1):
        first, stop = bounds[window : window + 2].tolist()
        # Neighbouring positions lie in different lanes.
        for position in range(first, stop)[(stop - first) // 2 :][:_BUFFERS_A_WINDOW]:
            batch = lanes.tracks(range(position, position + 1))[0].batches[0]
            turns.add(order.turn_of(batch * stage.recipe.layout.batch_items))
    return sorted(turns)


def _count(order: Order, turn: int, bounds: Ints) -> Array:
    sources, buffer = order.stage.recipe.sources, read_buffer(order, turn)
    source = owner_of(sources.first_documents, buffer.decoded.segments.document[buffer.placed.segment])
    # One more window takes the short batch, where `drop_last` leaves it out.
    tokens = np.zeros((len(bounds), len(sources.corpora)), np.int64)
    np.add.at(
        tokens,
        (owner_of(bounds, order.stage.lanes.positions_of(buffer.placed.batch)), source),
        buffer.placed.size,
    )
    return tokens[:-1]
