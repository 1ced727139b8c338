"""`tokenfeed when`."""

import argparse
import json

from .stream_flags import LONE_RANK, MOST_READERS, add_stream_arguments, number_from, stream_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what to find")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("--doc", nargs="+", action="extend", metavar="N", help="document numbers, or a file of them")
    add("--matching", metavar="SQL", help="the documents that meet a condition on columns")
    for flag, dest, default, meaning in [
        ("--source", "source_number", 0, "whose documents they are, counted from 0 in order of mention"),
        ("--epoch", "epoch", 0, "the epoch to look in, from whose start steps count"),
        ("--dp-world-size", "dp_world_size", 1, "the data-parallel ranks of the run"),
        ("--accumulation", "accumulation", 1, "batches that each rank adds up in a step"),
    ]:
        kind, text = number_from(default, MOST_READERS), f"{meaning} (default: {default})"
        group.add_argument(flag, dest=dest, type=kind, default=default, metavar="N", help=text)
    parser.add_argument("--json", action="store_true", help="print the pieces as JSON")
    add_stream_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ...shards import UsageError
    from ...shards.corpus import whole_of
    from ...shards.views.settings import document_numbers
    from ...stream import TokenStream
    from ...stream.loading.config import make_stream
    from ...stream.loading.feed import timeline_of
    from .finding import find_pieces, piece_lines
    from .printing import print_lines

    stream = make_stream(TokenStream, stream_arguments(arguments) | LONE_RANK)
    corpora, source = timeline_of(stream).last.corpora, arguments.source_number
    if source >= len(corpora):
        raise UsageError(f"There is no source {source:,}: --source is from 0 to {len(corpora) - 1:,}.")
    if arguments.matching is None:
        documents = sorted({number for text in arguments.doc for number in document_numbers(text)})
    else:
        documents = whole_of(corpora[source]).select(arguments.matching).documents.tolist()
    ranks = arguments.dp_world_size
    report = find_pieces(stream, documents, source, arguments.epoch, ranks, arguments.accumulation)
    if arguments.json:
        print(json.dumps(report))
    else:
        print_lines(piece_lines(report))
