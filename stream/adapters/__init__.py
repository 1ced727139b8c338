"""Streams in training frameworks: Hugging Face's `Trainer`, accelerate and Lightning."""

import importlib
from typing import TYPE_CHECKING, Any

# Importing these two defines their adapters, so that a loader can tell when their frameworks call it.
# Neither imports its framework.
from . import lightning  # noqa: F401
from .accelerate import prepare

if TYPE_CHECKING:
    from .data_module import TokenStreamDataModule
    from .trainer import TokenStreamMixin, TokenStreamTrainer

__all__ = ["TokenStreamDataModule", "TokenStreamMixin", "TokenStreamTrainer", "prepare"]


def __getattr__(name: str) -> Any:
    # Importing tokenfeed.stream imports this package, and must not load transformers or Lightning.
    if name in __all__:
        module = ".data_module" if name == "TokenStreamDataModule" else ".trainer"
        return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
