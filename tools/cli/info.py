"""`tokenfeed info`."""

import argparse
import json

from .view_flags import add_view_arguments, open_view


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", metavar="CORPUS", help="a folder or URL")
    parser.add_argument("--json", action="store_true", help="print the facts as JSON")
    add_view_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from .contents import corpus_lines, describe_corpus
    from .printing import print_lines

    facts = describe_corpus(open_view(arguments.corpus, arguments))
    if arguments.json:
        print(json.dumps(facts))
    else:
        print_lines(corpus_lines(facts))
