"""A forked run from its start to the end of its last fork's epoch, as JSON values and as rows of a table."""

import itertools
from collections.abc import Iterator
from typing import Any

from ....stream.planning.timeline import Timeline
from ....stream.reports.summary import find_consumed
from ..printing import percent, table
from ..streams import settings_text, step_of


def epoch_stretches(timeline: Timeline, ranks: int) -> Iterator[tuple[range, range]]:
    """Stretches of epochs of one length, each with its steps, up to the end of the last fork's epoch.

    An epoch with a fork is a stretch by itself. All epochs between two forks are one, however many they are.
    """
    epoch = step = 0
    while epoch <= timeline.last.start.epoch:
        epochs = range(epoch, epoch + timeline.epochs_alike(epoch))
        steps = range(step, step + len(epochs) * timeline.steps(epoch, 0, ranks).count)
        yield epochs, steps
        epoch, step = epochs.stop, steps.stop


def describe_run(timeline: Timeline, ranks: int) -> list[dict[str, Any]]:
    """An entry for the start, for each fork and for each stage of a mixture. It lasts until the next one.

    `tokens` and `share` count only that entry's batches. `passes` counts the whole run up to its end.
    """
    last = timeline.last.start.epoch
    firsts = {epochs.start: steps.start for epochs, steps in epoch_stretches(timeline, ranks)}
    points = [*_beginnings(timeline), (last, len(timeline.sequence(last)))]
    steps = [firsts[epoch] + step_of(timeline.steps(epoch, 0, ranks), position) for epoch, position in points]
    entries, before = [], [0] * len(timeline.last.corpora)
    for (point, end), (step, stop) in zip(itertools.pairwise(points), itertools.pairwise(steps), strict=True):
        period, after = timeline.at(*point), find_consumed(timeline, *end)
        tokens = [source.tokens - earlier for source, earlier in zip(after, before, strict=True)]
        before, total = [source.tokens for source in after], sum(tokens)
        sources = [
            {"url": source.url, "tokens": count, "share": count / max(total, 1), "passes": source.passes}
            for source, count in zip(after, tokens, strict=True)
        ]
        entries.append(
            {"step": step, "steps": stop - step, "epoch": point[0], "position": point[1], "tokens": total}
            | {
                "settings": settings_text(timeline, period),
                "row_length": period.layout.width,
                "sources": sources,
            }
        )
    return entries


def _beginnings(timeline: Timeline) -> list[tuple[int, int]]:
    """The epoch and position at which each period, and each stage of a mixture, begins."""
    points: set[tuple[int, int]] = set()
    for period in timeline.since():
        epoch = period.start.epoch
        stages = [(epoch, first) for first in timeline.sequence(epoch).starts[:-1] if period.blends]
        points |= {period.start, *(point for point in stages if timeline.at(*point) is period)}
    return sorted(points)


def entry_title(entry: dict[str, Any]) -> str:
    where = f"position {entry['position']:,} of epoch {entry['epoch']:,}"
    return f"From step {entry['step']:,} ({where}): {entry['settings']}"


def source_rows(report: dict[str, Any]) -> list[list[str]]:
    """The share, tokens, passes and URL of each of a plan's or an entry's sources."""
    return [
        [percent(source["share"]), f"{source['tokens']:,}", f"{source['passes']:,.2f}", source["url"]]
        for source in report["sources"]
    ]


def run_lines(entries: list[dict[str, Any]]) -> Iterator[str]:
    for entry in entries:
        rows = source_rows({"sources": [source for source in entry["sources"] if source["tokens"]]})
        yield from ("", entry_title(entry))
        yield from table([["share", "tokens", "passes by then", "source"], *rows], ">>><")
