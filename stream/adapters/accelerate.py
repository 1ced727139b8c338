"""accelerate: loaders that an `Accelerator` uses, and a refusal of the ways in which it would lose data.

These private names of accelerate are used here: `_dataloaders` and `_custom_objects` of `Accelerator`, and
`_add_dataloader`, `_remove_dataloader` and `_shared_state` of `GradientState`. `Loader` answers one more,
`_is_accelerate_prepared`.

Importing this file does not import accelerate.
"""

import functools
from pathlib import Path
from typing import Any

from ...shards import UsageError
from ..core.batch import Batch
from ..loading.adapter import Adapter, callers
from ..loading.cursor import Cursor, Move
from ..loading.feed import FedDataset, cursor_of, feed_of, timeline_of
from ..loading.loader import Loader, attach
from ..models.training import check_split_rows
from .common import check_ranks, follow_ramp, refuse_ulysses, require_names, rows_in_a_batch

_MICRO_BATCH = "train_micro_batch_size_per_gpu"


def prepare(accelerator: Any, loader: Loader, *, device_placement: bool | None = None) -> Loader:
    """Fit a loader to an `Accelerator`, and register it for `save_state` and `load_state`.

    Its batches then arrive on the accelerator's device, and `accumulate` makes an update at a loop's last
    batch. With DeepSpeed, call this before `accelerator.prepare(model, optimizer)`.

    Args:
        accelerator: The `accelerate.Accelerator`.
        loader: What `stream.loader()` returned.
        device_placement: Whether to move batches to the device. The default is the accelerator's.

    Returns:
        The same loader.

    Raises:
        UsageError: If the accelerator would split batches or rows, or has other ranks than the stream.

    Examples:
        >>> from accelerate import Accelerator
        >>> from tokenfeed.stream import Pack, TokenStream
        >>> from tokenfeed.stream.adapters import prepare
        >>> accelerator = Accelerator()
        >>> loader = prepare(accelerator, TokenStream("corpus/", Pack(64, batch_size=2)).loader())
        >>> next(iter(loader))["input_ids"].device.type == accelerator.device.type
        True
    """
    if not isinstance(loader, Loader):
        raise UsageError(f"Write prepare(accelerator, stream.loader()). This is a {type(loader).__name__}.")
    attach(loader, Prepared(loader, accelerator, device_placement))
    accelerator.register_for_checkpointing(loader)
    return loader


class Prepared(Adapter):
    """Does for a loader all that accelerate's own wrapper would, except to shard it."""

    is_prepared = True
    #: No row is repeated to even out the ranks, so `gather_for_metrics` has none to cut off.
    remainder = 0

    def __init__(self, loader: Loader, accelerator: Any, placement: bool | None):
        self._stream = stream = loader.dataset
        require_names("accelerate", accelerator.gradient_state, "_add_dataloader", "_remove_dataloader")
        _check_parallelism(stream, accelerator)
        if (deepspeed := accelerator.deepspeed_plugin) and deepspeed.is_auto(_MICRO_BATCH):
            # accelerate would take it from `loader.batch_size`, which is None for ready batches.
            deepspeed.deepspeed_config[_MICRO_BATCH] = rows_in_a_batch(stream, loader.epoch, loader.position)
        #: The accelerator, if it uses DeepSpeed. It makes the engine only when it prepares the model.
        self._with_engine = accelerator if deepspeed else None
        moves = accelerator.device_placement if placement is None else placement
        self._device = accelerator.device if moves else None
        self._non_blocking: bool = accelerator.non_blocking
        self.end_of_dataloader = False
        if (steps := accelerator.gradient_accumulation_steps) > 1:
            cursor_of(loader).accumulation = steps

    def before_rewind(self, cursor: Cursor, ranks: int) -> None:
        # `load_state` also restores the loaders of evaluations that had finished. They must start again.
        if cursor.move is Move.LOAD and not cursor.remaining(ranks):
            cursor.move = None

    def begin_loop(self) -> None:
        from accelerate.state import GradientState  # type: ignore[import-untyped]

        self._gradients = GradientState()
        self._gradients._add_dataloader(self)

    def deliver(self, batch: Batch, last: bool) -> Batch:
        # `accumulate` reads this, and makes an update at a loop's last batch however few have accumulated.
        self.end_of_dataloader = last
        if self._with_engine and (wrapped := self._with_engine.deepspeed_engine_wrapped):
            follow_ramp(wrapped.engine, self._stream, batch)
        return batch.to(self._device, non_blocking=self._non_blocking) if self._device else batch

    def end_loop(self) -> None:
        self.end_of_dataloader = False
        if self._gradients.initialized:
            self._gradients._remove_dataloader(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_gradients": None, "_with_engine": None}


def _check_parallelism(stream: FedDataset, accelerator: Any) -> None:
    parallel = accelerator.parallelism_config
    tp_size, cp_size, sp_size = (getattr(parallel, name, 1) for name in ("tp_size", "cp_size", "sp_size"))
    if deepspeed := accelerator.deepspeed_plugin:
        tp_size *= deepspeed.get_value("tensor_parallel.autotp_size") or 1
    refuse_ulysses(sp_size)
    check_split_rows(timeline_of(stream), cp_size)
    if accelerator.split_batches and accelerator.num_processes > 1:
        raise UsageError("A layout's batch_size is for one process. Set split_batches=False.")
    if not feed_of(stream).ranks.given:
        check_ranks(stream, accelerator.num_processes // (tp_size * cp_size), "the Accelerator")


def _require_state(accelerator: Any, loader: Loader, models: Any, folder: str) -> None:
    """`load_state` passes over a prepared loader whose file is missing, and would leave it at position 0."""
    prepared, cursor = accelerator._dataloaders, cursor_of(loader)
    if loader not in prepared or loader in accelerator._custom_objects or not cursor.timeline.shuffle:
        return
    number = prepared.index(loader)
    name = f"dl_state_dict_{number}.bin" if number else "dl_state_dict.bin"
    if not Path(folder, name).exists():
        cursor.refusal = (
            f"{folder} has no {name}, so the loader's place in the data is unknown. After load_state, call "
            "loader.load_state_dict(state), or loader.set_epoch(epoch) and then loader.seek(position)."
        )


class _CalledByAccelerate(Adapter):
    """Serves a program that gives a loader or a stream to `accelerator.prepare`, and not to ours."""

    modules = "accelerate.accelerator", "accelerate.data_loader"
    # transformers imports accelerate. This is filled only by an `Accelerator` or by one of its loaders.
    used_if = "GradientState._shared_state"

    def prepare(self, loader: Loader) -> None:
        if caller := next(callers("accelerate.accelerator"), None):
            accelerator = caller.owner
            attach(loader, Prepared(loader, accelerator, caller.variables.get("device_placement")))
            require_names("accelerate", accelerator, "_dataloaders", "_custom_objects")
            accelerator.register_load_state_pre_hook(functools.partial(_require_state, accelerator, loader))

    def before_stream_use(self, stream: FedDataset) -> None:
        """Raise if one of accelerate's own loaders is reading the stream."""
        for caller in callers("accelerate.data_loader"):
            if type(caller.owner).__name__ == "SkipDataLoader":
                raise UsageError(
                    "skip_first_batches makes a new loader, which knows neither the epoch nor the device. "
                    "Leave it out: accelerator.load_state puts a prepared loader at its next batch."
                )
            # A dataset of the user's may wrap a whole stream, and leave the sharding to accelerate.
            if getattr(caller.owner, "dataset", None) is stream or feed_of(stream).rank().world_size > 1:
                raise UsageError(
                    "A TokenStream yields one rank's batches, and accelerate would batch or shard them "
                    "again. With Trainer, use tokenfeed.stream.adapters.TokenStreamTrainer, or name "
                    "TokenStreamMixin first among your trainer's bases. With an Accelerator, write "
                    "accelerator.prepare(stream.loader())."
                )
