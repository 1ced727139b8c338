"""Forks of the largest corpus: planning one, starting after many, and `consumed`.

The environment variable FORK_TOKENS, such as 1e11, sets another size.
"""

import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tokenfeed.shards import Corpus
from tokenfeed.stream import Mix, Pack, TokenStream
from tokenfeed.stream.loading.feed import timeline_of

from ..data import Data
from ..host import Host
from ..measuring import PeakMemory, compare
from ..report import Table, Target
from ..tally import require
from .corpora import PACK, brief, repeated, sizes
from .planning import RANKS

_LONG = Pack(8192, batch_size=2)
_BATCH_TOKENS = PACK.seq_len * PACK.batch_size
_FORKS = 20
#: Each mixture's budget is this part of the corpus, and the next fork comes halfway through it.
_BUDGET = 100
_CLUSTER = {"dp_rank": 0, "dp_world_size": RANKS}


@contextlib.contextmanager
def _empty_cache() -> Iterator[None]:
    """For a job, which then finds no plan but those that are stored with the corpus."""
    with tempfile.TemporaryDirectory() as os.environ["TOKENFEED_CACHE"]:
        yield


def plan(source: str, at: int | None) -> Iterator[list[float]]:
    """A job: the seconds and peak bytes of the first plan, which it stores, or of a fork. And its batches."""
    with _empty_cache():
        with PeakMemory(interval=0.25) as memory:
            start = time.perf_counter()
            stream = TokenStream(source, PACK)
            stream = stream if at is None else stream.fork(at, layout=_LONG)
            batches, taken = len(stream), time.perf_counter() - start
        if at is None:
            timeline_of(stream).save_plans()
    yield [taken, memory.largest, batches]


def consumed(source: str, at: int) -> Iterator[float]:
    """A job: the seconds of `consumed`."""
    with _empty_cache():
        stream = TokenStream(source, PACK)
        start = time.perf_counter()
        (found,) = stream.consumed(at)
        taken = time.perf_counter() - start
    require("The share of the cells before the position", round(found.tokens / at / _BATCH_TOKENS, 1), 1)
    yield taken


def chain(large: str, small: str, budget: int, store: bool) -> Iterator[list[float]]:
    """A job: the seconds from opening the corpora to `len` and the batch at the last fork, and that `len`."""
    with _empty_cache():
        start, gap = time.perf_counter(), budget // 2 // _BATCH_TOKENS
        stream = TokenStream(Mix({large: 90, small: 10}, tokens=budget), PACK, **_CLUSTER)
        for number in range(1, _FORKS + 1):
            mix = Mix({large: 90 - number, small: 10 + number}, tokens=budget)
            stream = stream.fork(number * gap, source=mix)
        loader = stream.loader()
        steps = len(loader)
        loader.seek(_FORKS * gap)
        position, taken = next(iter(loader)).position, time.perf_counter() - start
        if store:
            timeline_of(stream).save_plans()
    require("The position of the first batch", position, _FORKS * gap)
    yield [taken, steps]


def _measure(host: Host, large: Corpus, small: Corpus, runs: int) -> dict[str, object]:
    shutil.rmtree(Path(large.url, "plans"), ignore_errors=True)
    first, first_memory, batches = host.once("plan", source=large.url, at=None)
    forked, memory, _ = host.once("plan", source=large.url, at=batches // 2)
    budget = large.num_tokens // _BUDGET
    run_chain = functools.partial(host.once, "chain", large=large.url, small=small.url, budget=budget)
    planned, steps = run_chain(store=True)

    def start() -> float:
        taken, found = run_chain(store=False)
        require("The steps with stored plans", found, steps)
        return taken

    count = functools.partial(host.once, "consumed", source=large.url, at=batches // 2)
    return {
        "first plan, s": first,
        "first plan, peak MB": first_memory / 1e6,
        "a fork in mid-epoch, s": forked,
        "a fork in mid-epoch, peak MB": memory / 1e6,
        f"planning a mixture and {_FORKS} forks, s": planned,
        **compare({"their first batch with stored plans, s": start, "`consumed`, s": count}, min(runs, 3)),
    }


def forks(data: Data, runs: int) -> Iterator[Table | Target]:
    tokens = int(float(os.environ.get("FORK_TOKENS", sizes(data)[1 if data.quick else -1])))
    large, small, size = repeated(data, tokens), repeated(data, tokens // 10), brief(tokens)
    if not runs:
        return
    with Host("scale.forks") as host:
        # This compiles the kernels, which happens once for an installation.
        host.once("plan", source=repeated(data, 10**6).url, at=10)
        found = _measure(host, large, small, runs)
    yield Table(
        f"Forks of {size} tokens",
        ["measure", "result"],
        [list(row) for row in found.items()],
        f"Each is timed after imports, in a process that has opened nothing. The fork in mid-epoch goes from "
        f"`{PACK.describe()}`, whose plan is stored, to `{_LONG.describe()}`. The mixture adds a corpus of a "
        f"tenth of the size. Each of its forks has new weights and a budget of 1/{_BUDGET} of the large "
        "corpus, and the next comes halfway through that. Each plan is made once.",
    )
    ratio = found["a fork in mid-epoch, s"] / found["first plan, s"]
    start = found["their first batch with stored plans, s"]
    yield Target(f"planning a fork of {size} tokens, to the first plan", ratio, "at most", 1.5)
    yield Target("memory of that fork", found["a fork in mid-epoch, peak MB"], "at most", 2000, " MB")
    yield Target(f"`len` and the first batch after {_FORKS} forks", start, "at most", 3, " s")
    yield Target(f"`consumed` at {size} tokens", found["`consumed`, s"], "at most", 5, " s")
