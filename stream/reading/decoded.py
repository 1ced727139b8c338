"""A buffer's blocks in memory, and copying stretches of documents out of them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...shards.arrays import Array, Ints, owner_of, starts_of
from ...shards.format.block import Blocks, Payload, parse_blocks
from ...shards.format.documents import join_columns
from ...shards.format.reader import decompress
from ..core.cutting import Segments
from ..core.kernels import copy, in_place, ranges
from ..core.vectors import prefetch
from ..planning.plan import Selection
from ..planning.recipe import Recipe

_BLOCKS_AT_ONCE = 64
#: Shuffled documents lie far apart, so each is asked of the memory this many documents before it is copied.
_PREFETCH_AHEAD = 16


class _Parsed(NamedTuple):
    """The wanted segments of some blocks, with the tokens and columns that were decoded."""

    segments: Segments
    #: Where each segment starts in `ids`, and where each block's first one does.
    starts: Ints
    block_starts: Ints
    ids: Array
    token_columns: dict[str, Array]
    document_columns: dict[str, Array]


def _parse(recipe: Recipe, numbers: Ints, payloads: Sequence[Payload], level: int | None) -> _Parsed:
    """Decode blocks, and list the segments that a view chooses.

    With a `level`, documents of which a fork has nothing left to give at that level are left out too.
    """
    sources, blocks = recipe.sources, parse_blocks(payloads, recipe.columns)
    first_documents = sources.document_starts[owner_of(sources.block_starts, numbers)]
    document = blocks.document + np.repeat(first_documents, blocks.counts)
    whole = blocks.length, blocks.prefix, blocks.suffix
    segments = Segments(blocks.counts, blocks.offset, blocks.stop, *whole, document)
    starts, columns = blocks.starts[:-1], blocks.document_columns
    if any(sources.choices) or (recipe.remains and level is not None):
        kept = sources.chosen(numbers, segments)
        if recipe.remains and level is not None:
            # Any segment of a long document may hold the prefix or suffix of another one's piece.
            left = segments.length > sources.block_tokens
            left[recipe.remains.stretches(segments, level)[0]] = True
            kept &= left
        segments, starts = segments.where(kept), starts[kept]
        columns = {name: values[kept] for name, values in columns.items()}
    return _Parsed(segments, starts, _first_tokens(blocks), blocks.ids, blocks.token_columns, columns)


def _compact(groups: Iterable[_Parsed]) -> _Parsed:
    """The groups joined, without the tokens of the segments that are not wanted."""
    kept = []
    for parsed in groups:
        size = parsed.segments.stop - parsed.segments.offset
        columns = {name: _copied(each, parsed.starts, size) for name, each in parsed.token_columns.items()}
        kept.append(parsed._replace(ids=_copied(parsed.ids, parsed.starts, size), token_columns=columns))
    segments = Segments.join([parsed.segments for parsed in kept])
    starts = starts_of(segments.stop - segments.offset)
    return _Parsed(
        segments,
        starts[:-1],
        starts[starts_of(segments.counts)[:-1]],
        np.concatenate([parsed.ids for parsed in kept]),
        join_columns([parsed.token_columns for parsed in kept]),
        join_columns([parsed.document_columns for parsed in kept]),
    )


class Decoded:
    """Some blocks, numbered in rising order, and the segments in them that the stream wants.

    A stretch is `size` tokens from token `at` of the document that `segment` belongs to. It may reach into
    other segments of a long document, each of which is the first in one of the neighbouring blocks.
    """

    def __init__(self, recipe: Recipe, selection: Selection, payloads: Sequence[Payload] | None) -> None:
        """With no `payloads` the blocks are read here, a few at a time, and only wanted tokens are kept."""
        self._sources = sources = recipe.sources
        self._columns = recipe.columns
        self.tokens_fetched, numbers = 0, selection.distinct
        # After a fork, the highest level among the blocks wants every token that a lower one does.
        level = None if payloads else 0 if selection.level is None else int(selection.level.max())

        def parse(own: Ints, payloads: Sequence[Payload]) -> _Parsed:
            parsed = _parse(recipe, own, payloads, level)
            self.tokens_fetched += len(parsed.ids)
            return parsed

        if payloads is None:
            groups = np.array_split(numbers, -(-len(numbers) // _BLOCKS_AT_ONCE))
            parsed = _compact(parse(own, decompress(sources.fetch(own))) for own in groups)
        else:
            parsed = parse(numbers, payloads)
        self.segments, self.ids = parsed.segments, parsed.ids
        #: Whether any document is longer than a block.
        self.has_long = bool(self.segments.length.max(initial=0) > sources.block_tokens)
        # For each segment, where its document's first token would lie in `ids`.
        self._origins = parsed.starts - self.segments.offset
        self.token_columns, self.document_columns = parsed.token_columns, parsed.document_columns
        # The blocks in memory, and where each starts in `ids`.
        self._held, self._held_at = numbers, parsed.block_starts
        self._blocks, self._first_segments = numbers, starts_of(self.segments.counts)

    def _home(self, segment: Ints) -> Ints:
        """For these segments, the block that has their document's first token."""
        blocks = self._blocks[owner_of(self._first_segments, segment)]
        home: Ints = blocks - self.segments.offset[segment] // self._sources.block_tokens
        return home

    def _leaving(self, segment: Ints, at: Ints, size: Ints) -> Ints:
        """The numbers of the stretches that reach out of their segments."""
        if not self.has_long:
            return segment[:0]
        leaves = (at < self.segments.offset[segment]) | (at + size > self.segments.stop[segment])
        return np.flatnonzero(leaves & (size > 0))

    def cover(self, segment: Ints, at: Ints, size: Ints) -> None:
        """Read any other blocks that these stretches reach into."""
        limit, outside = self._sources.block_tokens, self._leaving(segment, at, size)
        home, at, size = self._home(segment[outside]), at[outside], size[outside]
        missing = np.setdiff1d(ranges(home + at // limit, home + (at + size - 1) // limit + 1), self._held)
        if not len(missing):
            return
        more = parse_blocks(decompress(self._sources.fetch(missing)), self._columns)
        self.tokens_fetched += len(more.ids)
        held = np.concatenate([self._held, missing])
        order = held.argsort()
        self._held = held[order]
        self._held_at = np.concatenate([self._held_at, len(self.ids) + _first_tokens(more)])[order]
        ids = more.ids.astype(self.ids.dtype, copy=False)  # Corpora of a mixture may differ in this.
        self.ids = np.frombuffer(b"".join([self.ids.data, ids.data]), self.ids.dtype)
        self.token_columns = join_columns([self.token_columns, more.token_columns])

    def gather(self, values: Array, segment: Ints, at: Ints, size: Ints) -> Array:
        """The covered stretches of `ids` or of a token column, end to end."""
        found, far = self._origins[segment] + at, self._leaving(segment, at, size)
        found[far] = -1
        out = _copied(values, found, size)
        if len(far):
            stretches = starts_of(size)[far], self._home(segment[far]), at[far], size[far]
            _copy_across(values, out, *stretches, (self._held, self._held_at), self._sources.block_tokens)
        return out


def _copied(values: Array, found: Ints, size: Ints) -> Array:
    """The stretches of `values` that start at `found`, end to end. Where that is -1, room is left."""
    out = np.empty(int(size.sum()), values.dtype)
    _copy_located(values, out, found, size)
    return out


def _first_tokens(blocks: Blocks) -> Ints:
    return blocks.starts[starts_of(blocks.counts)[:-1]]


@in_place
def _copy_located(values: Array, out: Array, found: Ints, size: Ints) -> None:
    to = 0
    for i in range(len(found)):
        prefetch(values, found[min(i + _PREFETCH_AHEAD, len(found) - 1)])
        if found[i] >= 0:
            copy(values, found[i], out, to, size[i])
        to += size[i]


@in_place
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
