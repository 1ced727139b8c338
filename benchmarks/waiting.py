"""The part of `make bench` that measures what a training loop feels: how long `next()` blocks."""

import itertools
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader

from tokenfeed.stream import TokenStream

from .data import Data
from .epochs import BATCH_SIZE
from .host import Host
from .measuring import Samples, interleave
from .memmap import Rows
from .ours import PACK
from .report import Table, Target

_STEP_SECONDS, _SMALL_CALLS = 0.003, 600
_ONE = torch.ones(8)


def _small_calls() -> None:
    for _ in range(_SMALL_CALLS):
        _ONE.add(1)


_STEPS = {"sleep": partial(time.sleep, _STEP_SECONDS), "calls": _small_calls}


def loop(source: str, ours: bool, step: str, steps: int) -> Iterator[list[float]]:
    """A job: the mean and the 99th percentile of the wait, and the mean time of a step with its wait."""
    loader = (
        TokenStream(source, PACK).loader() if ours else DataLoader(Rows(source), BATCH_SIZE, shuffle=True)
    )
    for epoch in itertools.count():
        if ours:
            loader.set_epoch(epoch)
        batches, waits = iter(loader), []
        next(batches)
        begun = time.perf_counter()
        for _ in range(min(steps, len(loader) - 1)):
            _STEPS[step]()
            start = time.perf_counter()
            next(batches)
            waits.append(time.perf_counter() - start)
        whole = (time.perf_counter() - begun) / len(waits)
        yield [1e6 * float(each) for each in (np.mean(waits), np.percentile(waits, 99), whole)]


def waiting(data: Data, runs: int) -> Iterator[Table | Target]:
    sources = data.corpus("lines").url, data.flat("lines")
    if not runs:
        return
    rows, found = [], {}
    titles = {"sleep": "sleeps for 3 ms", "calls": f"makes {_SMALL_CALLS} small torch calls"}
    with Host("waiting") as one, Host("waiting") as two:
        for step, title in titles.items():
            with (
                one.job("loop", source=sources[0], ours=True, step=step, steps=500) as ours,
                two.job("loop", source=sources[1], ours=False, step=step, steps=500) as memmap,
            ):
                times = interleave({"tokenfeed": ours, "memmap reader": memmap}, runs)
            found[step] = [
                [Samples(each) for each in zip(*figures, strict=True)] for figures in times.values()
            ]
            rows += [[title, name, *figures] for name, figures in zip(times, found[step], strict=True)]
    yield Table(
        "The wait in `next()` on lines, in microseconds",
        ["the step", "reader", "mean wait", "99th percentile", "a step with its wait"],
        rows,
        "500 steps after an epoch's first batch, in process. A sleep stands for a step that waits for a GPU.",
    )
    mean, tail, _ = (ours / theirs for ours, theirs in zip(*found["sleep"], strict=True))
    yield Target("the mean wait, to the memmap reader's", mean, "at most", 0.33)
    yield Target("the 99th percentile of the wait, to the memmap reader's", tail, "at most", 1)
    bound = found["calls"][0][2] / found["calls"][1][2]
    yield Target("a step that is bound by Python, to one with the memmap reader", bound, "at most", 1)
