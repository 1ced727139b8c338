"""What the stream asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ...shards.manifest import Column
from ..core.batch import Batch
from ..core.rows import Rows
from ..core.settings import Settings
from ..core.sources import Sources
from ..layouts import Layout

#: The label that PyTorch's cross entropy leaves out.
IGNORE = -100

Widen = Callable[[Rows], Batch]


class Context(NamedTuple):
    """The stream that an objective serves."""

    sources: Sources
    layout: Layout
    seed: int
    #: The position of each piece's first token.
    first_position: int

    def stores(self, column: Column) -> list[bool]:
        """Whether each corpus has this column."""
        return [column in reader.manifest.columns for reader in self.sources.readers]


@dataclass(frozen=True, kw_only=True)
class Objective(Settings, ABC):
    """The base of the objectives. Its methods are not public.

    `first_position` defaults to pad id + 1 for the RoBERTa family, and else to 0.
    """

    #: Whether every piece needs its document's prefix and suffix.
    wraps: ClassVar[bool]
    first_position: int | None = None

    def __post_init__(self) -> None:
        self._check_number("first_position", least=0, optional=True)

    @property
    def lookahead(self) -> bool:
        """Whether the pieces need their `following` token."""
        return False

    def columns(self, context: Context) -> tuple[Column, ...]:
        """The stored number columns that `Rows` must have."""
        return ()

    @abstractmethod
    def bind(self, context: Context) -> Widen:
        """Refuse a stream that cannot work, or return a picklable function of `Rows` alone.

        It runs once a batch in the training process, so it must be quick. It must take a filler too.
        """
