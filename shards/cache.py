"""The user's cache folder, for what can be made again: plans and resolved tokenizers."""

import contextlib
import os
import warnings

import platformdirs

from .arrays import Array, load_arrays
from .errors import DataError
from .store import LocalStore, Store


def user_cache() -> LocalStore:
    """The folder that TOKENFEED_CACHE names, or else the system's usual one, such as ~/.cache/tokenfeed."""
    return LocalStore(os.environ.get("TOKENFEED_CACHE") or platformdirs.user_cache_dir("tokenfeed"))


def find_arrays(store: Store, name: str, entry: str, key: str) -> dict[str, Array] | None:
    """A stored result, if the file exists and its array `entry` spells `key`. Damage gives a warning."""
    try:
        data = store.read(name)
    except DataError:
        return None
    with contextlib.suppress(ValueError, KeyError):
        arrays = load_arrays(data)
        if arrays.pop(entry).tobytes() == key.encode():
            return arrays
    warnings.warn(f"{store.path(name)} is damaged, so it is not used. Delete it.", stacklevel=2)
    return None
