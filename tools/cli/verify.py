"""`tokenfeed verify`: check every byte of a corpus."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", metavar="CORPUS", help="a folder or URL")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    from ...shards import Corpus, DataError
    from ...shards.corpus import reader_of
    from ...shards.format.verify import verify_corpus
    from ..progress import show_progress
    from ..terminal import printable

    try:
        corpus = Corpus(arguments.corpus)
        reader = reader_of(corpus)
        shards = reader.manifest.shards
        size = sum(shard.size for shard in shards)
        with show_progress("Verifying", size) as advance:
            verify_corpus(reader, advance)
    except DataError as error:
        if arguments.json:
            print(json.dumps({"intact": False, "findings": str(error).split("\n")}))
        raise
    counts = {"shards": len(shards), "documents": len(corpus), "tokens": corpus.num_tokens, "bytes": size}
    if arguments.json:
        print(json.dumps({"intact": True, "findings": [], **counts}))
    else:
        facts = ", ".join(f"{count:,} {name[:-1] if count == 1 else name}" for name, count in counts.items())
        print(printable(f"{corpus.url} is intact: {facts}."))
