"""Zephon, on Parquet with a row's bare bytes as one value.

That was faster than Parquet lists, Vortex, Lance, Mosaic shards, and a first pass over LitData's chunks.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from zephon import Dataset, Pipeline, SampleBatch, StaticMixtureWorkSource
from zephon.build_index import build_index

from ...epochs import BATCH_SIZE, SEQ_LEN, epochs, whole_rows

_ROWS_A_SHARD = 1024


def write(flat: str, out: str) -> Iterator[None]:
    Path(out).mkdir()
    rows = whole_rows(flat)
    for first in range(0, len(rows), _ROWS_A_SHARD):
        ids = pa.array(map(bytes, rows[first : first + _ROWS_A_SHARD]), pa.binary(rows[0].nbytes))
        path = f"{out}/{first}.parquet"
        pq.write_table(
            pa.table({"ids": ids}), path, compression="zstd", use_dictionary=False, write_statistics=False
        )
    build_index("parquet", out, progress=False)
    yield


def read(source: str, workers: int) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory(dir=Path(source).parent) as folder:
        os.environ["ZEPHON_CATALOG_DIR"] = folder
        dataset = Dataset.from_path("rows", source)
        yield from epochs(lambda number: _pipeline(dataset, number, workers), _stack)


def _pipeline(dataset: Dataset, seed: int, workers: int) -> Pipeline:
    """Zephon advises against a `DataLoader`, so its workers are those of its own process runner."""
    # Only "redistribute" gives every row exactly once.
    order = StaticMixtureWorkSource(
        [dataset], {"rows": 1}, seed=seed, shuffle_within_shard=True, exhausted_policy="redistribute"
    )
    # Its prefetching threads only contend with a loop that does nothing else.
    pipeline = Pipeline(order).options(prefetch_batches=0, default_stage_prefetch=0)
    # A fetch decodes the whole of each shard that it touches, so the default of 64 rows is slow.
    if workers:
        # Rows this small cross a socket faster than shared memory. A forked worker cannot be retried.
        pipeline.fetch(workers, _ROWS_A_SHARD).options(
            runner="process",
            shm_enabled=False,
            mp_context=multiprocessing.get_context("fork"),
            max_worker_retries=0,
        )
    else:
        pipeline.fetch(1, 8 * _ROWS_A_SHARD).options(runner="inline")
    return pipeline.batch(BATCH_SIZE)


def _stack(batch: SampleBatch) -> torch.Tensor:
    joined = bytearray().join(record.payload["ids"] for record in batch.records)
    return torch.frombuffer(joined, dtype=torch.uint16).view(-1, SEQ_LEN).long()
