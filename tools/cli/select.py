"""`tokenfeed select`: count, store or merge the documents of views."""

import argparse
import json

from .view_flags import add_view_arguments, open_view, refuse_numbers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("corpora", nargs="+", metavar="CORPUS", help="a folder or URL; several are merged, in order")
    add("--out", metavar="DIR", help="store the documents as a new corpus (default: only count them)")
    add("--overwrite", action="store_true", help="replace a corpus at --out, once the new one is complete")
    meaning = "merge even if some corpora lack a column, which is then null for their documents"
    add("--allow-missing-columns", action="store_true", help=meaning)
    add("--json", action="store_true", help="print the counts as JSON")
    add_view_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ...shards import UsageError
    from ...shards.corpus import reader_of, whole_of
    from ..editing.copying import store_corpora
    from .printing import percent, print_lines

    if arguments.overwrite and not arguments.out:
        raise UsageError("--overwrite goes with --out, which names the corpus to replace.")
    refuse_numbers(arguments, len(arguments.corpora))
    views = [open_view(location, arguments) for location in arguments.corpora]
    stored = None
    if arguments.out:
        allowed = arguments.allow_missing_columns
        stored = store_corpora(views, arguments.out, arguments.overwrite, None, allow_missing_columns=allowed)
    out, unchanged = None if stored is None else stored.url, False
    if stored is not None and reader_of(stored).manifest in [reader_of(view).manifest for view in views]:
        views, unchanged = [stored], True
    counts = {
        "documents": sum(map(len, views)),
        "tokens": sum(view.num_tokens for view in views),
        "of_documents": sum(len(whole_of(view)) for view in views),
        "of_tokens": sum(whole_of(view).num_tokens for view in views),
    }
    if arguments.json:
        print(json.dumps({**counts, "out": out}))
        return
    for noun in ("documents", "tokens"):
        chosen, total = counts[noun], counts[f"of_{noun}"]
        print_lines([f"{chosen:,} of {total:,} {noun} ({percent(chosen / total)})"])
    if out:
        print_lines([f"{out} is unchanged." if unchanged else f"Stored in {out}."])
