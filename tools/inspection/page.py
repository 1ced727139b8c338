"""A plan as one self-contained HTML page."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from ...shards.arrays import Array
from ...stream import TokenStream
from ...stream.loading.feed import pipeline_of
from ...stream.reports.explain import find_origins
from ..terminal import printable
from . import plots
from .batches import labelled_cells, piece_cells
from .lengths import MOST_SHARDS, blend_lengths, measure_lengths
from .page_template import TEMPLATE
from .planning import comparison_notes, figure_rows, source_rows, title
from .printing import counted, percent
from .shares import count_shares

_MOST_ROWS = 32
_MOST_BATCHES = 8
_LEAST_SHARDS = 4


class _Bar(NamedTuple):
    """A piece in the picture, in percent of a row. `faint` has its unlabelled runs, in percent of itself."""

    left: float
    width: float
    colour: str
    hint: str
    faint: list[tuple[float, float]]


def make_page(stream: TokenStream, report: dict[str, Any]) -> str:
    """`report` is what `tokenfeed plan --compare --json` prints."""
    sequence, sources, plans = pipeline_of(stream).sequence(0), report["sources"], report["compare"]
    used = [number for number, source in enumerate(sources) if source["tokens"]]
    shards = max(_LEAST_SHARDS, MOST_SHARDS // len(used))
    lengths = blend_lengths(
        [measure_lengths(sequence.recipe.sources.corpora[number], shards) for number in used],
        [sources[number]["passes"] for number in used],
    )
    by_share = np.argsort([-source["share"] for source in sources], kind="stable")
    tints = np.minimum(by_share.argsort(), len(plots.COLOURS) - 1)
    colours = [plots.COLOURS[tint] for tint in tints]
    chosen = type(stream.layout).__name__
    environment = jinja2.Environment(
        autoescape=True,
        # Escape control codes in every value. A macro's output is HTML whose values were escaped already.
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.from_string(TEMPLATE).render(
        title=title(report),
        objective="None" if stream.objective is None else stream.objective.describe(),
        seed=pipeline_of(stream).seed,
        headlines=[
            (f"{report['steps']:,}", "steps an epoch"),
            (f"{report['tokens']:,}", "tokens"),
            (percent(report["fill"]), "row fill"),
            (f"{report['tokens_truncated'] + report['tokens_dropped']:,}", "tokens left out"),
        ],
        batches=_picture(stream, colours),
        width=f"{stream.layout.width:,}",
        lengths=lengths,
        lengths_plot=plots.in_both_widths(plots.plot_lengths, lengths.histogram(), stream.layout.width),
        fill_plot=plots.in_both_widths(plots.plot_fill, plans, chosen),
        layouts=list(plans),
        chosen=chosen,
        figures=figure_rows(list(plans.values())),
        notes=comparison_notes(plans),
        sources=list(zip(colours, source_rows(report), strict=True)),
        shares=_shares(stream, tints, report["steps"]) if len(sources) > 1 else None,
    )


def _picture(stream: TokenStream, colours: Sequence[str]) -> list[dict[str, Any]]:
    """The first rows of the first batches."""
    sequence, scale = pipeline_of(stream).sequence(0), 100 / stream.layout.width
    batches = list(pipeline_of(stream).read(0, range(min(len(sequence), _MOST_BATCHES))))
    origins = find_origins(batches, sequence.recipe.sources)
    pictured, room = [], _MOST_ROWS
    for rows in batches:
        batch = pipeline_of(stream).widen(rows)
        height, width = batch["input_ids"].shape
        # Only a few rows of each batch, so that the picture shows how the widths of batches differ.
        bars: list[list[_Bar]] = [[] for _ in range(min(height, _MOST_ROWS // 4, room))]
        labelled = labelled_cells(stream, rows, batch) | (stream.objective is None)
        for (row, columns), piece, number in zip(
            piece_cells(rows, batch), batch.pieces, rows.pieces["document"].tolist(), strict=True
        ):
            if row < len(bars):
                size, origin = columns.stop - columns.start, origins[number].origin
                hint = f"{origin.input}:{origin.line}, document {piece.document}, {counted(size, 'token')}"
                faint = _unlabelled(labelled[row, columns])
                bars[row].append(
                    _Bar(columns.start * scale, size * scale, colours[piece.source], hint, faint)
                )
        if bars:
            shape = f"{height:,} × {width:,}"
            pictured.append({"position": rows.position, "shape": shape, "width": width * scale, "rows": bars})
        room -= len(bars)
    return pictured


def _unlabelled(labelled: Array) -> list[tuple[float, float]]:
    edges = np.flatnonzero(np.diff(labelled, prepend=True, append=True)) * 100 / len(labelled)
    return list(zip(edges[::2].tolist(), (edges[1::2] - edges[::2]).tolist(), strict=True))


def _shares(stream: TokenStream, tints: Array, steps: int) -> dict[str, Any]:
    sequence = pipeline_of(stream).sequence(0)
    shares, scale = count_shares(sequence), steps / len(sequence)
    by_colour = shares.tokens @ (tints[:, None] == np.arange(tints.max() + 1))
    stage_steps = [start * scale for start in sequence.starts[:-1]]
    plot = plots.in_both_widths(plots.plot_shares, shares.bounds * scale, by_colour, stage_steps)
    return {"plot": plot, "exact": shares.exact}
