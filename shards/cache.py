"""The user's cache folder, for what can be made again: plans and resolved tokenizers."""

import os

import platformdirs

from .store import LocalStore


def user_cache() -> LocalStore:
    """The folder that TOKENFEED_CACHE names, or else the system's usual one, such as ~/.cache/tokenfeed."""
    return LocalStore(os.environ.get("TOKENFEED_CACHE") or platformdirs.user_cache_dir("tokenfeed"))
