"""`Seq2Seq`: an encoder reads the input, and a decoder learns the target."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Ints
from ...shards.format.columns import FIRST_START, FIRST_STOP
from ...shards.format.manifest import Column
from ..core.batch import Batch, facts_of
from ..core.cutting import Cutting
from ..core.facts import Targets
from ..core.rows import Rows
from ..layouts import Layout, Pad
from ..layouts.base import PaddedLayout
from .base import IGNORE, Collate, Context, Finding, Objective
from .frame import Frame

#: These families look positions up in a table, and crash past its end. Others compute them.
_FIXED_POSITIONS = frozenset(
    {"bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "encoder-decoder", "led", "marian"}
    | {"mbart", "mvp", "pegasus", "plbart"}
)
#: These families take the decoder's first input from the labels or from their decoder's own config.
_NEED_NO_START_ID = ("mbart", "plbart", "t5gemma", "t5gemma2")
_OTHER_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


@dataclass(frozen=True, kw_only=True)
class Seq2Seq(Objective):
    """For a corpus built with `--kind seq2seq`, and its default. Each row is an input, with its target.

    The target is in `labels`, and the layout's `max_len` limits the input. A side that is too long is
    refused. `overflow="truncate"` cuts it short but for its special tokens. "drop" leaves the record out.

    Args:
        max_target_len: The most tokens in a target (default: the layout's `max_len`).
        first_position: Of no use here, since these models number a row themselves. A number is refused.
        flash_keys: Of no use here, since rows are never packed. True is refused.
        flash_pad_to: Likewise.

    Raises:
        UsageError: An argument has a wrong value.

    Examples:
        >>> from tokenfeed.stream import Pad, Seq2Seq, TokenStream
        >>> from tokenfeed.tools import build
        >>> record = {"text": "translate English to German: Thank you.", "target": "Danke."}
        >>> corpus = build([record], "thanks/", tokenizer="google-t5/t5-small", kind="seq2seq")
        >>> stream = TokenStream(corpus, Pad(64, batch_size=1), objective=Seq2Seq(max_target_len=4))
        >>> batch = stream.batch_at(0)
        >>> batch["input_ids"].shape, batch["labels"].tolist()
        (torch.Size([1, 16]), [[17440, 5, 1, -100]])
    """

    wraps: ClassVar[bool] = True
    decodes: ClassVar[bool] = True
    default_for: ClassVar[str | None] = "seq2seq"
    max_target_len: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("max_target_len", optional=True)
        if self.first_position is not None:
            raise UsageError(
                f"An encoder-decoder numbers its own rows. Leave out {option('first_position')}."
            )

    def cutting(self, layout: Layout) -> Cutting:
        return self.whole_records(layout, "target", self.max_target_len or layout.width)

    def columns(self, context: Context) -> tuple[Column, ...]:
        return FIRST_START, FIRST_STOP

    def lacks_labels(self, context: Context) -> str | None:
        if _has_targets(context):
            return None
        urls = " or ".join(context.sources.corpora[source].url for source in context.used)
        return (
            f"No record of {urls} has a target, so there is nothing to learn. Build it again with "
            f"{option('target')} naming the targets' field."
        )

    def check_model(self, head: str, config: Any, context: Context) -> Iterator[Finding]:
        yield from check_decoder("Seq2Seq", head, config, context)
        if not config.is_encoder_decoder:
            return
        cutting, is_fixed = self.cutting(context.layout), config.model_type in _FIXED_POSITIONS
        if is_fixed and cutting.width > (room := _positions(config, "encoder") or cutting.width):
            finding = f"Inputs have up to {cutting.width:,} tokens, and the encoder has {room:,} positions"
            yield Finding(True, f"{finding}. Set {option('max_len', room)} or less.")
        if cutting.second > (room := _positions(config, "decoder") or cutting.second):
            finding = f"Targets have up to {cutting.second:,} tokens, and the decoder has {room:,} positions"
            yield Finding(is_fixed, f"{finding}. Give Seq2Seq {option('max_target_len', room)} or less.")

    def collator(self, context: Context) -> Collate:
        context.require_kind("seq2seq", "inputs with targets")
        layout, cutting = context.layout, self.cutting(context.layout)
        assert isinstance(layout, PaddedLayout)
        if layout.pads_left:
            finding = "An encoder numbers a row from its first cell, so Seq2Seq pads on the right"
            raise UsageError(f"{finding}. Leave out {option('padding_side')}.")
        rows = layout.full_records(cutting.second)
        inputs = Pad(layout.max_len, batch_size=rows, pad_to_multiple_of=layout.pad_to_multiple_of)
        frame = Frame(context._replace(layout=inputs))
        return partial(
            _collate, frame, partial(layout.padded, limit=cutting.second) if _has_targets(context) else None
        )


def _positions(config: Any, half: str) -> int | None:
    half_config = getattr(config, half, config)
    names = f"max_{half}_position_embeddings", "max_position_embeddings"
    return next(filter(None, (getattr(half_config, name, None) for name in names)), None)


def _has_targets(context: Context) -> bool:
    """Whether any record has a target. Where most do, this reads one index."""
    sources = context.sources
    shards = (shard for source in context.used for shard in sources.used_shards(source).tolist())
    found = (next(sources.segments_of([shard])) for shard in shards)
    return any((segments.length > segments.prefix).any() for segments in found)


def _collate(frame: Frame, padded: Callable[[Ints], Ints] | None, rows: Rows) -> Batch:
    inputs, targets = rows.sides()
    batch, ids, _ = frame.lay_out(inputs)
    facts = facts_of(batch)
    facts.inputs = inputs
    if padded:
        sizes = np.zeros(len(ids), np.int64)
        sizes[: len(targets.pieces)] = targets.pieces["size"]
        labels = np.full((len(ids), padded(sizes.max(keepdims=True))[0]), IGNORE)
        is_label = np.arange(labels.shape[1]) < sizes[:, None]
        labels[is_label] = targets.ids
        batch["labels"], batch.num_labels = torch.from_numpy(labels), len(targets.ids)
        facts.targets = Targets(targets.pieces["size"], labels.shape[1])
    return batch


def check_decoder(objective: str, head: str, config: Any, context: Context) -> Iterator[Finding]:
    """`Objective.check_model` for any objective whose labels a decoder generates. `objective` names it."""
    if not config.is_encoder_decoder:
        yield Finding(
            True,
            f"{objective} gives an encoder its inputs and a decoder its labels, and "
            f"{head or config.model_type} is no encoder-decoder. Use a model such as T5 or BART.",
        )
        return
    if head.endswith(_OTHER_HEADS):
        yield Finding(True, f"{head} generates no text. Load the model with AutoModelForSeq2SeqLM.")
    if config.model_type in _NEED_NO_START_ID:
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
