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
    for flag, least, meaning in [
        ("--dp-world-size", 1, "data-parallel ranks (default: 1)"),
        ("--num-workers", 0, "of each rank's loader (default: 0)"),
    ]:
        add(flag, type=number_from(least, MOST_READERS), default=least, metavar="N", help=meaning)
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
    from ..streams import has_layout_flags, refuse_huge_batches, stream_arguments
    from .report import PlannedStream, compare_layouts, describe_idle, describe_plan, plan_lines

    if arguments.html:
        if arguments.html.is_dir():
            raise UsageError(f"{arguments.html} is a folder. Give --html a file name, such as plan.html.")
        try:
            from .page import make_page
        except ModuleNotFoundError as error:
            raise UsageError(f"--html needs {error.name}. Run `pip install 'tokenfeed[plots]'`.") from None

    ranks, workers = arguments.dp_world_size, arguments.num_workers
    usual = Pack(2048, batch_size=8) if arguments.compare and not has_layout_flags(arguments) else None
    settings = stream_arguments(arguments, usual) | {"dp_rank": 0, "dp_world_size": ranks}
    stream = make_stream(PlannedStream, settings)
    timeline = timeline_of(stream)
    if arguments.html:
        refuse_huge_batches(stream)
    # Give the warnings that training would give. Some of them come from asking for the length.
    len(stream)
    for epoch in {each.start.epoch for each in timeline.since()}:
        warn_of_rereading(timeline.sequence(epoch), ranks)
        warn_of_split_runs(timeline, epoch, 0, ranks)

    plan = describe_plan(stream, ranks, workers)
    width = arguments.model_width
    idle = {"idle": describe_idle(timeline, ranks, width)} if width else {}
    saved = timeline.save_plans() if arguments.save else []
    report = {**plan, **idle, "dp_world_size": ranks, "num_workers": workers, "saved": saved}
    compared = (
        compare_layouts(settings, plan, ranks, workers) if arguments.compare or arguments.html else None
    )
    if arguments.compare:
        report["compare"] = compared
    if arguments.json:
        print(json.dumps(report))
    else:
        print_lines(plan_lines(report))
    if arguments.html:
        page = make_page(timeline, report | {"compare": compared})
        with whole_file(arguments.html) as file:
            file.write(page.encode())
        print(printable(f"Wrote {arguments.html}"), file=sys.stderr)
