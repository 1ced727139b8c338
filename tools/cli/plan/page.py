"""A plan as one self-contained HTML page."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from ....shards.arrays import Array
from ....stream.planning.step_log import Numbering
from ....stream.planning.timeline import Timeline
from ....stream.reading.reader import read_batch, read_positions
from ....stream.reports.explain import find_origins, input_rows
from ...terminal import printable
from ..cells import labelled_cells, piece_cells
from ..lengths import MOST_SHARDS, blend_lengths, measure_lengths
from ..printing import counted, percent
from . import plots
from .forks import entry_title, source_rows
from .groups import group_rows
from .page_template import TEMPLATE
from .report import comparison_notes, figure_rows, title
from .shares import count_run_shares

_MOST_ROWS = 32
_MOST_BATCHES = 8
_LEAST_SHARDS = 4


class _Bar(NamedTuple):
    """A piece in the picture of the rows. `left` and `width` are percentages of a row.

    `faint` has the start and width of each run of tokens that are not labels, as percentages of the piece.
    """

    left: float
    width: float
    colour: str
    hint: str
    faint: list[tuple[float, float]]


def make_page(numbering: Numbering, report: dict[str, Any]) -> str:
    """`report` is what `tokenfeed plan --compare --json` prints."""
    timeline, sources, plans = numbering.timeline, report["sources"], report["compare"]
    first, width = timeline.at(0, 0), max(each.layout.width for each in timeline.since())
    used = [number for number, source in enumerate(sources) if source["tokens"]]
    shards = max(_LEAST_SHARDS, MOST_SHARDS // len(used))
    lengths = blend_lengths(
        [measure_lengths(timeline.last.corpora[number], shards) for number in used],
        [sources[number]["passes"] for number in used],
    )
    by_share = np.argsort([-source["share"] for source in sources], kind="stable")
    colour_numbers = np.minimum(by_share.argsort(), len(plots.COLOURS) - 1)
    colours = [plots.COLOURS[number] for number in colour_numbers]
    chosen = type(first.layout).__name__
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
        objective="None" if first.objective is None else first.objective.describe(),
        seed=first.seed,
        headlines=[
            (f"{report['steps']:,}", "steps an epoch"),
            (f"{report['tokens']:,}", "tokens"),
            (percent(report["fill"]), "row fill"),
            (f"{report['tokens_truncated'] + report['tokens_dropped']:,}", "tokens left out"),
        ],
        batches=_picture(timeline, colours, 100 / width),
        width=f"{width:,}",
        lengths=lengths,
        lengths_plot=plots.plot_lengths(lengths.histogram(), width),
        fill_plot=plots.plot_fill(plans, chosen),
        layouts=list(plans),
        chosen=chosen,
        figures=figure_rows(list(plans.values())),
        notes=comparison_notes(plans),
        sources=list(zip(colours, source_rows(report), strict=True)),
        shares=_shares(numbering, colour_numbers, report) if len(sources) > 1 else None,
        by=report.get("by"),
        groups=_groups(report),
        run=_run(report["run"], colours) if report["run"] else None,
    )


def _picture(timeline: Timeline, colours: Sequence[str], scale: float) -> list[dict[str, Any]]:
    """The first rows of the first batches, or in a run with forks, of the first batch after each."""
    if timeline.is_forked:
        periods = timeline.since()
        chosen = np.unique(np.linspace(0, len(periods) - 1, _MOST_BATCHES, dtype=int)).tolist()
        batches = [read_batch(timeline, *periods[number].start) for number in chosen]
        most = _MOST_ROWS // _MOST_BATCHES
    else:
        positions = range(min(len(timeline.sequence(0)), _MOST_BATCHES))
        batches, most = list(read_positions(timeline.sequence(0), 0, positions)), _MOST_ROWS // 4
    origins = find_origins(batches, timeline.last.sources)
    pictured, room = [], _MOST_ROWS
    for rows in batches:
        batch = timeline.collate(rows)
        rows = input_rows(rows, batch)
        height, width = batch["input_ids"].shape
        # Only a few rows of each batch, so that the picture shows how the widths of batches differ.
        bars: list[list[_Bar]] = [[] for _ in range(min(height, most, room))]
        period = timeline.at(rows.epoch, rows.position)
        # Where inputs are never labels, drawing all of them faint would say nothing.
        labelled = labelled_cells(period, rows, batch) | (
            period.objective is None or period.objective.decodes
        )
        pieces = zip(piece_cells(rows, batch), batch.pieces, rows.pieces["document"].tolist(), strict=True)
        for (row, columns), piece, number in pieces:
            if row < len(bars):
                size, origin = columns.stop - columns.start, origins[number].origin
                hint = f"{origin.input}:{origin.line}, document {piece.document}, {counted(size, 'token')}"
                faint = _unlabelled(labelled[row, columns])
                bars[row].append(
                    _Bar(columns.start * scale, size * scale, colours[piece.source], hint, faint)
                )
        if bars:
            where = {"epoch": rows.epoch, "position": rows.position}
            pictured.append(
                where | {"shape": f"{height:,} × {width:,}", "width": width * scale, "rows": bars}
            )
        room -= len(bars)
    return pictured


def _unlabelled(labelled: Array) -> list[tuple[float, float]]:
    edges = np.flatnonzero(np.diff(labelled, prepend=True, append=True)) * 100 / len(labelled)
    return list(zip(edges[::2].tolist(), (edges[1::2] - edges[::2]).tolist(), strict=True))


def _groups(report: dict[str, Any]) -> list[tuple[list[str], float, float]]:
    """Each group's row, and the lengths of its bars for tokens and repeats, as percentages of the longest."""
    groups = report.get("groups", [])
    most = {key: max((each[key] for each in groups), default=0) or 1 for key in ("tokens", "repeats")}
    return [
        (row, 100 * each["tokens"] / most["tokens"], 100 * each["repeats"] / most["repeats"])
        for row, each in zip(group_rows(report), groups, strict=True)
    ]


def _shares(numbering: Numbering, colour_numbers: Array, report: dict[str, Any]) -> dict[str, Any]:
    shares = count_run_shares(numbering)
    by_colour = shares.tokens @ (colour_numbers[:, None] == np.arange(colour_numbers.max() + 1))
    changes = [each["step"] for each in report["run"] or report["stages"]]
    first_label = "1" if report["run"] else "stage 1"
    plot = plots.plot_shares(shares.bounds, by_colour, changes, first_label)
    return {"plot": plot, "exact": shares.exact}


def _run(entries: list[dict[str, Any]], colours: Sequence[str]) -> dict[str, Any]:
    steps = [0, *(entry["step"] + entry["steps"] for entry in entries)]
    passes = [[0] * len(colours), *([source["passes"] for source in entry["sources"]] for entry in entries)]
    return {
        "titles": [entry_title(entry) for entry in entries],
        "passes": plots.plot_passes(steps, np.array(passes), colours),
        "rows": plots.plot_row_lengths(steps, [each["row_length"] for each in entries]),
    }
