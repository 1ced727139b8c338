"""`tokenfeed import`: make a corpus from another tool's token files."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a Megatron prefix, .bin or .npy file, folder or pattern")
    add("--out", required=True, metavar="DIR", help="the folder or URL of the corpus")
    add("--tokenizer", required=True, metavar="NAME", help="the one that made the ids: a hub name or a path")
    add("--dtype", help="the type of the ids in files that do not state it; nanoGPT writes uint16")
    meaning = "split flat files after this id (default: the tokenizer's EOS)"
    add("--eos-id", type=int, metavar="ID", help=meaning)
    add("--allow-no-eos", action="store_true", help="store a flat file that has no EOS as one document")
    add("--overwrite", action="store_true", help="replace an existing corpus, once the new one is complete")
    add("--json", action="store_true", help="print the summary as JSON")


def run(arguments: argparse.Namespace) -> None:
    import msgspec

    from ...shards.corpus import reader_of
    from ..editing.importing import import_tokens
    from .printing import print_lines, table

    names = "tokenizer", "dtype", "eos_id", "allow_no_eos", "overwrite"
    options = {name: getattr(arguments, name) for name in names}
    corpus = import_tokens(arguments.inputs, arguments.out, **options)
    counts = reader_of(corpus).manifest.provenance.counts
    if arguments.json:
        print(json.dumps({"out": corpus.url, **msgspec.structs.asdict(counts), "tokens": corpus.num_tokens}))
        return
    print_lines([f"Imported into {corpus.url}."])
    skipped = {f"skipped, {reason}": count for reason, count in counts.skipped.items()}
    rows = {"documents": counts.stored, **skipped, **counts.noted, "tokens": corpus.num_tokens}
    print_lines(table([(name, f"{count:,}") for name, count in rows.items()], "<>"))
