"""Stored results of planning: with the corpus, where a user has saved them, or in the user's cache folder.

A cache that is missing, damaged or read-only costs time and nothing else.
"""

import contextlib
from collections.abc import Callable
from functools import partial

import numpy as np

from ...shards import DataError
from ...shards.arrays import Array, dump_arrays
from ...shards.storage.cache import find_arrays, user_cache
from ...shards.storage.store import Store
from .plan import Plan

Arrays = dict[str, Array]
#: A plan of fewer buffers is made about as quickly as it is loaded.
_WORTH_CACHING = 64


class CachedArrays:
    """Arrays that are made once. They are then in the cache folder if `cached`, and else in memory."""

    def __init__(self, key: str, corpus: Store, make: Callable[[], Arrays], cached: bool) -> None:
        self._key, self._corpus, self._make, self.cached = key, corpus, make, cached
        self._held: Arrays | None = None

    def arrays(self) -> Arrays:
        return self._held or _find(self._key, self._corpus) or self.keep(self._make())

    def keep(self, arrays: Arrays) -> Arrays:
        self._held = None if self.cached and _cache(self._key, arrays) else arrays
        return arrays

    def save(self) -> str:
        """Store them with the corpus, and return the file's full name."""
        return _save(self._corpus, self._key, self.arrays())


def find_plan(
    key: str, corpus: Store, make: Callable[[], tuple[Plan, Array]], always_cache: bool = False
) -> tuple[Plan, CachedArrays]:
    """The plan named `key`, stored or else from `make`, and its totals for each buffer.

    Only forks and `consumed` need those totals, so they are not loaded here.
    """
    plan, made = _stored_plan(key, corpus), None
    if plan is None:
        plan, made = make()
    cached = len(plan.counts) >= _WORTH_CACHING
    totals = CachedArrays(f"{key}-totals", corpus, partial(_plan_again, make), cached)
    if made is not None:
        totals.keep({"totals": made})
        if cached or always_cache:
            _cache(key, _arrays_of(plan))
    return plan, totals


def _plan_again(make: Callable[[], tuple[Plan, Array]]) -> Arrays:
    """For a plan that was stored without its buffers' totals."""
    return {"totals": make()[1]}


def _stored_plan(key: str, corpus: Store) -> Plan | None:
    arrays = _find(key, corpus)
    return Plan(arrays.pop("counts"), arrays.pop("totals").astype(np.int64), arrays) if arrays else None


def save_plan(store: Store, key: str, plan: Plan) -> str:
    """Returns the file's full name."""
    return _save(store, key, _arrays_of(plan))


def _arrays_of(plan: Plan) -> Arrays:
    return {"counts": plan.counts, "totals": plan.totals, **plan.arrays}


def _name(key: str, store: Store) -> str:
    """In the cache folder, the totals of buffers lie apart from the plans."""
    apart = key.endswith("-totals") and store.url == user_cache().url
    return f"{'totals' if apart else 'plans'}/{key}.zst"


def _cache(key: str, arrays: Arrays) -> bool:
    with contextlib.suppress(DataError):
        return bool(_save(user_cache(), key, arrays))
    return False


def _save(store: Store, key: str, arrays: Arrays) -> str:
    store.write(_name(key, store), dump_arrays({"key": np.frombuffer(key.encode(), np.uint8)} | arrays))
    return store.path(_name(key, store))


def _find(key: str, corpus: Store) -> Arrays | None:
    found = (find_arrays(store, _name(key, store), "key", key) for store in (user_cache(), corpus))
    return next(filter(None, found), None)
