"""`show --doc`: one stored document. This needs no stream, and does not import torch."""

import argparse
import json
from typing import Any

import numpy as np

from ....shards import Corpus, UsageError
from ....shards.arrays import owner_of
from ....shards.corpus import reader_of, whole_of
from ....shards.format.manifest import LOSS_MASK
from ....shards.views.table import ShardTable, as_json
from ..printing import print_lines
from ..stream_flags import source_arguments
from .spans import document_labels, make_spans
from .transcript import document_lines


def show_document(arguments: argparse.Namespace) -> None:

    location, *others = source_arguments(arguments)["source"] or [None]
    if others or not isinstance(location, str | Corpus):
        raise UsageError("Each corpus numbers its own documents, so give --doc one corpus as the source.")
    document = _describe_document(Corpus(location) if isinstance(location, str) else location, arguments.doc)
    if arguments.json:
        print(json.dumps(document))
    else:
        print_lines(document_lines(document))


def _describe_document(corpus: Corpus, document: int) -> dict[str, Any]:
    """`document` is a number in the stored corpus, as in a batch's pieces."""
    corpus, reader = whole_of(corpus), reader_of(corpus)
    if not 0 <= document < len(corpus):
        raise UsageError(f"There is no document {document:,}: {corpus.url} has 0 to {len(corpus) - 1:,}.")
    ids, columns = corpus[document], corpus.columns(document)
    shard = int(owner_of(reader.document_starts, document))
    in_shard = document - int(reader.document_starts[shard])
    labelled = columns[LOSS_MASK.name] != 0 if LOSS_MASK.name in columns else np.ones(len(ids), bool)
    if reader.manifest.kind == "seq2seq":
        labelled[: reader.index(shard).prefix[in_shard]] = False
    tokenizer, labels = corpus.load_tokenizer(), reader.manifest.labels
    spans = make_spans(tokenizer, ids, labelled)
    (annotations,) = ShardTable(reader, shard).annotations_of([in_shard])
    return {
        "corpus": corpus.url,
        "document": document,
        "length": len(ids),
        **corpus.origin(document)._asdict(),
        "text": "".join(span["text"] for span in spans),
        "spans": spans,
        **(document_labels(labels, columns, ids, tokenizer) if labels else {}),
        "ids": ids.tolist(),
        "columns": {name: np.asarray(value, object).tolist() for name, value in columns.items()},
        "annotations": {name: as_json(value) for name, value in annotations.items()},
    }
