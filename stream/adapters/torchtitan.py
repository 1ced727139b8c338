"""`TitanDataLoader`: a stream for torchtitan's `Trainer`. Importing this file imports torchtitan."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts

from ...shards import UsageError
from ...shards.storage.store import Location
from ..core.batch import IGNORE, Batch
from ..core.kernels import ranges
from ..loading.adapter import callers
from ..loading.dataset import TokenStream
from ..loading.feed import cursor_of
from ..planning.period import Period
from .pretraining import Shifted, check_rest, on_rank, packing_of, steps_until

__all__ = ["TitanDataLoader"]

_NAME = "torchtitan"


class TitanDataLoader(BaseDataLoader):  # type: ignore[misc]
    """A stream as the data loader of torchtitan's `Trainer`. Put a `TitanDataLoader.Config` in its config.

    Each of the stream's batches is one microbatch, with its rows end to end. The trainer builds the loader,
    and passes all arguments but the first from its mesh and its settings.

    Args:
        config: The stream, and the fields of `BaseDataLoader.Config`.
        dp_world_size: The data-parallel ranks.
        dp_rank: This process's rank among them.
        max_context_length: The longest row that the model takes.
        num_tokens_per_microbatch: The tokens in a rank's microbatch, padding included.
        **unused: What else the trainer passes, such as its tokenizer.

    Raises:
        UsageError: If the layout does not fit these settings. It names what would.

    Examples:
        >>> from tokenfeed.stream import Pack, TokenStream
        >>> from tokenfeed.stream.adapters.torchtitan import TitanDataLoader
        >>> config = TitanDataLoader.Config(stream=TokenStream("corpus/", Pack(64, batch_size=2)))
        >>> sizes = {"max_context_length": 64, "num_tokens_per_microbatch": 128}
        >>> next(iter(config.build(dp_world_size=1, dp_rank=0, **sizes))).input.shape
        torch.Size([128])
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        stream: TokenStream | Location
        """A stream with `Pack` or `Concat` and `CausalLM`, or the path of its TOML file."""
        repeat: bool = True
        """Whether further epochs follow the first. A mixture ends either way."""
        num_workers: int = 0
        """The worker processes. With a local corpus, none is the fastest."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **unused: Any,
    ) -> None:
        given = config.stream
        stream = TokenStream.from_config(given) if isinstance(given, str | PathLike) else given
        self._config, self.max_num_documents = config, config.max_num_documents
        self._longest, self._tokens = max_context_length, num_tokens_per_microbatch
        self._loader = on_rank(stream, dp_rank, dp_world_size, _NAME).loader(config.num_workers)
        # torchtitan accumulates across the ends of epochs, so a log would give its steps wrong numbers.
        cursor_of(self._loader).log = None
        self._first_epoch, self._ranks = self._loader.epoch, dp_world_size
        self._pins = torch.accelerator.is_available()
        self._check(cursor_of(self._loader).timeline.last)

    def _check(self, period: Period) -> None:
        packing = packing_of(period, _NAME)
        rows, width = packing.shape
        if width > self._longest:
            raise UsageError(
                f"The layout's rows have {width:,} tokens, and training.max_context_length is "
                f"{self._longest:,}. Set it to {width}, or use seq_len={self._longest}."
            )
        if rows * width != self._tokens:
            other = "" if self._tokens % width else f", or use batch_size={self._tokens // width}"
            raise UsageError(
                f"The layout's batches have {rows:,} x {width:,} tokens, and training.num_tokens_per_"
                f"microbatch_per_dp_rank is {self._tokens:,}. Set it to {rows * width}{other}."
            )
        most = (getattr(period.layout, "max_pieces", None) or width) if packing.isolates else 1
        if (allowed := self.max_num_documents) is not None and rows * most > allowed:
            other = f", or use Pack with max_pieces={allowed // rows}" if allowed >= rows else ""
            raise UsageError(
                f"max_num_documents is {allowed:,}, and a batch of this layout can hold {rows * most:,} "
                f"pieces. Set it to {rows * most}{other}."
            )

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        loader, cursor = self._loader, cursor_of(self._loader)
        check_rest(cursor.timeline, loader.epoch, loader.position, self._check)
        self._check_length()
        while self._config.repeat or loader.epoch == self._first_epoch:
            epoch = loader.epoch
            yield from map(self._microbatch, loader.steps(loader.remaining))
            if cursor.timeline.is_last(epoch) or not self._config.repeat:
                return
            loader.set_epoch(epoch + 1)

    def _check_length(self) -> None:
        """Raise if the batches end before `training.steps`. torchtitan would stop and save no checkpoint."""
        loader, timeline = self._loader, cursor_of(self._loader).timeline
        # torchtitan tells a loader nothing of the run's length, so only the call stack has it.
        trainer: Any = next((each.owner for each in callers("torchtitan.trainer")), None)
        if getattr(trainer, "dataloader", None) is not self or (
            self._config.repeat and not timeline.last.blends
        ):
            return
        last = timeline.last.start.epoch if self._config.repeat else self._first_epoch
        left = steps_until(timeline, loader.epoch, loader.position, last, self._ranks)
        steps = left // (trainer.gradient_accumulation_steps * trainer.num_pp_microbatches)
        if (wanted := trainer.config.training.steps) > (most := trainer.engine.num_completed_steps + steps):
            raise UsageError(
                f"The batches end after {steps:,} more steps, too soon for training.steps={wanted}. "
                f"Set it to {most}, or {'mix more tokens' if timeline.last.blends else 'set repeat=True'}."
            )

    def _microbatch(self, batch: Batch) -> TokenizedTrainingMicrobatch:
        shifted = Shifted.of(batch)
        positions, padding = shifted.positions().ravel(), np.ones(self._tokens, bool)
        padding[ranges(shifted.cells, shifted.cells + shifted.sizes)] = False
        # torchtitan starts a segment at each position 0, and has room for only one segment of padding in each
        # `max_context_length` tokens. So the empty rows are numbered as a few long segments.
        empty = positions[shifted.used_rows * shifted.ids.shape[1] :]
        empty[:] = np.arange(len(empty)) % self._longest
        arrays = {"input": shifted.ids, "labels": shifted.labels, "positions": positions}
        tensors = {key: torch.from_numpy(each.ravel()) for key, each in arrays.items()}
        tensors["padding_mask"] = torch.from_numpy(padding)
        depth = self._config.num_mtp_layers
        labelled, routed = get_mtp_token_counts(
            target_mask=tensors["labels"] != IGNORE,
            positions=tensors["positions"],
            padding_mask=tensors["padding_mask"],
            num_mtp_layers=depth,
        )
        return TokenizedTrainingMicrobatch(
            **{key: each.pin_memory() if self._pins else each for key, each in tensors.items()},
            loss_token_counts=labelled if depth else labelled[0],
            routing_token_counts=routed,
        )

    def state_dict(self) -> dict[str, Any]:
        """What the checkpointer saves: a loader state, the same on all ranks. `TokenStream.fork` takes it."""
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a state, with any number of ranks."""
        self._loader.load_state_dict(state_dict)
        cursor_of(self._loader).log = None
