"""Stored results of planning: with the corpus, where a user has saved them, or in the user's cache folder.

A cache that is missing, damaged or read-only costs time and nothing else.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ...shards.arrays import Array
from ...shards.storage.cache import StoredArrays
from ...shards.storage.store import Store
from .plan import Plan

Arrays = dict[str, Array]
#: A plan of fewer buffers is made about as quickly as it is loaded.
_WORTH_CACHING = 64


class CachedArrays:
    """Arrays that are made only when they are first asked for, and only if they are not stored already.

    If `cached`, they are written to the cache folder and loaded for each use, so they take no memory in
    between. Otherwise, or if that folder cannot be written, they stay in memory.
    """

    def __init__(self, stored: StoredArrays, make: Callable[[], Arrays], cached: bool) -> None:
        self._stored, self._make, self.cached = stored, make, cached
        self._held: Arrays | None = None

    def arrays(self) -> Arrays:
        return self._held or self._stored.find() or self.keep(self._make())

    def keep(self, arrays: Arrays) -> Arrays:
        self._held = None if self.cached and self._stored.cache(arrays) else arrays
        return arrays

    def save(self) -> str:
        """Store them with the corpus, and return the file's full name."""
        return self._stored.save(self.arrays())


class StoredPlan(NamedTuple):
    """Where a plan is kept, and its totals for each buffer."""

    file: StoredArrays
    totals: CachedArrays

    def save(self, plan: Plan) -> list[str]:
        """Store the plan with the first corpus, and the buffers' totals unless they are quickly made."""
        name = self.file.save(_arrays_of(plan))
        return [name, self.totals.save()] if self.totals.cached else [name]


def find_plan(
    key: str, corpus: Store, make: Callable[[], tuple[Plan, Array]], always_cache: bool = False
) -> tuple[Plan, StoredPlan]:
    """Load the plan named `key`, or else make it.

    Only forks and `consumed` need the totals for each buffer, so they are not loaded until one of them asks.
    """
    stored, made = StoredArrays(corpus, key), None
    if arrays := stored.find():
        plan = Plan(arrays.pop("counts"), arrays.pop("totals").astype(np.int64), arrays)
    else:
        plan, made = make()
    cached = len(plan.counts) >= _WORTH_CACHING
    stored_totals = StoredArrays(corpus, f"{key}-totals", cache_folder="totals")
    totals = CachedArrays(stored_totals, partial(_plan_again, make), cached)
    if made is not None:
        totals.keep({"totals": made})
        if cached or always_cache:
            stored.cache(_arrays_of(plan))
    return plan, StoredPlan(stored, totals)


def _plan_again(make: Callable[[], tuple[Plan, Array]]) -> Arrays:
    """Make the totals for each buffer, where a plan was stored without them."""
    return {"totals": make()[1]}


def _arrays_of(plan: Plan) -> Arrays:
    return {"counts": plan.counts, "totals": plan.totals, **plan.arrays}
