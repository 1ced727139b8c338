"""The corpus format: reading, writing and checking it. This package knows nothing of epochs or torch."""

from .corpus import Corpus
from .errors import DataError, TokenfeedError, UsageError
from .format.block import decode_block

__all__ = ["Corpus", "DataError", "TokenfeedError", "UsageError", "decode_block"]
