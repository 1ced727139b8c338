"""A buffer's blocks in memory, and copying stretches of documents out of them."""

from collections.abc import Sequence

import numpy as np

from ...shards.arrays import Array, Ints, owner_of, starts_of
from ...shards.block import Blocks, Payload, parse_blocks
from ...shards.manifest import Column
from ...shards.reader import decompress
from ..core.cutting import Segments
from ..core.kernels import copy, kernel, ranges
from ..core.sources import Sources


class Decoded:
    """Some blocks, numbered in rising order.

    A stretch is `size` tokens from token `at` of the document that `segment` belongs to. It may reach into
    other segments of a long document, each of which is the first in one of the neighbouring blocks.
    """

    def __init__(
        self, sources: Sources, numbers: Ints, payloads: Sequence[Payload], columns: Sequence[Column]
    ) -> None:
        self._sources, self._columns = sources, columns
        self._blocks = blocks = parse_blocks(payloads, columns)
        shards = owner_of(sources.block_starts, numbers)
        document = blocks.document + np.repeat(sources.document_starts[shards], blocks.counts)
        self.segments = Segments(
            blocks.counts, blocks.offset, blocks.stop, blocks.length, blocks.prefix, blocks.suffix, document
        )
        self.ids = blocks.ids
        self.token_columns = blocks.token_columns
        self.document_columns = blocks.document_columns
        # For each segment, the block that has its document's first token.
        self._home = np.repeat(numbers, blocks.counts) - blocks.offset // sources.block_tokens
        # The blocks in memory, and where each starts in `ids`.
        self._held, self._held_at = numbers, _first_tokens(blocks)

    @property
    def tokens_fetched(self) -> int:
        return len(self.ids)

    def cover(self, segment: Ints, at: Ints, size: Ints) -> None:
        """Read any other blocks that these stretches reach into."""
        blocks, limit = self._blocks, self._sources.block_tokens
        outside = np.flatnonzero(
            (size > 0) & ((at < blocks.offset[segment]) | (at + size > blocks.stop[segment]))
        )
        if not len(outside):
            return
        home, at, size = self._home[segment[outside]], at[outside], size[outside]
        missing = np.setdiff1d(ranges(home + at // limit, home + (at + size - 1) // limit + 1), self._held)
        if not len(missing):
            return
        more = parse_blocks(decompress(self._sources.fetch(missing)), self._columns)
        held = np.concatenate([self._held, missing])
        order = held.argsort()
        self._held = held[order]
        self._held_at = np.concatenate([self._held_at, len(self.ids) + _first_tokens(more)])[order]
        self.ids = np.frombuffer(b"".join([self.ids.data, more.ids.data]), self.ids.dtype)
        self.token_columns = {
            name: np.concatenate([values, more.token_columns[name]])
            for name, values in self.token_columns.items()
        }

    def gather(self, values: Array, segment: Ints, at: Ints, size: Ints) -> Array:
        """The covered stretches of `ids` or of a token column, end to end."""
        blocks = self._blocks
        out = np.empty(int(size.sum()), values.dtype)
        found = _locate(segment, at, size, blocks.starts, blocks.offset, blocks.stop)
        _copy_located(values, out, found, size)
        if len(far := np.flatnonzero(found < 0)):
            stretches = starts_of(size)[far], self._home[segment[far]], at[far], size[far]
            _copy_across(values, out, *stretches, (self._held, self._held_at), self._sources.block_tokens)
        return out


def _first_tokens(blocks: Blocks) -> Ints:
    return blocks.starts[starts_of(blocks.counts)[:-1]]


@kernel
def _locate(segment: Ints, at: Ints, size: Ints, starts: Ints, offset: Ints, stop: Ints) -> Ints:
    """Where each stretch starts in the blocks' tokens, or -1 if it leaves its segment.

    These reads are scattered. In a loop of their own, many are in flight at once.
    """
    found = np.empty(len(segment), np.int64)
    for i in range(len(segment)):
        p = segment[i]
        inside = (offset[p] <= at[i]) & (at[i] + size[i] <= stop[p])
        found[i] = starts[p] + at[i] - offset[p] if inside else -1
    return found


@kernel
def _copy_located(values: Array, out: Array, found: Ints, size: Ints) -> None:
    to = 0
    for i in range(len(found)):
        if found[i] >= 0:
            copy(values, found[i], out, to, size[i])
        to += size[i]


@kernel
def _copy_across(
    values: Array, out: Array, to: Ints, home: Ints, at: Ints, size: Ints, held: tuple[Ints, Ints], limit: int
) -> None:
    """Stretches of long documents, whose segments of `limit` tokens each start a block."""
    numbers, first_tokens = held
    for i in range(len(to)):
        done = 0
        while done < size[i]:
            nth, within = divmod(at[i] + done, limit)
            source = first_tokens[np.searchsorted(numbers, home[i] + nth)] + within
            count = min(size[i] - done, limit - within)
            # `copy` may write past its count, so it gets a slice that ends there.
            copy(values, source, out[to[i] + done : to[i] + done + count], 0, count)
            done += count
