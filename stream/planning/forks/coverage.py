"""How many times the finished buffers of a stage have delivered each block of a source.

A source goes round its shuffled blocks in a loop, and each buffer takes one stretch of that loop.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ....shards.arrays import Array, Ints, starts_of
from ..shuffle import BlockShuffle


class Coverage(NamedTuple):
    """How many times the blocks of one region were delivered, in the passes of one `Level`."""

    level: int
    #: The region's blocks in rising order, and how many times the first piece of each is covered.
    blocks: Ints
    times: Ints
    #: Where a buffer ends inside a block, the count changes there. Each column has such a block, the piece,
    #: and what is added to the count from that piece to the block's end.
    changes: Ints


def edges_of(chosen: Array) -> tuple[Ints, Ints]:
    """The bounds of each unbroken stretch of `chosen` buffers, with 1 for a start and -1 for an end."""
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    return edges, np.resize([1, -1], len(edges))


def cover(
    shuffle: BlockShuffle, indexes: range, first_passes: Sequence[int], marks: Ints
) -> Iterator[Coverage]:
    """The `Coverage` of each region by some stretches of a loop, which goes round these shuffled indexes.

    `marks` has a column for each end of a stretch: a block of the loop, a piece of it, and 1 if the stretch
    begins there or -1 if it ends. `first_passes` has the pass at which each `Level` begins.
    """
    (passes, offsets), piece, step = np.divmod(marks[0], len(indexes)), marks[1], marks[2]
    bounds = [*first_passes, max(first_passes[-1], int(passes.max(initial=0))) + 1]
    for level, (first, stop) in enumerate(itertools.pairwise(bounds)):
        # A mark counts for the whole of each later pass, and in its own pass from its block on.
        everywhere = int(np.sum(step * np.maximum(stop - np.maximum(passes + 1, first), 0)))
        in_level = np.flatnonzero((first <= passes) & (passes < stop))
        in_level = in_level[np.argsort(offsets[in_level] + (piece[in_level] > 0), kind="stable")]
        index, inside = indexes.start + offsets[in_level], piece[in_level] > 0
        counts = everywhere + starts_of(step[in_level])
        for region in range(*shuffle.region_starts.searchsorted([indexes.start, indexes.stop])):
            begin, end = shuffle.region_starts[region : region + 2]
            low, high = (index + inside).searchsorted([begin, end], side="right")
            if low < high or counts[low]:
                region_indexes = np.arange(begin, end)
                blocks = shuffle.blocks(region_indexes)
                times = counts[(index + inside).searchsorted(region_indexes, side="right")]
                cut = np.flatnonzero(inside[low:high]) + low
                changes = np.array(
                    [blocks[index[cut] - begin], piece[in_level[cut]], step[in_level[cut]]], np.int64
                )
                order = blocks.argsort()
                yield Coverage(level, blocks[order], times[order], changes)
