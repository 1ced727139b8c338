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

from ...shards.arrays import Array, starts_of
from ...shards.documents import Documents
from ...shards.reader import ShardReader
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
    for table in (ShardTable(reader, at) for at, own in enumerate(inputs_of) if chosen[own].any()):
        for batch in read_chosen(table, chosen[table.inputs()], reader.manifest.columns):
            tallies.add(batch)
    return [tallies[number] if chosen[number] else None for number in range(inputs)]
