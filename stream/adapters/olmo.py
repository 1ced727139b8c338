"""`OLMoDataLoader`: a stream for OLMo-core's `Trainer`. Importing this file imports OLMo-core."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from olmo_core.data import DataCollator, TextDataLoaderBase
from olmo_core.distributed.utils import get_rank, get_world_size
from olmo_core.nn.attention.backend import TEAttentionBackend, TorchAttentionBackend
from olmo_core.nn.attention.recurrent import GatedDeltaNet, NemotronMamba2Mixer
from olmo_core.nn.rope import ComplexRotaryEmbedding, FusedRotaryEmbedding
from olmo_core.train.train_module import OLMoDDPTrainModule, TransformerPipelineTrainModule

from ...shards import UsageError
from ...shards.arrays import Array
from ..core.batch import IGNORE, Batch
from ..core.settings import whole_number
from ..loading.dataset import TokenStream
from ..loading.feed import cursor_of
from ..planning.period import Period
from ..planning.timeline import Timeline
from .pretraining import Shifted, check_rest, on_rank, packing_of

__all__ = ["OLMoDataLoader"]

_NAME = "OLMo-core"
_DIVIDES = "OLMo-core's pipeline train module ignores instance_mask and divides by a rank's labels"
#: The layers that raise on `doc_lens` or ignore it, each with what to use in its place.
_WITHOUT_DOCUMENTS = {
    TorchAttentionBackend: "a flash attention back end",
    TEAttentionBackend: "a flash attention back end",
    FusedRotaryEmbedding: "the default RoPE",
    ComplexRotaryEmbedding: "the default RoPE",
    NemotronMamba2Mixer: "another sequence mixer",
}


class OLMoDataLoader(TextDataLoaderBase):  # type: ignore[misc]
    """A stream as the data loader of OLMo-core's `Trainer`, which saves and restores its place.

    A rank's batch is as many of the stream's batches as make up its share of `global_batch_size`. It has
    `input_ids`, shifted `labels`, `instance_mask` and, if the layout keeps documents apart, `doc_lens` and
    `max_doc_lens`.

    Args:
        stream: A stream with `Pack` or `Concat`, and `CausalLM`.
        train_module: The trainer's train module. It has the data-parallel group and the longest row.
        global_batch_size: The tokens in a step of all ranks, padding included.
        num_workers: The worker processes. With a local corpus, none is the fastest.

    Raises:
        UsageError: If the layout does not fit the batch size or the train module. It names what would.

    Examples:
        >>> from olmo_core.nn.transformer import TransformerConfig
        >>> from olmo_core.optim import AdamWConfig
        >>> from olmo_core.train.train_module import TransformerTrainModule
        >>> from tokenfeed.stream import Concat, TokenStream
        >>> from tokenfeed.stream.adapters.olmo import OLMoDataLoader
        >>> model = TransformerConfig.llama_like(d_model=16, vocab_size=50304, n_layers=1, n_heads=2).build()
        >>> module = TransformerTrainModule(model, AdamWConfig(), 128, max_sequence_length=64)
        >>> stream = TokenStream("corpus/", Concat(64, batch_size=2, isolate=False))
        >>> loader = OLMoDataLoader(stream, module, global_batch_size=512)  # for TrainerConfig.build
        >>> loader.reshuffle(epoch=1)
        >>> next(iter(loader))["input_ids"].shape
        torch.Size([8, 64])
    """

    batches_processed: int
    tokens_processed: int
    _epoch: int | None

    def __init__(
        self, stream: TokenStream, train_module: Any, *, global_batch_size: int, num_workers: int = 0
    ) -> None:
        group = train_module.dp_process_group
        rank, ranks = get_rank(group), get_world_size(group)
        self._stream = on_rank(stream, rank, ranks, _NAME)
        super().__init__(
            # Evaluators pad their own batches with this, and nothing is written to the folder.
            collator=DataCollator(pad_token_id=stream.pad_id),
            work_dir=".",
            global_batch_size=whole_number("global_batch_size", global_batch_size),
            dp_world_size=ranks,
            dp_rank=rank,
        )
        self._obstacle = functools.cache(functools.partial(_obstacle_to_doc_lens, train_module))
        self._longest: int = train_module.max_sequence_length
        self._ignore: int = train_module.label_ignore_index
        self._loader = self._stream.loader(num_workers)
        self._loader.set_epoch(0)
        #: The trainer's epoch minus the stream's. It starts at 1, since the trainer counts from 1. It grows
        #: when a fork adds batches to an epoch that the trainer has already closed.
        self._lead = 1
        self._batches_per_step(self._timeline.last)
        self._ignores_mask = isinstance(train_module, TransformerPipelineTrainModule)
        if self._ignores_mask and not self._timeline.drop_last:
            raise UsageError(
                f"{_DIVIDES}, and at an epoch's end a rank can have none. Give the stream drop_last=True."
            )

    @property
    def _timeline(self) -> Timeline:
        return cursor_of(self._loader).timeline

    def _batches_per_step(self, period: Period) -> int:
        """How many of a period's batches make one of a rank's. Raises unless the layout fits."""
        rows, width = packing_of(period, _NAME).shape
        if width > self._longest:
            raise UsageError(
                f"The layout's rows have {width:,} tokens, and the train module's max_sequence_length is "
                f"{self._longest:,}. Use max_sequence_length={width}, or seq_len={self._longest}."
            )
        if period.layout.isolates and (obstacle := self._obstacle(width)):
            raise UsageError(
                f"{type(period.layout).__name__} keeps documents apart with doc_lens, and {obstacle}, or "
                "Concat with isolate=False to let documents see each other."
            )
        tokens, ranks = self.global_batch_size, self.dp_world_size
        joined, rest = divmod(tokens, least := ranks * rows * width)
        if rest:
            fewer = math.gcd(rows, tokens // (ranks * width)) if tokens % (ranks * width) == 0 else 0
            raise UsageError(
                f"global_batch_size is {tokens:,} tokens, and must be a multiple of {least:,}: a batch of "
                f"{rows:,} x {width:,} for each of {ranks:,} data-parallel ranks. Use global_batch_size="
                f"{max(joined, 1) * least}" + (f", or batch_size={fewer} in the layout." if fewer else ".")
            )
        return int(joined)

    def _count_steps(self, epoch: int, position: int) -> int:
        """The steps from a position to the end of the stream's epoch. Raises unless all can be made."""
        check_rest(self._timeline, epoch, position, self._batches_per_step)
        ranks, steps = self.dp_world_size, 0
        left = self._timeline.steps(epoch, position, ranks).count
        coming = [each for each in self._timeline.since(epoch, position) if each.start.epoch <= epoch]
        for before, after in itertools.pairwise(coming):
            if _shape_and_isolation(before) == _shape_and_isolation(after):
                continue
            joined = self._batches_per_step(before)
            whole, rest = divmod(after.start.position - position, ranks * joined)
            if rest:
                raise UsageError(
                    f"The fork at position {after.start.position:,} of epoch {epoch} changes the kind of "
                    f"batch in the middle of a step of {ranks * joined:,} positions. Fork at position "
                    f"{after.start.position - rest:,} or {after.start.position - rest + ranks * joined:,}."
                )
            steps, left, position = steps + whole, left - whole * joined, after.start.position
        return steps + -(-left // self._batches_per_step(coming[-1]))

    @property
    def total_batches(self) -> int:
        """The steps of the present epoch, those already taken included."""
        loader = self._loader
        if self._has_ended():
            return self.batches_processed
        if not (self.tokens_processed or loader.remaining or self._timeline.is_last(loader.epoch)):
            # An unshuffled loader waits at the end of its epoch, and the trainer is in the next.
            return self._count_steps(loader.epoch + 1, 0)
        return self.batches_processed + self._count_steps(loader.epoch, loader.position)

    def _has_ended(self) -> bool:
        """Whether the trainer is still in an epoch whose last batch it has had."""
        return bool(self.tokens_processed) and self._loader.epoch != self.epoch - self._lead

    def batches_in_epoch(self, epoch: int) -> int:
        """The steps of one of the trainer's epochs, which count from 1."""
        return self._count_steps(self._timeline.check_epoch(epoch - self._lead), 0)

    def reshuffle(self, epoch: int | None = None, **kwargs: Any) -> None:
        """Go to one of the trainer's epochs, by default the next. One that was begun or loaded goes on."""
        epoch = (self._epoch or 0) + 1 if epoch is None else whole_number("epoch", epoch)
        if epoch != self._epoch or not self.tokens_processed:
            self._loader.set_epoch(epoch - self._lead)
            self.reset()
        self._epoch = epoch

    def _iter_batches(self) -> Iterator[dict[str, Any]]:
        loader, epoch = self._loader, self.epoch - self._lead
        left = loader.remaining if loader.epoch == epoch else 0
        checked, joined = None, 0
        while left:
            # A callback can change the batch size before any step, and a fork the layout.
            settings = self.global_batch_size, self._timeline.at(epoch, loader.position)
            if settings != checked:
                self._check_run()
                checked, joined = settings, self._batches_per_step(settings[1])
                # A new loop begins a new stretch of the state's log, which notes the batches in a step.
                cursor_of(loader).accumulation, batches = joined, loader.steps(left)
            count = min(left, joined)
            left -= count
            yield self._join(list(itertools.islice(batches, count)))

    def _check_run(self) -> None:
        """Raise now if a fork of this or a later epoch would stop the run."""
        epoch, position = self._loader.epoch, self._loader.position
        self._count_steps(epoch, position)
        for later in {each.start.epoch for each in self._timeline.since() if each.start.epoch > epoch}:
            self._count_steps(later, 0)

    def _join(self, batches: list[Batch]) -> dict[str, Any]:
        parts = [Shifted.of(batch) for batch in batches]
        height, width = parts[0].ids.shape
        rows = self.rank_batch_size // width
        labels = _stacked([part.labels for part in parts], rows, IGNORE)
        if self._ignore != IGNORE:
            labels = np.where(labels == IGNORE, self._ignore, labels)
        # OLMo-core divides a rank's loss by its labels plus the cells of its masked rows. So masking empty
        # rows gives the tokens of a short step their usual weight, and a step with no label a loss of 0.
        used = np.zeros(rows, bool)
        if any(batch.num_labels for batch in batches):
            for number, part in enumerate(parts):
                used[number * height : number * height + part.used_rows] = True
        elif self._ignores_mask:
            raise UsageError(
                f"{_DIVIDES}, and the step at position {batches[0].position:,} gives this rank none. Raise "
                "global_batch_size, or use rows that hold whole records."
            )
        joined: dict[str, Any] = {
            "input_ids": torch.from_numpy(_stacked([p.ids for p in parts], rows, self._stream.pad_id)),
            "labels": torch.from_numpy(labels),
            "instance_mask": torch.from_numpy(used),
        }
        if self._timeline.at(batches[0].epoch, batches[0].position).layout.isolates:
            spans = _stacked([part.spans for part in parts], rows, 0)
            spans[height * len(parts) :, 0] = width
            joined |= {"doc_lens": torch.from_numpy(spans), "max_doc_lens": spans.max(1).tolist()}
        return joined

    def get_mock_batch(self) -> dict[str, Any]:
        """Copies of the next batch, for the trainer's dry run. The loader does not move."""
        self._check_run()
        epoch, position = self._loader.epoch, self._loader.position
        if position == len(self._timeline.sequence(epoch)):
            epoch, position = (epoch, position - 1) if self._timeline.is_last(epoch) else (epoch + 1, 0)
        batch = self._stream.batch_at(position, epoch=epoch)
        return self._join([batch] * self._batches_per_step(self._timeline.at(epoch, position)))

    def state_dict(self) -> dict[str, Any]:
        """What the trainer saves. Under "stream" is the state that `TokenStream.fork` takes."""
        counts = {"epoch": self._epoch, "lead": self._lead, "tokens_processed": self.tokens_processed}
        return {"stream": self._loader.state_dict(), **counts}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a state, with any number of ranks and any `global_batch_size`."""
        if "stream" not in state_dict:
            raise UsageError(
                "This checkpoint was saved with another data loader. To take its weights and start the "
                "stream from its beginning, give it as load_path, with load_trainer_state=False."
            )
        loader = self._loader
        loader.load_state_dict(state_dict["stream"])
        self._epoch, self._lead = state_dict["epoch"], state_dict["lead"]
        self.tokens_processed = state_dict["tokens_processed"]
        self.batches_processed = self.tokens_processed // self.global_batch_size
        if self._epoch and not self.tokens_processed and loader.position and loader.remaining:
            # The trainer has closed this epoch, and a fork has since added to it.
            self._lead = self._epoch + 1 - loader.epoch


def _obstacle_to_doc_lens(train_module: Any, width: int) -> str | None:
    """Why a train module cannot keep the documents of rows of this width apart, and the cure."""
    if isinstance(train_module, OLMoDDPTrainModule) and train_module.pp_enabled:
        return "OLMoDDPTrainModule refuses them with pipeline stages. Use no pipeline parallelism"
    parts = getattr(train_module, "model_parts", None) or [train_module.model]
    kinds = {type(layer) for part in parts for layer in part.modules()}
    for kind, other in _WITHOUT_DOCUMENTS.items():
        if kind in kinds:
            return f"the model's {kind.__name__} does not take them. Use {other}"
    if train_module.rank_microbatch_size >= 2 * width and (train_module.cp_enabled or GatedDeltaNet in kinds):
        user = "context parallelism" if train_module.cp_enabled else "GatedDeltaNet"
        return f"{user} takes them only for microbatches of one row. Use rank_microbatch_size={width}"
    return None


def _shape_and_isolation(period: Period) -> tuple[tuple[int, int], bool]:
    """What batches must share to be joined."""
    packing = packing_of(period, _NAME)
    return packing.shape, packing.isolates


def _stacked(parts: list[Array], rows: int, padding: int) -> Array:
    """The parts one below another, padded to so many rows and to the widest."""
    if len(parts[0]) == rows:
        return parts[0]
    whole = np.full((rows, max(part.shape[1] for part in parts)), padding, parts[0].dtype)
    for number, part in enumerate(parts):
        whole[number * len(part) : (number + 1) * len(part), : part.shape[1]] = part
    return whole
