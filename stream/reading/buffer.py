"""One buffer of one epoch: read, cut into pieces, arranged, and ready to give up any of its batches."""

from collections.abc import Iterator

import numpy as np

from ...shards import DataError
from ...shards.arrays import Array, Ints, owner_of, starts_of
from ...shards.manifest import LOSS_MASK
from ..core.cutting import cut_pieces
from ..core.kernels import kernel, ranges
from ..core.rows import AT_END, NO_TARGET, PIECE, Rows
from ..layouts.shuffler import Shuffler
from ..planning.plan import Selection
from ..planning.recipe import Recipe
from .decoded import Decoded


class Buffer:
    def __init__(
        self,
        recipe: Recipe,
        selection: Selection,
        decoded: Decoded,
        key: int | None,
        units: range,
        epoch: int,
    ) -> None:
        """`units` is what the plan says that the buffer yields, numbered through the stage."""
        self._recipe, self._decoded, self._epoch = recipe, decoded, epoch
        sources = recipe.sources
        pieces = cut_pieces(decoded.parts, recipe.cutting)
        part, start, size, mixed = pieces.part, pieces.start, pieces.size, None
        if selection.first is not None and selection.stop is not None:
            inverse = decoded.numbers.searchsorted(selection.blocks)
            firsts = pieces.starts[inverse]
            stops = np.minimum(firsts + selection.stop, pieces.starts[inverse + 1])
            chosen = ranges(np.minimum(firsts + selection.first, stops), stops)
            part, start, size = part[chosen], start[chosen], size[chosen]
            mixed = owner_of(sources.first_documents, decoded.document[part])

        arranged = recipe.layout.arrange(size, units.start, Shuffler(key, mixed)) if len(size) else None
        if arranged is None or arranged.units != len(units):
            raise DataError(
                f"The blocks of {sources.corpora[0].url} do not hold what the plan says. Run `tokenfeed "
                "verify`, and delete any stored plans."
            )
        #: For each piece, in the order of yielding.
        self.batch, self._row = arranged.batch, arranged.row
        self._part = part[arranged.piece]
        self._start = start[arranged.piece] + (0 if arranged.skip is None else arranged.skip)
        self.size = size[arranged.piece] if arranged.size is None else arranged.size

        is_long = decoded.parts.length > sources.block_tokens
        if is_long.any() and not (recipe.fuses and not recipe.lookahead):
            long = np.flatnonzero(is_long[self._part])
            stretches = [self._stretches(self._part[long], self._start[long], self.size[long])]
            stretches += [self._next(long)] if recipe.lookahead else []
            decoded.cover(*map(np.concatenate, zip(*stretches, strict=True)))

    def _wrapping(self, part: Ints) -> tuple[Ints, Ints]:
        parts = self._decoded.parts
        if self._recipe.cutting.wrap:
            return parts.prefix[part], parts.suffix[part]
        none = np.zeros_like(part)
        return none, none

    def _stretches(self, part: Ints, start: Ints, size: Ints) -> tuple[Ints, Ints, Ints]:
        """Some pieces' tokens, as `Decoded` takes them."""
        if not self._recipe.cutting.wrap:
            return part, start, size
        prefix, suffix = self._wrapping(part)
        at = np.stack([np.zeros_like(start), start, self._decoded.parts.length[part] - suffix], axis=1)
        sizes = np.stack([prefix, size - prefix - suffix, suffix], axis=1)
        return np.repeat(part, 3), at.ravel(), sizes.ravel()

    def _next(self, chosen: Ints) -> tuple[Ints, Ints, Ints]:
        """The token after each chosen piece's body, as a stretch of one token or none."""
        if self._recipe.links:
            inside = chosen + 1 < len(self._part)
            after = chosen + inside
            return self._part[after], self._start[after], inside.astype(np.int64)
        part = self._part[chosen]
        prefix, suffix = self._wrapping(part)
        end = self._start[chosen] + self.size[chosen] - prefix
        return part, end - suffix, (end < self._decoded.parts.length[part]).astype(np.int64)

    def _targets(self, *stretches: Ints) -> Array:
        decoded = self._decoded
        ids = decoded.gather(decoded.ids, *stretches).astype(np.int32)
        if LOSS_MASK.name in decoded.token_columns:
            ids[decoded.gather(decoded.token_columns[LOSS_MASK.name], *stretches) == 0] = NO_TARGET
        return ids

    def first_target(self) -> int:
        """What the last piece of the buffer before this one predicts, where pieces are linked."""
        return int(self._targets(self._part[:1], self._start[:1], np.ones(1, np.int64))[0])

    def take(self, positions: range, batches: range) -> Iterator[Rows]:
        """This buffer's part of each batch. The result keeps only those tokens alive, not the buffer."""
        decoded = self._decoded
        wanted = np.arange(batches.start, batches.stop, batches.step)
        firsts, stops = self.batch.searchsorted(wanted), self.batch.searchsorted(wanted, side="right")
        chosen = ranges(firsts, stops)
        part, start, size = self._part[chosen], self._start[chosen], self.size[chosen]
        pieces, parts = np.empty(len(chosen), PIECE), decoded.parts
        documents = decoded.document, parts.length, parts.prefix, parts.suffix
        _describe(pieces, part, start, size, self._row[chosen], *documents, self._recipe.cutting.wrap)
        if self._recipe.lookahead:
            after = self._next(chosen)
            pieces["following"] = AT_END
            pieces["following"][after[2] > 0] = self._targets(*after)

        stretches = self._stretches(part, start, size)
        rows = Rows(
            self._epoch,
            positions.start,
            pieces,
            decoded.gather(decoded.ids, *stretches),
            {name: decoded.gather(values, *stretches) for name, values in decoded.token_columns.items()},
            {name: values[part] for name, values in decoded.document_columns.items()},
        )
        bounds = starts_of(stops - firsts)
        to_fuse = (
            owner_of(bounds, np.flatnonzero(rows.continuations())).tolist() if self._recipe.fuses else []
        )
        return _split(rows, positions, bounds, starts_of(size)[bounds], set(to_fuse))


@kernel
def _describe(
    pieces: Array,
    part: Ints,
    start: Ints,
    size: Ints,
    row: Ints,
    document: Ints,
    length: Ints,
    prefix: Ints,
    suffix: Ints,
    wrap: bool,
) -> None:
    """Fill `pieces`. The first four arrays have a value a piece, and the others one a part."""
    for i in range(len(pieces)):
        piece, own = pieces[i], part[i]
        piece["document"], piece["start"] = document[own], start[i]
        piece["row"], piece["size"] = row[i], size[i]
        piece["prefix"], piece["suffix"] = (prefix[own], suffix[own]) if wrap else (0, 0)
        piece["following"] = NO_TARGET if start[i] + size[i] - piece["prefix"] < length[own] else AT_END


def _split(rows: Rows, positions: range, bounds: Ints, tokens: Ints, to_fuse: set[int]) -> Iterator[Rows]:
    piece_at, token_at = bounds.data, tokens.data
    for i, position in enumerate(positions):
        part = rows.part(position, piece_at[i], piece_at[i + 1], token_at[i], token_at[i + 1])
        yield part.fused() if i in to_fuse else part
