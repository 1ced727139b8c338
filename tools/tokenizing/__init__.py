"""From a tokenizer's name to ids that equal Hugging Face's, as fast as that can be checked."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .guard import EngineMismatchError
    from .resolve import ResolvedTokenizer, resolve_tokenizer

__all__ = ["EngineMismatchError", "ResolvedTokenizer", "resolve_tokenizer"]


def __getattr__(name: str) -> Any:
    """Each name is imported on first use, so that `tokenfeed build --help` loads no tokenizer library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = ".guard" if name == "EngineMismatchError" else ".resolve"
    return getattr(importlib.import_module(module, __name__), name)
