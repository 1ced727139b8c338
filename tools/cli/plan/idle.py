"""`plan --model-width`: how long ranks would wait for attention, as JSON values and as a table."""

from collections.abc import Iterator
from typing import Any

from ....shards import UsageError
from ....stream.planning.timeline import Timeline
from ....stream.reports.attention import estimate_idle
from ..printing import percent, table


def describe_idle(timeline: Timeline, ranks: int, model_width: int) -> list[dict[str, Any]]:
    """An entry for each packed stage of the epoch in which the run's last settings begin."""
    if ranks == 1:
        raise UsageError("--model-width shows how long ranks wait for each other. Give --dp-world-size too.")
    epoch, entries = timeline.last.start.epoch, []
    for span in timeline.sequence(epoch).spans:
        position = span.first + span.positions.start
        own = timeline.at(epoch, position)
        causal = own.objective is not None and own.objective.causal
        if shares := estimate_idle(span, epoch, ranks, model_width, causal):
            where = {"epoch": epoch, "position": position, "layout": own.layout.describe()}
            idle = {"without_balance": shares.unbalanced, "with_balance": shares.balanced}
            entries.append(where | {"model_width": model_width, "balance": shares.run} | idle)
    if not entries:
        raise UsageError(
            f"--model-width needs Pack or Concat, and at least {ranks:,} full batches, one for each rank. "
            "Leave it out, or change the layout or --dp-world-size."
        )
    return entries


def idle_lines(entries: list[dict[str, Any]]) -> Iterator[str]:
    rows = [
        [
            f"{entry['position']:,}",
            percent(entry["without_balance"]),
            percent(entry["with_balance"]),
            f"{entry['balance']:,}",
            entry["layout"],
        ]
        for entry in entries
    ]
    epoch, width = entries[0]["epoch"], entries[0]["model_width"]
    yield f"The share of time that ranks wait for attention, in epoch {epoch:,} at a width of {width:,}:"
    yield from table([["from position", "without balance", "with it", "balance", "layout"], *rows], ">>>><")
    yield "This is a model, not a measurement. It counts a dense transformer's operations on a sample of the"
    yield "lengths, and has every rank wait for the slowest after each batch."
