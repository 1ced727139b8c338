"""A forked run from its start to the end of its last fork's epoch, as JSON values and as rows of a table."""

import itertools
from collections.abc import Iterator
from typing import Any

from ....stream.planning.step_log import Numbering
from ....stream.planning.timeline import Timeline
from ....stream.reports.summary import find_consumed
from ..printing import percent, table
from ..streams import settings_text


def epoch_stretches(timeline: Timeline) -> Iterator[range]:
    """Stretches of epochs of one length, up to the last fork's epoch.

    An epoch with a fork is a stretch by itself. All epochs between two forks are one, however many they are.
    """
    epochs = range(0)
    while epochs.stop <= timeline.last.start.epoch:
        yield (epochs := range(epochs.stop, epochs.stop + timeline.epochs_alike(epochs.stop)))


def describe_run(numbering: Numbering) -> list[dict[str, Any]]:
    """An entry for the start, for each fork and for each stage of a mixture. It lasts until the next one.

    `tokens` and `share` count only that entry's batches. `passes` counts the whole run up to its end.
    """
    timeline, last = numbering.timeline, numbering.timeline.last.start.epoch
    points = [*_beginnings(timeline), (last, len(timeline.sequence(last)))]
    steps = list(itertools.starmap(numbering.update_at, points))
    entries, before = [], [0] * len(timeline.last.corpora)
    for (point, end), (step, stop) in zip(itertools.pairwise(points), itertools.pairwise(steps), strict=True):
        period, after = timeline.at(*point), find_consumed(timeline, *end)
        tokens = [source.tokens - earlier for source, earlier in zip(after, before, strict=True)]
        before, total = [source.tokens for source in after], sum(tokens)
        sources = [
            vars(source) | {"tokens": count, "share": count / max(total, 1)}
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
    """The share, tokens, passes, name and URL of each of a plan's or an entry's sources."""
    return [
        [percent(each["share"]), f"{each['tokens']:,}", f"{each['passes']:,.2f}", each["name"], each["url"]]
        for each in report["sources"]
    ]


def run_lines(entries: list[dict[str, Any]]) -> Iterator[str]:
    for entry in entries:
        rows = source_rows({"sources": [source for source in entry["sources"] if source["tokens"]]})
        yield from ("", entry_title(entry))
        yield from table([["share", "tokens", "passes by then", "source", ""], *rows], ">>><<")
