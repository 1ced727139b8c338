"""Fetching and decompressing a buffer's blocks, at once or ahead of need."""

import functools
from collections.abc import Callable
from concurrent.futures import Executor

from ...shards import DataError
from ...shards.format.reader import decompress, decompress_ahead
from ..planning.plan import Selection
from ..planning.stage import Order
from .buffer import Buffer
from .decoded import Decoded

#: A view's or fork's buffer with more blocks is decoded a few at a time, and only the wanted tokens are kept.
_MOST_BLOCKS_HELD = 160


def read_buffer(order: Order, ordinal: int) -> Buffer:
    """Read a buffer that yields something."""
    recipe, selection = order.stage.recipe, order.select(ordinal)
    payloads = None if _is_sparse(order, selection) else decompress(recipe.sources.fetch(selection.distinct))
    return Buffer(order, ordinal, selection, Decoded(recipe, selection, payloads))


def read_ahead(order: Order, ordinal: int, pool: Executor) -> Callable[[], Buffer]:
    """Start `read_buffer` on the pool, and return a function that finishes it. Only that function raises."""
    recipe = order.stage.recipe
    if recipe.sources.remote or _is_sparse(order, selection := order.select(ordinal)):
        return pool.submit(read_buffer, order, ordinal).result
    # A local read is quick, and Python on a second thread would only fight this one for the GIL.
    try:
        payloads = decompress_ahead(recipe.sources.fetch(selection.distinct), pool)
    except DataError:
        return functools.partial(read_buffer, order, ordinal)
    return lambda: Buffer(order, ordinal, selection, Decoded(recipe, selection, payloads()))


def _is_sparse(order: Order, selection: Selection) -> bool:
    return order.stage.recipe.filters and len(selection.distinct) > _MOST_BLOCKS_HELD
