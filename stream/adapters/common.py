"""What the adapters of several frameworks share. The checks that concern a model are in models/."""

import operator
import sys
from typing import Any

from ...shards import UsageError
from ..core.batch import Batch
from ..loading.feed import FedDataset, feed_of, timeline_of


def check_ranks(stream: FedDataset, replicas: int, trainer: str) -> None:
    """Raise unless the stream has `replicas` ranks: the trainer's processes that need different batches."""
    rank = feed_of(stream).rank()
    if rank.world_size != replicas:
        raise UsageError(
            f"The stream is split among {rank.world_size} ranks, but {trainer} has {replicas} data-parallel "
            f"ones. Pass dp_rank and dp_world_size={replicas} to TokenStream. Processes that split one "
            "model or one row between them take the same dp_rank."
        )


def rows_in_a_batch(stream: FedDataset, epoch: int, position: int) -> int:
    """DeepSpeed counts samples and throughput by this number. A budget of tokens has none, and gives 1."""
    return getattr(timeline_of(stream).at(epoch, position).layout, "batch_size", None) or 1


def follow_ramp(engine: Any, stream: FedDataset, batch: Batch) -> None:
    """Tell DeepSpeed's engine of a batch size that forks may have changed."""
    if timeline_of(stream).is_forked:
        engine.set_train_micro_batch_size(rows_in_a_batch(stream, batch.epoch, batch.position))


def refuse_ulysses(sp_size: int) -> None:
    if sp_size > 1:
        raise UsageError(
            "Ulysses sequence parallelism wraps the loader in one that hides its epochs, position and label "
            "counts. Set sp_size=1. To split long rows, use cp_size with Concat(isolate=False)."
        )


def require_names(package: str, owner: Any, *names: str) -> None:
    """Raise unless an object of `package` has these dotted attributes, which are not its public API."""
    try:
        operator.attrgetter(*names)(owner)
    except AttributeError as error:
        raise UsageError(
            f"This tokenfeed does not work with {package} {sys.modules[package].__version__}, whose insides "
            f"have changed: {error}. Upgrade tokenfeed, or install an earlier {package}."
        ) from None
