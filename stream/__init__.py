"""Streaming a corpus as ready batches."""

from . import adapters  # noqa: F401
from .core.batch import Batch
from .inference.answers import best_answers
from .inference.results import in_input_order
from .layouts import Bucket, Concat, Pack, Pad
from .loading.dataset import TokenStream
from .loading.loader import Loader
from .loading.schedules import batch_size_ramp, length_curriculum
from .objectives import (
    CausalLM,
    Classification,
    ExtractiveQA,
    MaskedLM,
    Preference,
    Seq2Seq,
    SpanCorruption,
    TokenClassification,
)
from .planning.mixtures.mix import Mix

__all__ = [
    "Batch",
    "Bucket",
    "CausalLM",
    "Classification",
    "Concat",
    "ExtractiveQA",
    "Loader",
    "MaskedLM",
    "Mix",
    "Pack",
    "Pad",
    "Preference",
    "Seq2Seq",
    "SpanCorruption",
    "TokenClassification",
    "TokenStream",
    "batch_size_ramp",
    "best_answers",
    "in_input_order",
    "length_curriculum",
]
