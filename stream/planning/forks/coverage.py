"""How many times the finished buffers of a stage have delivered each block of a source.

A source goes round its shuffled blocks in a loop, and each buffer takes one stretch of that loop.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....shards.arrays import Array, Ints, starts_of
from ..passes import PassOrder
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


class _Marks(NamedTuple):
    """The marks of the passes with one order, sorted by the first offset whose whole block they count for."""

    number: int
    reach: Ints
    piece: Ints
    step: Ints
    #: The sum of the steps before each mark, and the offset at which each region begins.
    counts: Ints
    region_offsets: Ints


def cover(
    shuffle: BlockShuffle, order: PassOrder, first_passes: Sequence[int], marks: Ints
) -> Iterator[Coverage]:
    """The `Coverage` of each region by some stretches of a loop, whose passes have this order.

    `marks` has a column for each end of a stretch: a block of the loop, a piece of it, and 1 if the stretch
    begins there or -1 if it ends. `first_passes` has the pass at which each `Level` begins.
    """
    (passes, offsets), piece, step = np.divmod(marks[0], len(order.indexes)), marks[1], marks[2]
    bounds = [*first_passes, max(first_passes[-1], int(passes.max(initial=0))) + 1]
    reach, numbers = offsets + (piece > 0), order.number_of(passes)
    for level, (first, stop) in enumerate(itertools.pairwise(bounds)):
        # A mark counts for the whole of each later pass, and in its own pass from its block on.
        everywhere = int(np.sum(step * np.maximum(stop - np.maximum(passes + 1, first), 0)))
        in_level, groups = (first <= passes) & (passes < stop), []
        for number in np.unique(numbers[in_level]).tolist():
            at = np.flatnonzero(in_level & (numbers == number))
            at = at[reach[at].argsort(kind="stable")]
            groups.append(
                _Marks(
                    number, reach[at], piece[at], step[at], starts_of(step[at]), order.region_offsets(number)
                )
            )
        for region in order.regions:
            if found := _cover_region(shuffle, order, region, everywhere, groups):
                yield Coverage(level, *found)


def _cover_region(
    shuffle: BlockShuffle, order: PassOrder, region: int, everywhere: int, groups: list[_Marks]
) -> tuple[Ints, Ints, Ints] | None:
    """The fields of a region's `Coverage` after its level, or None if none of it was delivered."""
    begin, end = shuffle.region_starts[region : region + 2]
    starts = (each.region_offsets[region - order.regions.start] for each in groups)
    found: list[tuple[Any, ...]] = [
        (each, *each.reach.searchsorted([at, at + end - begin], side="right").tolist())
        for each, at in zip(groups, starts, strict=True)
    ]
    if all(low == high for _, low, high in found) and not everywhere + sum(
        each.counts[low] for each, low, _ in found
    ):
        return None
    indexes = np.arange(begin, end)
    blocks, times, changes = (
        shuffle.blocks(indexes),
        np.full(len(indexes), everywhere),
        [np.zeros((3, 0), np.int64)],
    )
    for marks, low, high in found:
        offsets = order.offsets_of(np.full_like(indexes, marks.number), indexes)
        times += marks.counts[marks.reach.searchsorted(offsets, side="right")]
        cut = np.flatnonzero(marks.piece[low:high]) + low
        inside = order.indexes_at(np.full_like(cut, marks.number), marks.reach[cut] - 1)
        changes.append(np.array([blocks[inside - begin], marks.piece[cut], marks.step[cut]], np.int64))
    rising = blocks.argsort()
    return blocks[rising], times[rising], np.concatenate(changes, axis=1)
