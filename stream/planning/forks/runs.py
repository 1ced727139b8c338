"""`Runs`: a whole number for every token of a shard, kept as the points at which it changes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ....shards.arrays import Array, Ints, dump_arrays, load_arrays, owner_of, starts_of
from ...core.kernels import ranges

#: A token's key is its document's number in the shard, shifted by this, plus its offset in the document.
_SHIFT = 40
_END = 1 << 62


def token_keys(documents: Any, offsets: Any = 0) -> Any:
    return (documents << _SHIFT) + offsets


def end_keys(documents: Ints, stops: Ints, lengths: Ints) -> Any:
    """The keys after stretches. A document's end is spelled as the next one's start, so no run is empty."""
    return np.where(stops < lengths, token_keys(documents, stops), token_keys(documents + 1))


class Runs(NamedTuple):
    """`values[i]` holds from `keys[i]` to the next key. The first key is 0, and neighbours differ."""

    keys: Ints
    values: Ints

    @staticmethod
    def constant(value: int) -> "Runs":
        return Runs(np.zeros(1, np.int64), np.array([value], np.int64))

    @staticmethod
    def of(keys: Ints, values: Array) -> "Runs":
        """From keys that never fall. Of equal keys the last counts, and before the first the value is 0."""
        keys, values = np.append(0, keys), np.append(0, values).astype(np.int64)
        last = np.append(keys[1:] != keys[:-1], True)
        keys, values = keys[last], values[last]
        changes = np.append(True, values[1:] != values[:-1])
        return Runs(keys[changes], values[changes])

    @staticmethod
    def covering(begins: Ints, ends: Ints) -> "Runs":
        """For each token, how many of these stretches of keys hold it."""
        keys = np.concatenate([begins, ends])
        order = keys.argsort()
        return Runs.of(keys[order], np.where(order < len(begins), 1, -1).cumsum())

    @staticmethod
    def by_document(values: Array) -> "Runs":
        changes = np.flatnonzero(np.diff(values, prepend=False))
        return Runs.of(token_keys(changes), values[changes])

    def combine(self, other: "Runs", operation: Callable[[Ints, Ints], Array]) -> "Runs":
        keys = np.sort(np.concatenate([self.keys, other.keys]), kind="stable")
        return Runs.of(keys, operation(*(each.values[owner_of(each.keys, keys)] for each in (self, other))))

    def within(self, documents: int) -> "Runs":
        """Without the runs that lie past a shard's last document."""
        count = self.keys.searchsorted(token_keys(documents))
        return Runs(self.keys[:count], self.values[:count])

    def stretches(self, wanted: Array) -> tuple[Ints, Ints]:
        """The keys at which each unbroken stretch of the `wanted` runs begins and ends."""
        edges = np.append(self.keys, _END)[np.flatnonzero(np.diff(wanted, prepend=False, append=False))]
        return edges[::2].copy(), edges[1::2].copy()

    def sizes(self, lengths: Ints) -> Ints:
        """The tokens in each run. A document that is to be left out has a length of 0."""
        documents, starts = self.keys >> _SHIFT, starts_of(lengths)
        offsets = np.minimum(self.keys - token_keys(documents), lengths[documents])
        sizes: Ints = np.diff(starts[documents] + offsets, append=starts[-1])
        return sizes

    def touched(self, documents: int) -> Array:
        """For each document of the shard, whether any of its tokens has a value other than 0."""
        begins, ends = self.stretches(self.values != 0)
        touched = np.zeros(documents, bool)
        touched[ranges(begins >> _SHIFT, np.minimum((ends - 1 >> _SHIFT) + 1, documents))] = True
        return touched

    def moved(self, here: Ints, there: Ints) -> "Runs":
        """The values of the documents `here`, for a shard in which they have the rising numbers `there`."""
        firsts, stops = owner_of(self.keys, token_keys(here)), self.keys.searchsorted(token_keys(here + 1))
        runs, owner = ranges(firsts, stops), np.repeat(np.arange(len(here)), stops - firsts)
        offsets = np.maximum(self.keys[runs] - token_keys(here[owner]), 0)
        # The value falls back to 0 after each document, unless the next one sets it.
        keys = np.concatenate([token_keys(there + 1), token_keys(there[owner], offsets)])
        order = keys.argsort(kind="stable")
        return Runs.of(keys[order], np.append(np.zeros_like(there), self.values[runs])[order])

    def dump(self) -> bytes:
        documents = self.keys >> _SHIFT
        offsets = self.keys - token_keys(documents)
        return dump_arrays({"step": np.diff(documents, prepend=0), "offset": offsets, "value": self.values})

    @staticmethod
    def load(data: bytes) -> "Runs":
        arrays = {name: values.astype(np.int64) for name, values in load_arrays(data).items()}
        return Runs(token_keys(arrays["step"].cumsum(), arrays["offset"]), arrays["value"])
