"""The ids of many texts, as every engine returns them."""

from collections.abc import Callable, Sequence, Sized
from itertools import chain, compress
from typing import AnyStr, NamedTuple

import numpy as np

from ...shards.arrays import Array, Ints


class Tokens(NamedTuple):
    """(t,) ids end to end, and (n,) how many belong to each text."""

    ids: Array
    lengths: Ints

    def same_as(self, other: "Tokens") -> bool:
        return np.array_equal(self.lengths, other.lengths) and np.array_equal(self.ids, other.ids)


#: Turns texts into ids, and adds no special tokens round them.
Engine = Callable[[list[str]], Tokens]


def interleave(chosen: Array, these: Tokens, others: Tokens) -> Tokens:
    """One sequence from two: `these` go where the (n,) boolean array `chosen` is true."""
    lengths = np.empty(len(chosen), np.int64)
    lengths[chosen], lengths[~chosen] = these.lengths, others.lengths
    ids = np.empty(lengths.sum(), np.result_type(these.ids, others.ids))
    mask = np.repeat(chosen, lengths)
    ids[mask], ids[~mask] = these.ids, others.ids
    return Tokens(ids, lengths)


def join(runs: Sequence[Tokens]) -> Tokens:
    if len(runs) == 1:
        return runs[0]
    return Tokens(*map(np.concatenate, zip(flatten([]), *runs, strict=True)))


def flatten(rows: Sequence[Sequence[int]]) -> Tokens:
    lengths = sizes_of(rows)
    return Tokens(np.fromiter(chain.from_iterable(rows), np.uint32, lengths.sum()), lengths)


def from_arrays(rows: Sequence[Array]) -> Tokens:
    return Tokens(np.concatenate([np.empty(0, np.uint32), *rows]), sizes_of(rows))


def sizes_of(items: Sequence[Sized]) -> Ints:
    return np.fromiter(map(len, items), np.int64, len(items))


def pick(texts: Sequence[AnyStr], chosen: Array) -> list[AnyStr]:
    return list(compress(texts, chosen.tolist()))
