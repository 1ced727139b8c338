"""The plan: which blocks share a buffer, and how much each buffer yields. It reads no tokens."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ...shards.arrays import Array, Ints, starts_of
from ..core.cutting import Cutting
from ..core.sources import Sources
from ..layouts import Layout
from .deal import Deal

#: Names the function from corpus and settings to batches. It rises with any change to an order.
PLAN_VERSION = 1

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
    #: In a mixture, where each buffer begins in each source. `MixtureBuffers` reads them.
    cursors: dict[str, Array] = field(default_factory=dict)


class Selection(NamedTuple):
    """The blocks of a buffer. In a mixture a block may repeat, and give only its pieces `first` to `stop`."""

    blocks: Ints
    first: Ints | None = None
    stop: Ints | None = None

    @property
    def distinct(self) -> Ints:
        """The blocks to read, in rising order."""
        return np.unique(self.blocks)


class Buffers(Protocol):
    def select(self, buffer: int) -> Selection: ...


def buffer_tokens(sources: Sources, layout: Layout) -> int:
    return max(_BUFFER_BLOCKS * sources.block_tokens, _BUFFER_ROWS * layout.width)


class CorpusBuffers:
    """Every block of a corpus, or of a union of corpora, once."""

    def __init__(self, sources: Sources, layout: Layout, seed: int | None) -> None:
        self._layout = layout
        shards = range(sources.shard_starts[-1])
        self._deal = deal = Deal(sources, [shards], seed, _REGION_SHARDS, _REGION_DOCUMENTS)
        counts = np.maximum(deal.region_tokens // buffer_tokens(sources, layout), 1)
        self._region_buffers = starts_of(counts)
        firsts = [
            first + np.arange(count) * blocks // count
            for first, blocks, count in zip(
                deal.region_starts, np.diff(deal.region_starts), counts, strict=False
            )
        ]
        #: (buffers + 1,) each buffer's first slot in the deal.
        self._starts = np.concatenate([*firsts, deal.region_starts[-1:]])

    def select(self, buffer: int) -> Selection:
        return Selection(np.sort(self._deal.blocks(np.arange(*self._starts[buffer : buffer + 2]))))

    def plan(self, cutting: Cutting) -> Plan:
        counts, totals = zip(
            *(self._plan_region(region, cutting) for region in range(len(self._region_buffers) - 1)),
            strict=True,
        )
        return Plan(np.concatenate(counts), np.sum(totals, axis=0))

    def _plan_region(self, number: int, cutting: Cutting) -> tuple[Ints, Ints]:
        region = self._deal.measure(number, cutting)
        slots = self._starts[self._region_buffers[number] : self._region_buffers[number + 1] + 1]
        return self._layout.count(region.lengths.size, region.starts[slots - slots[0]]), region.totals
