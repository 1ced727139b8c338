"""What the stream asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...shards import UsageError
from ...shards.advice import option
from ...shards.format.columns import TWO_SIDED
from ...shards.format.manifest import LOSS_MASK, Column
from ..core.batch import IGNORE as IGNORE
from ..core.batch import Batch
from ..core.cutting import Cutting
from ..core.rows import Rows
from ..core.settings import Settings
from ..core.sides import Sides
from ..core.sources import Sources
from ..layouts import Bucket, Layout
from ..layouts.base import PaddedLayout
from .finishing import finish

_MOST_SEQUENCES = 1 << 20
#: What a kernel is given in place of the loss mask, for a stream that has none.
NO_MASK = np.zeros(0, np.uint8)

#: Turns the compact rows of a batch into its tensors.
Collate = Callable[[Rows], Batch]


class Context(NamedTuple):
    """The stream that an objective serves."""

    sources: Sources
    layout: Layout
    seed: int
    #: The position of each piece's first token.
    first_position: int
    #: The sources that give batches under these settings. The others came before a fork.
    used: tuple[int, ...] = ()
    #: The objective's `causal`.
    causal: bool = False

    def require_kind(self, kind: str, what: str) -> None:
        """Refuse a source in use that was not built with this `kind`, and so does not hold `what`."""
        for reader in (self.sources.readers[source] for source in self.used):
            if reader.manifest.kind != kind:
                raise UsageError(f"{reader.store.url} holds no {what}. Build it with {option('kind', kind)}.")

    def stores(self, column: Column) -> list[bool]:
        """For each corpus, whether it has this column."""
        return [column in reader.manifest.columns for reader in self.sources.readers]

    def loss_mask(self) -> tuple[Column, ...]:
        """The result of `Objective.columns` for an objective that obeys a loss mask where there is one."""
        return (LOSS_MASK,) if any(self.stores(LOSS_MASK)) else ()


class Finding(NamedTuple):
    """One way in which a stream's batches may not fit a model."""

    #: True if training would crash or go wrong. False for a doubt, which must not stop a run.
    sure: bool
    text: str


@dataclass(frozen=True, kw_only=True)
class Objective(Settings, ABC):
    """The base of the objectives. Their constructors and fields are public, and their methods are not.

    A new objective is a frozen dataclass in a file of its own, imported in this folder's `__init__.py`. Each
    field is also a key of the TOML file and a command-line flag. The model check reads the class
    variables below, and calls `check_model`.

    Args:
        first_position: The position of each piece's first token (default: pad id + 1 for RoBERTa's family,
            and else 0).
        flash_keys: Add the document boundaries that flash attention needs with Pack and Concat.
        flash_pad_to: Round the number of sequences in the flash keys up to a multiple of this.
    """

    #: Whether every piece needs the special tokens that open and close its document.
    wraps: ClassVar[bool]
    #: Whether the labels are the row's own next tokens.
    causal: ClassVar[bool] = False
    #: Whether the inputs hold the tokenizer's mask token.
    masks: ClassVar[bool] = False
    #: Whether the labels are a sequence of their own, which a decoder generates.
    decodes: ClassVar[bool] = False
    #: The key of the labels in a batch. Where they have several keys, it is the first.
    label_key: ClassVar[str] = "labels"
    #: Corpora that were built with this `kind` get this objective when the user names none.
    default_for: ClassVar[str | None] = None
    first_position: int | None = None
    flash_keys: bool = False
    flash_pad_to: int | None = None

    def __post_init__(self) -> None:
        self._check_number("first_position", least=0, optional=True)
        self._check_flag("flash_keys")
        self._check_number("flash_pad_to", optional=True)
        if (self.flash_pad_to or 0) > _MOST_SEQUENCES:
            raise UsageError(f"{option('flash_pad_to')} is at most {_MOST_SEQUENCES:,}. Try 256.")
        if self.flash_pad_to and not self.flash_keys:
            raise UsageError(
                f"{option('flash_pad_to')} pads the flash keys, so it needs {option('flash_keys', True)}."
            )

    @property
    def flash_cure(self) -> str:
        """Advice for packed batches that reach flash attention without its keys."""
        return f"Give the objective {option('flash_keys', True)}."

    @property
    def lookahead(self) -> bool:
        """Whether each piece must come with the token that follows it in its document."""
        return False

    def cutting(self, layout: Layout) -> Cutting:
        """How documents become pieces. For labelled records, return `whole_records`."""
        return layout.cutting(self.wraps)

    def whole_records(self, layout: Layout, sides: Sides = "joined", second: int = 0) -> Cutting:
        """The cutting in which each record is one piece. One that is too long is truncated, or else dropped.

        To truncate a first side, `columns` must name FIRST_START and FIRST_STOP. In `Rows`, a piece's
        `prefix` is where its second side starts. `second` is the width of a second side that is padded apart.
        """
        name = type(self).__name__
        if not isinstance(layout, PaddedLayout):
            raise UsageError(
                f"{name} gives each record rows of its own, and {type(layout).__name__} puts several in one. "
                "Use Bucket or Pad."
            )
        if layout.overlap:
            raise UsageError(f"{name} never splits a record into pieces. Leave out {option('overlap')}.")
        tokens = layout.max_tokens if isinstance(layout, Bucket) else None
        if tokens and tokens < layout.max_len + second:
            raise UsageError(
                f"{option('max_tokens', tokens)} cannot hold one record, whose two sides may have "
                f"{layout.max_len:,} and {second:,} tokens. Raise it to {layout.max_len + second:,} or more."
            )
        drop = layout.overflow == "drop" or sides == "rows"
        return Cutting(layout.max_len, truncate=True, wrap=True, drop=drop, sides=sides, second=second)

    def columns(self, context: Context) -> tuple[Column, ...]:
        """The stored number columns that `Rows` must have."""
        return ()

    def lacks_labels(self, context: Context) -> str | None:
        """If no record has a label, a message that says so. A shuffled stream is then refused."""
        return None

    def check_model(self, head: str, config: Any, context: Context) -> Iterator[Finding]:
        """Why these labels do not suit a transformers model. `head` is its class name, or "" for a config."""
        return iter(())

    def bind(self, context: Context) -> Collate:
        """The function that makes a stream's batches: that of `collator`, followed by `finish`."""
        collate, layout = self.collator(context), context.layout
        for reader in (context.sources.readers[source] for source in context.used):
            if (suited := TWO_SIDED.get(reader.manifest.kind)) and not self.cutting(layout).second:
                raise UsageError(
                    f"The records of {reader.store.url} have two sides, which {self.describe()} would join "
                    f"into one text. Use {suited}(), which is the default."
                )
        if self.flash_keys and not layout.packed:
            raise UsageError(
                f"{option('flash_keys')} needs Pack or Concat. With Bucket and Pad, models use the "
                "attention mask."
            )
        return partial(finish, collate, self.causal, self.flash_keys, self.flash_pad_to)

    @abstractmethod
    def collator(self, context: Context) -> Collate:
        """Refuse a stream that cannot work, or return a picklable function of `Rows` alone.

        The function runs once a batch in the training process, so it must be quick. It must also take a
        filler, which is a `Rows` with no pieces. It sets the labels and `num_labels`, and needs no special
        case for a batch without any: `finish` keeps that loss at zero.
        """
