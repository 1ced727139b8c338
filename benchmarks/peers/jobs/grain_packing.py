"""Grain's first-fit packing, on documents that are in memory and already cut to the length of a row."""

from collections.abc import Iterator
from typing import Any

import grain
import numpy as np
import torch

from ...epochs import BATCH_SIZE, SEQ_LEN, epochs, piece_starts


def read(source: str) -> Iterator[dict[str, Any]]:
    ids, starts = piece_starts(source, SEQ_LEN)
    pieces = grain.MapDataset.source([{"ids": each} for each in np.split(ids.astype(np.int64), starts[1:-1])])
    # Its reading threads only contend with a loop that does nothing else.
    shuffled = pieces.shuffle(seed=0).to_iter_dataset(grain.ReadOptions(0, 0))
    rows = grain.experimental.FirstFitPackIterDataset(
        shuffled, length_struct={"ids": SEQ_LEN}, num_packing_bins=128
    )
    batches = rows.batch(BATCH_SIZE).map(_with_labels)
    return epochs(
        lambda _: batches,
        lambda batch: batch["ids"],
        lambda batch: batch["ids"][batch["ids_segment_ids"] > 0].numpy(),
    )


def _with_labels(batch: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    batch["labels"] = np.where(batch["ids_positions"] == 0, -100, batch["ids"])
    return {name: torch.from_numpy(values) for name, values in batch.items()}
