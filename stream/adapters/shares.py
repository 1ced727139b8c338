"""Whether a stream and a trainer agree on how many shares the data has."""

from typing import TYPE_CHECKING

from ...shards import UsageError
from ..loading.feed import FedDataset, feed_of

if TYPE_CHECKING:
    pass


def check_shares(stream: FedDataset, replicas: int, trainer: str) -> None:
    """`replicas` is the number of processes that should get different batches."""
    rank = feed_of(stream).rank()
    if rank.world_size != replicas:
        raise UsageError(
            f"The stream is split among {rank.world_size} ranks, but {trainer} has {replicas} data-parallel "
            f"ones. Pass dp_rank and dp_world_size={replicas} to TokenStream. Processes that split one "
            "model or one row between them take the same dp_rank."
        )
