"""What it costs to plan large mixtures, and to start on a machine that has compiled nothing."""

import contextlib
import functools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from .data import TEXTS, Data, made
from .host import Host
from .measuring import PeakMemory, Samples, interleave, run_command
from .report import Table, Target

_SOURCES = _STAGES = 100
_FIRST_BATCH = """
import sys, time
from tokenfeed.stream import Pack, TokenStream
imported = time.process_time()
next(iter(TokenStream(sys.argv[1], Pack(2048, batch_size=8)).loader()))
print(imported, time.process_time())
"""


@contextlib.contextmanager
def _empty_cache(variable: str) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, {variable: folder}):
        yield


def plan(sources: list[str], tokens: int, stages: int) -> Iterator[list[float]]:
    """A job: the seconds to open a mixture with no stored plan, and then again."""
    from tokenfeed.stream import Mix, TokenStream

    from .ours import PACK

    weights = [{source: stages + stage * at for at, source in enumerate(sources)} for stage in range(stages)]
    mixes = [Mix(each, tokens=tokens // stages) for each in weights]
    while True:
        with _empty_cache("TOKENFEED_CACHE"):
            times = [time.perf_counter()]
            for _ in range(2):
                TokenStream(mixes, PACK)
                times.append(time.perf_counter())
        yield [times[1] - times[0], times[2] - times[1]]


def planning(data: Data, runs: int) -> Iterator[Table | Target]:
    lines, texts = data.corpus("lines*3"), [data.corpus(text).url for text in TEXTS]

    def link(folder: Path) -> None:
        for number in range(_SOURCES):
            shutil.copytree(lines.url, folder / f"{number:03}", copy_function=os.link)

    many = sorted(made(data.folder / "corpora" / "many-lines", link).iterdir())
    if not runs:
        return
    tokens = 10**7 if data.quick else 10**9
    with Host("planning") as host, Host("planning") as other:
        job = functools.partial(Host.job, function="plan", sources=texts, tokens=tokens)
        with job(host, stages=1) as one, job(other, stages=_STAGES) as staged:
            one(), staged()
            times = interleave({"one": one, "staged": staged}, runs)
        with host.job("plan", sources=many, tokens=tokens, stages=1) as wide, PeakMemory(host.pid) as memory:
            wide()
    (first, again), (staged_first, staged_again) = (
        map(Samples, zip(*each, strict=True)) for each in times.values()
    )
    yield Table(
        f"Seconds to plan {tokens:,} tokens of a mixture of the three texts",
        ["stages", "first start", "next start"],
        [[1, first, again], [_STAGES, staged_first, staged_again]],
    )
    yield Target(f"planning {_STAGES} stages, to one", staged_first / first, "at most", 2)
    yield Target(f"the next start of {_STAGES} stages, to planning one", staged_again / first, "under", 1)
    measure = f"peak memory to plan {_SOURCES} sources of {len(lines):,} short lines"
    yield Target(measure, memory.largest / 1e6, "at most", 1000, " MB")


def starting(data: Data, runs: int) -> Iterator[Table | Target]:
    source = data.corpus("code").url
    if not runs:
        return

    def first_batch() -> list[float]:
        return list(map(float, run_command([sys.executable, "-c", _FIRST_BATCH, source])[1].split()))

    def new_machine() -> list[float]:
        with _empty_cache("NUMBA_CACHE_DIR"), _empty_cache("TOKENFEED_CACHE"):
            return first_batch()

    def from_image() -> list[float]:
        with _empty_cache("TOKENFEED_CACHE"):
            return first_batch()

    with _empty_cache("NUMBA_CACHE_DIR"):
        compiling = run_command([sys.executable, "-m", "tokenfeed.tools", "compile"])[0]
        first_batch()
        machines = {"new": new_machine, "new, after `tokenfeed compile`": from_image, "warm": first_batch}
        found = {
            name: [Samples(figures) for figures in zip(*each, strict=True)]
            for name, each in interleave(machines, runs).items()
        }
    yield Table(
        "CPU seconds from a process's start to its first `Pack` batch",
        ["machine", "imports", "in all"],
        [[name, *figures] for name, figures in found.items()],
        f"A new machine has no kernels and no stored plan. `tokenfeed compile` took {compiling:.0f} s.",
    )
    for name in list(machines)[:2]:
        yield Target(
            f"first batch on a machine that is {name}, to a warm one",
            found[name][1] / found["warm"][1],
            "at most",
            3,
        )
