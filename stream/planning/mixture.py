"""The plan of one stage of a mixture.

A source is an endless loop through its dealt blocks. A stage takes one stretch of each loop, so all pieces of
a source come equally often, give or take one, and the next stage goes on from there. Each buffer takes the
next bit of every stretch, by token quota.
"""

import functools
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from ...shards.arrays import Array, Ints, owner_of, starts_of
from ..core.cutting import Cutting
from ..core.kernels import ranges
from ..core.sources import Sources
from ..layouts import Layout
from .deal import Deal, PieceSizes, Region
from .plan import TOKENS, Plan, Selection, buffer_tokens

# Planning holds a region of every source at once, so these are smaller than for one corpus.
_REGION_SHARDS = 32
_REGION_DOCUMENTS = 1 << 22
_BUFFERS_AT_ONCE = 32
# Most sources give whole blocks, and miss a buffer's quota by up to one block.
# A mixture's buffers are twice the usual size, so that the miss matters less.
_BUFFER_SCALE = 2
# The lightest sources give single pieces, not whole blocks, so that they are in every buffer.
# Each of them costs a buffer one more read.
_FINE_SOURCES = 4


def deal_sources(sources: Sources, seed: int | None) -> Deal:
    groups = [sources.shards_of(source) for source in range(len(sources.corpora))]
    return Deal(sources, groups, seed, _REGION_SHARDS, _REGION_DOCUMENTS)


class MixtureBuffers:
    """A stage's buffers. The cursors `block` and `piece`, (buffers + 1, sources), say where each begins."""

    def __init__(self, sources: Sources, deal: Deal, plan: Plan) -> None:
        self._deal = deal
        self._cursors = plan.cursors
        self._first_blocks = sources.first_blocks

    def select(self, buffer: int) -> Selection:
        (block, end_block), (piece, end_piece) = (
            self._cursors[name][buffer : buffer + 2].astype(np.int64) for name in ("block", "piece")
        )
        used = np.flatnonzero((block != end_block) | (piece != end_piece))
        block, end_block, piece, end_piece = block[used], end_block[used], piece[used], end_piece[used]
        counts = end_block + (end_piece > 0) - block
        source = np.repeat(used, counts)
        slots = (
            self._first_blocks[source] + ranges(block, block + counts) % np.diff(self._first_blocks)[source]
        )
        bounds = starts_of(counts)
        first, stop = np.zeros(len(slots), np.int64), np.full(len(slots), 1 << 62)
        first[bounds[:-1]] = piece
        stop[bounds[1:][end_piece > 0] - 1] = end_piece[end_piece > 0]
        return Selection(self._deal.blocks(slots), first, stop)


def plan_stage(
    sources: Sources,
    deal: Deal,
    layout: Layout,
    cutting: Cutting,
    shares: Mapping[int, Fraction],
    tokens: int | None,
    before: Sequence[Plan],
) -> Plan:
    """`shares` has the sources that take part. `before` has the plans of the earlier stages."""
    width = max([max(shares) + 1, *(len(plan.totals) for plan in before)])
    cursor = {name: np.zeros((1, width), np.int64) for name in ("block", "piece")}
    for name, values in before[-1].cursors.items() if before else ():
        cursor[name][0, : values.shape[1]] = values[-1]
    tapes = {
        source: _Tape(
            sources, deal, cutting, source, int(cursor["block"][0, source]), int(cursor["piece"][0, source])
        )
        for source in shares
    }
    budget = Fraction(
        tokens or min(_left(tapes[source], source, before) / shares[source] for source in shares)
    )
    buffers = max(1, int(budget) // (_BUFFER_SCALE * buffer_tokens(sources, layout)))
    fine = sorted(shares, key=lambda source: (shares[source], source))[:_FINE_SOURCES]

    cursors = {name: np.repeat(first, buffers + 1, axis=0) for name, first in cursor.items()}
    totals = np.zeros((width, 4), np.int64)
    counts = []
    for first in range(0, buffers, _BUFFERS_AT_ONCE):
        ends = np.arange(first, min(first + _BUFFERS_AT_ONCE, buffers)) + 1
        sizes, marks = [], []
        for phase, (source, share) in enumerate(shares.items()):
            quota = int(budget * share)
            targets = quota // buffers * ends + quota % buffers * ends // buffers
            whole_blocks = (ends < buffers) & (source not in fine)
            # Each source has its own phase, or equal sources would all give a block to the same buffers.
            targets = np.minimum(
                targets + whole_blocks * (phase * sources.block_tokens // len(shares)), quota
            )
            taken, bounds, block, piece = tapes[source].take(targets, whole_blocks)
            cursors["block"][ends, source], cursors["piece"][ends, source] = block, piece
            totals[source] += taken.totals()
            sizes.append(taken.size)
            marks.append(bounds)
        bounds = np.array(marks) + starts_of([len(size) for size in sizes])[:-1, None]
        chosen = ranges(bounds[:, :-1].T.ravel(), bounds[:, 1:].T.ravel())
        counts.append(layout.count(np.concatenate(sizes)[chosen], starts_of(np.diff(bounds).sum(axis=0))))
    narrow = {name: values.astype(np.min_scalar_type(int(values.max()))) for name, values in cursors.items()}
    return Plan(np.concatenate(counts), totals, narrow)


def _left(tape: "_Tape", source: int, before: Sequence[Plan]) -> int:
    """The tokens up to the end of the source's current pass."""
    used = sum(int(plan.totals[source, TOKENS]) for plan in before if source < len(plan.totals))
    whole = tape.pass_tokens()
    return whole - used % whole


class _Tape:
    """A window on a source's loop, from the next piece to be taken."""

    def __init__(
        self, sources: Sources, deal: Deal, cutting: Cutting, source: int, block: int, piece: int
    ) -> None:
        first, stop = sources.first_blocks[source : source + 2]
        self._regions = range(*deal.region_starts.searchsorted([first, stop]))
        self._measure = functools.lru_cache(maxsize=1)(lambda region: deal.measure(region, cutting))
        plain = not (cutting.wrap or cutting.overlap or cutting.truncate)
        self._plain_tokens = sources.corpora[source].num_tokens if plain else None

        slot = first + block % (stop - first)
        self._region = int(owner_of(deal.region_starts, slot))
        skipped = int(slot - deal.region_starts[self._region])
        region = self._measure(self._region)
        self._lengths = region.lengths
        #: The tokens of this stage before each piece of the window, and after the last.
        self._tokens = starts_of(region.lengths.size)
        #: The number in the loop of the window's first block, and where each block starts in the window.
        self._block, self._starts = block - skipped, region.starts
        self._drop(int(region.starts[skipped]) + piece)
        self._tokens -= self._tokens[0]

    def pass_tokens(self) -> int:
        return self._plain_tokens or sum(
            int(self._measure(each).totals[:, TOKENS].sum()) for each in self._regions
        )

    def take(self, targets: Ints, whole_blocks: Array) -> tuple[PieceSizes, Ints, Ints, Ints]:
        """Move on to each target in turn, or to the start of its block where `whole_blocks` is true.

        Returns the pieces passed, the bounds between the moves, and the cursor after each.
        """
        self._reach(int(targets[-1]))
        targets = np.maximum(targets, self._tokens[0])
        floor = owner_of(self._tokens, targets)
        nearest = floor + (self._tokens[floor + 1] - targets < targets - self._tokens[floor])
        marks = np.where(whole_blocks, np.maximum(self._starts[owner_of(self._starts, floor)], 0), nearest)
        blocks = owner_of(self._starts, marks)
        taken = PieceSizes(*(values[: marks[-1]] for values in self._lengths))
        result = taken, np.concatenate([[0], marks]), self._block + blocks, marks - self._starts[blocks]
        self._drop(int(marks[-1]))
        return result

    def _drop(self, pieces: int) -> None:
        blocks = int(owner_of(self._starts, pieces))
        self._block += blocks
        self._starts = self._starts[blocks:] - pieces
        self._tokens = self._tokens[pieces:]
        self._lengths = PieceSizes(*(values[pieces:] for values in self._lengths))

    def _reach(self, target: int) -> None:
        """Grow the window until a whole piece lies past the one that holds token number `target`."""
        while len(self._tokens) < 2 or self._tokens[-2] <= target:
            self._region = self._region + 1 if self._region + 1 in self._regions else self._regions[0]
            region: Region = self._measure(self._region)
            # A source of a few tokens may be needed a million times over.
            missing = max(0, target - int(self._tokens[-1]))
            times = 1 + missing // int(region.totals[:, TOKENS].sum()) if len(self._regions) == 1 else 1
            more = PieceSizes(*(np.tile(values, times) for values in region.lengths))
            starts = starts_of(np.tile(np.diff(region.starts), times))
            self._starts = np.concatenate([self._starts[:-1], self._starts[-1] + starts])
            self._tokens = np.concatenate([self._tokens[:-1], self._tokens[-1] + starts_of(more.size)])
            self._lengths = PieceSizes(*map(np.concatenate, zip(self._lengths, more, strict=True)))
