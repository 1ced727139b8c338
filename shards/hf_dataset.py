"""A corpus as a Hugging Face `datasets.Dataset`."""

from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from .arrays import Array
from .manifest import LOSS_MASK
from .reader import ShardReader
from .scan import Stretch, scan
from .store import whole_file
from .views.choice import Choice


def to_hf_dataset(reader: ShardReader, choice: Choice | None) -> datasets.Dataset:
    masked = LOSS_MASK in reader.manifest.columns
    # `Dataset.map` keeps its results beside this file, so each corpus has a folder.
    fingerprint = (choice or reader.manifest).fingerprint
    path = Path(datasets.config.HF_DATASETS_CACHE, "tokenfeed", fingerprint, "rows-1.arrow")
    if not path.exists():
        types = {"input_ids": pa.int32()}
        if masked:
            # TRL always applies `assistant_masks`. It ignores `completion_mask` unless an option is set.
            types |= {"assistant_masks": pa.int8(), "labels": pa.int32()}
        schema = pa.schema({name: pa.list_(kind) for name, kind in types.items()})
        with whole_file(path) as file, pa.ipc.new_stream(file, schema) as writer:
            for stretch in scan(reader, [LOSS_MASK] if masked else [], choice):
                offsets = pa.array(stretch.starts, pa.int32())
                lists = [pa.ListArray.from_arrays(offsets, values) for values in _values(stretch)]
                writer.write_batch(pa.record_batch(lists, schema=schema))
    return datasets.Dataset.from_file(str(path))


def _values(stretch: Stretch) -> list[Array]:
    ids = stretch.ids.astype(np.int32)
    mask = stretch.token_columns.get(LOSS_MASK.name)
    return [ids] if mask is None else [ids, mask.astype(np.int8), np.where(mask, ids, np.int32(-100))]
