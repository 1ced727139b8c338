"""Checks that the adapters of all frameworks make."""

import operator
import sys
from typing import Any

from ...shards import UsageError
from ..loading.feed import FedDataset, feed_of


def check_ranks(stream: FedDataset, replicas: int, trainer: str) -> None:
    """Raise unless the stream has `replicas` ranks: the trainer's processes that need different batches."""
    rank = feed_of(stream).rank()
    if rank.world_size != replicas:
        raise UsageError(
            f"The stream is split among {rank.world_size} ranks, but {trainer} has {replicas} data-parallel "
            f"ones. Pass dp_rank and dp_world_size={replicas} to TokenStream. Processes that split one "
            "model or one row between them take the same dp_rank."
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
