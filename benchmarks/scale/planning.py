"""Time and memory from 10B to 1T tokens: the first plan, a start with the plan stored, and a worker."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from tokenfeed.shards import Corpus
from tokenfeed.stream import TokenStream

from ..data import Data
from ..host import Host
from ..measuring import PeakMemory, compare, run_command
from ..report import Table, Target
from ..tally import require
from .corpora import PACK, brief, repeated, sizes

RANKS = 8
_STARTS = {"start": 0.0, "middle": 0.5, "end": 1.0}
#: Enough for a worker to go through two buffers in each of 96 lanes.
WORKER_BATCHES = 12_000


def first_batch(source: str, state: dict, workers: int) -> Iterator[list[float]]:
    """A job: the seconds from opening the corpus to `len` and a batch, and that batch's position."""
    start = time.perf_counter()
    loader = TokenStream(source, PACK, dp_rank=0, dp_world_size=RANKS).loader(workers)
    len(loader)
    loader.load_state_dict(state)
    batches = iter(loader)
    position = next(batches).position
    taken = time.perf_counter() - start
    batches.close()
    yield [taken, position]


def worker_memory(source: str | Corpus, batches: int) -> Iterator[int]:
    """A job: the peak bytes of the only worker of the only rank, which follows every lane."""
    loader = TokenStream(source, PACK).loader(1, multiprocessing_context="spawn", persistent_workers=True)
    for _ in loader.steps(batches):
        pass
    peaks = []
    for child in psutil.Process().children():
        with PeakMemory(child.pid) as memory:
            peaks.append(memory)
    yield max(memory.largest for memory in peaks)


def _command(name: str, corpus: Corpus, *more: object) -> list[str]:
    layout = ["--layout", "pack", "--seq-len", PACK.seq_len, "--batch-size", PACK.batch_size]
    words = [name, corpus.url, *layout, "--dp-world-size", RANKS, "--json", *more]
    return [sys.executable, "-m", "tokenfeed.tools", *map(str, words)]


def first_plan(corpus: Corpus, where: str | None = None) -> tuple[float, int, int]:
    """The seconds and peak bytes of `tokenfeed plan --save`, and the steps that it found."""
    shutil.rmtree(Path(corpus.url, "plans"), ignore_errors=True)
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        environment = os.environ | {"TOKENFEED_CACHE": cache}
        process = subprocess.Popen(
            _command("plan", corpus, "--save", *(["--where", where] if where else [])),
            stdout=subprocess.PIPE,
            env=environment,
        )
        with PeakMemory(process.pid, interval=0.25) as memory:
            output = process.communicate()[0]
            taken = time.perf_counter() - start
    require("The exit status of `tokenfeed plan`", process.returncode, 0)
    report = json.loads(output)
    require("The tokens in the plan", report["tokens"], corpus.select(where).num_tokens)
    return taken, memory.largest, report["steps"]


def _start(host: Host, corpus: Corpus, state: dict, position: int, workers: int) -> float:
    taken, found = host.once("first_batch", source=corpus.url, state=state, workers=workers)
    require("The position of the first batch", found, position)
    return taken


def _show(corpus: Corpus, step: int) -> float:
    taken, output = run_command(_command("show", corpus, "--step", step))
    found = [batch["position"] for batch in json.loads(output)["batches"]]
    require("The positions shown", found, list(range(step * RANKS, (step + 1) * RANKS)))
    return taken


def _measure(host: Host, corpus: Corpus, runs: int, quick: bool) -> dict[str, object]:
    seconds, memory, steps = first_plan(corpus)
    saver = TokenStream(corpus, PACK, dp_rank=0, dp_world_size=RANKS).loader()
    starts = {}
    for name, share in _STARTS.items():
        position = round(share * (steps - 1)) * RANKS
        saver.seek(position)
        for workers in (0, 2):
            label = f"first batch at the {name}, {workers} workers, s"
            starts[label] = functools.partial(_start, host, corpus, saver.state_dict(), position, workers)
    worker = host.once("worker_memory", source=corpus.url, batches=100 if quick else WORKER_BATCHES)
    late = functools.partial(_show, corpus, int(0.99 * (steps - 2)))
    return {
        "documents": len(corpus),
        f"steps on {RANKS} ranks": steps,
        "first plan, s": seconds,
        "first plan, peak MB": memory / 1e6,
        "stored plan, MB": sum(file.stat().st_size for file in Path(corpus.url, "plans").iterdir()) / 1e6,
        **compare(starts, runs),
        "a worker, peak MB": worker / 1e6,
        **compare({"`tokenfeed show` at 99%, s": late}, min(runs, 3)),
    }


def planning(data: Data, runs: int) -> Iterator[Table | Target]:
    corpora = {brief(tokens): repeated(data, tokens) for tokens in sizes(data)}
    if not runs:
        return
    # This compiles the kernels, which happens once for an installation.
    first_plan(repeated(data, 10**6))
    with Host("scale.planning") as host:
        found = [_measure(host, corpus, runs, data.quick) for corpus in corpora.values()]
    yield Table(
        "From a small corpus to a huge one",
        ["tokens", *corpora],
        [[name, *(figures[name] for figures in found)] for name in found[0]],
        f"`{PACK.describe()}` on documents of 1,000 tokens on average. The first plan is one run of the "
        "whole command `tokenfeed plan --save`, and `show` is the whole command too. A first batch is timed "
        "after imports in a process that has opened nothing, and includes `len` and loading a state. The "
        "worker is spawned, follows all lanes, and its figure includes Python and torch. The manifest lists "
        "a few real shards many times, so no figure includes waiting for a disk or a network.",
    )
    size, largest = list(corpora)[-1], found[-1]
    starts = [value for name, value in largest.items() if name.startswith("first batch")]
    slowest = max(starts, key=lambda samples: samples.median)
    yield Target(f"first plan of {size} tokens", largest["first plan, s"], "at most", 300, " s")
    yield Target("memory of that plan", largest["first plan, peak MB"], "at most", 2000, " MB")
    yield Target(f"`len` and the first batch of {size}, slowest case", slowest, "at most", 2, " s")
    yield Target(f"a worker's memory on {size}", largest["a worker, peak MB"], "under", 1000, " MB")
