"""How many times a run has delivered each token of a stored corpus, in run-length encoding."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....shards import Corpus
from ....shards.arrays import Array, Ints, dump_arrays, load_arrays, owner_of, starts_of
from ....shards.corpus import query_of, reader_of
from ...core.kernels import ranges

#: A token is named by a key: its document's number in the shard, shifted left by this many bits, plus its
#: offset in the document. Keys therefore sort in stored order.
_SHIFT = 40
_END = 1 << 62
# A token's value holds two counts. Its high bits count the whole run's deliveries, so that sorting by value
# puts the least seen first. Its low bits count those of the present epoch.
_EPOCH_BITS = 31
#: What one delivery adds to a value.
ONCE = (1 << _EPOCH_BITS) + 1


def token_keys(documents: Any, offsets: Any = 0) -> Any:
    return (documents << _SHIFT) + offsets


def end_keys(documents: Ints, stops: Ints, lengths: Ints) -> Any:
    """The keys at which stretches end. A document's end is written as the start of the next one."""
    return np.where(stops < lengths, token_keys(documents, stops), token_keys(documents + 1))


class Runs(NamedTuple):
    """A whole number for every token of a shard, stored as the keys at which the number changes.

    `values[i]` holds from `keys[i]` to the next key. The first key is 0, and neighbouring values differ.
    """

    keys: Ints
    values: Ints

    @staticmethod
    def constant(value: int) -> "Runs":
        return Runs(np.zeros(1, np.int64), np.array([value], np.int64))

    @staticmethod
    def of(keys: Ints, values: Array) -> "Runs":
        """Runs from sorted keys. Of equal keys the last one counts, and before the first the value is 0."""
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

    @staticmethod
    def total(parts: Sequence["Runs"]) -> "Runs":
        """The sum of one or more."""
        keys = np.concatenate([each.keys for each in parts])
        order = keys.argsort(kind="stable")
        steps = np.concatenate([np.diff(each.values, prepend=0) for each in parts])
        return Runs.of(keys[order], steps[order].cumsum())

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
        """The runs for another shard, which has the documents `here` under the rising numbers `there`."""
        firsts, stops = owner_of(self.keys, token_keys(here)), self.keys.searchsorted(token_keys(here + 1))
        runs, owner = ranges(firsts, stops), np.repeat(np.arange(len(here)), stops - firsts)
        offsets = np.maximum(self.keys[runs] - token_keys(here[owner]), 0)
        # The value falls back to 0 after each document, unless the next one sets it.
        keys = np.concatenate([token_keys(there + 1), token_keys(there[owner], offsets)])
        order = keys.argsort(kind="stable")
        return Runs.of(keys[order], np.append(np.zeros_like(there), self.values[runs])[order])

    def shifted(self, documents: range, to: int) -> "Runs":
        """`moved`, for consecutive documents, the first of which is to have the number `to`."""
        begin, end = token_keys(documents.start), token_keys(documents.stop)
        inside = slice(owner_of(self.keys, begin), self.keys.searchsorted(end))
        keys = np.append(np.maximum(self.keys[inside], begin), end) - begin + token_keys(to)
        return Runs.of(keys, np.append(self.values[inside], 0))

    def dump(self) -> bytes:
        documents = self.keys >> _SHIFT
        offsets = self.keys - token_keys(documents)
        return dump_arrays({"step": np.diff(documents, prepend=0), "offset": offsets, "value": self.values})

    @staticmethod
    def load(data: bytes) -> "Runs":
        arrays = {name: values.astype(np.int64) for name, values in load_arrays(data).items()}
        return Runs(token_keys(arrays["step"].cumsum(), arrays["offset"]), arrays["value"])


def times_in_run(values: Ints) -> Ints:
    return values >> _EPOCH_BITS


def times_in_epoch(values: Ints) -> Ints:
    return values & (1 << _EPOCH_BITS) - 1


def least_value(times: int) -> int:
    """The least value of a token that the run has delivered so many times."""
    return times << _EPOCH_BITS


class Seen:
    """The `Runs` of each shard of a corpus. They are kept compressed, or as one number if all are equal."""

    def __init__(self, corpus: Corpus, arrays: Mapping[str, Array] | None = None) -> None:
        """With no `arrays`, nothing has been seen."""
        self._corpus, self._documents = corpus, np.diff(reader_of(corpus).document_starts).tolist()
        self._shards: list[int | bytes] = [0] * len(self._documents)
        if arrays:
            bounds, data = starts_of(arrays["sizes"]).tolist(), arrays["runs"].data
            for shard, value in enumerate(arrays["values"].tolist()):
                self._shards[shard] = bytes(data[bounds[shard] : bounds[shard + 1]]) or value

    def arrays(self) -> dict[str, Array]:
        frames = [each if isinstance(each, bytes) else b"" for each in self._shards]
        return {
            "values": np.array([0 if isinstance(each, bytes) else each for each in self._shards], np.int64),
            "sizes": np.array(list(map(len, frames))),
            "runs": np.frombuffer(b"".join(frames), np.uint8),
        }

    def copy(self) -> "Seen":
        return Seen(self._corpus, self.arrays())

    def runs(self, shard: int) -> Runs:
        held = self._shards[shard]
        return Runs.load(held) if isinstance(held, bytes) else Runs.constant(held)

    def runs_in(self, view: Corpus, shard: int) -> Runs:
        """`runs`, for a shard of one of a view's layers, with how often that layer's copy has come.

        Copies are alike, so a token's deliveries count for its layers in turn. If it has three copies and has
        come four times, its first layer has come twice, and the others once.
        """
        query, (layer, stored) = query_of(view), divmod(shard, len(self._shards))
        if query.layers == 1 or not self._shards[stored]:
            return self.runs(stored)

        def of_layer(values: Ints, copies: Ints) -> Ints:
            in_run, in_epoch = (
                (times(values) - layer - 1) // copies + 1 for times in (times_in_run, times_in_epoch)
            )
            packed: Ints = (in_run << _EPOCH_BITS) + in_epoch
            return packed

        copies = Runs.by_document(np.maximum(query.counts(stored).astype(np.int64), layer + 1))
        return self.runs(stored).combine(copies, of_layer)

    def touched_shards(self) -> list[int]:
        return [shard for shard, held in enumerate(self._shards) if held]

    def add(self, shard: int, more: Runs) -> None:
        self._keep(shard, self.runs(shard).combine(more, np.add))

    def begin_epoch(self) -> None:
        """Set each token's count for the present epoch back to 0."""
        for shard in self.touched_shards():
            keys, values = self.runs(shard)
            self._keep(shard, Runs.of(keys, values - times_in_epoch(values)))

    def _keep(self, shard: int, runs: Runs) -> None:
        runs = runs.within(self._documents[shard])
        self._shards[shard] = runs.dump() if len(runs.keys) > 1 else int(runs.values[0])

    def histogram(self, view: Corpus) -> dict[str, Array]:
        """How many of a view's tokens have each value.

        The result has the `values` that occur, and the counts in `tokens`, of shape (values, shards of all
        layers).
        """
        reader, query = reader_of(view), query_of(view)
        by_layer = query.choice.layer_tokens if query.choice else query.tokens
        found: dict[int, Ints] = defaultdict(lambda: np.zeros(len(by_layer), np.int64))
        for shard, tokens in enumerate(by_layer):
            held = self._shards[stored := shard % len(self._shards)]
            if not (tokens and held) or (isinstance(held, int) and query.layers == 1):
                counted = [(held, tokens)]
            else:
                runs, lengths = self.runs_in(view, shard), reader.index(stored).length.astype(np.int64)
                sizes = runs.sizes(lengths * (query.choice.mask(shard) if query.choice else 1))
                values = np.unique(runs.values).tolist()
                counted = [(value, sizes[runs.values == value].sum()) for value in values]
            for value, count in counted:
                if count and isinstance(value, int):
                    found[value][shard] = count
        values = sorted(found)
        return {"values": np.array(values), "tokens": np.array([found[each] for each in values])}
