"""The order of things inside one buffer."""

import numpy as np

from ...shards.arrays import Array, Ints
from ..core.kernels import kernel
from ..core.randomness import derive_key, permutation


class Shuffler:
    """Orders a buffer's pieces, and the rows or batches that a layout makes of them.

    With no `key` nothing is shuffled. `sources` has each piece's source in a mixture, and is None otherwise.
    """

    def __init__(self, key: int | None, sources: Ints | None = None) -> None:
        self._key = key
        self._sources = sources

    def pieces(self, count: int) -> Ints:
        """A random order of the pieces, which decides which of them end up in one row or batch."""
        return self._permutation(0, count)

    def items(self, tokens: Ints, leads: Ints) -> Ints:
        """The order in which to yield some rows or batches. `tokens` has the size of each.

        `leads` names one piece of each, and the item counts as coming from that piece's source. In a mixture
        each source is spread evenly, so that any stretch of a buffer has about the shares of the whole.
        """
        order = self._permutation(1, len(tokens))
        if self._sources is None:
            return order
        times = _midpoints(self._sources[leads[order]], tokens[order])
        return order[times.argsort(kind="stable")]

    def _permutation(self, number: int, count: int) -> Ints:
        return np.arange(count) if self._key is None else permutation(derive_key(self._key, number), count)


@kernel
def _midpoints(sources: Ints, tokens: Ints) -> Array:
    """How far through its source's tokens the middle of each item lies, from 0 to 1."""
    totals = np.zeros(sources.max() + 1, np.int64)
    times = np.empty(len(tokens), np.float64)
    for i in range(len(tokens)):
        times[i] = 2 * totals[sources[i]] + tokens[i]
        totals[sources[i]] += tokens[i]
    for i in range(len(tokens)):
        times[i] /= 2 * totals[sources[i]]
    return times
