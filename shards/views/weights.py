"""The steps of `Corpus.repeat`, which turn a weight for each document into its number of copies."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from ..advice import option
from ..arrays import Array, Ints
from ..errors import UsageError
from ..format.reader import ShardReader
from .bitmaps import Bitmaps, layers_of
from .choice import too_many_copies
from .steps import MOST_COPIES, Chosen, Weighing, split_mix
from .table import ShardTable
from .where import Number


def draws(documents: Ints, salt: str) -> Ints:
    """63 random bits for each of these documents. They decide what a run trains on, so they never change."""
    mixed = split_mix(documents.astype(np.uint64), xxhash.xxh3_64_intdigest(salt.encode()))
    return (mixed >> np.uint64(1)).astype(np.int64)


def check_amount(what: str, value: Any, above_zero: bool = False) -> float:
    """A user's weight, share or limit as a float."""
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and 0 <= float(value) < math.inf
        and (value or not above_zero)
    ):
        return float(value)
    raise UsageError(f"{what} must be a number {'above' if above_zero else 'of at least'} 0, not {value!r}.")


def _rounded(weights: Array, documents: Ints, salt: str) -> Ints:
    """Each weight rounded down or up, with a chance that makes the average right."""
    if len(bad := np.flatnonzero(~(weights >= 0))):
        found = "null or not a number" if np.isnan(weights[bad[0]]) else f"{weights[bad[0]]:g}"
        raise UsageError(
            f"The weight of document {documents[bad[0]]:,} is {found}, and must be a number of at least 0. "
            f"Give every document one, as with coalesce(score, 0) or an ELSE in a CASE."
        )
    if weights.max(initial=0) > MOST_COPIES:
        raise too_many_copies(f"Document {documents[weights.argmax()]:,}", float(weights.max()))
    whole = np.floor(weights)
    counts: Ints = whole.astype(np.int64) + (draws(documents, salt) < (weights - whole) * 2.0**63)
    return counts


@dataclass(frozen=True)
class Repeat(Weighing):
    """One weight for all documents, or an SQL expression for each one's."""

    weight: float | str
    #: The seed, and how many earlier steps have rounded weights. Two roundings must not go together.
    salt: str

    def key(self, reader: ShardReader) -> Any:
        weight = Number(self.weight).key(reader) if isinstance(self.weight, str) else self.weight
        return ["repeat", weight, self.salt]

    def record(self) -> list[Any]:
        return ["repeat", self.weight, self.salt]

    def describe(self) -> str:
        return (
            f"repeated by {self.weight[:200]}"
            if isinstance(self.weight, str)
            else f"repeated {self.weight:g} times"
        )

    def copies(self, table: ShardTable, chosen: Array) -> Array:
        weights = Number(self.weight).passes(table) if isinstance(self.weight, str) else self.weight
        return _rounded(np.where(chosen, weights, 0), table.documents(), self.salt)


@dataclass(frozen=True)
class Counted(Weighing):
    """Numbers of copies that have been worked out from a user's array of weights."""

    layers: Bitmaps

    @staticmethod
    def of(query: Chosen, given: Any, salt: str) -> "Counted":
        """`given` has a weight for each document of the query."""
        reader, weights, starts = query.reader, np.asarray(given), query.starts
        if weights.shape != (starts[-1],) or weights.dtype.kind not in "iuf":
            found = (
                f"the shape {weights.shape}"
                if weights.dtype.kind in "iuf"
                else "a value that is null or not a number"
            )
            raise UsageError(
                f"{option('repeat')} takes a number, an SQL expression, or one number for each of the "
                f"{starts[-1]:,} documents. This has {found}."
            )
        layers = []
        for shard in range(len(reader.manifest.shards)):
            of_shard = np.zeros(len(mask := query.counts(shard) > 0))
            of_shard[mask] = weights[starts[shard] : starts[shard + 1]]
            layers.append(layers_of(_rounded(of_shard, ShardTable(reader, shard).documents(), salt)))
        return Counted(Bitmaps.of_layers(np.diff(reader.document_starts), layers))

    def key(self, reader: ShardReader) -> Any:
        return ["counted", self.layers.digest()]

    def record(self) -> list[Any]:
        return ["counted", len(self.layers.documents), self.layers.texts()]

    def describe(self) -> str:
        return "repeated by an array"

    def copies(self, table: ShardTable, chosen: Array) -> Array:
        return self.layers.counts(table.number, len(table.reader.manifest.shards))
