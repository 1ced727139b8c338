"""A stage: one plan with its lanes. An epoch over corpora is one stage, and a mixture has one or more."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

import numpy as np

from ...shards import DataError
from ...shards.arrays import Ints, owner_of, starts_of
from ...shards.block import Payload
from ...shards.reader import Member, decompress, decompress_ahead
from ..core.randomness import Use, derive_key, permutation
from ..core.rows import PIECE
from ..reading.buffer import Buffer, Recipe
from ..reading.decoded import Decoded
from .lanes import Lanes, default_lanes
from .plan import PIECES, TOKENS, Buffers, Plan, Selection


class Stage:
    def __init__(
        self, recipe: Recipe, buffers: Buffers, plan: Plan, key: str, seed: int | None, lanes: int | None
    ) -> None:
        """`key` names the plan. `seed` is None where nothing is shuffled."""
        self.recipe, self.buffers, self.plan, self.key, self.seed = recipe, buffers, plan, key, seed
        self.units = int(plan.counts.sum(dtype=np.int64))
        full, rest = divmod(self.units, recipe.layout.batch_units)
        self.lanes = Lanes(lanes or (1 if seed is None else default_lanes(len(plan.counts))), full)
        #: The full batches and the short one.
        self.batches = full + bool(rest)

    @property
    def buffer_bytes(self) -> int:
        """The memory for the batches of an average buffer."""
        totals = self.plan.totals.sum(axis=0)
        size = {"token": np.dtype(self.recipe.sources.tokenizer.dtype).itemsize, "document": PIECE.itemsize}
        for column in self.recipe.columns:
            size[column.per] += np.dtype(column.dtype).itemsize
        total = int(totals[TOKENS]) * size["token"] + int(totals[PIECES]) * size["document"]
        return -(-total // len(self.plan.counts))

    @property
    def buffer_batches(self) -> float:
        """The batches in an average buffer."""
        return self.batches / len(self.plan.counts)


class Order:
    """A stage's buffers in the order of one epoch. A buffer's place is its number in that order."""

    def __init__(self, stage: Stage, epoch: int) -> None:
        self.stage, self.epoch = stage, epoch
        count = len(stage.plan.counts)
        self._buffers: Ints = (
            np.arange(count)
            if stage.seed is None
            else permutation(derive_key(stage.seed, Use.BUFFERS, epoch), count)
        )
        self._starts = starts_of(stage.plan.counts[self._buffers])

    def place_of(self, unit: int) -> int:
        return int(owner_of(self._starts, unit))

    def units(self, place: int) -> range:
        return range(self._starts[place], self._starts[place + 1])

    def read(self, place: int) -> Buffer:
        """Read a buffer that yields something."""
        selection, numbers, members = self._fetch(place)
        return self._decode(place, selection, numbers, decompress(members))

    def read_ahead(self, place: int, pool: Executor) -> Callable[[], Buffer]:
        """Start `read` on the pool, and return a function that finishes it. Only that function raises."""
        if self.stage.recipe.sources.remote:
            return pool.submit(self.read, place).result
        # A local read is quick, and Python on a second thread would only fight this one for the GIL.
        try:
            selection, numbers, members = self._fetch(place)
        except DataError:
            return functools.partial(self.read, place)
        payloads = decompress_ahead(members, pool)
        return lambda: self._decode(place, selection, numbers, payloads())

    def _fetch(self, place: int) -> tuple[Selection, Ints, list[Member]]:
        selection = self.stage.buffers.select(int(self._buffers[place]))
        numbers = np.unique(selection.blocks)
        return selection, numbers, self.stage.recipe.sources.fetch(numbers)

    def _decode(self, place: int, selection: Selection, numbers: Ints, payloads: Sequence[Payload]) -> Buffer:
        seed, recipe, buffer = self.stage.seed, self.stage.recipe, int(self._buffers[place])
        key = None if seed is None else derive_key(seed, Use.PIECES, self.epoch, buffer)
        decoded = Decoded(recipe.sources, numbers, payloads, recipe.columns)
        return Buffer(recipe, selection, decoded, key, self.units(place), self.epoch)
