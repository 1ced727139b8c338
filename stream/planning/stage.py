"""`Stage`: consecutive positions that have one plan, and `Order`: a stage's buffers in one epoch.

An epoch over corpora is one stage. A mixture has a stage for each `Mix`, and a fork begins a new one.
"""

import copy
from typing import NamedTuple

import numpy as np

from ...shards.arrays import Array, Ints, owner_of, starts_of
from ...shards.lazy import cached_property
from ..core.randomness import Use, derive_key, permutation
from ..core.rows import PIECE
from .keys import order_key
from .lanes import Lanes, assign_in_order, default_lanes
from .plan import PIECES, TOKENS, Buffers, Plan, Selection
from .plan_cache import StoredPlan
from .recipe import Recipe


class Ordering(NamedTuple):
    """The settings that put a stage's buffers in order, and its batches in lanes."""

    #: None where nothing is shuffled.
    seed: int | None
    #: None for the default.
    lanes: int | None
    #: Whether the buffers are not shuffled, so that a source's passes follow each other, or a ramp rises.
    in_order: bool = False
    #: Whether a source ends a pass and begins the next. Plan version 1 shuffles the buffers all the same.
    repeats: bool = False


class Stage:
    """A plan with all that reading it takes: the recipe, the blocks of each buffer, and the lanes."""

    def __init__(
        self, recipe: Recipe, buffers: Buffers, plan: Plan, key: str, stored: StoredPlan, ordering: Ordering
    ) -> None:
        """`key` stands for the plan in states and in the keys of forks."""
        seed, lanes, in_order, self.repeats = ordering
        self.recipe, self.buffers, self.plan, self.key, self.seed = recipe, buffers, plan, key, seed
        self._stored = stored
        self.items = int(plan.counts.sum(dtype=np.int64))
        full, rest = divmod(self.items, recipe.layout.batch_items)
        lanes = lanes or (1 if seed is None else default_lanes(len(plan.counts)))
        #: The order of the buffers, where it is the same in every epoch.
        self.fixed_order = np.arange(len(plan.counts)) if in_order or seed is None else None
        assigned: tuple[list[int], ...] = ()
        if in_order and 1 < lanes <= full:
            self.fixed_order, assigned = assign_in_order(plan.counts, lanes, recipe.layout.batch_items)
        self.lanes = Lanes(lanes, full, assigned)
        #: The number of batches, including a short one at the end.
        self.batches = full + bool(rest)
        self._in_order = in_order
        #: How many positions lie between the start of the epoch, or the latest fork, and this stage. The runs
        #: of `balance` count from there, not from the stage's start.
        self.first = 0

    def starting_at(self, first: int) -> "Stage":
        """A copy of this stage that comes after `first` positions of other stages."""
        stage = self if first == self.first else copy.copy(self)
        stage.first = first
        return stage

    @property
    def order_key(self) -> str:
        """A text of all that decides which pieces each position has, apart from the epoch."""
        first = self.first if self.recipe.layout.run else None
        return order_key(self.key, self.seed, self.lanes.number, self._in_order, first)

    def positions_of(self, batches: Ints) -> Ints:
        """The positions in the stage of these batches, which are numbered in buffer order."""
        return self.lanes.positions_of(batches, self._beginnings)

    @cached_property
    def _beginnings(self) -> Ints:
        return self.lanes.beginnings()

    def buffer_totals(self) -> Array:
        """(buffers, sources, 4) the plan's totals, for each buffer."""
        return self._stored.totals.arrays()["totals"]

    def save(self) -> list[str]:
        return self._stored.save(self.plan)

    def under(self, recipe: Recipe) -> "Stage":
        """A copy of this stage with another recipe, which must cut the same pieces."""
        stage = copy.copy(self)
        stage.recipe = recipe
        return stage

    def reads_a_block(self, readers: int) -> float:
        """How many times so many readers in all read each block, on average."""
        lanes = self.lanes
        # A batch that straddles two buffers reads both.
        batches_touching = self.buffer_batches + (self.recipe.layout.batch_items > 1)
        shared = 1 + (lanes.number - 1) / len(self.plan.counts)
        return min(lanes.followers(readers) * shared, max(batches_touching, 1))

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
    """A stage's buffers in the order of one epoch.

    A buffer's ordinal is its place in that order. Its number in the plan is the same in every epoch.
    """

    def __init__(self, stage: Stage, epoch: int) -> None:
        self.stage, self.epoch = stage, epoch
        count, key = len(stage.plan.counts), derive_key(stage.seed or 0, Use.BUFFERS, epoch)
        #: The buffer at each ordinal, and the items before it.
        self.buffers: Ints = permutation(key, count) if stage.fixed_order is None else stage.fixed_order
        self.starts = starts_of(stage.plan.counts[self.buffers])

    def ordinal_of(self, item: int) -> int:
        """The ordinal of the buffer that yields an item."""
        return int(owner_of(self.starts, item))

    def ordinals_of(self, buffers: Ints) -> Ints:
        return np.flatnonzero(np.isin(self.buffers, buffers))

    def items(self, ordinal: int) -> range:
        """The items that a buffer yields, numbered from the stage's start."""
        return range(self.starts[ordinal], self.starts[ordinal + 1])

    def select(self, ordinal: int) -> Selection:
        return self.stage.buffers.select(int(self.buffers[ordinal]))

    def key(self, ordinal: int) -> int | None:
        """The random key that shuffles the pieces of a buffer, or None where nothing is shuffled."""
        seed = self.stage.seed
        return None if seed is None else derive_key(seed, Use.PIECES, self.epoch, int(self.buffers[ordinal]))
