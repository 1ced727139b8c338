"""The lengths of a corpus's documents, for `info` and `plan --html`. A large corpus is sampled by shard."""

from typing import NamedTuple

import numpy as np

from ...shards import Corpus
from ...shards.arrays import Array, Ints, join_fields
from ...shards.corpus import query_of
from ...shards.format.records import row_lengths
from ...shards.views.choice import map_shards

MOST_SHARDS = 128
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Bin(NamedTuple):
    shortest: int
    longest: int
    #: The fractions of all documents and of all tokens that fall in the bin.
    documents: float
    tokens: float


class Lengths(NamedTuple):
    """`documents[i]` documents have `values[i]` tokens. Where `exact` is false, that is an estimate."""

    values: Ints
    documents: Array
    shards_read: int
    exact: bool

    def percentile(self, percent: int) -> int:
        """The least length that `percent` percent of the documents do not exceed."""
        within = np.cumsum(self.documents)
        return int(self.values[(within * 100).searchsorted(within[-1] * percent)])

    def histogram(self) -> list[Bin]:
        """Bins that end at powers of two, like the usual lengths of rows."""
        powers = np.array([(value - 1).bit_length() for value in self.values.tolist()])
        documents = np.bincount(powers, self.documents)
        tokens = np.bincount(powers, self.documents * self.values)
        pairs = zip((documents / documents.sum()).tolist(), (tokens / tokens.sum()).tolist(), strict=True)
        bins = [Bin((1 << power) // 2 + 1, 1 << power, *both) for power, both in enumerate(pairs)]
        return bins[powers[0] :]


def measure_lengths(corpus: Corpus, most_shards: int = MOST_SHARDS, two_sided: bool = False) -> Lengths:
    """With `two_sided`, each record counts with the length of its longer side."""
    query = query_of(corpus)
    shards = np.array(query.shards())
    exact = len(shards) <= most_shards
    if exact:
        chosen, weights = np.arange(len(shards)), np.ones(len(shards))
    else:
        # A shard's chance grows with its documents and its tokens, since the histogram shows both.
        chances = np.diff(query.starts)[shards] / len(corpus) + query.tokens[shards] / corpus.num_tokens
        chosen, weights = _sample(chances / 2, most_shards)

    def count(shard: int) -> tuple[Array, Array]:
        index = query.reader.index(shard)
        lengths = row_lengths(index, two_sided).max(axis=0) if two_sided else index.length
        return np.unique(lengths[query.numbers(shard)], return_counts=True)

    found = zip(map_shards(query.reader, count, shards[chosen].tolist()), weights, strict=True)
    return _gather([(values, counts * weight) for (values, counts), weight in found], len(chosen), exact)


def blend_lengths(counted: list[Lengths], passes: list[float]) -> Lengths:
    """The documents of several corpora, each counted once for each pass through it."""
    scaled = [(each.values, each.documents * times) for each, times in zip(counted, passes, strict=True)]
    return _gather(scaled, sum(each.shards_read for each in counted), all(each.exact for each in counted))


def _sample(chances: Array, count: int) -> tuple[Ints, Array]:
    """Draw `count` shards by their chances. Returns their numbers, and how many shards each stands for."""
    draws = np.arange(count)
    # There is one draw in each of `count` equal intervals. Its place there varies, because evenly spaced
    # draws could always miss one of two inputs whose shards alternate.
    points = (draws + (draws + 1) * _GOLDEN_RATIO % 1) / count
    chosen, times = np.unique(np.cumsum(chances)[:-1].searchsorted(points), return_counts=True)
    return chosen, times / (count * chances[chosen])


def _gather(counts: list[tuple[Array, Array]], shards_read: int, exact: bool) -> Lengths:
    values, documents = join_fields(counts)
    distinct, inverse = np.unique(values.astype(np.int64), return_inverse=True)
    return Lengths(distinct, np.bincount(inverse, documents), shards_read, exact)
