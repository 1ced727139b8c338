"""Fetching and decompressing a buffer's blocks, at once or ahead of need."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

from ...shards import DataError
from ...shards.block import Payload
from ...shards.reader import Member, decompress, decompress_ahead
from ..planning.plan import Selection
from ..planning.stage import Order
from .buffer import Buffer
from .decoded import Decoded


def read_buffer(order: Order, turn: int) -> Buffer:
    """Read a buffer that yields something."""
    selection, members = _fetch(order, turn)
    return _decode(order, turn, selection, decompress(members))


def read_ahead(order: Order, turn: int, pool: Executor) -> Callable[[], Buffer]:
    """Start `read_buffer` on the pool, and return a function that finishes it. Only that function raises."""
    if order.stage.recipe.sources.remote:
        return pool.submit(read_buffer, order, turn).result
    # A local read is quick, and Python on a second thread would only fight this one for the GIL.
    try:
        selection, members = _fetch(order, turn)
    except DataError:
        return functools.partial(read_buffer, order, turn)
    payloads = decompress_ahead(members, pool)
    return lambda: _decode(order, turn, selection, payloads())


def _fetch(order: Order, turn: int) -> tuple[Selection, list[Member]]:
    selection = order.select(turn)
    return selection, order.stage.recipe.sources.fetch(selection.distinct)


def _decode(order: Order, turn: int, selection: Selection, payloads: Sequence[Payload]) -> Buffer:
    recipe = order.stage.recipe
    return Buffer(
        order, turn, selection, Decoded(recipe.sources, selection.distinct, payloads, recipe.columns)
    )
