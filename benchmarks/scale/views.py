"""Views of the largest corpus: choosing and planning, starting, a worker's memory, and finding documents."""

import functools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from tokenfeed.shards import Corpus
from tokenfeed.shards.corpus import choice_of, reader_of
from tokenfeed.shards.format.manifest import Annotation, read_manifest, write_manifest
from tokenfeed.shards.storage.opening import open_store
from tokenfeed.shards.views.table import write_annotations
from tokenfeed.stream import TokenStream

from ..data import Data, made
from ..host import Host
from ..measuring import compare
from ..report import Table, Target
from ..tally import require
from .corpora import PACK, brief, repeated, sizes
from .planning import RANKS, WORKER_BATCHES, first_plan, worker_memory

_HALF, _ONE_PERCENT = "quality < 0.5", "quality < 0.01"
_DOCUMENTS = 100


def scored(data: Data, tokens: int) -> Corpus:
    """`repeated`, with a column `quality` that is uniform from 0 to 1, and a column `cell` from 0 to 999."""

    def make(path: Path) -> None:
        base = repeated(data, tokens)
        shutil.copytree(base.url, path, copy_function=os.link, ignore=shutil.ignore_patterns("plans"))
        store = open_store(path)
        manifest = read_manifest(store)

        @functools.cache
        def file_for(documents: int) -> str:
            random = np.random.RandomState(0)
            return write_annotations(
                store,
                pa.table({"quality": random.rand(documents), "cell": random.randint(1000, size=documents)}),
            )

        replace = msgspec.structs.replace
        shards = [replace(shard, annotations=(file_for(shard.documents),)) for shard in manifest.shards]
        write_manifest(
            store,
            replace(
                manifest,
                annotations=(Annotation("quality", "float64", 0), Annotation("cell", "int64", 0)),
                shards=shards,
            ),
        )

    return Corpus(made(data.folder / "scale" / f"annotated-{brief(tokens)}", make))


def start(source: str, where: str) -> Iterator[list[float]]:
    """A job: the seconds from opening the corpus to `len` and a batch of its saved view, and that `len`."""
    began = time.perf_counter()
    loader = TokenStream(Corpus(source).select(where), PACK, dp_rank=0, dp_world_size=RANKS).loader()
    steps = len(loader)
    next(iter(loader))
    yield [time.perf_counter() - began, steps]


def find(source: str, where: str) -> Iterator[float]:
    """A job: the seconds that `positions_of` takes for documents from all over a view."""
    view = Corpus(source).select(where)
    stream, starts = TokenStream(view, PACK), reader_of(view).document_starts
    shards = np.linspace(0, len(starts) - 2, _DOCUMENTS).astype(np.int64).tolist()
    documents = {int(starts[shard]) + int(choice_of(view).mask(shard).argmax()) for shard in shards}
    len(stream)
    began = time.perf_counter()
    found = stream.positions_of(sorted(documents))
    taken = time.perf_counter() - began
    require("The documents found", set(found.document.tolist()), documents)
    yield taken


def view_worker_memory(source: str, where: str, batches: int) -> Iterator[int]:
    """A job: `worker_memory` on a view."""
    return worker_memory(Corpus(source).select(where), batches)


def _start(host: Host, corpus: Corpus, steps: int) -> float:
    taken, found = host.once("start", source=corpus.url, where=_HALF)
    require("The steps of the view", found, steps)
    return taken


def views(data: Data, runs: int) -> Iterator[Table | Target]:
    tokens = sizes(data)[0 if data.quick else -1]
    corpus, size = scored(data, tokens), brief(tokens)
    if not runs:
        return
    # This compiles the kernels, which happens once for an installation.
    first_plan(scored(data, 10**6), _HALF)
    alone, _, _ = first_plan(corpus)
    seconds, memory, steps = first_plan(corpus, _HALF)
    with Host("scale.views") as host:
        found = compare(
            {
                "start": functools.partial(_start, host, corpus, steps),
                "find": functools.partial(host.once, "find", source=corpus.url, where=_HALF),
            },
            runs,
        )
        first_plan(corpus, _ONE_PERCENT)
        batches = 3 if data.quick else WORKER_BATCHES // 4
        worker = host.once("view_worker_memory", source=corpus.url, where=_ONE_PERCENT, batches=batches) / 1e6
    targets = [
        Target(
            f"`select` and a first plan of {size} tokens, to the plan alone", seconds / alone, "at most", 3
        ),
        Target("memory of that `select` and plan", memory / 1e6, "at most", 2000, " MB"),
        Target("`len` and the first batch of the saved view", found["start"], "at most", 2, " s"),
        Target("a worker's memory on a view of 1%", worker, "under", 1000, " MB"),
        Target(f"`positions_of` for {_DOCUMENTS} documents", found["find"], "at most", 10, " s"),
    ]
    yield Table(
        f"Views of {size} tokens",
        ["measure", "result"],
        [
            ["`tokenfeed plan --save`, s", alone],
            [f'the same with `--where "{_HALF}"`, s', seconds],
            *([f"{each.measure},{each.unit}", each.value] for each in targets[1:]),
        ],
        "The filter chooses half of the documents, at random, by a column of 64-bit fractions. Each plan is "
        "one run of the whole command. The first batch is timed after imports, in a process that has opened "
        "nothing.",
    )
    yield from targets
