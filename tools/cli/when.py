"""`tokenfeed when`: the steps of a run in which some documents come."""

import argparse
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from .printing import counted, print_lines, table
from .stream_flags import MOST_READERS, add_stream_arguments, number_from

if TYPE_CHECKING:
    from ...stream import TokenStream
    from ...stream.planning.step_log import Numbering

_ABSENT_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to find")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("--doc", nargs="+", action="extend", metavar="N", help="document numbers, or a file of them")
    add("--matching", metavar="SQL", help="the documents that meet a condition on columns")
    for flag, dest, default, meaning in [
        ("--source", "source_number", 0, "whose documents they are, counted from 0 in order of mention"),
        ("--epoch", "epoch", 0, "the epoch to look in; without a state, steps count from its start"),
        ("--dp-world-size", "dp_world_size", 1, "the data-parallel ranks of the run"),
        ("--accumulation", "accumulation", 1, "batches that each rank adds up in a step"),
    ]:
        kind, text = number_from(default, MOST_READERS), f"{meaning} (default: {default})"
        group.add_argument(flag, dest=dest, type=kind, default=None if default else 0, metavar="N", help=text)
    parser.add_argument("--json", action="store_true", help="print the pieces as JSON")
    add_stream_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ...shards import UsageError
    from ...shards.corpus import whole_of
    from ...shards.views.settings import document_numbers
    from ...stream.loading.feed import timeline_of
    from ...stream.planning.period import Point
    from .streams import known_run, numbering_of, open_stream

    stream = open_stream(arguments)
    corpora, source = timeline_of(stream).last.corpora, arguments.source_number
    if source >= len(corpora):
        raise UsageError(f"There is no source {source:,}: --source is from 0 to {len(corpora) - 1:,}.")
    if arguments.matching is None:
        documents = sorted({number for text in arguments.doc for number in document_numbers(text)})
    else:
        documents = whole_of(corpora[source]).select(arguments.matching).documents.tolist()
    numbering = numbering_of(arguments, timeline_of(stream), recorded := known_run(arguments, stream))
    numbering = numbering if recorded else numbering._replace(point=Point(arguments.epoch, 0))
    report = _find_pieces(stream, documents, source, arguments.epoch, numbering)
    if arguments.json:
        print(json.dumps(report))
    else:
        print_lines(_piece_lines(report))


def _find_pieces(
    stream: "TokenStream", documents: Sequence[int], source: int, epoch: int, numbering: "Numbering"
) -> dict[str, Any]:
    """Each piece of the documents with its optimizer step. One that the run skipped is in none."""
    records = stream.positions_of(documents, source, epoch=epoch)
    found = [dict(zip(records.dtype.names or (), record, strict=True)) for record in records.tolist()]
    pieces = []
    for lap in numbering.in_epoch(epoch):
        steps = lap.steps
        for piece in found:
            if steps.start <= (position := piece["position"]) < steps.position(lap.taken):
                number = steps.holding(position)
                # In an epoch's last two steps several ranks can share one batch, so no rank is named.
                rank = position - steps.position(number) if number < steps.even else None
                step = lap.update + (lap.begun + number) // lap.accumulation
                pieces.append(piece | {"step": step, "dp_rank": rank})
    absent = sorted(set(documents) - {piece["document"] for piece in pieces})
    return {"epoch": epoch, "documents": len(documents), "pieces": pieces, "absent": absent}


def _piece_lines(report: dict[str, Any]) -> Iterator[str]:
    pieces, absent = report["pieces"], report["absent"]
    documents = counted(report["documents"], "document")
    yield f"Epoch {report['epoch']:,} has {counted(len(pieces), 'piece')} of {documents}. Steps count from 0."
    if pieces:
        keys = ("step", "dp_rank", "position", "document", "offset", "length")
        rows = [["shared" if piece[key] is None else str(piece[key]) for key in keys] for piece in pieces]
        yield from table([[key.removeprefix("dp_") for key in keys], *rows], ">" * len(keys))
    if absent:
        shown = ", ".join(map(str, absent[:_ABSENT_SHOWN])) + ", ..." * (len(absent) > _ABSENT_SHOWN)
        yield f"It leaves out {counted(len(absent), 'document')}: {shown}"
