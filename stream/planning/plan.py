"""The plan: which blocks share a buffer, and how much each buffer yields. It reads no tokens."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ...shards import UsageError
from ...shards.arrays import Array, Ints, owner_of, starts_of
from ..core.cutting import Cutting
from ..core.settings import whole_number
from ..core.sources import Sources
from ..layouts import Layout
from .deal import Deal
from .idle import IdleBlocks, idle_arrays, idle_bits
from .recipe import Recipe

#: Names the function from corpus and settings to batches. It rises with any change to an order, and every
#: earlier version can still be asked for. In version 2, Concat keeps a document together and a mixture
#: repeats in passes.
PLAN_VERSION = 2

#: The columns of `Plan.totals`.
TOKENS, PIECES, CUT, EXTRA = range(4)

_BUFFER_BLOCKS = 32
_BUFFER_ROWS = 128
_REGION_SHARDS = 256
_REGION_DOCUMENTS = 1 << 25


@dataclass(frozen=True)
class Plan:
    #: (buffers,) the layout's items in each buffer.
    counts: Array
    #: (sources, 4) the tokens in pieces, the pieces, the documents cut, and the sum of `Pieces.extra`.
    totals: Array
    #: What else `CorpusBuffers` or `MixtureBuffers` needs to find each buffer's blocks.
    arrays: dict[str, Array] = field(default_factory=dict)


class Selection(NamedTuple):
    """The blocks of a buffer. In a mixture a block may repeat, and give only its pieces `first` to `stop`."""

    blocks: Ints
    first: Ints | None = None
    stop: Ints | None = None
    #: Where a stage of Concat begins or ends inside a piece: the tokens of a block's first piece to pass
    #: over, and the token at which its last piece ends.
    skip: Ints | None = None
    end: Ints | None = None

    @property
    def distinct(self) -> Ints:
        """The blocks to read, in rising order."""
        return np.unique(self.blocks)


class Buffers(Protocol):
    def select(self, buffer: int) -> Selection: ...

    def holding(self, blocks: Ints) -> Ints:
        """The buffers that may take from these blocks."""


def check_version(version: int) -> int:
    if whole_number("plan_version", version) > PLAN_VERSION:
        raise UsageError(
            f"There is no plan version {version}: the newest is {PLAN_VERSION}. Upgrade tokenfeed."
        )
    return int(version)


def buffer_tokens(sources: Sources, layout: Layout) -> int:
    return max(_BUFFER_BLOCKS * sources.block_tokens, _BUFFER_ROWS * layout.width)


def stored_tokens(totals: Array, cutting: Cutting) -> Array:
    """For rows of `Plan.totals`, the tokens of the corpus that those pieces use up."""
    found: Array = totals[..., TOKENS] + (1 if cutting.truncate else -1) * totals[..., EXTRA]
    return found


def deal_corpora(sources: Sources, seed: int | None) -> Deal:
    return Deal(sources, [np.flatnonzero(sources.shard_tokens)], seed, _REGION_SHARDS, _REGION_DOCUMENTS)


class CorpusBuffers:
    """Every block of a corpus, or of a union of corpora, once."""

    def __init__(self, recipe: Recipe, deal: Deal, plan: Plan) -> None:
        self._deal, self._idle = deal, IdleBlocks(deal, plan.arrays)
        firsts = plan.arrays.get("slots")
        if firsts is None:
            regions = range(len(deal.region_tokens))
            firsts = np.concatenate([_even_buffers(recipe, deal, region)[:-1] for region in regions])
        #: (buffers + 1,) each buffer's first slot.
        self._starts = np.append(firsts.astype(np.int64), deal.region_starts[-1])

    def select(self, buffer: int) -> Selection:
        return Selection(
            np.sort(self._deal.blocks(self._idle.needed(*self._starts[buffer : buffer + 2].tolist())))
        )

    def holding(self, blocks: Ints) -> Ints:
        buffers: Ints = np.unique(owner_of(self._starts, self._deal.slots_of(blocks)))
        return buffers


def plan_corpora(recipe: Recipe, deal: Deal) -> Plan:
    counts, totals, firsts, idle = [], [], [], {}
    for number in range(len(deal.region_tokens)):
        region, slots = deal.measure(number, recipe.cutting), _even_buffers(recipe, deal, number)
        if recipe.filters:
            # Blocks give unequal amounts, so the buffers get equally many tokens instead.
            tokens = starts_of(region.lengths.size)[region.starts]
            slots[1:-1] = slots[0] + tokens.searchsorted(
                np.arange(1, len(slots) - 1) * tokens[-1] // (len(slots) - 1)
            )
        counts.append(recipe.layout.count(region.lengths.size, region.starts[slots - slots[0]]))
        totals.append(region.totals)
        firsts.append(slots[:-1])
        idle[number] = idle_bits(region)
        # The next region is measured before this name is bound again, and both would be in memory.
        del region
    arrays = idle_arrays(idle) if recipe.skips_blocks else {}
    if recipe.filters:
        arrays["slots"] = np.concatenate(firsts)
    return Plan(np.concatenate(counts), np.sum(totals, axis=0), arrays)


def _even_buffers(recipe: Recipe, deal: Deal, region: int) -> Ints:
    """The slots that bound a region's buffers, which have equally many blocks."""
    first, stop = deal.region_starts[region : region + 2]
    count = max(deal.region_tokens[region] // buffer_tokens(recipe.sources, recipe.layout), 1)
    bounds: Ints = first + np.arange(count + 1) * (stop - first) // count
    return bounds
