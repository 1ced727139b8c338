"""The page's plots, as SVG data URLs. No user's text enters them, so none can act as math or markup."""

import base64
import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from ....shards.arrays import Array
from ..lengths import Bin
from ..printing import percent

#: The colours of the sources, from the largest share down. All further sources get the last one.
COLOURS = ("#3b6fb6", "#e08a2e", "#3f9b78", "#c9566b", "#8767b8", "#3aa5bd", "#a68a3c", "#c46fae", "#8a929c")
_INK, _FAINT, _PALE = "#2b313a", "#e3e6ea", "#a9c0e2"
#: The width of every plot.
_INCHES = 9.6


def plot_lengths(bins: Sequence[Bin], width: int) -> str:
    axes, ends = _axes(2.8), np.log2([each.longest for each in bins])
    # Each bar stands between the ticks of its bin's shortest and longest length.
    axes.bar(ends - 0.71, [each.documents for each in bins], 0.42, color=COLOURS[0], label="of documents")
    axes.bar(ends - 0.29, [each.tokens for each in bins], 0.42, color=_PALE, label="of tokens")
    axes.axvline(np.log2(width), color=_INK, linestyle="--", linewidth=1, label=f"a row: {width:,} tokens")
    powers = range(int(min(ends[0] - 1, np.log2(width))), int(max(ends[-1], np.ceil(np.log2(width)))) + 1)
    axes.set_xlim(powers[0] - 0.1, powers[-1] + 0.1)
    powers = powers[:: math.ceil(len(powers) / _INCHES / 2.2)]
    axes.set_xticks(powers, [_brief(power) for power in powers])
    axes.set_xlabel("tokens in a document", color=_INK)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", color=_FAINT)
    axes.figure.legend(frameon=False, ncols=3, loc="outside upper left", labelcolor=_INK)
    return _data_url(axes)


def plot_fill(plans: dict[str, Any], chosen: str) -> str:
    axes = _axes(1.6)
    fills = [plan.get("fill", 0) for plan in plans.values()]
    axes.barh(list(plans), 1, 0.7, color=_FAINT)
    axes.barh(list(plans), fills, 0.7, color=[COLOURS[0] if name == chosen else _PALE for name in plans])
    for number, fill in enumerate(fills):
        axes.text(1.02, number, percent(fill) if fill else "not possible", va="center", color=_INK)
    axes.set(xlim=(0, 1.01), xticks=[])
    axes.spines["bottom"].set_visible(False)
    axes.invert_yaxis()
    return _data_url(axes)


def plot_shares(steps: Array, tokens: Array, changes: Sequence[int], first_label: str) -> str:
    """`tokens` is (windows, colours), and `steps` has the bounds of the windows."""
    axes = _step_axes(2.6, steps[-1])
    shares = tokens / tokens.sum(axis=1, keepdims=True)
    axes.stackplot(steps, np.vstack([shares, shares[-1:]]).T, colors=COLOURS, step="post", linewidth=0)
    labelled = -math.inf
    for number, step in enumerate(changes) if len(changes) > 1 else ():
        axes.axvline(step, color="white", linewidth=2 * bool(number))
        # A label needs a quarter of an inch.
        if step - labelled > steps[-1] / _INCHES / 4:
            axes.text(step, 1.03, str(number + 1) if number else first_label, color=_INK)
            labelled = step
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _data_url(axes)


def plot_passes(steps: Sequence[int], passes: Array, colours: Sequence[str]) -> str:
    """`passes` is (steps, sources)."""
    axes = _step_axes(2.2, steps[-1])
    for source_passes, colour in zip(passes.T, colours, strict=True):
        axes.plot(steps, source_passes, color=colour, linewidth=2, clip_on=False)
    axes.set_ylim(0)
    axes.grid(axis="y", color=_FAINT)
    return _data_url(axes)


def plot_row_lengths(steps: Sequence[int], lengths: Sequence[int]) -> str:
    """Each length holds from one of the `steps` to the next."""
    axes = _step_axes(1.8, steps[-1])
    axes.stairs(lengths, steps, color=_INK, linewidth=2, baseline=None)
    axes.set_yscale("log")
    axes.minorticks_off()
    ticks = sorted(set(lengths))[::-1]
    ticks = ticks[:: math.ceil(len(ticks) / 5)]
    axes.set_yticks(ticks, [f"{length:,}" for length in ticks])
    axes.set_ylim(min(lengths) / 1.5, max(lengths) * 1.5)
    axes.grid(axis="y", color=_FAINT)
    return _data_url(axes)


def _step_axes(height: float, steps: float) -> Axes:
    axes = _axes(height)
    axes.set_xlim(0, steps)
    axes.set_xlabel("step", color=_INK)
    axes.xaxis.set_major_locator(MaxNLocator(int(_INCHES), integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return axes


def _brief(power: int) -> str:
    return f"{1 << power % 10}{('', 'K', 'M', 'G', 'T')[power // 10]}" if power >= 0 else "0"


def _axes(height: float) -> Axes:
    axes = Figure((_INCHES, height), layout="constrained").subplots()
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(_FAINT)
    axes.tick_params(length=0, pad=6, labelcolor=_INK)
    axes.set_axisbelow(True)
    return axes


def _data_url(axes: Axes) -> str:
    out, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    # With a fixed salt and no date, the same plan gives the same page.
    with matplotlib.rc_context({"svg.hashsalt": "tokenfeed"}):
        figure.savefig(out, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(out.getvalue()).decode()
