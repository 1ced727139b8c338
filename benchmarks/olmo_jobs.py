"""What OLMo-core's trainer is fed, by its own packed loader and by `OLMoDataLoader`. It needs OLMo-core."""

import operator
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from olmo_core.data import DataCollator, LongDocStrategy, NumpyFSLDataLoader, NumpyPackedFSLDataset
from olmo_core.data.utils import get_labels

from tokenfeed.stream import Pack, TokenStream
from tokenfeed.stream.adapters.olmo import OLMoDataLoader

from .epochs import BATCH_SIZE, BATCH_TOKENS, SEQ_LEN, epochs
from .tally import Tally, require

_EOS = 50256
#: Were it EOS, OLMo-core would take each cell of padding for a document.
_PAD = _EOS + 1
_NEEDED = {"input_ids", "labels", "doc_lens", "max_doc_lens"}


def ours(source: str) -> Iterator[dict[str, Any]]:
    module = SimpleNamespace(dp_process_group=None, max_sequence_length=SEQ_LEN, label_ignore_index=-100)
    vars(module).update(model=torch.nn.Identity(), rank_microbatch_size=SEQ_LEN)
    stream = TokenStream(source, Pack(SEQ_LEN, batch_size=BATCH_SIZE))
    return _epochs(OLMoDataLoader(stream, module, global_batch_size=BATCH_TOKENS), _in_our_batch)


def _in_our_batch(batch: dict[str, Any]) -> np.ndarray:
    """A cell has a token if it begins a document, or the cell before it has a label."""
    real = np.roll(batch["labels"].numpy() != -100, 1, axis=1)
    for row in np.flatnonzero(batch["instance_mask"].numpy()):
        ends = batch["doc_lens"][row].numpy().cumsum()
        real[row, ends % SEQ_LEN] = True
    return batch["input_ids"].numpy()[real]


def theirs(source: str, threads: int | None, workers: int) -> Iterator[dict[str, Any]]:
    """Its packing is done beforehand, off the clock. Long documents are cut, as `Pack` cuts them."""
    with tempfile.TemporaryDirectory(dir=Path(source).parent) as folder:
        np.load(Path(source, "ids.npy")).tofile(path := Path(folder, "ids.npy"))
        dataset = NumpyPackedFSLDataset(
            path,
            sequence_length=SEQ_LEN,
            pad_token_id=_PAD,
            eos_token_id=_EOS,
            vocab_size=_PAD + 1,
            include_instance_metadata=False,
            generate_doc_lengths=True,
            long_doc_strategy=LongDocStrategy.fragment,
        )
        dataset.work_dir = folder
        dataset.prepare()
        loader = NumpyFSLDataLoader(
            dataset,
            collator=DataCollator(pad_token_id=_PAD),
            global_batch_size=BATCH_TOKENS,
            work_dir=folder,
            num_threads=threads,
            num_workers=workers,
        )
        results = _epochs(loader, _in_their_batch, in_memory=True)
        checked = next(results)
        # It leaves out the rows that do not fill a last batch, and is credited with them.
        rest = np.setdiff1d(np.arange(len(dataset)), loader.get_global_indices()[: len(loader) * BATCH_SIZE])
        left_out = Tally.of(_in_their_batch(dataset[number]) for number in rest)
        tally = list(map(operator.add, checked["tally"], left_out))
        yield checked | {"tally": tally, "cells": checked["cells"] + len(rest) * SEQ_LEN}
        yield from results


def _in_their_batch(batch: dict[str, Any]) -> np.ndarray:
    return batch["input_ids"][batch["label_mask"]].numpy()


def _epochs(loader: Any, real: Callable[[Any], np.ndarray], **options: Any) -> Iterator[dict[str, Any]]:
    def epoch(number: int) -> Iterable[dict[str, Any]]:
        loader.reset()
        loader.reshuffle(number + 1, **options)
        for batch in loader:
            # The first thing that the train module does with a batch.
            if "labels" not in batch:
                batch["labels"] = get_labels(batch)
            if not number:
                require("The keys that a batch lacks", _NEEDED - batch.keys(), set())
            yield batch

    return epochs(epoch, operator.itemgetter("input_ids"), real)
