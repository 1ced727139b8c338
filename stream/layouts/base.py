"""What the stream asks of a layout.

A layout counts what a buffer yields in items, of which every full batch has the same number. An item is a row
for most layouts, a token for `Concat`, and a whole batch for `Bucket(max_tokens=...)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal, NamedTuple, get_args

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints
from ..core.context import Packing
from ..core.cutting import Cutting
from ..core.settings import Settings
from ..core.sides import SideWidths
from .shuffler import Shuffler

Overflow = Literal["split", "truncate", "drop"]
_DEFAULT_MULTIPLE = 8
_LONGEST_RUN = 1 << 20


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
    field is also a key of the TOML file and a command-line flag. If it has a `batch_size` that is not None,
    every full batch must have that many rows.
    """

    #: Whether a row can hold several pieces.
    packed: ClassVar[bool]
    _implied: ClassVar[Mapping[str, object]] = {"overflow": "split", "overlap": 0, "padding_side": "right"}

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

    @property
    def run(self) -> int:
        """How many consecutive batches get about the same attention cost, or 0 without `balance`."""
        return 0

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

    def count_sides(self, sizes: Array, widths: SideWidths, bounds: Ints) -> Ints:
        """`count`, for pieces whose two sides are padded apart."""
        return self.count(sizes, bounds)

    def arrange_sides(
        self, sizes: Ints, widths: SideWidths, first_item: int, shuffler: Shuffler
    ) -> Arrangement:
        """`arrange`, for pieces whose two sides are padded apart."""
        return self.arrange(sizes, first_item, shuffler)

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
    balance: int | None = None

    def __post_init__(self) -> None:
        self._check_number("seq_len")
        self._check_number("batch_size")
        self._check_number("balance", optional=True)
        if self.run > _LONGEST_RUN:
            raise UsageError(
                f"{option('balance')} counts the batches of one step, not tokens, and is at most "
                f"{_LONGEST_RUN:,}. Give the number of data-parallel ranks, or a multiple of it."
            )

    @property
    def run(self) -> int:
        return self.balance or 0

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
    overflow: Overflow | None = None
    overlap: int | None = None
    padding_side: Literal["right", "left"] | None = None
    pad_to_multiple_of: int = _DEFAULT_MULTIPLE

    def __post_init__(self) -> None:
        self._check_number("max_len")
        self._check_number("overlap", least=0, optional=True)
        self._check_number("pad_to_multiple_of")
        self._check_choice("overflow", get_args(Overflow), optional=True)
        self._check_choice("padding_side", ("right", "left"), optional=True)
        if (self.overlap or 0) >= self.max_len:
            raise UsageError(
                f"{option('overlap', self.overlap)} is as large as the room in a row of "
                f"{option('max_len', self.max_len)} or larger, so pieces would never advance. Lower overlap."
            )
        if self.overlap and self.overflow not in (None, "split"):
            overflow = option("overflow", self.overflow)
            raise UsageError(f"overlap lies between pieces, and {overflow} keeps only one. Drop either.")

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
        return Cutting(
            self.max_len, self.overlap or 0, self.overflow == "truncate", wrap, drop=self.overflow == "drop"
        )

    @property
    def one_shape(self) -> bool:
        """Whether all batches have the same number of rows and columns."""
        # pad_to_multiple_of=max_len is how users ask for one shape, so the rows are fixed too. It does not
        # count where max_len merely equals the default multiple.
        return self.pad_to_multiple_of == self.max_len != _DEFAULT_MULTIPLE

    def padded(self, sizes: Ints, limit: int) -> Ints:
        """For each size, the width of a batch whose longest row has that size. It is at most `limit`."""
        multiple = limit if self.one_shape else self.pad_to_multiple_of
        widths: Ints = (-(-sizes.clip(1) // multiple) * multiple).clip(None, limit)
        return widths

    def full_records(self, second: int) -> int:
        """How many records fit in a batch if each has sides of `max_len` and `second` tokens."""
        return self.full_rows

    def shape_of_sides(self, widths: SideWidths) -> tuple[int, int, int]:
        """For records whose sides are padded apart: the rows, and the width of each side's tensor."""
        if self.one_shape:
            return self.full_records(widths.limit), self.max_len, widths.limit
        rows, first = self.shape(widths.first)
        return rows, first, int(self.padded(widths.second.max(initial=0, keepdims=True), widths.limit)[0])

    def shape(self, sizes: Array) -> tuple[int, int]:
        multiple = self.pad_to_multiple_of
        if self.one_shape:
            return self.full_rows, self.max_len
        # On a small array, `max` takes several times as long as `argmax`.
        longest = sizes.item(sizes.argmax()) if len(sizes) else 1
        return len(sizes) or 1, min(-(-longest // multiple) * multiple, self.max_len)
