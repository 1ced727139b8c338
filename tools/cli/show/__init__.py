"""`tokenfeed show`."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..stream_flags import MOST_READERS, add_stream_arguments, number_from, open_stream, source_arguments

if TYPE_CHECKING:
    from ....stream import TokenStream
    from ....stream.planning.state import Skips
    from .steps import RankBatch

#: The flags that choose what to show, each with the others that it takes. The first one given decides.
_CHOICES = {
    "doc": (),
    "step": ("position", "epoch", "dp_world_size", "accumulation", "dp_rank", "state", "summary"),
    "position": ("epoch", "state", "summary"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to show").add_argument
    for flag, least, meaning in [
        ("--step", 0, "all batches of an optimizer step, counted from 0 through all epochs"),
        ("--dp-world-size", 1, "the data-parallel ranks of the run (default: 1)"),
        ("--accumulation", 1, "batches that each rank adds up in a step (default: 1)"),
        ("--dp-rank", 0, "only this rank's batches of the step"),
        ("--position", 0, "one batch of the global sequence; with --step, where step 0 begins"),
        ("--epoch", 0, "the epoch of --position (default: 0)"),
        ("--doc", 0, "one document of a corpus; it needs no layout"),
    ]:
        kind = number_from(least, MOST_READERS) if flag == "--dp-world-size" else number_from(least)
        add(flag, type=kind, metavar="N", help=meaning)
    add("--state", type=Path, metavar="FILE", help="a loader state as JSON, for its skips and plan version")
    add("--summary", action="store_true", default=None, help="only totals, sources and the largest documents")
    parser.add_argument("--json", action="store_true", help="print JSON, with the ids and labels too")
    add_stream_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ....shards import UsageError

    given = [name for name in (*_CHOICES, *_CHOICES["step"]) if getattr(arguments, name) is not None]
    if not given or given[0] not in _CHOICES:
        raise UsageError("Say what to show: --step N, --position P or --doc N.")
    if unused := [name for name in given if name not in (given[0], *_CHOICES[given[0]])]:
        raise UsageError(f"--{unused[0].replace('_', '-')} does not go with --{given[0]}. Leave one out.")
    if given[0] == "doc":
        _show_document(arguments)
    else:
        _show_batches(arguments)


def _show_document(arguments: argparse.Namespace) -> None:
    from ....shards import Corpus, UsageError
    from ..printing import print_lines
    from .document import describe_document
    from .transcript import document_lines

    location, *others = source_arguments(arguments)["source"] or [None]
    if others or not isinstance(location, str | Corpus):
        raise UsageError("Each corpus numbers its own documents, so give --doc one corpus as the source.")
    document = describe_document(Corpus(location) if isinstance(location, str) else location, arguments.doc)
    if arguments.json:
        print(json.dumps(document))
    else:
        print_lines(document_lines(document))


def _show_batches(arguments: argparse.Namespace) -> None:
    from ....shards import UsageError
    from ....stream.loading.feed import timeline_of
    from ....stream.reading.reader import read_batch
    from ..plan.forks import settings_text
    from ..printing import counted, print_lines
    from .overview import describe_overview, overview_lines
    from .steps import RankBatch, Run, read_step

    ranks, accumulation = arguments.dp_world_size or 1, arguments.accumulation or 1
    if (arguments.dp_rank or 0) >= ranks:
        raise UsageError(
            f"--dp-rank is {arguments.dp_rank}, and must be below --dp-world-size, which is {ranks}."
        )
    stream, skips = _open_run(arguments)
    timeline = timeline_of(stream)
    epoch = timeline.check_epoch(arguments.epoch or 0)
    titles: list[str] = []
    if arguments.step is None:
        chosen = [RankBatch(None, None, read_batch(timeline, epoch, arguments.position))]
    else:
        run = Run(epoch, arguments.position or 0, ranks, accumulation, skips)
        chosen = read_step(timeline, run, arguments.step, arguments.dp_rank)
        cluster = f"on {counted(ranks, 'rank')} with accumulation {accumulation:,}"
        skipped = f", in a run that skipped {counted(skips.total, 'step')}" if skips.total else ""
        titles.append(f"Step {arguments.step:,} (counted from 0), {cluster}{skipped}")
    # A step that straddles a fork has the settings of both sides.
    in_force = dict.fromkeys(timeline.at(each.rows.epoch, each.rows.position) for each in chosen)
    titles += (settings_text(timeline, period) for period in in_force)
    if not arguments.summary:
        _print_batches(stream, chosen, titles, arguments.json)
        return
    overview = describe_overview(timeline, [each.rows for each in chosen])
    if arguments.json:
        print(json.dumps(overview))
    else:
        print_lines([*titles, *overview_lines(overview)])


def _open_run(arguments: argparse.Namespace) -> tuple["TokenStream", "Skips"]:
    """The stream and its run's skips. A state gives the plan version, and must be one of this stream."""
    from ....shards import UsageError
    from ....stream.loading.feed import feed_of
    from ....stream.planning.state import Skips, skips_of

    if arguments.state is None:
        return open_stream(arguments), Skips()
    try:
        state = json.loads(arguments.state.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{arguments.state} cannot be read as JSON ({error}). Give --state a file with "
            "json.dumps(loader.state_dict()), such as loader_state.json in a Trainer's checkpoint."
        ) from None
    stream = open_stream(arguments)
    feed_of(stream).load(state)
    return stream, skips_of(state)


def _print_batches(
    stream: "TokenStream", chosen: list["RankBatch"], titles: list[str], as_json: bool
) -> None:
    from ....stream.loading.feed import timeline_of
    from ..printing import print_lines
    from .batches import describe_batches
    from .transcript import LEGEND, MASK_LEGEND, QA_LEGEND, batch_lines

    timeline, batches = timeline_of(stream), describe_batches(stream, chosen)
    if as_json:
        _print_json(batches)
        return
    in_force = [timeline.at(each.rows.epoch, each.rows.position) for each in chosen]
    objectives = {own.objective for own in in_force if own.objective}
    legend = LEGEND + MASK_LEGEND * any(each.masks for each in objectives)
    legend += QA_LEGEND * any(each.label_key == "start_positions" for each in objectives)
    print_lines([*titles, legend] if objectives else titles)
    several = len(timeline.last.corpora) > 1
    for own, batch in zip(in_force, batches, strict=True):
        pads_left, has_labels = own.context.layout.pads_left, own.objective is not None
        print_lines(batch_lines(batch, pads_left=pads_left, has_labels=has_labels, several_corpora=several))


def _print_json(batches: Iterable[dict[str, Any]]) -> None:
    """One object, without holding all of it. There is always a batch."""
    for number, batch in enumerate(batches):
        print(", " if number else '{"batches": [', json.dumps(batch), sep="", end="")
    print("]}")
