"""`tokenfeed export`: write a corpus as Megatron's files."""

import argparse
import json

from .view_flags import add_view_arguments, open_view


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("corpus", metavar="CORPUS", help="a folder or URL")
    add("--out", required=True, metavar="PREFIX", help="write PREFIX.bin and PREFIX.idx")
    add("--ids-only", action="store_true", help="export even if a loss mask or labels are lost")
    add("--overwrite", action="store_true", help="replace those files, once the new ones are complete")
    add("--json", action="store_true", help="print the summary as JSON")
    add_view_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..editing.exporting import export_megatron
    from ..terminal import printable

    corpus = open_view(arguments.corpus, arguments)
    prefix = export_megatron(
        corpus, arguments.out, ids_only=arguments.ids_only, overwrite=arguments.overwrite
    )
    if arguments.json:
        print(json.dumps({"out": str(prefix), "documents": len(corpus), "tokens": corpus.num_tokens}))
    else:
        counts = f"documents: {len(corpus):,}, tokens: {corpus.num_tokens:,}"
        print(printable(f"Wrote {prefix}.bin and {prefix}.idx ({counts})."))
