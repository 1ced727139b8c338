"""A forked run from its start to the end of its last fork's epoch, as JSON values and as rows of a table."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

from ...stream.planning.steps import Steps
from ...stream.reading.pipeline import Pipeline
from ...stream.reports.consumption import find_consumed
from .printing import percent, table


def step_of(steps: Steps, position: int) -> int:
    """The step that holds a position. For the end of the epoch, the number of steps."""
    return bisect.bisect_right(range(steps.count + 1), position, key=steps.position) - 1


def first_steps(pipeline: Pipeline, ranks: int) -> list[int]:
    """The steps before each epoch of the run, and then all of its steps."""
    counts = (pipeline.steps(epoch, 0, ranks).count for epoch in range(pipeline.start[0] + 1))
    return [0, *itertools.accumulate(counts)]


def describe_run(pipeline: Pipeline, ranks: int) -> list[dict[str, Any]]:
    """An entry for the start, for each fork and for each stage of a mixture. It lasts until the next one.

    `tokens` and `share` are the entry's own, and `passes` are those of the run at the entry's end.
    """
    last, firsts = pipeline.start[0], first_steps(pipeline, ranks)
    points = [*_beginnings(pipeline), (last, len(pipeline.sequence(last)))]
    steps = [firsts[epoch] + step_of(pipeline.steps(epoch, 0, ranks), position) for epoch, position in points]
    entries, before = [], [0] * len(pipeline.corpora)
    for (point, end), (step, stop) in zip(itertools.pairwise(points), itertools.pairwise(steps), strict=True):
        own, after = pipeline.in_force(*point), find_consumed(pipeline, *end)
        tokens = [source.tokens - earlier for source, earlier in zip(after, before, strict=True)]
        before, total = [source.tokens for source in after], sum(tokens)
        sources = [
            {"url": source.url, "tokens": count, "share": count / max(total, 1), "passes": source.passes}
            for source, count in zip(after, tokens, strict=True)
        ]
        entries.append(
            {"step": step, "steps": stop - step, "epoch": point[0], "position": point[1], "tokens": total}
            | {"settings": settings_text(own), "row_length": own.layout.width, "sources": sources}
        )
    return entries


def _beginnings(pipeline: Pipeline) -> list[tuple[int, int]]:
    points: set[tuple[int, int]] = set()
    for own in pipeline.chain():
        epoch = own.start[0]
        stages = [(epoch, first) for first in pipeline.sequence(epoch).starts[:-1] if own.blends]
        points |= {own.start, *(point for point in stages if pipeline.in_force(*point) is own)}
    return sorted(points)


def settings_text(pipeline: Pipeline) -> str:
    """What decides a pipeline's own batches, so that a setting that differs from the run's is seen."""
    objective = "no objective" if pipeline.objective is None else pipeline.objective.describe()
    stages = pipeline.course(pipeline.start[0]).sequence.stages
    lanes = ", ".join(str(stage.lanes.number) for stage in stages)
    others = ", no shuffle" * (not pipeline.shuffle) + ", drop_last" * pipeline.drop_last
    return f"{pipeline.layout.describe()}, {objective}, seed {pipeline.seed}{others}, lanes {lanes}"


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
