"""Columns, a saved view and a stored view, as a release writes them.

`PYTHONPATH=tests python -m support.released_views FOLDER` writes them. They never change afterwards.
"""

import json
import sys
from pathlib import Path

from support.corpora import make_documents, varied_lengths, write_corpus
from support.released import checksum, describe_corpus
from tokenfeed.shards import Corpus
from tokenfeed.shards.corpus import reader_of, save_view
from tokenfeed.shards.views.lineage import Lineage
from tokenfeed.tools import annotate, build


def choose(folder):
    return (
        Corpus(folder / "columns")
        .select("quality > 0.3 OR 'b' IN tags", fraction=0.8)
        .split(0.3, by="site")[0]
    )


def describe_views(folder):
    corpora = {
        "columns": Corpus(folder / "columns"),
        "view": choose(folder),
        "stored": Corpus(folder / "stored"),
    }
    record = {
        name: describe_corpus(corpus) | {"table": checksum(corpus.table().to_pylist())}
        for name, corpus in corpora.items()
    }
    lineage, shards = Lineage(reader_of(corpora["stored"])), reader_of(corpora["stored"]).manifest.shards
    record["chosen"] = corpora["view"].documents.tolist()
    record["roots"] = lineage.roots
    record["numbers"] = [number for at in range(len(shards)) for number in lineage.of_shard(at)[1].tolist()]
    return json.loads(json.dumps(record))


def write(folder):
    corpus = write_corpus(folder / "columns", make_documents(varied_lengths(40, 30)), shard_blocks=6)
    quality = [None if at % 9 == 0 else at % 10 / 10 for at in range(40)]
    annotate(corpus, {"quality": quality, "site": [f"site {at % 11}" for at in range(40)]})
    annotate(corpus, {"tags": [["a", "b"][: at % 3] for at in range(40)]})
    save_view(choose(folder))
    build(choose(folder), folder / "stored")
    (folder / "views.json").write_text(json.dumps(describe_views(folder)) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
