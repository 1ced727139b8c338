"""The job that every reader runs in its host: one epoch that is checked, then timed ones."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .tally import Tally, require

SEQ_LEN, BATCH_SIZE = 2048, 8
BATCH_TOKENS = SEQ_LEN * BATCH_SIZE
#: For short lines.
MAX_LEN, LINES_A_BATCH = 512, 32
#: A run repeats a short epoch until it has lasted this long.
_LEAST_SECONDS = 0.5


def epochs(
    epoch: Callable[[int], Iterable[Any]],
    ids: Callable[[Any], Any] = lambda batch: batch,
    real: Callable[[Any], np.ndarray] | None = None,
    reset: Callable[[], object] = lambda: None,
) -> Iterator[dict[str, Any]]:
    """`ids` takes a batch's int64 matrix from it. `real` takes the tokens alone, where there is padding.
    `reset` runs before each epoch, off the clock.

    Every later value has the seconds of an epoch: `whole`, and `started`, from the first batch to the last,
    scaled to all rows. Timed epochs only count rows, and must have as many as the checked one.
    """
    shapes = []

    def delivered(batch: Any) -> np.ndarray:
        matrix = np.asarray(ids(batch))
        require("The type of the ids", matrix.dtype, np.int64)
        shapes.append(matrix.shape)
        return real(batch) if real else matrix

    reset()
    tally = Tally.of(map(delivered, epoch(0)))
    rows = sum(height for height, _ in shapes)
    yield {"tally": tally, "cells": sum(height * width for height, width in shapes)}

    numbers = itertools.count(1)
    while True:
        whole = started = count = 0
        while whole < _LEAST_SECONDS:
            reset()
            start = time.perf_counter()
            batches = iter(epoch(next(numbers)))
            first = ids(next(batches)).shape[0]
            rest, waited = 0, time.perf_counter()
            for batch in batches:
                rest += ids(batch).shape[0]
                last = time.perf_counter()
            end = time.perf_counter()
            require("The rows of an epoch", first + rest, rows)
            whole, started, count = whole + end - start, started + (last - waited) * rows / rest, count + 1
        yield {"whole": whole / count, "started": started / count}


def whole_rows(flat: str | Path) -> np.ndarray:
    """The ids of `Data.flat` as a mapped matrix. What does not fill a last batch is left out."""
    ids = np.load(Path(flat, "ids.npy"), mmap_mode="r")
    return ids[: len(ids) // BATCH_TOKENS * BATCH_TOKENS].reshape(-1, SEQ_LEN)


def piece_starts(flat: str, cut_at: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The ids of `Data.flat`, and the bounds of its documents, of which `cut_at` splits longer ones."""
    ids, lengths = (np.load(Path(flat, name)) for name in ("ids.npy", "lengths.npy"))
    starts = np.concatenate([[0], lengths.cumsum()])
    long = np.flatnonzero(lengths > cut_at) if cut_at else ()
    return ids, np.unique(np.concatenate([starts, *(np.arange(*starts[at : at + 2], cut_at) for at in long)]))


def unmasked(batch: Any) -> np.ndarray:
    """A batch's ids as they were before a masked LM changed some."""
    ids, labels = batch["input_ids"].numpy(), batch["labels"].numpy()
    return np.where(labels == -100, ids, labels)


def worker_options(workers: int) -> dict[str, Any]:
    return {"num_workers": workers, "persistent_workers": workers > 0}
