"""Weights for documents: streaming many cells, resampling the largest corpus, and a ramp's shares."""

import functools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenfeed import Corpus, Mix, TokenStream
from tokenfeed.shards.corpus import reader_of

from ..data import Data
from ..host import Host
from ..measuring import PeakMemory, compare
from ..report import Table, Target
from ..tally import require
from .corpora import PACK, brief, repeated, sizes
from .ranks import Meter
from .shares import worst_misses
from .views import scored

_MOST_COPIES = 4
_SOURCES = 10


def _rate(stream: TokenStream, batches: int) -> float:
    loader, start = stream.loader(), time.perf_counter()
    loader.seek(0)
    tokens = sum(int(batch.pieces["length"].sum()) for batch in loader.steps(batches))
    return tokens / 1e6 / (time.perf_counter() - start)


def cells(data: Data, runs: int) -> Iterator[Table | Target]:
    corpus = scored(data, sizes(data)[0] // 10)
    if not runs:
        return
    # A cell's documents come from once to four times.
    views = {
        count: corpus.repeat(f"1 + cell % {count} * {_MOST_COPIES - 1} / {count - 1}")
        for count in (100, 1000)
    }
    parts = [corpus.select(f"cell % 100 = {cell}") for cell in range(100)]
    weights = {
        each: each.num_tokens * (1 + cell * (_MOST_COPIES - 1) / 99) for cell, each in enumerate(parts)
    }
    streams = {
        f"`repeat`, {count:,} cells": TokenStream(view, PACK, lanes=1) for count, view in views.items()
    }
    streams["100 views in a `Mix`"] = TokenStream(Mix(weights, tokens=views[100].num_tokens), PACK, lanes=1)
    batches = [
        min(count, len(each)) for count, each in zip((8192, 8192, 1024), streams.values(), strict=True)
    ]
    contenders = {
        name: functools.partial(_rate, streams[name], count)
        for name, count in zip(streams, batches, strict=True)
    }
    compare(contenders, 1)
    hundred, thousand, mixed = (rates := compare(contenders, runs)).values()
    whole = TokenStream(views[100], PACK, lanes=1)
    read = Meter(corpus).take(iter(whole), len(whole))[1] / sum(
        each.size for each in reader_of(corpus).manifest.shards
    )
    yield Table(
        f"A recipe of cells with up to {_MOST_COPIES} copies, on {brief(corpus.num_tokens)} tokens",
        ["recipe", "M tokens a second"],
        [list(row) for row in rates.items()],
        f"A document's cell is random. `{PACK.describe()}`, in process, from the start of an epoch. There is "
        f"one lane, since filling many would take most of so short a run.",
    )
    yield Target("100 cells, to 100 views in a `Mix`", hundred / mixed, "at least", 20)
    yield Target("1,000 cells, to 100", thousand / hundred, "at least", 0.9)
    yield Target("bytes read in an epoch, to those of the corpus", float(read), "at most", _MOST_COPIES)


def plan(source: str, cells: list[int]) -> Iterator[list[float]]:
    """A job: the seconds and peak bytes of a first plan, of the view that resamples any `cells`."""
    shutil.rmtree(Path(source, "plans"), ignore_errors=True)
    with tempfile.TemporaryDirectory() as os.environ["TOKENFEED_CACHE"], PeakMemory(interval=0.5) as memory:
        start, corpus = time.perf_counter(), Corpus(source)
        weights = {cell: (1 + cell) ** 2 for cell in cells}
        view = corpus.resample("cell", weights=weights, max_repeats=_MOST_COPIES) if cells else corpus
        len(TokenStream(view, PACK))
        taken = time.perf_counter() - start
    require("The view's tokens, to the corpus's", round(view.num_tokens / corpus.num_tokens, 2), 1)
    yield [taken, memory.largest]


def resampling(data: Data, runs: int) -> Iterator[Table | Target]:
    tokens = sizes(data)[1 if data.quick else -1]
    corpus, small = scored(data, tokens), scored(data, 10**8)
    if not runs:
        return
    cells = small.table(["cell"])["cell"].unique().to_pylist()
    with Host("scale.recipes") as host:
        # This compiles the kernels, which happens once for an installation.
        host.once("plan", source=small.url, cells=cells)
        (alone, _), (taken, memory) = (
            host.once("plan", source=corpus.url, cells=each) for each in ([], cells)
        )
    yield Table(
        f"`resample` of 1,000 cells of {brief(tokens)} tokens",
        ["first plan", "seconds"],
        [["of the corpus", alone], ["of the resampled view, with `resample` itself", taken]],
        "A cell's weight is the square of its number, so documents get from none to three copies. Each ran "
        "once.",
    )
    yield Target("`resample` and a first plan, to the plan alone", taken / alone, "at most", 5)
    yield Target("memory of that", memory / 1e6, "at most", 3000, " MB")


def ramp(data: Data, runs: int) -> Iterator[Table | Target]:
    budget, window = (10**8, 10**7) if data.quick else (3 * 10**9, 10**8)
    sources = [repeated(data, budget // 4 + 10**8 * number) for number in range(_SOURCES)]
    if not runs:
        return
    first = np.arange(1, _SOURCES + 1) / sum(range(_SOURCES + 1))
    start, end = (dict(zip(sources, each.tolist(), strict=True)) for each in (first, first[::-1]))
    pieces = (batch.pieces for batch in TokenStream(Mix(start, to=end, tokens=budget), PACK))
    tokens = np.array([np.bincount(each["source"], each["length"], _SOURCES) for each in pieces], int)
    miss = float(worst_misses(tokens, first, window, first[::-1]).max())
    yield Target(
        f"a ramp between {_SOURCES} sources: the worst miss in any {brief(window)} tokens",
        miss,
        "at most",
        0.5,
        " points",
    )
