"""`tokenfeed annotate`: add columns to a corpus."""

import argparse
import json
from typing import Any

from ..editing.annotate import READING_OPTIONS, run_annotate
from .build import add_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("corpus", metavar="CORPUS", help="a folder or URL")
    add("values", nargs="*", metavar="FILE", help="Parquet, Arrow, JSONL or CSV; a folder, pattern or URL")
    many: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "[NAME=]PATH"}
    add("--on", **many, help="match rows with documents by this column (default: by position)")
    add("--columns", **many, help="those of the files to store (default: all but the key)")
    add("--repeats", action="store_true", help="add the longest run of a pattern of 1 to 13 tokens")
    meaning = "go on even if most keys match no document and most documents get no value"
    add("--allow-unmatched", action="store_true", help=meaning)
    add("--overwrite", action="store_true", help="replace columns that exist")
    add("--json", action="store_true", help="print the summary as JSON")
    add_options(parser, "reading the files", READING_OPTIONS)


def run(arguments: argparse.Namespace) -> None:
    from ..inputs import Locations
    from .printing import counted, print_lines

    values = Locations(arguments.values) or None
    names = "on", "columns", "repeats", "allow_unmatched", "overwrite"
    options = {name: getattr(arguments, name) for name in names}
    options["reading"] = {name: value for name, value in vars(arguments).items() if name in READING_OPTIONS}
    corpus, types, matches = run_annotate(arguments.corpus, values, **options, storage_options=None)
    if arguments.json:
        facts = {"url": corpus.url, "documents": len(corpus), "columns": types, **matches._asdict()}
        print(json.dumps(facts))
    else:
        columns = ", ".join(f"{name} ({kind})" for name, kind in types.items())
        documents = counted(len(corpus) - matches.documents_without, "document")
        print_lines([f"{corpus.url} has {columns} for {documents}."])
