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

#: A view's or fork's buffer with more blocks than this is decoded a few blocks at a time, to keep only what
#: is chosen.
_MOST_BLOCKS_HELD = 160


def read_buffer(order: Order, turn: int) -> Buffer:
    """Read a buffer that yields something."""
    selection = order.select(turn)
    payloads = None if _is_sparse(order, selection) else decompress(_fetch(order, selection))
    return _decode(order, turn, selection, payloads)


def read_ahead(order: Order, turn: int, pool: Executor) -> Callable[[], Buffer]:
    """Start `read_buffer` on the pool, and return a function that finishes it. Only that function raises."""
    if order.stage.recipe.sources.remote or _is_sparse(order, selection := order.select(turn)):
        return pool.submit(read_buffer, order, turn).result
    # A local read is quick, and Python on a second thread would only fight this one for the GIL.
    try:
        payloads = decompress_ahead(_fetch(order, selection), pool)
    except DataError:
        return functools.partial(read_buffer, order, turn)
    return lambda: _decode(order, turn, selection, payloads())


def _is_sparse(order: Order, selection: Selection) -> bool:
    return order.stage.recipe.filters and len(selection.distinct) > _MOST_BLOCKS_HELD


def _fetch(order: Order, selection: Selection) -> list[Member]:
    return order.stage.recipe.sources.fetch(selection.distinct)


def _decode(order: Order, turn: int, selection: Selection, payloads: Sequence[Payload] | None) -> Buffer:
    return Buffer(order, turn, selection, Decoded(order.stage.recipe, selection, payloads))
