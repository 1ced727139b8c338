"""Stored plans: with the corpus, where a user has saved one, or in the user's cache folder."""

import contextlib
import warnings
from collections.abc import Callable

import numpy as np

from ...shards import DataError
from ...shards.arrays import dump_arrays, load_arrays
from ...shards.cache import user_cache
from ...shards.store import Store
from .plan import Plan

#: A smaller plan is made about as quickly as it is loaded.
_WORTH_CACHING = 64


def find_plan(key: str, corpus: Store, make: Callable[[], Plan]) -> Plan:
    """The plan named `key`. A cache that is missing, damaged or read-only costs time and nothing else."""
    plan = stored_plan(key, corpus)
    if plan is None:
        plan = make()
        if len(plan.counts) >= _WORTH_CACHING:
            with contextlib.suppress(DataError):
                save_plan(user_cache(), key, plan)
    return plan


def stored_plan(key: str, corpus: Store) -> Plan | None:
    return _load(user_cache(), key) or _load(corpus, key)


def save_plan(store: Store, key: str, plan: Plan) -> str:
    """Returns the file's full name."""
    arrays = {"key": np.frombuffer(key.encode(), np.uint8), "counts": plan.counts, "totals": plan.totals}
    store.write(_name(key), dump_arrays(arrays | plan.arrays))
    return store.path(_name(key))


def _name(key: str) -> str:
    return f"plans/{key}.zst"


def _load(store: Store, key: str) -> Plan | None:
    try:
        data = store.read(_name(key))
    except DataError:
        return None
    with contextlib.suppress(ValueError, KeyError):
        arrays = load_arrays(data)
        if arrays.pop("key").tobytes() == key.encode():
            return Plan(arrays.pop("counts"), arrays.pop("totals").astype(np.int64), arrays)
    warnings.warn(f"{store.path(_name(key))} is damaged, so it is not used. Delete it.", stacklevel=2)
    return None
