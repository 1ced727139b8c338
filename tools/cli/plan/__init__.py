"""`tokenfeed plan`: what a layout makes of a corpus. `report.py` has the figures, and `page.py` the page."""

import argparse
import json
import sys
from pathlib import Path

from ..stream_flags import MOST_READERS, add_stream_arguments, number_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--compare", action="store_true", help="set the layouts side by side (default: 8 rows of 2,048)")
    add("--save", action="store_true", help="store the plan with the corpus, so that no rank computes it")
    add("--html", type=Path, metavar="FILE", help="write one self-contained page with plots")
    add("--json", action="store_true", help="print the figures as JSON")
    add = parser.add_argument_group("cluster").add_argument
    meaning = "data-parallel ranks (default: those of a state, else 1)"
    add("--dp-world-size", type=number_from(1, MOST_READERS), metavar="N", help=meaning)
    meaning = "of each rank's loader (default: 0)"
    add("--num-workers", type=number_from(0, MOST_READERS), default=0, metavar="N", help=meaning)
    meaning = (
        "the model's hidden size: estimate how long ranks wait for attention, with and without --balance"
    )
    add("--model-width", type=number_from(1, MOST_READERS), metavar="N", help=meaning)
    add_stream_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ....shards import UsageError
    from ....shards.storage.store import whole_file
    from ....stream import Pack
    from ....stream.loading.config import make_stream
    from ....stream.loading.feed import timeline_of
    from ....stream.reports.notices import warn_of_rereading, warn_of_split_runs
    from ...terminal import printable
    from ..printing import print_lines
    from ..streams import (
        has_layout_flags,
        known_run,
        numbering_of,
        recorded_stream,
        refuse_huge_batches,
        stream_arguments,
    )
    from .groups import describe_groups
    from .report import PlannedStream, compare_layouts, describe_idle, describe_plan, plan_lines

    if arguments.html:
        if arguments.html.is_dir():
            raise UsageError(f"{arguments.html} is a folder. Give --html a file name, such as plan.html.")
        try:
            from .page import make_page
        except ModuleNotFoundError as error:
            raise UsageError(f"--html needs {error.name}. Run `pip install 'tokenfeed[plots]'`.") from None

    # Beside a sample or a split, --by belongs to the view.
    given = vars(arguments)
    by = None if given.keys() & {"view_fraction", "view_split"} else given.pop("view_by", None)
    stream, settings, workers = recorded_stream(arguments), None, arguments.num_workers
    if stream is None:
        usual = Pack(2048, batch_size=8) if arguments.compare and not has_layout_flags(arguments) else None
        cluster = {"dp_rank": 0, "dp_world_size": arguments.dp_world_size or 1}
        stream = make_stream(PlannedStream, settings := stream_arguments(arguments, usual) | cluster)
    timeline = timeline_of(stream)
    numbering = numbering_of(arguments, timeline, known_run(arguments, stream))
    ranks = numbering.ranks
    if arguments.html:
        refuse_huge_batches(stream)
    # Give the warnings that training would give. Some of them come from asking for the length.
    len(stream)
    for epoch in {each.start.epoch for each in timeline.since()}:
        warn_of_rereading(timeline.sequence(epoch), ranks)
        warn_of_split_runs(timeline, epoch, 0, ranks)

    plan = describe_plan(numbering, workers)
    width = arguments.model_width
    idle = {"idle": describe_idle(timeline, ranks, width)} if width else {}
    saved = timeline.save_plans() if arguments.save else []
    report = {**plan, **idle, "dp_world_size": ranks, "num_workers": workers, "saved": saved}
    report |= {"by": by, "groups": describe_groups(timeline, by.split(","))} if by else {}
    compared = {type(timeline.at(0, 0).layout).__name__: plan}
    if settings and (arguments.compare or arguments.html):
        compared = compare_layouts(settings, plan, ranks, workers)
    if arguments.compare:
        report["compare"] = compared
    if arguments.json:
        print(json.dumps(report))
    else:
        print_lines(plan_lines(report))
    if arguments.html:
        page = make_page(numbering, report | {"compare": compared})
        with whole_file(arguments.html) as file:
            file.write(page.encode())
        print(printable(f"Wrote {arguments.html}"), file=sys.stderr)
