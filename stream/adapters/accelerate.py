"""A loader that `accelerator.prepare` has taken, and a refusal of the ways in which it would lose data."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ...shards import UsageError
from ..core.batch import Batch
from ..loading.feed import FedDataset, feed_of
from .callers import callers
from .shares import check_shares

if TYPE_CHECKING:
    from ..loading.loader import Loader


class Prepared:
    """Does for a loader what accelerate's own wrapper would, but for the sharding."""

    #: No row is repeated to even out the ranks, so `gather_for_metrics` has none to cut off.
    remainder = 0

    def __init__(self, loader: "Loader", accelerator: Any, device_placement: bool | None) -> None:
        stream, config = loader.dataset, accelerator.parallelism_config
        if accelerator.split_batches and accelerator.num_processes > 1:
            raise UsageError("A layout's batch_size is for one process. Set split_batches=False.")
        if not feed_of(stream).ranks.given:
            copies = config.tp_size * config.cp_size if config else 1
            check_shares(stream, accelerator.num_processes // copies, "the Accelerator")
        places = accelerator.device_placement if device_placement is None else device_placement
        self._device = accelerator.device if places else None
        self._non_blocking: bool = accelerator.non_blocking
        self.saves_state: bool = accelerator.use_stateful_dataloader
        self.end_of_dataloader = False

    def deliver(self, batches: Iterator[tuple[Batch, bool]]) -> Iterator[Batch]:
        """`accumulate` takes a step at a loop's last batch, however few have accumulated."""
        from accelerate.state import GradientState  # type: ignore[import-untyped]

        gradients = GradientState()
        gradients._add_dataloader(self)
        try:
            for batch, last in batches:
                self.end_of_dataloader = last
                yield batch.to(self._device, non_blocking=self._non_blocking) if self._device else batch
        finally:
            self.end_of_dataloader = False
            if gradients.initialized:
                gradients._remove_dataloader(self)


def find_accelerator(loader: "Loader") -> Prepared | None:
    for caller in callers("accelerate.accelerator"):
        return Prepared(loader, caller.owner, caller.arguments.get("device_placement"))
    return None


def refuse_wrapping(stream: FedDataset) -> None:
    """Raise if one of accelerate's own loaders is reading the stream."""
    for caller in callers("accelerate.data_loader"):
        if type(caller.owner).__name__ == "SkipDataLoader":
            raise UsageError(
                "skip_first_batches makes a new loader, which knows neither the epoch nor the device. Leave "
                "it out, and call accelerator.register_for_checkpointing(loader) before save_state and "
                "load_state."
            )
        # A dataset of the user's may wrap a whole stream, and leave the sharding to accelerate.
        if getattr(caller.owner, "dataset", None) is stream or feed_of(stream).rank().world_size > 1:
            raise UsageError(
                "A TokenStream yields one rank's batches, and accelerate would batch or shard them again. "
                "With Trainer, use tokenfeed.stream.adapters.TokenStreamTrainer, or name TokenStreamMixin "
                "first among your trainer's bases. With an Accelerator, write "
                "accelerator.prepare(stream.loader())."
            )
