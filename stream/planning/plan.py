"""The plan: which blocks share a buffer, and how much each buffer yields. It reads no tokens."""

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
from .recipe import Recipe
from .shuffle import BlockShuffle, IdleBlocks, Region, idle_arrays, idle_bits

#: Names the function from corpus and settings to batches. It rises with any change to an order, and every
#: earlier version can still be asked for. docs/upgrading.md says how they differ.
PLAN_VERSION = 3

#: The columns of `Plan.totals`.
TOKENS, PIECES, CUT, EXTRA = range(4)

_BUFFER_BLOCKS = 32
_BUFFER_ROWS = 128
_REGION_SHARDS = 256
_REGION_DOCUMENTS = 1 << 25


@dataclass(frozen=True)
class Plan:
    """How much each buffer of a stage yields. It is the same in every epoch."""

    #: (buffers,) the layout's items in each buffer.
    counts: Array
    #: (sources, 4) the tokens in pieces, the pieces, the documents cut, the tokens repeated or truncated.
    totals: Array
    #: What else `CorpusBuffers` or `MixtureBuffers` needs to find each buffer's blocks.
    arrays: dict[str, Array] = field(default_factory=dict)


class Selection(NamedTuple):
    """A buffer's blocks: in rising order, or in a mixture with repeats and only pieces `first` to `stop`."""

    blocks: Ints
    first: Ints | None = None
    stop: Ints | None = None
    #: Where a stage of Concat begins or ends inside a piece: the tokens of a block's first piece to pass
    #: over, and the token at which its last piece ends.
    skip: Ints | None = None
    end: Ints | None = None
    #: After a fork, which tokens each block gives: the least seen at level 0, and more at each later level.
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
        """For each buffer, whether it takes only whole pieces."""

    def coverage(self, chosen: Array, source: int) -> Iterator[Coverage]:
        """How often the chosen buffers, of whole pieces, cover each region that the source has blocks in."""


def check_version(version: int) -> int:
    if whole_number("plan_version", version) > PLAN_VERSION:
        finding = f"There is no plan version {version}: the newest is {PLAN_VERSION}"
        raise UsageError(f"{finding}. Upgrade tokenfeed.")
    return int(version)


def buffer_tokens(sources: Sources, layout: Layout) -> int:
    return max(_BUFFER_BLOCKS * sources.block_tokens, _BUFFER_ROWS * layout.width)


def stored_tokens(totals: Array, cutting: Cutting) -> Array:
    """For rows of `Plan.totals`, the tokens of the corpus that those pieces use up."""
    found: Array = totals[..., TOKENS] + (1 if cutting.truncate else -1) * totals[..., EXTRA]
    return found


def source_tokens(plans: Sequence[Plan], source: int) -> int:
    """The tokens that some stages take from a source. A plan has no row for a source that comes later."""
    return sum(int(plan.totals[source, TOKENS]) for plan in plans if source < len(plan.totals))


def consumed_tokens(totals: Array, cutting: Cutting) -> Array:
    """For rows of `Plan.totals`, (sources, 2) the tokens in the pieces and their `stored_tokens`."""
    return np.transpose([totals[:, TOKENS], stored_tokens(totals, cutting)])


class CorpusShuffle(NamedTuple):
    deal: BlockShuffle
    #: (regions,) the tokens that the stage takes from each.
    tokens: Ints


def shuffle_corpora(sources: Sources, tokens: Ints, seed: int | None) -> CorpusShuffle:
    """`tokens` has what the stage takes from each shard of the sources."""
    deal = BlockShuffle(sources, [np.flatnonzero(tokens)], seed, _REGION_SHARDS, _REGION_DOCUMENTS)
    return CorpusShuffle(deal, deal.region_sums(tokens))


class CorpusBuffers:
    """Every block of a corpus, or of a union of corpora, once."""

    def __init__(self, recipe: Recipe, dealt: CorpusShuffle, plan: Plan) -> None:
        self._deal = deal = dealt.deal
        self._idle = IdleBlocks(deal, plan.arrays)
        firsts = plan.arrays.get("slots")
        if firsts is None:
            regions = range(len(dealt.tokens))
            firsts = np.concatenate([_even_buffers(recipe, dealt, region)[:-1] for region in regions])
        #: (buffers + 1,) each buffer's first slot.
        self._starts = np.append(firsts.astype(np.int64), deal.region_starts[-1])

    def select(self, buffer: int) -> Selection:
        slots = self._idle.needed(*self._starts[buffer : buffer + 2].tolist())
        return Selection(np.sort(self._deal.blocks(slots)))

    def holding(self, blocks: Ints) -> Ints:
        buffers: Ints = np.unique(owner_of(self._starts, self._deal.slots_of(blocks)))
        return buffers

    def whole_pieces(self) -> bool:
        return True

    def coverage(self, chosen: Array, source: int) -> Iterator[Coverage]:
        edges, steps = edges_of(chosen)
        marks = np.array([self._starts[edges], 0 * edges, steps])
        return cover(self._deal, range(self._starts[-1]), [0], marks)


def plan_corpora(recipe: Recipe, dealt: CorpusShuffle) -> tuple[Plan, Array]:
    """The plan, and (buffers, sources, 4) its totals for each buffer."""
    deal, counts, totals, firsts, idle = dealt.deal, [], [], [], {}
    for number in range(len(dealt.tokens)):
        region = deal.measure(number, partial(recipe.cut, level=0))
        slots = _even_buffers(recipe, dealt, number)
        if recipe.filters:
            # Blocks give unequal amounts, so the buffers get equally many tokens instead.
            tokens = starts_of(region.lengths.size)[region.starts]
            targets = np.arange(1, len(slots) - 1) * tokens[-1] // (len(slots) - 1)
            slots[1:-1] = slots[0] + tokens.searchsorted(targets)
        counts.append(
            recipe.count_items(region.lengths.size, region.lengths.first, region.starts[slots - slots[0]])
        )
        totals.append(_buffer_totals(recipe.sources, deal, region, slots))
        firsts.append(slots[:-1])
        idle[number] = idle_bits(region)
        # The next region is measured before this name is bound again, and both would be in memory.
        del region
    arrays = idle_arrays(idle) if recipe.skips_blocks else {}
    if recipe.filters:
        arrays["slots"] = np.concatenate(firsts)
    by_buffer = np.concatenate(totals)
    return Plan(np.concatenate(counts), by_buffer.sum(axis=0, dtype=np.int64), arrays), by_buffer


def _buffer_totals(sources: Sources, deal: BlockShuffle, region: Region, slots: Ints) -> Array:
    totals = np.zeros((len(slots) - 1, len(sources.corpora), 4), np.int64)
    if len(sources.corpora) == 1:
        totals[:, 0] = region.lengths.totals_between(region.starts[slots - slots[0]])
    else:
        buffer = np.repeat(np.arange(len(totals)), np.diff(slots))
        source = owner_of(sources.first_blocks, deal.blocks(np.arange(slots[0], slots[-1])))
        np.add.at(totals, (buffer, source), region.lengths.totals_between(region.starts))
    return narrowed(totals)


def _even_buffers(recipe: Recipe, dealt: CorpusShuffle, region: int) -> Ints:
    """The slots that bound a region's buffers, which have equally many blocks."""
    first, stop = dealt.deal.region_starts[region : region + 2]
    count = max(dealt.tokens[region] // buffer_tokens(recipe.sources, recipe.layout), 1)
    bounds: Ints = first + np.arange(count + 1) * (stop - first) // count
    return bounds
