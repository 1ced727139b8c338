"""Telling whether two inputs give the same documents, whatever their names, formats and division into tasks.

A corpus's tallies are computed from its shards when they are needed. So an ordinary build pays nothing for
them, and they exist for a corpus from any release.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping

import msgspec
import numpy as np
import xxhash

from ...shards.arrays import Array, Ints, starts_of
from ...shards.block import Blocks, parse_blocks
from ...shards.documents import Documents
from ...shards.reader import ShardReader, decompress

# The hash of values v is the sum of v[i] * _BASE ** (i + 1), modulo 2 ** 64. Unlike with xxhash, the hashes
# that two workers made of two halves can be joined into the hash of the whole.
_BASE = 0x9E3779B97F4A7C15
_MODULUS = 1 << 64
_VALUES_AT_ONCE = 1 << 16
_BLOCKS_AT_ONCE = 64


class Tally(msgspec.Struct, frozen=True, array_like=True):
    """The counts and hashes of a sequence of documents. `a + b` is the tally of a's, followed by b's."""

    documents: int = 0
    tokens: int = 0
    #: Of the lengths and the document columns.
    document_hash: int = 0
    #: Of the ids and the token columns.
    token_hash: int = 0

    def __add__(self, later: "Tally") -> "Tally":
        return Tally(
            self.documents + later.documents,
            self.tokens + later.tokens,
            (self.document_hash + later.document_hash * pow(_BASE, self.documents, _MODULUS)) % _MODULUS,
            (self.token_hash + later.token_hash * pow(_BASE, self.tokens, _MODULUS)) % _MODULUS,
        )


class Tallies(defaultdict[int, Tally]):
    """A tally for each input, by its number."""

    def __init__(self) -> None:
        super().__init__(Tally)

    def add(self, documents: Documents) -> None:
        self._add(documents, documents.inputs, documents.lengths, np.ones(len(documents), bool))

    def add_blocks(self, blocks: Blocks, inputs: Ints) -> None:
        """`inputs` has the input of each segment. A document counts at its first segment."""
        self._add(blocks, inputs, blocks.length, blocks.offset == 0)

    def _add(self, batch: Documents | Blocks, inputs: Ints, lengths: Ints, counts: Array) -> None:
        numbers, firsts = np.unique(inputs, return_index=True)
        bounds, starts = [*firsts.tolist(), len(inputs)], batch.starts
        for number, first, stop in zip(numbers.tolist(), bounds, bounds[1:], strict=False):
            documents = first + np.flatnonzero(counts[first:stop])
            tokens = slice(int(starts[first]), int(starts[stop]))
            self[number] += Tally(
                len(documents),
                tokens.stop - tokens.start,
                _hash_columns({"": lengths, **batch.document_columns}, documents),
                _hash_columns({"": batch.ids, **batch.token_columns}, tokens),
            )


def _hash_columns(columns: Mapping[str, Array], chosen: Ints | slice) -> int:
    total = 0
    for name, column in columns.items():
        values = column[chosen]
        if values.dtype == object:
            values = np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in values], np.uint64)
        # Each column has its own odd weight, so that a change in one does not cancel a change in another.
        weight = xxhash.xxh3_64_intdigest(name.encode()) | 1
        for first in range(0, len(values), _VALUES_AT_ONCE):
            some = values[first : first + _VALUES_AT_ONCE].astype(np.uint64)
            total += int(some @ _powers()[: len(some)]) * pow(_BASE, first, _MODULUS) * weight
    return total % _MODULUS


@functools.cache
def _powers() -> Array:
    return np.cumprod(np.full(_VALUES_AT_ONCE, _BASE, np.uint64))


def stored_tallies(reader: ShardReader, wanted: Collection[Tally]) -> list[Tally | None]:
    """The tally of each input of a corpus, or None where no `wanted` one has as many documents and tokens.

    The shards' indexes give those two numbers, so most shards of a large corpus are not read.
    """
    shards, inputs = reader.manifest.shards, len(reader.manifest.provenance.inputs)
    sizes = np.zeros((inputs, 2), np.int64)
    inputs_of = []
    for number, shard in enumerate(shards):
        index = reader.index(number)
        found, firsts, documents = np.unique(index.input, return_index=True, return_counts=True)
        tokens = np.diff(starts_of(index.length)[[*firsts, len(index.input)]])
        inputs_of.append(found.astype(np.int64) + shard.input_base)
        sizes[inputs_of[-1]] += np.stack([documents, tokens], axis=1)
    wanted_sizes = {(tally.documents, tally.tokens) for tally in wanted}
    chosen = np.array([tuple(size) in wanted_sizes for size in sizes.tolist()])

    tallies = Tallies()
    for number, shard in enumerate(shards):
        if chosen[inputs_of[number]].any():
            owners = reader.index(number).input.astype(np.int64) + shard.input_base
            numbers = np.arange(*reader.block_starts[number : number + 2])
            for first in range(0, len(numbers), _BLOCKS_AT_ONCE):
                payloads = decompress(reader.fetch(numbers[first : first + _BLOCKS_AT_ONCE]))
                blocks = parse_blocks(payloads, reader.manifest.columns)
                tallies.add_blocks(blocks, owners[blocks.document])
    return [tallies[number] if chosen[number] else None for number in range(inputs)]
