"""Hugging Face's `Trainer` on a `TokenStream`."""

from .mixin import TokenStreamMixin as TokenStreamMixin
from .mixin import TokenStreamTrainer as TokenStreamTrainer
