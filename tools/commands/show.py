"""`tokenfeed show`."""

import argparse
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .stream_options import MOST_READERS, add_stream_arguments, number_from, open_stream, source_arguments

if TYPE_CHECKING:
    from ...stream.reading.pipeline import Pipeline

#: The flags that choose what to show, each with the others that it takes. The first one given decides.
_CHOICES = {
    "doc": (),
    "step": ("position", "epoch", "dp_world_size", "accumulation", "dp_rank"),
    "position": ("epoch",),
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
    parser.add_argument("--json", action="store_true", help="print JSON, with the ids and labels too")
    add_stream_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ...shards import UsageError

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
    from ...shards import Corpus, UsageError
    from ..inspection.document import describe_document
    from ..inspection.printing import print_lines
    from ..inspection.transcript import document_lines

    location, *others = source_arguments(arguments)["source"] or [None]
    if others or not isinstance(location, str | Corpus):
        raise UsageError("Each corpus numbers its own documents, so give --doc one corpus as the source.")
    document = describe_document(Corpus(location) if isinstance(location, str) else location, arguments.doc)
    if arguments.json:
        print(json.dumps(document))
    else:
        print_lines(document_lines(document))


def _show_batches(arguments: argparse.Namespace) -> None:
    from ...shards import UsageError
    from ...stream.loading.feed import pipeline_of
    from ..inspection.batches import describe_batches
    from ..inspection.printing import counted, print_lines
    from ..inspection.steps import Run, Turn, read_step
    from ..inspection.transcript import LEGEND, MASK_LEGEND, QA_LEGEND, batch_lines

    ranks, accumulation = arguments.dp_world_size or 1, arguments.accumulation or 1
    if (arguments.dp_rank or 0) >= ranks:
        raise UsageError(
            f"--dp-rank is {arguments.dp_rank}, and must be below --dp-world-size, which is {ranks}."
        )
    stream = open_stream(arguments)
    pipeline = pipeline_of(stream)
    epoch = pipeline.check_epoch(arguments.epoch or 0)
    titles = [_settings(pipeline)]
    if arguments.step is None:
        turns = [Turn(None, None, pipeline.rows_at(epoch, arguments.position))]
    else:
        run = Run(epoch, arguments.position or 0, ranks, accumulation)
        turns = read_step(pipeline, run, arguments.step, arguments.dp_rank)
        cluster = f"on {counted(ranks, 'rank')} with accumulation {accumulation:,}"
        titles.insert(0, f"Step {arguments.step:,} (counted from 0), {cluster}")
    batches = describe_batches(stream, turns)
    if arguments.json:
        _print_json(batches)
        return
    has_labels = stream.objective is not None
    legend = LEGEND + MASK_LEGEND * bool(stream.objective and stream.objective.masks)
    legend += QA_LEGEND * bool(stream.objective and stream.objective.label_key == "start_positions")
    print_lines([*titles, legend] if has_labels else titles)
    several = len(pipeline.corpora) > 1
    for batch in batches:
        print_lines(
            batch_lines(
                batch, pads_left=stream.layout.pads_left, has_labels=has_labels, several_corpora=several
            )
        )


def _settings(pipeline: "Pipeline") -> str:
    """What decides the batches, so that a setting that differs from the run's is seen."""
    objective = "no objective" if pipeline.objective is None else pipeline.objective.describe()
    lanes = ", ".join(str(stage.lanes.number) for stage in pipeline.sequence(0).stages)
    others = ", no shuffle" * (not pipeline.shuffle) + ", drop_last" * pipeline.drop_last
    return f"{pipeline.layout.describe()}, {objective}, seed {pipeline.seed}{others}, lanes {lanes}"


def _print_json(batches: Iterable[dict[str, Any]]) -> None:
    """One object, without holding all of it. There is always a batch."""
    for number, batch in enumerate(batches):
        print(", " if number else '{"batches": [', json.dumps(batch), sep="", end="")
    print("]}")
