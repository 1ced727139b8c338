"""A text's tokens as a `datasets.Dataset`."""

from collections.abc import Sequence
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from .epochs import piece_starts


def documents(
    flat: str, cut_at: int | None = None, special_ids: Sequence[int] = ()
) -> tuple[datasets.Dataset, np.ndarray]:
    """The documents of `Data.flat` in memory, and their lengths. `cut_at` splits longer ones."""
    ids, starts = piece_starts(flat, cut_at)
    columns = {"input_ids": ids.astype(np.int32)}
    if special_ids:
        columns["special_tokens_mask"] = np.isin(ids, special_ids).astype(np.int8)
    offsets = pa.array(starts, pa.int32())
    table = pa.table({name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()})
    return datasets.Dataset(table, fingerprint=Path(flat).name), np.diff(starts)
