"""A corpus as a Hugging Face `datasets.Dataset`."""

from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from .arrays import Array
from .errors import UsageError
from .format.columns import TWO_SIDED
from .format.documents import Documents
from .format.manifest import LOSS_MASK
from .scan import scan
from .storage.store import whole_file
from .views.query import Query


def to_hf_dataset(query: Query) -> datasets.Dataset:
    if objective := TWO_SIDED.get(query.reader.manifest.kind):
        raise UsageError(
            f"The records of {query.reader.store.url} have two sides, which one row of input_ids would join. "
            f"Stream them with {objective}()."
        )
    if query.reader.manifest.labels:
        raise UsageError(
            f"The records of {query.reader.store.url} have labels, which rows of input_ids would lose. Give "
            "a TokenStream of them to TokenStreamTrainer."
        )
    masked = LOSS_MASK in query.reader.manifest.columns
    # `Dataset.map` keeps its results beside this file, so each corpus has a folder.
    fingerprint = (query.choice or query.reader.manifest).fingerprint
    path = Path(datasets.config.HF_DATASETS_CACHE, "tokenfeed", fingerprint, "rows-1.arrow")
    if not path.exists():
        types = {"input_ids": pa.int32()}
        if masked:
            # TRL always applies `assistant_masks`. It ignores `completion_mask` unless an option is set.
            types |= {"assistant_masks": pa.int8(), "labels": pa.int32()}
        schema = pa.schema({name: pa.list_(kind) for name, kind in types.items()})
        with whole_file(path) as file, pa.ipc.new_stream(file, schema) as writer:
            for documents in scan(query, [LOSS_MASK] if masked else []):
                offsets = pa.array(documents.starts, pa.int32())
                lists = [pa.ListArray.from_arrays(offsets, values) for values in _values(documents)]
                writer.write_batch(pa.record_batch(lists, schema=schema))
    return datasets.Dataset.from_file(str(path))


def _values(documents: Documents) -> list[Array]:
    ids = documents.ids.astype(np.int32)
    mask = documents.token_columns.get(LOSS_MASK.name)
    return [ids] if mask is None else [ids, mask.astype(np.int8), np.where(mask, ids, np.int32(-100))]
