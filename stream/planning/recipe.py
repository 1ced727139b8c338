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
    sources: Sources
    layout: Layout
    cutting: Cutting
    #: The stored columns that the objective reads.
    columns: tuple[Column, ...]
    #: Whether the objective needs the token after each piece, as shifted targets do.
    lookahead: bool
    #: After a fork, what the sources have left to give.
    remains: Remains | None = None
    #: What `overflow="drop"` has taken out of `sources`.
    dropping: Dropping | None = None

    def count_items(self, size: Array, first: Array, bounds: Ints) -> Ints:
        """The items in each buffer, from the `PieceSizes` of the pieces between its bounds."""
        if self.cutting.second:
            return self.layout.count_sides(size, self.cutting.side_widths(size, first), bounds)
        return self.layout.count(size, bounds)

    def arrange(self, pieces: Pieces, first_item: int, shuffler: Shuffler) -> Arrangement:
        if pieces.first is None:
            return self.layout.arrange(pieces.size, first_item, shuffler)
        widths = self.cutting.side_widths(pieces.size, pieces.first)
        return self.layout.arrange_sides(pieces.size, widths, first_item, shuffler)

    def cut(self, segments: Segments, level: int) -> Pieces:
        """The pieces that start in some blocks. After a fork, only of the tokens that `level` still wants."""
        if self.remains:
            return self.remains.cut(segments, self.cutting, level)
        return self.sources.cut(segments, self.cutting)

    def levels(self, source: int) -> Sequence[Level]:
        """What a source's passes give. Without a fork there is one level, which has every token."""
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
        """True where documents see each other, so a piece's last token predicts the next one's first."""
        return self.lookahead and not self.layout.isolates

    @property
    def fuses(self) -> bool:
        """True for Concat, where one document can arrive as several pieces that a row must show as one."""
        return not self.cutting.width

    @property
    def filters(self) -> bool:
        """Whether only some of what a block holds is wanted."""
        return bool(self.remains) or any(self.sources.choices)

    @property
    def skips_blocks(self) -> bool:
        """Whether the plan lists the blocks in which no piece starts, so that readers can pass over them.

        In any other stream nearly every block is needed, so its plan keeps no such list.
        """
        return bool(self.cutting.span) or self.filters
