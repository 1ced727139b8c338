"""How closely a mixture keeps its shares along the global sequence."""

from collections.abc import Iterator

import numpy as np

from tokenfeed.shards.arrays import Array, starts_of
from tokenfeed.stream import Concat, Mix, TokenStream

from ..data import Data
from ..report import Table, Target
from ..tally import require
from .corpora import PACK, brief, repeated

#: The mean length of each source's documents, and its weight. The last is the light source.
_SOURCES = {50: 0.3, 500: 0.449, 5000: 0.25, 1000: 0.001}
_LAYOUTS = [PACK, Concat(PACK.seq_len, batch_size=PACK.batch_size)]


def worst_misses(tokens: Array, weights: Array, window: int, to: Array | None = None) -> Array:
    """For each source, in points, over all shortest runs of batches that hold `window` tokens.

    `tokens` is (batches, sources). For a ramp, the shares move from `weights` to `to`.
    """
    before = np.stack([starts_of(column) for column in tokens.T], axis=1)
    totals = before.sum(axis=1)
    stops = totals.searchsorted(totals + window)
    inside = stops < len(totals)
    windows = before[stops[inside]] - before[inside]
    if to is not None:
        middles = (totals[stops[inside]] + totals[inside]) / 2 / totals[-1]
        weights = weights + middles[:, None] * (to - weights)
    return 100 * np.abs(windows / windows.sum(axis=1, keepdims=True) - weights).max(axis=0)


def longest_gap(tokens: Array, source: int) -> int:
    """The most tokens in consecutive batches that have nothing of a source."""
    before, present = starts_of(tokens.sum(axis=1)), np.flatnonzero(tokens[:, source])
    return int((before[np.append(present, len(tokens))] - before[np.append(0, present + 1)]).max())


def shares(data: Data, runs: int) -> Iterator[Table | Target]:
    budget, window = (10**8, 10**7) if data.quick else (3 * 10**9, 10**8)
    weights = {repeated(data, budget, mean): weight for mean, weight in _SOURCES.items()}
    if not runs:
        return
    rows, light = [], len(weights) - 1
    for layout in _LAYOUTS:
        stream, name = TokenStream(Mix(weights, tokens=budget), layout), type(layout).__name__
        pieces = (batch.pieces for batch in stream)
        tokens = np.array([np.bincount(each["source"], each["length"], len(weights)) for each in pieces], int)
        planned = [source.tokens for source in stream.summary().sources]
        require("The tokens of each source", tokens.sum(axis=0).tolist(), planned)
        misses = worst_misses(tokens, np.array(list(weights.values())), window).tolist()
        usual = budget / np.count_nonzero(tokens[:, light])
        rows.append([f"`{name}`", *misses, usual / 1e6, longest_gap(tokens, light) / 1e6])
        yield Target(f"worst miss of a share, `{name}`", max(misses), "at most", 0.5, " points")
    yield Table(
        f"The worst miss of each share in any {brief(window)} tokens of {brief(budget)}, in points",
        [
            "layout",
            *(f"weight {weight}, documents of {mean:,}" for mean, weight in _SOURCES.items()),
            "light source: mean gap, M tokens",
            "longest gap, M tokens",
        ],
        rows,
        "Counted in every batch of the global sequence, with the default `lanes`. A window may start at any "
        "batch. A gap lies between two batches that hold some of the source of weight 0.001.",
    )
