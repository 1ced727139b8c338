"""Hashes of an input that do not depend on its name, its format or how it is divided into tasks.

A `RecordTally` hashes an input's records, and goes into the manifest. A `Tally` hashes the documents that the
records give. It is computed from the shards, for corpora that were imported or built before version 0.3.0.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping

import msgspec
import numpy as np
import xxhash

from ...shards.arrays import Array, starts_of
from ...shards.format.documents import Documents
from ...shards.format.manifest import RecordHashes
from ...shards.format.reader import ShardReader
from ...shards.scan import read_chosen
from ...shards.views.table import ShardTable

# The hash of values v is the sum of v[i] * _BASE ** (i + 1), modulo 2 ** 64. Unlike with xxhash, the hashes
# that two workers made of two halves can be joined into the hash of the whole.
_BASE = 0x9E3779B97F4A7C15
_MODULUS = 1 << 64
_VALUES_AT_ONCE = 1 << 16


class Tally(msgspec.Struct, frozen=True, array_like=True):
    """The counts and hashes of a sequence of documents. `a + b` is the tally of a's, followed by b's."""

    documents: int = 0
    tokens: int = 0
    #: The hash of the lengths and the document columns.
    document_hash: int = 0
    #: The hash of the ids and the token columns.
    token_hash: int = 0

    def __add__(self, later: "Tally") -> "Tally":
        return Tally(
            self.documents + later.documents,
            self.tokens + later.tokens,
            joined_hash(self.document_hash, self.documents, later.document_hash),
            joined_hash(self.token_hash, self.tokens, later.token_hash),
        )


class RecordTally(msgspec.Struct, frozen=True, array_like=True):
    """The hashes of a sequence of records. `a + b` is the tally of a's records, followed by b's."""

    count: int = 0
    first: int = 0
    all: int = 0
    kept: int = 0

    @staticmethod
    def of(values: Array, kept: Array) -> "RecordTally":
        first = int(values[0]) if len(values) else 0
        return RecordTally(len(values), first, sequence_hash(values), sequence_hash(kept))

    def __add__(self, later: "RecordTally") -> "RecordTally":
        return RecordTally(
            self.count + later.count,
            self.first if self.count else later.first,
            joined_hash(self.all, self.count, later.all),
            joined_hash(self.kept, self.count, later.kept),
        )

    def stored(self) -> RecordHashes:
        return RecordHashes(self.count, *(f"{each:016x}" for each in (self.first, self.all, self.kept)))


class Tallies(defaultdict[int, Tally]):
    """A tally for each input, by its number."""

    def __init__(self) -> None:
        super().__init__(Tally)

    def add(self, batch: Documents) -> None:
        numbers, firsts = np.unique(batch.inputs, return_index=True)
        bounds, starts = [*firsts.tolist(), len(batch)], batch.starts.tolist()
        for number, first, stop in zip(numbers.tolist(), bounds, bounds[1:], strict=False):
            self[number] += Tally(
                stop - first,
                starts[stop] - starts[first],
                _hash_columns({"": batch.lengths, **batch.document_columns}, slice(first, stop)),
                _hash_columns({"": batch.ids, **batch.token_columns}, slice(starts[first], starts[stop])),
            )


def _hash_columns(columns: Mapping[str, Array], chosen: slice) -> int:
    total = 0
    for name, column in columns.items():
        values = column[chosen]
        if values.dtype == object:
            values = np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in values], np.uint64)
        # Each column has its own odd weight, so that a change in one does not cancel a change in another.
        weight = xxhash.xxh3_64_intdigest(name.encode()) | 1
        total += sequence_hash(values) * weight
    return total % _MODULUS


def sequence_hash(values: Array) -> int:
    """The hash of whole numbers in order. Manifests hold such hashes, so it must never change."""
    total = 0
    for first in range(0, len(values), _VALUES_AT_ONCE):
        some = values[first : first + _VALUES_AT_ONCE].astype(np.uint64)
        total = joined_hash(total, first, int(some @ _powers()[: len(some)]))
    return total


def joined_hash(earlier: int, length: int, later: int) -> int:
    """The hash of two sequences end to end, from their own hashes and the length of the first."""
    return (earlier + later * pow(_BASE, length, _MODULUS)) % _MODULUS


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
    for table in (ShardTable(reader, at) for at, numbers in enumerate(inputs_of) if chosen[numbers].any()):
        for batch in read_chosen(table, chosen[table.inputs()], reader.manifest.columns):
            tallies.add(batch)
    return [tallies[number] if chosen[number] else None for number in range(inputs)]
