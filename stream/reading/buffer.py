"""One buffer in memory: fetching and decoding its blocks, and copying its batches out of them.

Start at `read_buffer`, at the end of this file.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from ...shards import DataError
from ...shards.arrays import Array, Ints, join_fields, owner_of, starts_of
from ...shards.format.block import Blocks, Payload, parse_blocks
from ...shards.format.documents import join_columns
from ...shards.format.manifest import LOSS_MASK
from ...shards.format.reader import decompress, decompress_ahead
from ..core.cutting import Segments
from ..core.kernels import copy, in_place, ranges
from ..core.rows import AT_END, NO_TARGET, Rows
from ..core.sides import record_stretches
from ..core.vectors import prefetch
from ..planning.arranging import arrange_buffer, describe_pieces
from ..planning.plan import Selection
from ..planning.recipe import Recipe
from ..planning.stage import Order

_BLOCKS_AT_ONCE = 64
#: Shuffled documents lie far apart in memory, so the CPU is told to prefetch each one this many documents
#: before it is copied.
_PREFETCH_AHEAD = 16
#: A view or a fork may want only a little of each block, so that one buffer has very many. Above this number,
#: they are decoded a few at a time, and only the wanted tokens are kept.
_MOST_BLOCKS_HELD = 160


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

        def parse(blocks: Ints, payloads: Sequence[Payload]) -> _Parsed:
            parsed = _parse(recipe, blocks, payloads, level)
            self.tokens_fetched += len(parsed.ids)
            return parsed

        if payloads is None:
            groups = np.array_split(numbers, -(-len(numbers) // _BLOCKS_AT_ONCE))
            parsed = _compact(parse(blocks, decompress(sources.fetch(blocks))) for blocks in groups)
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
        """For each of these segments, the block in which its document begins."""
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
        """Copy stretches out of `ids` or a token column, end to end. `cover` must have read their blocks."""
        found, far = self._origins[segment] + at, self._leaving(segment, at, size)
        found[far] = -1
        out = _copied(values, found, size)
        if len(far):
            stretches = starts_of(size)[far], self._home(segment[far]), at[far], size[far]
            _copy_across(values, out, *stretches, (self._held, self._held_at), self._sources.block_tokens)
        return out


def _copied(values: Array, found: Ints, size: Ints) -> Array:
    """The stretches of `values` that start at `found`, end to end. A start of -1 leaves a gap to fill."""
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
    """Copy stretches that span several blocks. A long document has `limit` tokens at the start of each."""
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


class Copied(NamedTuple):
    """Some batches of a buffer, end to end. It is quick to pickle, and holds nothing else of the buffer."""

    rows: Rows
    #: The numbers of the batches, in buffer order.
    batches: range
    #: (batches + 1,) where each batch starts in `rows.pieces` and in `rows.ids`.
    piece_starts: list[int]
    token_starts: list[int]
    #: The indexes of the batches in which `Concat` has pieces to join.
    to_fuse: set[int]

    def split(self, batches: range, positions: range) -> Iterator[Rows]:
        """Some of the batches, which are to have these positions."""
        cut, (_, held, pieces, tokens, to_fuse) = self.rows.slice, self
        for number, position in zip(batches, positions, strict=True):
            i = (number - held.start) // held.step
            batch = cut(position, pieces[i], pieces[i + 1], tokens[i], tokens[i + 1])
            yield batch.fused() if i in to_fuse else batch


class Buffer:
    """The decoded blocks of the buffer at `ordinal`, with the batch and row of each of their pieces."""

    def __init__(self, order: Order, ordinal: int, selection: Selection, decoded: Decoded) -> None:
        self._recipe = recipe = order.stage.recipe
        self.decoded, self._epoch = decoded, order.epoch
        self.placed = placed = arrange_buffer(order, ordinal, selection, decoded.segments)
        # A piece of a document longer than a block can reach into blocks that the buffer does not hold.
        if decoded.has_long and (recipe.cutting.width or recipe.cutting.span or recipe.lookahead):
            long = np.flatnonzero(decoded.segments.length[placed.segment] > recipe.sources.block_tokens)
            stretches = [self._stretches(placed.segment[long], placed.start[long], placed.size[long])]
            stretches += [self._next(long)] if recipe.lookahead else []
            decoded.cover(*join_fields(stretches))

    def _stretches(self, segment: Ints, start: Ints, size: Ints) -> tuple[Ints, Ints, Ints]:
        """Where some pieces' tokens lie: one stretch each, or three if they repeat a prefix and suffix."""
        if not self._recipe.cutting.wrap:
            return segment, start, size
        if self._recipe.cutting.sides:
            return self._records(segment, size)[0]
        segments = self.decoded.segments
        prefix, suffix = segments.prefix[segment], segments.suffix[segment]
        at = np.stack([np.zeros_like(start), start, segments.length[segment] - suffix], axis=1)
        sizes = np.stack([prefix, size - prefix - suffix, suffix], axis=1)
        return np.repeat(segment, 3), at.ravel(), sizes.ravel()

    def _records(self, segment: Ints, size: Ints) -> tuple[tuple[Ints, Ints, Ints], Ints]:
        """The stretches of labelled records, and the size of each one's first side."""
        segments, cutting = self.decoded.segments, self._recipe.cutting
        whole = segments.length[segment], segments.prefix[segment], segments.suffix[segment]
        columns = {name: values[segment] for name, values in self.decoded.document_columns.items()}
        at, sizes, first = record_stretches(cutting.sides, cutting.width, size, whole, columns)
        return (np.repeat(segment, 3), at.ravel(), sizes.ravel()), first

    def _next(self, chosen: Ints) -> tuple[Ints, Ints, Ints]:
        """The token after each chosen piece's body, as a stretch of one token or none."""
        if self._recipe.links:
            inside = chosen + 1 < len(self.placed.segment)
            after = chosen + inside
            return self.placed.segment[after], self.placed.start[after], inside.astype(np.int64)
        segment, segments = self.placed.segment[chosen], self.decoded.segments
        wrap = self._recipe.cutting.wrap
        prefix, suffix = (segments.prefix[segment], segments.suffix[segment]) if wrap else (0, 0)
        end: Ints = self.placed.start[chosen] + self.placed.size[chosen] - prefix
        return segment, np.subtract(end, suffix), (end < segments.length[segment]).astype(np.int64)

    def _targets(self, *stretches: Ints) -> Array:
        """The ids in these stretches, with `NO_TARGET` for those that a loss mask leaves out."""
        decoded = self.decoded
        ids = decoded.gather(decoded.ids, *stretches).astype(np.int32)
        if LOSS_MASK.name in decoded.token_columns:
            ids[decoded.gather(decoded.token_columns[LOSS_MASK.name], *stretches) == 0] = NO_TARGET
        return ids

    def first_target(self) -> int:
        """This buffer's first token. Where documents see each other, the buffer before it predicts that."""
        return int(self._targets(self.placed.segment[:1], self.placed.start[:1], np.ones(1, np.int64))[0])

    def take(self, batches: range | None = None) -> Copied:
        """The pieces that this buffer gives each of some batches, by default of all that it has a part in."""
        decoded = self.decoded
        batches = batches or range(self.placed.batch[0], self.placed.batch[-1] + 1)
        wanted = np.arange(batches.start, batches.stop, batches.step)
        placed = self.placed
        firsts, stops = placed.batch.searchsorted(wanted), placed.batch.searchsorted(wanted, side="right")
        chosen = ranges(firsts, stops)
        taken = slice(firsts[0], stops[-1]) if batches.step == 1 else chosen
        segment, start, size = placed.segment[taken], placed.start[taken], placed.size[taken]
        pieces = describe_pieces(self.placed, chosen, decoded.segments, self._recipe.cutting)
        if self._recipe.lookahead:
            after = self._next(chosen)
            pieces["following"] = AT_END
            pieces["following"][after[2] > 0] = self._targets(*after)

        if self._recipe.cutting.sides:
            stretches, first_side = self._records(segment, size)
            pieces["start"] = pieces["prefix"] = first_side
        else:
            stretches = self._stretches(segment, start, size)
        rows = Rows(
            self._epoch,
            0,
            pieces,
            decoded.gather(decoded.ids, *stretches),
            {name: decoded.gather(values, *stretches) for name, values in decoded.token_columns.items()},
            {name: values[segment] for name, values in decoded.document_columns.items()},
        )
        bounds = starts_of(stops - firsts)
        fuses = self._recipe.fuses
        to_fuse = owner_of(bounds, np.flatnonzero(rows.continuations())).tolist() if fuses else []
        return Copied(rows, batches, bounds.tolist(), starts_of(size)[bounds].tolist(), set(to_fuse))


def read_buffer(order: Order, ordinal: int) -> Buffer:
    """Fetch, decode and arrange a buffer, which must yield at least one item."""
    recipe, selection = order.stage.recipe, order.select(ordinal)
    payloads = None if _is_sparse(order, selection) else decompress(recipe.sources.fetch(selection.distinct))
    return Buffer(order, ordinal, selection, Decoded(recipe, selection, payloads))


def read_ahead(order: Order, ordinal: int, pool: Executor) -> Callable[[], Buffer]:
    """Start `read_buffer` on the pool, and return a function that finishes it.

    Any error is raised by that function, so that the batches before a damaged block still arrive.
    """
    recipe = order.stage.recipe
    if recipe.sources.remote or _is_sparse(order, selection := order.select(ordinal)):
        return pool.submit(read_buffer, order, ordinal).result
    # Of a local read, the pool gets only zstd's one long call. The rest is many short ones, and two threads
    # that passed the GIL back and forth at each would be slower than one.
    try:
        payloads = decompress_ahead(recipe.sources.fetch(selection.distinct), pool)
    except DataError:
        return functools.partial(read_buffer, order, ordinal)
    return lambda: Buffer(order, ordinal, selection, Decoded(recipe, selection, payloads()))


def _is_sparse(order: Order, selection: Selection) -> bool:
    return order.stage.recipe.filters and len(selection.distinct) > _MOST_BLOCKS_HELD
