"""Writing shards, and publishing them as a corpus."""

from collections.abc import Sequence

import msgspec
import numpy as np
import xxhash

from ..arrays import Array, Ints, compressor, dump_arrays, join_fields, owner_of
from ..storage.store import Store
from .block import BLOCK_TOKENS, Extent, encode_block, label
from .documents import Documents
from .index import ShardIndex, line_steps
from .manifest import (
    FORMAT_VERSION,
    Ancestors,
    Annotation,
    Column,
    Labels,
    Manifest,
    Provenance,
    Shard,
    digest,
    fingerprint_of,
    hashes_file,
    write_manifest,
)
from .tar import END_OF_ARCHIVE, SECTOR, wrap_member
from .tokenizer import TokenizerInfo

SHARD_BLOCKS = 1024
_SHARD_DOCUMENTS = 1 << 21


class Schema(msgspec.Struct, frozen=True):
    """What all shards of a corpus have in common."""

    tokenizer: TokenizerInfo
    columns: tuple[Column, ...] = ()
    block_tokens: int = BLOCK_TOKENS
    shard_blocks: int = SHARD_BLOCKS


class WrittenShard(msgspec.Struct, frozen=True):
    """A stored shard with the size of each of its blocks in tar sectors: all that `publish` needs."""

    shard: Shard
    sectors: list[int]


class ShardWriter:
    """Turns documents into shards and indexes.

    The bytes depend on the sequence of documents alone, not on how `add` calls divide it. A shard waits in
    memory until it is full, because each block carries the hash of them all.
    """

    def __init__(self, store: Store, schema: Schema) -> None:
        self._store, self._schema = store, schema
        self._written: list[WrittenShard] = []
        self._waiting: list[Documents] = []
        self._waiting_tokens = 0
        self._begin_shard()

    def _begin_shard(self) -> None:
        self._blocks: list[bytes] = []
        self._extents: list[Extent] = []
        self._indexed: list[list[Array]] = []
        self._hashes: list[Array] = []
        self._documents = 0

    def add(self, documents: Documents) -> None:
        if not len(documents):
            return
        _check(documents, self._schema)
        self._waiting.append(documents)
        self._waiting_tokens += len(documents.ids)
        if self._waiting_tokens > self._schema.block_tokens:
            self._cut_blocks(final=False)

    def close(self) -> list[WrittenShard]:
        """Write what is left, and return all shards in order."""
        if self._waiting_tokens:
            self._cut_blocks(final=True)
        if self._blocks:
            self._write_shard()
        return self._written

    def _cut_blocks(self, final: bool) -> None:
        """Turn the waiting documents into blocks. Unless `final`, the last block waits to be filled."""
        documents = Documents.join(self._waiting)
        starts = documents.starts
        limit = self._schema.block_tokens
        first = 0
        while first < len(documents):
            # The last cut of a long document shares its block with the documents that follow.
            offset = (int(documents.lengths[first]) - 1) // limit * limit
            at = int(starts[first]) + offset
            stop = int(owner_of(starts, at + limit))
            if stop == len(documents) and not final:
                break
            cuts = [Extent(first, 1, cut, limit) for cut in range(0, offset, limit)]
            last = Extent(first, stop - first, offset, int(starts[stop]) - at)
            self._add_blocks(documents, starts, [*cuts, last])
            first = stop
        self._waiting = [documents.tail(first)]
        self._waiting_tokens = int(starts[-1] - starts[first])

    def _add_blocks(self, documents: Documents, starts: Ints, extents: list[Extent]) -> None:
        """Add blocks that share their first document. A document never spans two shards."""
        schema, dtype = self._schema, self._schema.tokenizer.dtype
        for extent in extents:
            at = int(starts[extent.first]) + extent.offset
            self._blocks.append(encode_block(documents, extent, at, self._documents, dtype, schema.columns))
            self._extents.append(extent._replace(first=self._documents))
        held = slice(extents[-1].first, extents[-1].first + extents[-1].count)
        indexed = (documents.lengths, documents.prefix, documents.suffix, documents.inputs, documents.lines)
        self._indexed.append([values[held].copy() for values in indexed])
        if documents.hashes is not None:
            self._hashes.append(documents.hashes[held].copy())
        self._documents += extents[-1].count
        # With very short documents the index outweighs the ids, so it too can fill a shard.
        if len(self._blocks) >= schema.shard_blocks or self._documents >= _SHARD_DOCUMENTS:
            self._write_shard()

    def _write_shard(self) -> None:
        hasher = xxhash.xxh3_128()
        for block in self._blocks:
            hasher.update(block)
        shard_id = hasher.hexdigest()
        zstd = compressor()
        members = [
            wrap_member(shard_id, number, zstd.compress(label(shard_id, number) + block))
            for number, block in enumerate(self._blocks)
        ]
        archive = b"".join([*members, END_OF_ARCHIVE])

        length, prefix, suffix, inputs, lines = join_fields(self._indexed)
        first, count, offset, tokens = np.array(self._extents, np.int64).T
        steps = line_steps(inputs, lines)
        index = ShardIndex(length, prefix, suffix, inputs, steps, first, count, offset).dump()
        shard = Shard(
            id=shard_id,
            checksum=digest(archive),
            index=digest(index),
            size=len(archive),
            blocks=len(members),
            documents=self._documents,
            tokens=int(tokens.sum()),
            hashes=write_hashes(self._store, np.concatenate(self._hashes)) if self._hashes else None,
        )
        self._store.write(shard.file, archive)
        self._store.write(shard.index_file, index)
        self._written.append(WrittenShard(shard, [len(member) // SECTOR for member in members]))
        self._begin_shard()


def write_hashes(store: Store, hashes: Array) -> str:
    """Store the hash of each document of one shard. Returns the file's hash."""
    data = dump_arrays({"hash": hashes})
    store.write(hashes_file(digest(data)), data)
    return digest(data)


def _check(documents: Documents, schema: Schema) -> None:
    """Refuse documents that would otherwise be stored wrongly with no error."""
    if documents.lengths.min() < 1 or documents.lengths.sum() != len(documents.ids):
        raise ValueError("lengths must be positive and add up to the number of ids")
    wrapping = np.array([documents.prefix, documents.suffix], np.int64)
    if wrapping.min() < 0 or (wrapping.sum(axis=0) > documents.lengths).any():
        raise ValueError("a prefix and suffix must fit in their document")
    if documents.ids.min() < 0 or documents.ids.max() >= schema.tokenizer.size:
        raise ValueError(f"ids must be from 0 to {schema.tokenizer.size - 1}")
    given = {"token": documents.token_columns, "document": documents.document_columns}
    if {(per, name) for per in given for name in given[per]} != {(c.per, c.name) for c in schema.columns}:
        raise ValueError("the documents must have the columns of the schema, and no others")
    for column in schema.columns:
        values = given[column.per][column.name]
        if len(values) != len(documents.ids if column.per == "token" else documents):
            raise ValueError(f"the column {column.name} must have one value for each {column.per}")
        narrows = column.dtype != "text" and not np.can_cast(values.dtype, column.dtype)
        if narrows and not np.array_equal(values.astype(column.dtype), values):
            raise ValueError(f"the column {column.name} has values that {column.dtype} cannot hold")


def publish(
    store: Store,
    schema: Schema,
    tokenizer_json: bytes,
    shards: Sequence[WrittenShard],
    provenance: Provenance,
    annotations: Sequence[Annotation] = (),
    ancestors: Ancestors | None = None,
    labels: Labels | None = None,
    past: Sequence[str] = (),
) -> Manifest:
    """Make stored shards a corpus. The manifest goes last, so until then an older corpus stays whole."""
    if digest(tokenizer_json) != schema.tokenizer.digest:
        raise ValueError("the tokenizer file is not the one that the schema describes")
    table = dump_arrays({"sectors": np.concatenate([np.array(each.sectors, np.uint32) for each in shards])})
    entries = [each.shard for each in shards]
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        fingerprint=fingerprint_of(entries, schema.tokenizer, schema.block_tokens, labels),
        dtype=schema.tokenizer.dtype,
        block_tokens=schema.block_tokens,
        columns=list(schema.columns),
        tokenizer=schema.tokenizer,
        table=digest(table),
        provenance=provenance,
        annotations=tuple(annotations),
        ancestors=ancestors,
        labels=labels,
        past=tuple(past),
        shards=entries,
    )
    store.write(schema.tokenizer.file, tokenizer_json)
    store.write(manifest.table_file, table)
    write_manifest(store, manifest)
    return manifest
