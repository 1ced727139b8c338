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
    """The counts for one region. `level` is 0 but after a fork, whose passes can differ in their tokens."""

    level: int
    #: The region's blocks in rising order, and how many times the first piece of each is covered.
    blocks: Ints
    times: Ints
    #: (3, n) a block, a later piece of it, and what is added to the count from that piece to the block's end.
    changes: Ints


def edges_of(chosen: Array) -> tuple[Ints, Ints]:
    """Where each unbroken stretch of chosen buffers begins and ends, in turn, and 1 or -1 for each."""
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    return edges, np.resize([1, -1], len(edges))


def cover(deal: BlockShuffle, slots: range, first_passes: Sequence[int], marks: Ints) -> Iterator[Coverage]:
    """The counts of each region that some stretches touch, in a loop that goes round `slots`.

    Each level begins at its pass in `first_passes`.

    `marks`, (3, n), has a block of the loop, a piece of it, and 1 or -1 as a stretch begins or ends there.
    """
    (passes, offsets), piece, step = np.divmod(marks[0], len(slots)), marks[1], marks[2]
    bounds = [*first_passes, max(first_passes[-1], int(passes.max(initial=0))) + 1]
    for level, (first, stop) in enumerate(itertools.pairwise(bounds)):
        # A mark counts for the whole of each later pass, and from its own slot on in its own pass.
        everywhere = int(np.sum(step * np.maximum(stop - np.maximum(passes + 1, first), 0)))
        own = np.flatnonzero((first <= passes) & (passes < stop))
        own = own[np.argsort(offsets[own] + (piece[own] > 0), kind="stable")]
        slot, inside = slots.start + offsets[own], piece[own] > 0
        counts = everywhere + starts_of(step[own])
        for region in range(*deal.region_starts.searchsorted([slots.start, slots.stop])):
            begin, end = deal.region_starts[region : region + 2]
            low, high = (slot + inside).searchsorted([begin, end], side="right")
            if low < high or counts[low]:
                region_slots = np.arange(begin, end)
                blocks = deal.blocks(region_slots)
                times = counts[(slot + inside).searchsorted(region_slots, side="right")]
                cut = np.flatnonzero(inside[low:high]) + low
                changes = np.array([blocks[slot[cut] - begin], piece[own[cut]], step[own[cut]]], np.int64)
                order = blocks.argsort()
                yield Coverage(level, blocks[order], times[order], changes)
