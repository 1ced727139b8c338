"""Zephon's own packing and labels, on Parquet with a document's bare bytes as one value."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from zephon import Dataset, Pipeline, SampleBatch, StaticMixtureWorkSource
from zephon.build_index import build_index

from ...epochs import BATCH_SIZE, SEQ_LEN, epochs, piece_starts

_A_SHARD = 4096


def read(source: str) -> Iterator[dict[str, Any]]:
    ids, starts = piece_starts(source, SEQ_LEN)
    pieces = list(map(bytes, np.split(ids, starts[1:-1])))
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as os.environ["ZEPHON_CATALOG_DIR"],
    ):
        for first in range(0, len(pieces), _A_SHARD):
            table = pa.table({"ids": pieces[first : first + _A_SHARD]})
            pq.write_table(table, Path(folder, f"{first}.parquet"), compression="zstd", use_dictionary=False)
        build_index("parquet", folder, progress=False)
        dataset = Dataset.from_path("pieces", folder)
        yield from epochs(
            lambda _: _batches(dataset), lambda pair: pair[1]["input_ids"], lambda pair: _tokens(pair[0])
        )


def _batches(dataset: Dataset) -> Iterator[tuple[SampleBatch, dict[str, Any]]]:
    order = StaticMixtureWorkSource(
        [dataset], {"pieces": 1}, seed=0, shuffle_within_shard=True, exhausted_policy="redistribute"
    )
    pipeline = Pipeline(order).options(prefetch_batches=0, default_stage_prefetch=0, runner="inline")
    pipeline = pipeline.fetch(1, 2 * _A_SHARD).map_transform(
        lambda row: {"ids": np.frombuffer(row["ids"], np.uint16)}
    )
    rows = pipeline.pack_flat(SEQ_LEN, num_bins=128, tokens_field="ids", pad_token_id=0)
    return (
        (batch, batch.to_training(return_labels=True)) for batch in rows.batch(BATCH_SIZE, drop_last=False)
    )


def _tokens(batch: SampleBatch) -> np.ndarray:
    return np.concatenate(
        [each.payload["ids"][: SEQ_LEN - (each.meta.padding_length or 0)] for each in batch.records]
    )
