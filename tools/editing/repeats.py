"""Measuring runs of a repeated pattern of tokens, which mark degenerate documents."""

import numpy as np

from ...shards.arrays import Array, Ints
from ...shards.scan import read_chosen
from ...shards.views.table import ShardTable
from ...stream.core.kernels import kernel

_LONGEST_PATTERN = 13


def repeats_of(table: ShardTable, mask: Array) -> Ints:
    """`longest_runs` for the documents of a shard where `mask` is true."""
    runs = [longest_runs(each.ids, each.starts) for each in read_chosen(table, mask, ())]
    return np.concatenate([np.zeros(0, np.int64), *runs])


@kernel
def longest_runs(ids: Array, starts: Ints) -> Ints:
    """For each document, the tokens in its longest stretch that is one pattern two or more times over."""
    longest = np.zeros(len(starts) - 1, np.int64)
    for document in range(len(longest)):
        tokens, best = ids[starts[document] : starts[document + 1]], 0
        for size in range(1, _LONGEST_PATTERN + 1):
            run = most = 0
            for at in range(size, len(tokens)):
                run = (run + 1) * (tokens[at] == tokens[at - size])
                most = max(most, run)
            if most >= size:
                best = max(best, most + size)
        longest[document] = best
    return longest
