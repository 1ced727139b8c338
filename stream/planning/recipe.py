"""`Recipe`: what planning and reading need to know of a stream's layout and objective."""

from collections.abc import Sequence
from typing import NamedTuple

from ...shards.arrays import Array, Ints
from ...shards.format.manifest import Column
from ...shards.storage.store import Store
from ..core.cutting import Cutting, Pieces, Segments
from ..core.sources import Sources
from ..layouts import Layout
from ..layouts.base import Arrangement
from ..layouts.shuffler import Shuffler
from .dropping import Dropping
from .forks.remains import Level, Remains


class Recipe(NamedTuple):
    """How a stream's documents become rows: its sources, how they are cut into pieces, and the layout.

    Planning applies a recipe to the lengths in the indexes, and reading applies the same one to the blocks
    that it has decoded. That is why the two always agree on what a batch holds.
    """

    sources: Sources
    layout: Layout
    cutting: Cutting
    #: The stored columns that the objective reads.
    columns: tuple[Column, ...]
    #: Whether the objective needs the token after each piece, as shifted targets do.
    lookahead: bool
    #: After a fork, the tokens that the sources have yet to give. None if the run has not forked.
    remains: Remains | None = None
    #: The documents that `overflow="drop"` has taken out of `sources`, which reports count.
    dropping: Dropping | None = None

    def count_items(self, size: Array, first: Array, bounds: Ints) -> Ints:
        """How many of the layout's items, usually rows, each of some buffers yields.

        `size` and `first` are as in `PieceSizes`. Buffer i has the pieces from `bounds[i]` to `bounds[i +
        1]`.
        """
        if self.cutting.second:
            return self.layout.count_sides(size, self.cutting.side_widths(size, first), bounds)
        return self.layout.count(size, bounds)

    def arrange(self, pieces: Pieces, first_item: int, shuffler: Shuffler) -> Arrangement:
        if pieces.first is None:
            return self.layout.arrange(pieces.size, first_item, shuffler)
        widths = self.cutting.side_widths(pieces.size, pieces.first)
        return self.layout.arrange_sides(pieces.size, widths, first_item, shuffler)

    def cut(self, segments: Segments, level: int) -> Pieces:
        """The pieces that start in some blocks. After a fork, they hold only the tokens of one `Level`."""
        if self.remains:
            return self.remains.cut(segments, self.cutting, level)
        return self.sources.cut(segments, self.cutting)

    def levels(self, source: int) -> Sequence[Level]:
        """Which tokens each pass through a source gives. Without a fork, one `Level` has them all."""
        if self.remains and source in self.remains.levels:
            return self.remains.levels[source]
        return [Level(0, None, self.sources.shard_tokens[self.sources.shards_of(source)])]

    def first_passes(self, source: int) -> list[int]:
        """The pass at which each of a source's levels begins."""
        return [level.first_pass for level in self.levels(source)] if self.remains else [0]

    @property
    def store(self) -> Store:
        """Where plans are saved: with the first corpus."""
        return self.sources.readers[0].store

    @property
    def links(self) -> bool:
        """Whether a piece's last token predicts the first of the next, since documents see each other."""
        return self.lookahead and not self.layout.isolates

    @property
    def fuses(self) -> bool:
        """Whether neighbouring pieces of one document must be joined again in a row, as in `Concat`."""
        return not self.cutting.width

    @property
    def filters(self) -> bool:
        """Whether a view or a fork leaves out some of what a block holds."""
        return bool(self.remains) or any(self.sources.choices)

    @property
    def skips_blocks(self) -> bool:
        """Whether the plan lists the blocks in which no piece starts, so that readers can pass over them.

        In any other stream nearly every block is needed, so its plan keeps no such list.
        """
        return bool(self.cutting.span) or self.filters
