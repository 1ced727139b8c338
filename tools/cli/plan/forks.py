"""A forked run from its start to the end of its last fork's epoch, as JSON values and as rows of a table."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

from ....stream.planning.period import Period
from ....stream.planning.sequence import Steps
from ....stream.planning.timeline import Timeline
from ....stream.reports.summary import find_consumed
from ..printing import percent, table


def step_of(steps: Steps, position: int) -> int:
    """The step that holds a position. For the end of the epoch, the number of steps."""
    return bisect.bisect_right(range(steps.count + 1), position, key=steps.position) - 1


def first_steps(timeline: Timeline, ranks: int) -> list[int]:
    """The steps before each epoch of the run, and then all of its steps."""
    counts = (timeline.steps(epoch, 0, ranks).count for epoch in range(timeline.last.start.epoch + 1))
    return [0, *itertools.accumulate(counts)]


def describe_run(timeline: Timeline, ranks: int) -> list[dict[str, Any]]:
    """An entry for the start, for each fork and for each stage of a mixture. It lasts until the next one.

    `tokens` and `share` are the entry's own, and `passes` are those of the run at the entry's end.
    """
    last, firsts = timeline.last.start.epoch, first_steps(timeline, ranks)
    points = [*_beginnings(timeline), (last, len(timeline.sequence(last)))]
    steps = [firsts[epoch] + step_of(timeline.steps(epoch, 0, ranks), position) for epoch, position in points]
    entries, before = [], [0] * len(timeline.last.corpora)
    for (point, end), (step, stop) in zip(itertools.pairwise(points), itertools.pairwise(steps), strict=True):
        own, after = timeline.at(*point), find_consumed(timeline, *end)
        tokens = [source.tokens - earlier for source, earlier in zip(after, before, strict=True)]
        before, total = [source.tokens for source in after], sum(tokens)
        sources = [
            {"url": source.url, "tokens": count, "share": count / max(total, 1), "passes": source.passes}
            for source, count in zip(after, tokens, strict=True)
        ]
        entries.append(
            {"step": step, "steps": stop - step, "epoch": point[0], "position": point[1], "tokens": total}
            | {"settings": settings_text(timeline, own), "row_length": own.layout.width, "sources": sources}
        )
    return entries


def _beginnings(timeline: Timeline) -> list[tuple[int, int]]:
    points: set[tuple[int, int]] = set()
    for own in timeline.since():
        epoch = own.start.epoch
        stages = [(epoch, first) for first in timeline.sequence(epoch).starts[:-1] if own.blends]
        points |= {own.start, *(point for point in stages if timeline.at(*point) is own)}
    return sorted(points)


def settings_text(timeline: Timeline, period: Period) -> str:
    """What decides a period's own batches, so that a setting that differs from the run's is seen."""
    objective = "no objective" if period.objective is None else period.objective.describe()
    stages = timeline.plan_of(timeline.periods.index(period), period.start.epoch).sequence.stages
    lanes = ", ".join(str(stage.lanes.number) for stage in stages)
    others = ", no shuffle" * (not period.shuffle) + ", drop_last" * period.drop_last
    return f"{period.layout.describe()}, {objective}, seed {period.seed}{others}, lanes {lanes}"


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
