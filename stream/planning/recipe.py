"""`Recipe`: what planning and reading need to know of a stream's layout and objective."""

from typing import NamedTuple

from ...shards.manifest import Column
from ...shards.store import Store
from ..core.cutting import Cutting
from ..core.sources import Sources
from ..layouts import Layout


class Recipe(NamedTuple):
    sources: Sources
    layout: Layout
    cutting: Cutting
    #: The stored columns that the objective reads.
    columns: tuple[Column, ...]
    #: Whether the objective needs the token after each piece, as shifted targets do.
    lookahead: bool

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
        return any(self.sources.choices)

    @property
    def skips_blocks(self) -> bool:
        """Whether plans list the blocks in which no piece starts. Those that version 1 can read do not."""
        return bool(self.cutting.span) or self.filters
