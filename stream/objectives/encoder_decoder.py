"""What the objectives share whose labels are a sequence of their own, which a decoder generates."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...shards.arrays import Array, Ints, owner_of
from .base import Context, Finding

#: These families take the decoder's first input from the labels or from their decoder's own config.
_OWN_START = ("mbart", "plbart", "t5gemma", "t5gemma2")
_OTHER_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


def decoder_misfits(objective: str, head: str, config: Any, context: Context) -> Iterator[Finding]:
    """The findings for the objective of that name. The other arguments are those of `Objective.misfits`."""
    if not config.is_encoder_decoder:
        yield Finding(
            True,
            f"{objective} gives an encoder its inputs and a decoder its labels, and "
            f"{head or config.model_type} is no encoder-decoder. Use a model such as T5 or BART.",
        )
        return
    if head.endswith(_OTHER_HEADS):
        yield Finding(True, f"{head} generates no text. Load the model with AutoModelForSeq2SeqLM.")
    if config.model_type in _OWN_START:
        return
    # The model makes its decoder's inputs from the labels: the start token first, and its pad id for -100.
    pad_id, start = context.sources.tokenizer.pad_id, getattr(config, "decoder_start_token_id", None)
    size = getattr(getattr(config, "decoder", config), "vocab_size", None)
    if start is None or start < 0 or (size and start >= size):
        found = "is not set" if start is None else f"is {start:,}, which its embedding lacks"
        yield Finding(
            True,
            f"The model's decoder_start_token_id {found}, so the decoder has no first input. Set it in the "
            f"config. T5 starts with the pad id, which is {pad_id} here.",
        )
    if getattr(config, "pad_token_id", None) is None:
        yield Finding(
            True,
            "The model has no pad_token_id, which its decoder reads in place of an ignored label. Set "
            f"pad_token_id={pad_id} in the config.",
        )


def label_sources(pieces: Array, counts: Ints, shape: tuple[int, ...], first_documents: Ints) -> Ints:
    """`batch.source_ids`, for labels of this shape in which each piece has `counts` of its row's first."""
    sources = np.full(shape, -1, np.int64)
    filled = np.arange(shape[1]) < np.bincount(pieces["row"], counts, shape[0])[:, None]
    sources[filled] = owner_of(first_documents, pieces["document"]).repeat(counts)
    return sources
