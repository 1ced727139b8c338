"""One buffer of one epoch: read, cut into pieces, arranged, and ready to give up any of its batches."""

from collections.abc import Iterator

import numpy as np

from ...shards.arrays import Array, Ints, join_fields, owner_of, starts_of
from ...shards.format.manifest import LOSS_MASK
from ..core.kernels import ranges
from ..core.rows import AT_END, NO_TARGET, Rows
from ..core.sides import record_stretches
from ..planning.arranging import arrange_buffer, describe_pieces
from ..planning.lanes import Track
from ..planning.plan import Selection
from ..planning.stage import Order
from .decoded import Decoded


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
        """Some pieces' tokens as stretches of documents: one for each, or three with prefix and suffix."""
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
        decoded = self.decoded
        ids = decoded.gather(decoded.ids, *stretches).astype(np.int32)
        if LOSS_MASK.name in decoded.token_columns:
            ids[decoded.gather(decoded.token_columns[LOSS_MASK.name], *stretches) == 0] = NO_TARGET
        return ids

    def first_target(self) -> int:
        """This buffer's first token. Where documents see each other, the buffer before it predicts that."""
        return int(self._targets(self.placed.segment[:1], self.placed.start[:1], np.ones(1, np.int64))[0])

    def take(self, track: Track, first_position: int) -> Iterator[Rows]:
        """This buffer's pieces of each batch of a track.

        The result keeps only those tokens alive, not the buffer.
        """
        decoded, (own, batches) = self.decoded, track
        positions = range(own.start + first_position, own.stop + first_position, own.step)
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
            positions.start,
            pieces,
            decoded.gather(decoded.ids, *stretches),
            {name: decoded.gather(values, *stretches) for name, values in decoded.token_columns.items()},
            {name: values[segment] for name, values in decoded.document_columns.items()},
        )
        bounds = starts_of(stops - firsts)
        fuses = self._recipe.fuses
        to_fuse = owner_of(bounds, np.flatnonzero(rows.continuations())).tolist() if fuses else []
        return _split(rows, positions, bounds, starts_of(size)[bounds], set(to_fuse))


def _split(rows: Rows, positions: range, bounds: Ints, tokens: Ints, to_fuse: set[int]) -> Iterator[Rows]:
    piece_at, token_at = bounds.data, tokens.data
    for i, position in enumerate(positions):
        batch = rows.slice(position, piece_at[i], piece_at[i + 1], token_at[i], token_at[i + 1])
        yield batch.fused() if i in to_fuse else batch
