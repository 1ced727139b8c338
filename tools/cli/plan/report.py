"""What a layout makes of its sources, as JSON values and as rows of a table."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ....shards import UsageError
from ....stream import TokenStream
from ....stream.layouts import LAYOUTS, Layout
from ....stream.layouts.base import PaddedLayout
from ....stream.loading.feed import timeline_of
from ....stream.planning.sequence import GlobalSequence
from ....stream.planning.step_log import Numbering
from ....stream.planning.timeline import Timeline
from ....stream.reports.attention import estimate_idle
from ....stream.reports.costs import estimate_costs
from ....stream.reports.overflow import find_overflow
from ....stream.reports.summary import find_consumed, summarize_epoch
from ..printing import counted, percent, size, table
from ..streams import settings_for
from .forks import describe_run, run_lines, source_rows
from .groups import group_rows

_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "steps": ("steps an epoch", "{:,}".format),
    "batches": ("batches", "{:,}".format),
    "tokens": ("tokens", "{:,}".format),
    "fill": ("row fill", percent),
    "documents_cut": ("documents longer than a row", "{:,}".format),
    "tokens_truncated": ("tokens left out by truncation", "{:,}".format),
    "documents_dropped": ("documents dropped for their length", "{:,}".format),
    "tokens_dropped": ("tokens in those, or left out by drop_last", "{:,}".format),
    "tokens_repeated": ("tokens repeated between pieces", "{:,}".format),
    "lanes": ("lanes", lambda lanes: ", ".join(map(str, lanes))),
    "worker_memory": ("memory for reading, about", size),
    "read_amplification": ("read amplification, about", "{:,.1f}×".format),
}


class PlannedStream(TokenStream):
    """A stream that accepts documents too long for its rows, so that the report can count them."""

    def _admit(self, timeline: Timeline) -> None:
        timeline.prepare()


def describe_plan(numbering: Numbering, workers: int) -> dict[str, Any]:
    """The figures of epoch 0. With forks, `sources` and `run` reach to the end of the last fork's epoch."""
    timeline, ranks = numbering.timeline, numbering.ranks
    timeline.count_steps(0, ranks)
    sequence, last = timeline.sequence(0), timeline.last.start.epoch
    summary = summarize_epoch(timeline, 0, ranks)
    costs = estimate_costs(sequence, ranks, workers, summary.tokens)
    if last:
        sources = find_consumed(timeline, last, len(timeline.sequence(last)))
        summary = dataclasses.replace(summary, sources=sources)
    return {
        "layout": timeline.at(0, 0).layout.describe(),
        **dataclasses.asdict(summary),
        **costs._asdict(),
        "overflow": [
            found._asdict() for each in timeline.since() if (found := find_overflow(timeline, each))
        ],
        "stages": [] if timeline.is_forked else _stages(sequence, numbering),
        "run": describe_run(numbering) if timeline.is_forked else [],
    }


def _stages(sequence: GlobalSequence, numbering: Numbering) -> list[dict[str, int]]:
    """Where each stage of a mixture begins. Its first step may also end the stage before."""
    bounds = itertools.pairwise(sequence.starts if sequence.mixed else ())
    return [{"step": numbering.update_at(0, at), "position": at, "batches": stop - at} for at, stop in bounds]


def compare_layouts(
    arguments: dict[str, Any], chosen_plan: dict[str, Any], ranks: int, workers: int
) -> dict[str, Any]:
    """A plan for each kind of layout, with the settings of the one in `arguments`, whose plan is given.

    A layout that cannot serve this stream has only the reason, under "refused". Forks are left out, since
    their positions would mean other data in another layout.
    """
    plans, arguments = {}, {name: value for name, value in arguments.items() if name != "forks"}
    for name, kind in LAYOUTS.items():
        try:
            if type(arguments["layout"]) is kind and not chosen_plan["run"]:
                plans[name] = chosen_plan
            else:
                other: dict[str, Any] = arguments | {"layout": _like(kind, arguments["layout"])}
                plans[name] = describe_plan(Numbering(timeline_of(PlannedStream(**other)), ranks), workers)
        except UsageError as error:
            plans[name] = {"refused": str(error)}
    return plans


def _like(kind: type[Layout], layout: Layout) -> Layout:
    """A layout of another kind, with as many of the same settings as it can take."""
    if type(layout) is kind:
        return layout
    rows = {"batch_size": layout.full_rows} if isinstance(layout, PaddedLayout) else {}
    return kind(**settings_for(kind, layout) | rows)


def describe_idle(timeline: Timeline, ranks: int, model_width: int) -> list[dict[str, Any]]:
    """For --model-width: how long ranks would wait for each other's attention, in each packed stage.

    It looks at the epoch of the last fork, or else at the first.
    """
    if ranks == 1:
        raise UsageError("--model-width shows how long ranks wait for each other. Give --dp-world-size too.")
    epoch, entries = timeline.last.start.epoch, []
    for span in timeline.sequence(epoch).spans:
        position = span.first + span.positions.start
        period = timeline.at(epoch, position)
        causal = period.objective is not None and period.objective.causal
        if shares := estimate_idle(span, epoch, ranks, model_width, causal):
            where = {"epoch": epoch, "position": position, "layout": period.layout.describe()}
            idle = {"without_balance": shares.unbalanced, "with_balance": shares.balanced}
            entries.append(where | {"model_width": model_width, "balance": shares.run} | idle)
    if not entries:
        raise UsageError(
            f"--model-width needs Pack or Concat, and at least {ranks:,} full batches, one for each rank. "
            "Leave it out, or change the layout or --dp-world-size."
        )
    return entries


def title(report: dict[str, Any]) -> str:
    ranks, workers = counted(report["dp_world_size"], "rank"), counted(report["num_workers"], "worker")
    layout = report["layout"] + ", with forks," * bool(report["run"])
    return f"{layout} on {ranks}" + (f", with {workers} each" if report["num_workers"] else "")


def figure_rows(plans: list[dict[str, Any]]) -> list[list[str]]:
    """A row for each figure: its name, then its value in each plan."""
    return [
        [name, *(spell(plan[key]) if _has(plan, key) else "-" for plan in plans)]
        for key, (name, spell) in _FIGURES.items()
    ]


def _has(plan: dict[str, Any], key: str) -> bool:
    # Concat does not count long documents, and dropped ones have their own row. A 0 would say there are none.
    uncounted = key in plan and (plan["layout"].startswith("Concat") or plan["documents_dropped"])
    return key in plan and not (key == "documents_cut" and uncounted)


def comparison_notes(plans: dict[str, Any]) -> list[str]:
    notes = []
    for name, plan in plans.items():
        if "refused" in plan:
            notes.append(f"{name} does not work here: {plan['refused']}")
        else:
            notes += _overflow_notes(plan) or [plan["layout"]]
    return notes


def _overflow_notes(plan: dict[str, Any]) -> list[str]:
    return [f"TokenStream would refuse this. {found['message']}" for found in plan["overflow"]]


def plan_lines(report: dict[str, Any]) -> Iterator[str]:
    yield title(report)
    if report["run"]:
        yield "Epoch 0 without the forks:" if report.get("compare") else "Epoch 0:"
    if plans := report.get("compare"):
        yield from table([["", *plans], *figure_rows(list(plans.values()))], "<" + ">" * len(plans))
        yield from ("", *(f"  {note}" for note in comparison_notes(plans)))
    else:
        yield from table(figure_rows([report]), "<>")
    yield from ("", "The whole run:") if report["run"] else ("",)
    yield from table([["share", "tokens", "passes", "source", ""], *source_rows(report)], ">>><<")
    if "groups" in report:
        yield from ("", *table([["share", "tokens", "repeats", report["by"]], *group_rows(report)], ">>><"))
    yield from run_lines(report["run"])
    # A comparison has printed these notes already, except for those about forks, which it leaves out.
    if report["run"] or not plans:
        for note in _overflow_notes(report):
            yield from ("", note)
    if len(report["stages"]) > 1:
        rows = [
            [f"{value:,}" for value in (number, stage["step"], stage["position"], stage["batches"])]
            for number, stage in enumerate(report["stages"], 1)
        ]
        yield from ("", *table([["stage", "from step", "from position", "batches"], *rows], ">>>>"))
    if "idle" in report:
        yield from ("", *_idle_lines(report["idle"]))
    if report["saved"]:
        yield from ("", *(f"Saved {name}" for name in report["saved"]))


def _idle_lines(entries: list[dict[str, Any]]) -> Iterator[str]:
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
