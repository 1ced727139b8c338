"""How well global batches are mixed when the corpus is sorted by source, and what that does to training."""

import itertools
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from tokenfeed.shards.arrays import Array, owner_of, starts_of
from tokenfeed.stream.core.kernels import ranges

from .. import ROOT
from ..data import Data
from ..measuring import CORES
from ..report import Table, Target, show
from ..tally import require
from . import orders
from .corpora import PACK, brief
from .orders import RANKS, SOURCES, WEBDATASET_SHARDS, Sorted, Step
from .tiny_model import VOCABULARY, WIDTH, WINDOWS, Losses, train

_RUN = 32
_HELD_OUT_BATCHES = 16
_SMOOTHING = 10
_COLOURS = ["#3b6fb6", "#2b313a", "#8a929c", "#3f9b78", "#e08a2e", "#c9566b"]


def check_order(text: Sorted, steps: list[Step]) -> None:
    first, size = map(np.concatenate, zip(*steps, strict=True))
    order = first.argsort()
    once = np.array_equal(np.append(first[order], len(text.ids)), starts_of(size[order]))
    require("The order has every token once", once, True)


def distances(text: Sorted, steps: list[Step], run: int) -> Array:
    """For each `run` steps, the percentage of tokens that must change source to give the corpus's shares."""
    tokens = np.array(
        [np.bincount(owner_of(text.source_starts, first), size, SOURCES) for first, size in steps]
    )
    runs = np.lib.stride_tricks.sliding_window_view(tokens, min(run, len(steps)), axis=0).sum(axis=2)
    wanted = np.diff(text.source_starts) / len(text.ids)
    return 50 * np.abs(runs / runs.sum(axis=1, keepdims=True) - wanted).sum(axis=1)


def neighbours(text: Sorted, steps: list[Step]) -> float:
    """The percentage of documents that begin in the same step as the one before them in the corpus."""
    step_of = np.zeros(len(text.corpus), np.int64)
    for number, (first, _) in enumerate(steps):
        documents = owner_of(text.starts, first)
        step_of[documents[text.starts[documents] == first]] = number
    return 100 * float(np.mean(step_of[1:] == step_of[:-1]))


def _windows(ids: Array, count: int) -> Array:
    """One from anywhere in each of `count` equal parts. Even spacing would keep hitting the ends of rows."""
    within = np.random.RandomState(int(ids.sum()) % 2**32).random_sample(count)
    firsts = ((np.arange(count) + within) * (len(ids) - WIDTH) / count).astype(np.int64)
    return ids[firsts[:, None] + np.arange(WIDTH)]


def _train_on_each(text: Sorted, found: dict[str, list[Step]]) -> dict[str, Losses]:
    common = np.bincount(text.held_out).argsort(kind="stable")[::-1][: VOCABULARY - 1]
    small = np.zeros(text.corpus.tokenizer.size, np.uint16)
    small[common] = np.arange(len(common)) + 1
    batches = (
        small[np.array([_windows(text.ids[ranges(first, first + size)], WINDOWS) for first, size in steps])]
        for steps in found.values()
    )
    held_out = small[_windows(text.held_out, _HELD_OUT_BATCHES * WINDOWS)]
    with ProcessPoolExecutor(min(CORES, len(found)), multiprocessing.get_context("spawn")) as pool:
        return dict(zip(found, pool.map(train, batches, itertools.repeat(held_out)), strict=True))


def plot(losses: dict[str, Losses], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 4.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for turn, ((name, each), colour) in enumerate(zip(losses.items(), _COLOURS, strict=True)):
        span = min(_SMOOTHING, len(each.training))
        smooth = np.convolve(each.training, np.ones(span) / span, "valid")
        style = {"color": colour, "linewidth": 1.2 if turn else 2, "zorder": 10 - turn}
        left.plot(np.arange(len(smooth)) + span, smooth, label=name, **style)
        right.plot(list(each.held_out), list(each.held_out.values()), **style)
    lowest = min(float(np.quantile(each.training, 0.02)) for each in losses.values())
    highest = max(float(np.quantile(list(each.held_out.values()), 0.9)) for each in losses.values())
    left.set(title=f"Training loss, mean of {_SMOOTHING} steps", ylabel="loss", ylim=(lowest, highest + 0.3))
    right.set(title="Loss on held-out text of all sources")
    for axes in (left, right):
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e3e6ea")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def shuffling(data: Data, runs: int) -> Iterator[Table | Target]:
    text = orders.sorted_corpus(data)
    if not runs:
        return
    ours = orders.tokenfeed_order(text)
    found = {
        "tokenfeed": ours,
        "full permutation": orders.permuted_order(text, len(ours), seed=0),
        "another full permutation": orders.permuted_order(text, len(ours), seed=1),
        "webdataset, buffer of 5,000": orders.webdataset_order(text, len(ours), 5000),
        "webdataset, buffer of 1,000": orders.webdataset_order(text, len(ours), 1000),
        "no shuffle": orders.corpus_order(text, len(ours)),
    }
    for steps in found.values():
        check_order(text, steps)
    losses, picture = _train_on_each(text, found), data.folder / "results" / "shuffle-losses.png"
    plot(losses, picture)
    rows = []
    for name, steps in found.items():
        single, run = distances(text, steps, 1), distances(text, steps, _RUN)
        last = show(losses[name].held_out[len(steps)], digits=4)
        rows.append(
            [
                name,
                float(single.mean()),
                float(single.max()),
                float(run.mean()),
                neighbours(text, steps),
                last,
            ]
        )
    yield Table(
        "Mixing a corpus that is sorted by source",
        [
            "order",
            "distance of a step, %",
            "of the worst step, %",
            f"of {_RUN} steps, %",
            "neighbours in one step, %",
            "final held-out loss",
        ],
        rows,
        f"{SOURCES} equal sources, {brief(len(text.ids))} tokens in all, make {len(ours):,} steps on {RANKS} "
        f"ranks of `{PACK.describe()}`. The distance is the share of tokens that would have to change source "
        "to match the corpus. Neighbours are documents that follow each other in the corpus. webdataset "
        f"shuffles {WEBDATASET_SHARDS} shards, deals them to the ranks, and has a buffer of documents on "
        f"each. The model is a GPT-2 of 2 layers that knows the {VOCABULARY:,} commonest ids, and trains on "
        f"{WINDOWS} random windows of {WIDTH} tokens from each step. The two permutations show how "
        f"much is chance. The losses are plotted in {picture.relative_to(ROOT)}.",
    )
