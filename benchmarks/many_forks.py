"""The part of `make bench` that shows how forks scale with their number, and with that of stored views."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tokenfeed.stream import Mix, Pack, TokenStream
from tokenfeed.tools import build

from .data import Data, made
from .host import Host
from .measuring import compare, seconds
from .ours import PACK
from .report import Table, Target
from .tally import require

_BATCHES_A_FORK = 3


def fork_of_views(folder: str) -> Iterator[float]:
    """A job: the seconds of one fork, halfway through a mixture of all corpora in a folder."""
    while True:
        with tempfile.TemporaryDirectory() as os.environ["TOKENFEED_CACHE"]:
            stream = TokenStream(
                Mix(dict.fromkeys(sorted(Path(folder).iterdir()), 1), tokens=4_000_000), PACK
            )
            yield seconds(partial(stream.fork, len(stream) // 2, layout=Pack(1024, batch_size=16)))


def first_batch(source: str, forks: int) -> Iterator[float]:
    """A job: the seconds from starting a worker, which gets the plan by pickle, to its first batch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with tempfile.TemporaryDirectory() as os.environ["TOKENFEED_CACHE"]:
        stream, position = TokenStream(source, PACK), forks * _BATCHES_A_FORK
        for number in range(1, forks + 1):
            stream = stream.fork(number * _BATCHES_A_FORK, seed=number)
        while True:
            loader = stream.loader(1, multiprocessing_context=context)
            loader.set_epoch(0)
            loader.seek(position)
            start = time.perf_counter()
            batch = next(iter(loader))
            taken = time.perf_counter() - start
            require("The position of the first batch", batch.position, position)
            yield taken


def _stored_views(data: Data, count: int) -> Path:
    def store(folder: Path) -> None:
        lines = data.corpus("lines")
        for number in range(count):
            build(lines.select(documents=range(number, len(lines), count)), folder / f"{number:03}")

    return made(data.folder / f"lines-in-{count}-views", store)


def scaling(data: Data, runs: int) -> Iterator[Table | Target]:
    views, forks = ((2, 6), (2, 4)) if data.quick else ((20, 400), (12, 120))
    folders, source = [_stored_views(data, count) for count in views], data.corpus("prose").url
    if not runs:
        return
    jobs = {
        "one fork of a mixture of {} stored views": (
            views,
            [("fork_of_views", {"folder": each}) for each in folders],
        ),
        "a worker's first batch after {} forks": (
            forks,
            [("first_batch", {"source": source, "forks": n}) for n in forks],
        ),
    }
    rows = []
    for (measure, (counts, (few, many))), most in zip(jobs.items(), (25, 10), strict=True):
        with (
            Host("many_forks") as one,
            Host("many_forks") as two,
            one.job(few[0], **few[1]) as small,
            two.job(many[0], **many[1]) as large,
        ):
            # The first call of each loads the kernels.
            small(), large()
            times = compare(dict(zip(counts, (small, large), strict=True)), min(runs, 3))
        rows += [[measure.format(count), taken] for count, taken in times.items()]
        ratio = times[counts[1]] / times[counts[0]]
        yield Target(f"{measure.format(counts[1])}, to {counts[0]}", ratio, "at most", most)
    yield Table(
        "Many views and many forks",
        ["measure", "seconds"],
        rows,
        "The views divide the lines between them, and nothing is cached before the fork. The forks of the "
        f"prose lie {_BATCHES_A_FORK} batches apart, and the worker starts from a fork server.",
    )
