"""What the stream asks of a layout.

A layout counts what a buffer yields in items, of which every full batch has the same number. An item is a row
for most layouts, a token for `Concat`, and a whole batch for `Bucket(max_tokens=...)`.
"""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal, NamedTuple

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints
from ..core.context import Packing
from ..core.cutting import Cutting
from ..core.settings import Settings
from .shuffler import Shuffler

Overflow = Literal["split", "truncate"]
_DEFAULT_MULTIPLE = 8


class Arrangement(NamedTuple):
    """A buffer's pieces in the order in which they are yielded."""

    piece: Ints
    #: Each piece's batch and its row there. The buffer's first item is in batch `first_item // batch_items`.
    batch: Ints
    row: Ints
    #: The items that the buffer yields. It equals `Layout.count`.
    items: int
    #: Only from Concat, which cuts pieces at row ends: a piece's tokens to pass over, and those to take.
    skip: Ints | None = None
    size: Ints | None = None


class Layout(Settings, ABC):
    """The base of the layouts. Only their constructors and fields are public.

    A new layout is a frozen dataclass in a file of its own, imported in this folder's `__init__.py`. Each
    field that its docstring lists under `Args:` becomes a command-line flag. If it has a `batch_size` that is
    not None, every full batch must have that many rows.
    """

    #: Whether a row can hold several pieces.
    packed: ClassVar[bool]

    @property
    @abstractmethod
    def width(self) -> int:
        """The most tokens in a row."""

    @property
    @abstractmethod
    def batch_items(self) -> int:
        """The items in a full batch."""

    @property
    def isolates(self) -> bool:
        """Whether the pieces of a row are kept from attending to each other."""
        return True

    @property
    def pads_left(self) -> bool:
        return False

    @property
    def packing(self) -> Packing | None:
        """How pieces lie in the rows of a packed batch. None for one piece a row."""
        return None

    @abstractmethod
    def cutting(self, wrap: bool) -> Cutting:
        """How to cut documents. With `wrap`, each piece repeats its document's outer special tokens."""

    @abstractmethod
    def count(self, sizes: Array, bounds: Ints) -> Ints:
        """The items in each buffer, whose pieces are `sizes[bounds[i] : bounds[i + 1]]`.

        The plan is made of these counts and serves every epoch, so the pieces' order must not change them.
        """

    @abstractmethod
    def arrange(self, sizes: Ints, first_item: int, shuffler: Shuffler) -> Arrangement:
        """Order a buffer's pieces, and give each a batch and a row.

        `sizes` has their tokens, and is never empty. Earlier buffers have yielded `first_item` items, so this
        one may begin in the middle of a batch.
        """

    @abstractmethod
    def shape(self, sizes: Array) -> tuple[int, int]:
        """The rows and columns of a batch with these pieces. `sizes` is empty for a filler batch."""


@dataclass(frozen=True)
class PackedLayout(Layout):
    """Rows of several pieces, in batches of one shape."""

    packed: ClassVar[bool] = True
    seq_len: int
    _: KW_ONLY
    batch_size: int

    def __post_init__(self) -> None:
        self._check_number("seq_len")
        self._check_number("batch_size")

    @property
    def width(self) -> int:
        return self.seq_len

    @property
    def packing(self) -> Packing:
        return Packing((self.batch_size, self.seq_len), None, self.isolates)

    def shape(self, sizes: Array) -> tuple[int, int]:
        return self.batch_size, self.seq_len


@dataclass(frozen=True)
class PaddedLayout(Layout):
    """One piece a row, padded to the longest of the batch."""

    packed: ClassVar[bool] = False
    max_len: int
    _: KW_ONLY
    overflow: Overflow = "split"
    overlap: int = 0
    padding_side: Literal["right", "left"] = "right"
    pad_to_multiple_of: int = _DEFAULT_MULTIPLE

    def __post_init__(self) -> None:
        self._check_number("max_len")
        self._check_number("overlap", least=0)
        self._check_number("pad_to_multiple_of")
        self._check_choice("overflow", ("split", "truncate"))
        self._check_choice("padding_side", ("right", "left"))
        if self.overlap >= self.max_len:
            raise UsageError(
                f"{option('overlap', self.overlap)} is as large as the room in a row of "
                f"{option('max_len', self.max_len)} or larger, so pieces would never advance. Lower overlap."
            )
        if self.overlap and self.overflow == "truncate":
            truncate = option("overflow", "truncate")
            raise UsageError(f"overlap lies between pieces, and {truncate} keeps only one. Drop either.")

    @property
    def width(self) -> int:
        return self.max_len

    @property
    def pads_left(self) -> bool:
        return self.padding_side == "left"

    @property
    @abstractmethod
    def full_rows(self) -> int:
        """The rows in a batch of pieces of `max_len`."""

    def cutting(self, wrap: bool) -> Cutting:
        return Cutting(self.max_len, self.overlap, self.overflow == "truncate", wrap)

    def shape(self, sizes: Array) -> tuple[int, int]:
        multiple = self.pad_to_multiple_of
        # pad_to_multiple_of=max_len is how users ask for one shape, so the rows are fixed too. It does not
        # count where max_len merely equals the default multiple.
        if multiple == self.max_len != _DEFAULT_MULTIPLE:
            return self.full_rows, self.max_len
        # On a small array, `max` takes several times as long as `argmax`.
        longest = sizes.item(sizes.argmax()) if len(sizes) else 1
        return len(sizes) or 1, min(-(-longest // multiple) * multiple, self.max_len)
