"""The parts of `make bench` for long rows: what `balance` saves, what it costs, and its effect on a loss."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenfeed.shards.arrays import Array
from tokenfeed.stream import Concat, Loader, Mix, Pack, TokenStream
from tokenfeed.stream.loading.feed import timeline_of
from tokenfeed.stream.reports.attention import dense_cost, estimate_idle, idle_share

from .data import Data
from .epochs import epochs
from .measuring import Samples
from .ours import real_tokens
from .race import Entry, Track
from .report import Table, Target
from .scale.tiny_model import VOCABULARY, WIDTH, WINDOWS, train

_RANKS, _MODEL_WIDTH = 8, 4096
_ROWS = {"32K": 32_768, "128K": 131_072}
_OPTIONS = {"align": 16, "balance": _RANKS}
_STEPS, _HELD_OUT_STEPS = 250, 32
_CELL = np.dtype([(key, np.int32) for key in ("input_ids", "position_ids", "labels")])


def _idle_in_epoch(stream: TokenStream) -> float:
    costs = np.array([np.square(batch.pieces.length).sum() for batch in stream])
    return idle_share(dense_cost(stream.layout, _MODEL_WIDTH, causal=True) + costs, _RANKS)


def idle(data: Data, runs: int) -> Iterator[Table | Target]:
    corpus, rows = data.corpus("code"), []
    if not runs:
        return
    for kind in (Pack, Concat):
        for name, width in _ROWS.items():
            layouts = (kind(width, batch_size=1, balance=run) for run in (None, _RANKS))
            streams = [TokenStream(corpus, layout) for layout in layouts]
            usual, balanced = (100 * _idle_in_epoch(stream) for stream in streams)
            [span] = timeline_of(streams[1]).sequence(0).spans
            planned = estimate_idle(span, 0, _RANKS, _MODEL_WIDTH, causal=True)
            ratio, estimate = balanced / usual, f"{planned.unbalanced:.1%} and {planned.balanced:.1%}"
            rows.append([f"`{kind.__name__}`, {name}", usual, balanced, ratio, estimate])
            yield Target(f"idle time with `balance`, to that without: {rows[-1][0]}", ratio, "at most", 0.4)
    yield Table(
        f"Modelled idle time on the code, with {_RANKS} ranks of one row and a width of {_MODEL_WIDTH:,}",
        ["rows", "% idle", f"with `balance={_RANKS}`", "ratio", "`tokenfeed plan` estimates"],
        rows,
        "The costs are those of every batch of a real epoch, in operations of a dense transformer.",
    )


def packed(source: str, width: int, options: dict[str, int]) -> Iterator[dict[str, Any]]:
    loader = TokenStream(source, Pack(width, batch_size=1, **options)).loader()

    def epoch(number: int) -> Loader:
        loader.set_epoch(number)
        return loader

    return epochs(epoch, operator.itemgetter("input_ids"), real_tokens)


def streaming(data: Data, runs: int) -> Iterator[Table | Target]:
    source, expected, rows = data.corpus("code").url, data.tally("code"), []
    if not runs:
        return
    with Track() as track:
        for name, width in _ROWS.items():
            entries = {
                label: Entry(
                    "long_context", "packed", {"source": source, "width": width, "options": own}, expected
                )
                for label, own in {"plain": {}, "both": _OPTIONS}.items()
            }
            plain, both = track.race(entries, runs).values()
            ratio = both.rate / plain.rate
            rows.append([name, plain.rate, both.rate, ratio, f"{plain.fill:.2%} and {both.fill:.2%}"])
            yield Target(
                f"streaming with `align` and `balance`, to plain `Pack`: {name}", ratio, "at least", 0.9
            )
    options = ", ".join(f"{name}={value}" for name, value in _OPTIONS.items())
    yield Table(
        "Streaming the code in batches of one long row, in M tokens a second",
        ["rows", "plain `Pack`", f"with `{options}`", "ratio", "row fill"],
        rows,
    )


def _steps(stream: TokenStream, count: int) -> tuple[Array, Array]:
    """(steps, rows, width) the cells of so many steps, and the second source's share of each step."""
    cells, tokens = np.empty((count * WINDOWS, WIDTH), _CELL), np.empty((count * WINDOWS, 2))
    for row, batch in enumerate(stream.loader().steps(len(cells))):
        for key in _CELL.names:
            cells[key][row] = batch[key][0].numpy()
        tokens[row] = np.bincount(batch.pieces.source, batch.pieces.length, 2)
    tokens = tokens.reshape(count, WINDOWS, 2).sum(axis=1)
    return cells.reshape(count, WINDOWS, WIDTH), tokens[:, 1] / tokens.sum(axis=1)


def _renumbered(cells: Array, small: Array) -> Array:
    cells = cells.copy()
    cells["input_ids"] = small[cells["input_ids"]]
    cells["labels"] = np.where(cells["labels"] < 0, -100, cells["input_ids"])
    return cells


def training(data: Data, runs: int) -> Iterator[Table | Target]:
    """Each run is a seed. Short lines and long files make cost and source go together, the worst case."""
    trained, held = zip(*(data.corpus(text).split(0.1) for text in ("lines", "code")), strict=True)
    if not runs:
        return
    steps, layout = 25 if data.quick else _STEPS, Pack(WIDTH, batch_size=1)
    held_out, _ = _steps(TokenStream(Mix(dict.fromkeys(held, 1), tokens=10**6), layout), _HELD_OUT_STEPS)
    small = np.zeros(held[0].tokenizer.size, np.int32)
    common = np.bincount(held_out["input_ids"].ravel()).argsort(kind="stable")[::-1][: VOCABULARY - 1]
    small[common] = np.arange(len(common)) + 1
    mix, found = Mix(dict.fromkeys(trained, 1), tokens=steps * WINDOWS * WIDTH), {}
    for run in (None, _RANKS, WINDOWS):
        spreads, losses = [], []
        for seed in range(runs):
            stream = TokenStream(mix, dataclasses.replace(layout, balance=run), seed=seed)
            cells, shares = _steps(stream, steps)
            spreads.append(100 * shares.std())
            losses.append(
                train(_renumbered(cells, small), _renumbered(held_out, small), seed, checks=1).held_out[steps]
            )
        found[run] = Samples(spreads), Samples(losses)
    yield Table(
        f"A tiny GPT-2 after {steps} steps of {WINDOWS} rows, half lines and half code, over {runs} seeds",
        ["`balance`", "the code's share of a step: standard deviation, in points", "held-out loss", "change"],
        [
            [str(run or "none"), spreads, losses, Samples(map(operator.sub, losses, found[None][1]))]
            for run, (spreads, losses) in found.items()
        ],
        "A seed has the same rows and first weights in each line, so only the order differs.",
    )
