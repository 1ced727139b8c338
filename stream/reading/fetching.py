"""Fetching and decompressing a buffer's blocks, at once or ahead of need."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

import numpy as np

from ...shards import DataError
from ...shards.arrays import Ints
from ...shards.block import Payload
from ...shards.reader import Member, decompress, decompress_ahead
from ..planning.plan import Selection
from ..planning.stage import Order
from .buffer import Buffer
from .decoded import Decoded


def read_buffer(order: Order, place: int) -> Buffer:
    """Read a buffer that yields something."""
    selection, numbers, members = _fetch(order, place)
    return _decode(order, place, selection, numbers, decompress(members))


def read_ahead(order: Order, place: int, pool: Executor) -> Callable[[], Buffer]:
    """Start `read_buffer` on the pool, and return a function that finishes it. Only that function raises."""
    if order.stage.recipe.sources.remote:
        return pool.submit(read_buffer, order, place).result
    # A local read is quick, and Python on a second thread would only fight this one for the GIL.
    try:
        selection, numbers, members = _fetch(order, place)
    except DataError:
        return functools.partial(read_buffer, order, place)
    payloads = decompress_ahead(members, pool)
    return lambda: _decode(order, place, selection, numbers, payloads())


def _fetch(order: Order, place: int) -> tuple[Selection, Ints, list[Member]]:
    selection = order.select(place)
    numbers = np.unique(selection.blocks)
    return selection, numbers, order.stage.recipe.sources.fetch(numbers)


def _decode(
    order: Order, place: int, selection: Selection, numbers: Ints, payloads: Sequence[Payload]
) -> Buffer:
    recipe = order.stage.recipe
    decoded = Decoded(recipe.sources, numbers, payloads, recipe.columns)
    return Buffer(recipe, selection, decoded, order.key(place), order.units(place), order.epoch)
