"""What the stream asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ...shards.manifest import Column
from ..core.batch import Batch
from ..core.rows import Rows
from ..core.settings import Settings
from ..core.sources import Sources
from ..layouts import Layout

#: The label that PyTorch's cross entropy leaves out.
IGNORE = -100

#: Turns the compact rows of a batch into its tensors.
Widen = Callable[[Rows], Batch]


class Context(NamedTuple):
    """The stream that an objective serves."""

    sources: Sources
    layout: Layout
    seed: int
    #: The position of each piece's first token.
    first_position: int

    def stores(self, column: Column) -> list[bool]:
        """For each corpus, whether it has this column."""
        return [column in reader.manifest.columns for reader in self.sources.readers]


class Finding(NamedTuple):
    """One way in which a stream's batches may not fit a model."""

    #: True if training would crash or go wrong. False for a doubt, which must not stop a run.
    sure: bool
    text: str


@dataclass(frozen=True, kw_only=True)
class Objective(Settings, ABC):
    """The base of the objectives. Their constructors and fields are public, and their methods are not.

    A new objective is a frozen dataclass in a file of its own, imported in this folder's `__init__.py`. Each
    field that its docstring lists under `Args:` becomes a command-line flag. The model check reads the class
    variables below, and calls `misfits`.

    Args:
        first_position: The position of each piece's first token (default: pad id + 1 for RoBERTa's family,
            and else 0).
    """

    #: Whether every piece needs the special tokens that open and close its document.
    wraps: ClassVar[bool]
    #: Whether the labels are the row's own next tokens.
    causal: ClassVar[bool] = False
    #: Whether the inputs hold the tokenizer's mask token.
    masks: ClassVar[bool] = False
    #: The key of the labels in a batch, or of their first part.
    label_key: ClassVar[str] = "labels"
    first_position: int | None = None

    def __post_init__(self) -> None:
        self._check_number("first_position", least=0, optional=True)

    @property
    def lookahead(self) -> bool:
        """Whether each piece must come with the token that follows it in its document."""
        return False

    def columns(self, context: Context) -> tuple[Column, ...]:
        """The stored number columns that `Rows` must have."""
        return ()

    def misfits(self, head: str, config: Any, context: Context) -> Iterator[Finding]:
        """Why these labels do not suit a transformers model. `head` is its class name, or "" for a config."""
        return iter(())

    @abstractmethod
    def bind(self, context: Context) -> Widen:
        """Refuse a stream that cannot work, or return a picklable function of `Rows` alone.

        The function runs once a batch in the training process, so it must be quick. It must also take a
        filler, which is a `Rows` with no pieces.
        """
