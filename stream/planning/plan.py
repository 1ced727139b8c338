"""`Plan`, and the planner for an epoch that goes once through some corpora.

A plan says which blocks share a buffer, and how much each buffer yields. Mixtures have their own planner, in
mixtures/planner.py.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from ...shards import UsageError
from ...shards.arrays import Array, Ints, narrowed, owner_of, starts_of
from ..core.cutting import Cutting
from ..core.settings import whole_number
from ..core.sources import Sources
from ..layouts import Layout
from .forks.coverage import Coverage, cover, edges_of
from .passes import PassOrder
from .recipe import Recipe
from .shuffle import BlockShuffle, IdleBlocks, Region, idle_arrays, idle_bits

#: The version of the rules that turn a corpus and settings into batches. It rises with any change to an
#: order, and every earlier version can still be asked for. CHANGELOG.md says how they differ.
PLAN_VERSION = 3

#: The columns of `Plan.totals`.
TOKENS, PIECES, CUT, EXTRA = range(4)

#: A buffer has the tokens of this many blocks, or of this many rows if that is more.
_BUFFER_BLOCKS = 32
_BUFFER_ROWS = 128
#: The limits of a region of the `BlockShuffle`.
_REGION_SHARDS = 256
_REGION_DOCUMENTS = 1 << 25


@dataclass(frozen=True)
class Plan:
    """How much each buffer of a stage yields. It is the same in every epoch."""

    #: (buffers,) the items that each buffer yields. An item is what the layout counts: usually a row, but a
    #: token for `Concat`, and a batch for `Bucket(max_tokens=...)`.
    counts: Array
    #: (sources, 4) the tokens in pieces, the pieces, the documents cut, the tokens repeated or truncated.
    totals: Array
    #: What else `CorpusBuffers` or `MixtureBuffers` needs to find each buffer's blocks.
    arrays: dict[str, Array] = field(default_factory=dict)


class Selection(NamedTuple):
    """What one buffer takes from the corpora. Each field has one value for each of its blocks."""

    #: Outside a mixture, these are whole blocks in rising order, and the other fields are None. In a mixture,
    #: a block can come more than once, and gives only its pieces from `first` to `stop`.
    blocks: Ints
    first: Ints | None = None
    stop: Ints | None = None
    #: Where a stage of Concat begins or ends inside a piece: the tokens of a block's first piece to pass
    #: over, and the token at which its last piece ends.
    skip: Ints | None = None
    end: Ints | None = None
    #: After a fork, the number of the `Level` whose tokens each block gives.
    level: Ints | None = None

    @property
    def distinct(self) -> Ints:
        """The blocks to read, in rising order."""
        return self.blocks if self.first is None else np.unique(self.blocks)


class Buffers(Protocol):
    """Finds the blocks of a stage's buffers. Corpora and mixtures each have their own way."""

    def select(self, buffer: int) -> Selection: ...

    def holding(self, blocks: Ints) -> Ints:
        """The buffers that may take from these blocks."""

    def whole_pieces(self) -> Array | bool:
        """For each buffer, whether it takes only whole pieces. One that ends a stage of `Concat` may not."""

    def coverage(self, chosen: Array, source: int) -> Iterator[Coverage]:
        """How many times the `chosen` buffers, which take only whole pieces, have each block of a source."""


def check_version(version: int) -> int:
    if whole_number("plan_version", version) > PLAN_VERSION:
        finding = f"There is no plan version {version}: the newest is {PLAN_VERSION}"
        raise UsageError(f"{finding}. Upgrade tokenfeed.")
    return int(version)


def buffer_tokens(sources: Sources, layout: Layout) -> int:
    return max(_BUFFER_BLOCKS * sources.block_tokens, _BUFFER_ROWS * layout.width)


def stored_tokens(totals: Array, cutting: Cutting) -> Array:
    """For rows of `Plan.totals`, how many stored tokens those pieces use up.

    That includes the tokens that truncation loses, and leaves out those that the pieces repeat.
    """
    found: Array = totals[..., TOKENS] + (1 if cutting.truncate else -1) * totals[..., EXTRA]
    return found


def source_tokens(plans: Sequence[Plan], source: int) -> int:
    """The tokens that some stages take from a source. A plan has no row for a source that is named later."""
    return sum(int(plan.totals[source, TOKENS]) for plan in plans if source < len(plan.totals))


def consumed_tokens(totals: Array, cutting: Cutting) -> Array:
    """For each row of `Plan.totals`, a pair: the tokens in the pieces, and their `stored_tokens`."""
    return np.transpose([totals[:, TOKENS], stored_tokens(totals, cutting)])


class CorpusShuffle(NamedTuple):
    shuffle: BlockShuffle
    #: (regions,) the tokens that the stage takes from each region.
    tokens: Ints


def shuffle_corpora(sources: Sources, tokens: Ints, seed: int | None) -> CorpusShuffle:
    """The block shuffle of the shards that a stage uses. `tokens` says how many it takes from each shard."""
    shuffle = BlockShuffle(sources, [np.flatnonzero(tokens)], seed, _REGION_SHARDS, _REGION_DOCUMENTS)
    return CorpusShuffle(shuffle, shuffle.region_sums(tokens))


class CorpusBuffers:
    """The buffers of a stage that takes every block of a corpus, or of a list of corpora, once."""

    def __init__(self, recipe: Recipe, corpus_shuffle: CorpusShuffle, plan: Plan) -> None:
        self._shuffle = shuffle = corpus_shuffle.shuffle
        self._idle = IdleBlocks(shuffle, plan.arrays)
        # A plan stores where its buffers begin only if they differ in their number of blocks.
        firsts = plan.arrays.get("slots")
        if firsts is None:
            regions = range(len(corpus_shuffle.tokens))
            firsts = np.concatenate(
                [_even_buffers(recipe, corpus_shuffle, region)[:-1] for region in regions]
            )
        #: (buffers + 1,) each buffer's first shuffled index.
        self._starts = np.append(firsts.astype(np.int64), shuffle.region_starts[-1])

    def select(self, buffer: int) -> Selection:
        indexes = self._idle.needed(*self._starts[buffer : buffer + 2].tolist())
        return Selection(np.sort(self._shuffle.blocks(indexes)))

    def holding(self, blocks: Ints) -> Ints:
        buffers: Ints = np.unique(owner_of(self._starts, self._shuffle.shuffled_indexes_of(blocks)))
        return buffers

    def whole_pieces(self) -> bool:
        return True

    def coverage(self, chosen: Array, source: int) -> Iterator[Coverage]:
        edges, steps = edges_of(chosen)
        marks = np.array([self._starts[edges], 0 * edges, steps])
        return cover(self._shuffle, PassOrder(self._shuffle, range(self._starts[-1])), [0], marks)


def plan_corpora(recipe: Recipe, corpus_shuffle: CorpusShuffle) -> tuple[Plan, Array]:
    """Plan a stage. Returns the plan, and its totals for each buffer, of shape (buffers, sources, 4)."""
    shuffle, counts, totals, firsts, idle = corpus_shuffle.shuffle, [], [], [], {}
    for number in range(len(corpus_shuffle.tokens)):
        region = shuffle.measure(number, partial(recipe.cut, level=0))
        indexes = _even_buffers(recipe, corpus_shuffle, number)
        if recipe.filters:
            # A view or a fork takes more from some blocks than from others. So move the bounds until the
            # buffers have equally many tokens, not blocks.
            tokens = starts_of(region.piece_sizes.size)[region.starts]
            targets = np.arange(1, len(indexes) - 1) * tokens[-1] // (len(indexes) - 1)
            indexes[1:-1] = indexes[0] + tokens.searchsorted(targets)
        counts.append(
            recipe.count_items(
                region.piece_sizes.size, region.piece_sizes.first, region.starts[indexes - indexes[0]]
            )
        )
        totals.append(_buffer_totals(recipe.sources, shuffle, region, indexes))
        firsts.append(indexes[:-1])
        idle[number] = idle_bits(region)
        # Free this region now, or it would stay in memory while the next one is measured.
        del region
    arrays = idle_arrays(idle) if recipe.skips_blocks else {}
    if recipe.filters:
        arrays["slots"] = np.concatenate(firsts)
    by_buffer = np.concatenate(totals)
    return Plan(np.concatenate(counts), by_buffer.sum(axis=0, dtype=np.int64), arrays), by_buffer


def _buffer_totals(sources: Sources, shuffle: BlockShuffle, region: Region, indexes: Ints) -> Array:
    totals = np.zeros((len(indexes) - 1, len(sources.corpora), 4), np.int64)
    if len(sources.corpora) == 1:
        totals[:, 0] = region.piece_sizes.totals_between(region.starts[indexes - indexes[0]])
    else:
        buffer = np.repeat(np.arange(len(totals)), np.diff(indexes))
        source = owner_of(sources.first_blocks, shuffle.blocks(np.arange(indexes[0], indexes[-1])))
        np.add.at(totals, (buffer, source), region.piece_sizes.totals_between(region.starts))
    return narrowed(totals)


def _even_buffers(recipe: Recipe, corpus_shuffle: CorpusShuffle, region: int) -> Ints:
    """The shuffled indexes that divide a region into buffers of equally many blocks."""
    first, stop = corpus_shuffle.shuffle.region_starts[region : region + 2]
    count = max(corpus_shuffle.tokens[region] // buffer_tokens(recipe.sources, recipe.layout), 1)
    bounds: Ints = first + np.arange(count + 1) * (stop - first) // count
    return bounds
