"""Corpora of known ids, written without a tokenizer.

Small blocks and shards give a few thousand tokens all the structure of a large corpus: many shards, cut
documents, many buffers and lanes.
"""

import numpy as np

from tokenfeed.shards import Corpus
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.format.documents import Documents
from tokenfeed.shards.format.manifest import Column, Counts, Input, Provenance, digest
from tokenfeed.shards.format.tokenizer import TokenizerInfo
from tokenfeed.shards.format.writer import Schema, ShardWriter, WrittenShard, publish
from tokenfeed.shards.storage.opening import open_store

EOS = 0
VOCABULARY = 1000


def make_documents(lengths, salt=0):
    """Lists of ids that differ from each other and end in EOS. The same on every platform and version."""
    return [
        [
            1 + (salt + 131 * number + 7 * place + place // 97) % (VOCABULARY - 1)
            for place in range(length - 1)
        ]
        + [EOS]
        for number, length in enumerate(lengths)
    ]


def varied_lengths(count, longest):
    return [1 + (number * number * 31 + number * 17) % 1009 % longest for number in range(count)]


def as_documents(documents, wrap=(0, 0), token_columns=None, document_columns=None):
    count = len(documents)
    return Documents(
        ids=np.concatenate(documents),
        lengths=np.array([len(ids) for ids in documents]),
        prefix=np.full(count, wrap[0]),
        suffix=np.full(count, wrap[1]),
        inputs=np.zeros(count, np.int64),
        lines=np.arange(1, count + 1),
        token_columns={name: np.concatenate(rows) for name, rows in (token_columns or {}).items()},
        document_columns=document_columns or {},
    )


def make_schema(columns=(), block_tokens=64, shard_blocks=8, **tokenizer):
    facts = {"size": VOCABULARY, "pad_id": EOS, "eos_id": EOS, "special_ids": (EOS,)} | tokenizer
    info = TokenizerInfo(name="test", digest=digest(b"{}"), **facts)
    return Schema(info, tuple(columns), block_tokens, shard_blocks)


def write_corpus(path, documents, *, wrap=(0, 0), token_columns=None, document_columns=None, **schema):
    """Store lists of ids. A token column has an array for each document. `schema` is for `make_schema`."""
    content = as_documents(documents, wrap, token_columns, document_columns)
    columns = [Column(name, "token", values.dtype.name) for name, values in content.token_columns.items()] + [
        Column(name, "document", "text" if values.dtype == object else values.dtype.name)
        for name, values in content.document_columns.items()
    ]
    store, schema = open_store(path), make_schema(columns, **schema)
    writer = ShardWriter(store, schema)
    writer.add(content)
    counts = Counts(read=len(documents), stored=len(documents))
    provenance = Provenance(inputs=[Input(name="test.txt")], options={}, counts=counts)
    publish(store, schema, b"{}", writer.close(), provenance)
    return Corpus(path)


def repeat_shards(corpus, times):
    """Make a local corpus list its shards so many times over. It grows without one more byte of tokens."""
    reader = reader_of(corpus)
    manifest, starts = reader.manifest, reader.block_starts
    shards = [
        WrittenShard(shard, reader.sectors[starts[number] : starts[number + 1]])
        for number, shard in enumerate(manifest.shards)
    ]
    schema = Schema(manifest.tokenizer, tuple(manifest.columns), manifest.block_tokens)
    publish(
        reader.store, schema, reader.store.read(manifest.tokenizer.file), shards * times, manifest.provenance
    )
    return Corpus(corpus.url)
