"""`Bucket`: one piece a row, with similar lengths together."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints, starts_of
from ..core.kernels import falling_sizes, kernel, longest_first, ranges
from ..core.sides import SideWidths
from .base import Arrangement, PaddedLayout
from .shuffler import Shuffler


@dataclass(frozen=True, kw_only=True)
class Bucket(PaddedLayout):
    """Pieces of similar length in a batch, one a row, padded to the longest.

    Args:
        max_len: The most tokens in a row.
        batch_size: A fixed number of rows in one rank's batch. Give this or `max_tokens`.
        max_tokens: A batch has as many rows as fit in this many tokens, padding included. Targets and
            both sides of a preference count.
        overflow: "split" cuts a longer document into pieces; "truncate" keeps its start; "drop" leaves it
            out. With no `overflow` or `overlap`, plain text is split, and a stream that would cut or drop
            anything else is refused. A labelled record is never split.
        overlap: The tokens that a later piece repeats from the one before, unlabelled (default: none).
        padding_side: "right" or "left" (default: left for a corpus of generation prompts, and else right).
        pad_to_multiple_of: Rounds a batch's width up (default: 8). `max_len` gives all batches one shape.

    Raises:
        UsageError: An argument is out of range, or two do not go together.

    Examples:
        >>> from tokenfeed.stream import Bucket, TokenStream
        >>> batch = TokenStream("corpus/", Bucket(256, max_tokens=1024)).batch_at(0)
        >>> batch["input_ids"].numel() <= 1024
        True
    """

    batch_size: int | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.batch_size is None) == (self.max_tokens is None):
            rows, tokens = option("batch_size"), option("max_tokens")
            raise UsageError(f"Bucket takes exactly one of {rows} and {tokens}.")
        self._check_number("batch_size", optional=True)
        self._check_number("max_tokens", optional=True)
        if self.max_tokens is not None and self.max_tokens < self.max_len:
            tokens, row = option("max_tokens", self.max_tokens), option("max_len", self.max_len)
            raise UsageError(f"{tokens} cannot hold one row of {row}. Raise the first, or lower the second.")

    @property
    def batch_items(self) -> int:
        return self.batch_size or 1

    @property
    def full_rows(self) -> int:
        return self.batch_size or (self.max_tokens or 0) // self.max_len

    def full_records(self, second: int) -> int:
        return self.batch_size or (self.max_tokens or 0) // (self.max_len + second)

    def count(self, sizes: Array, bounds: Ints) -> Ints:
        if self.max_tokens is None:
            return np.diff(bounds)
        return _count_batches(sizes, bounds, self.max_tokens, self.pad_to_multiple_of, self.max_len)

    def arrange(self, sizes: Ints, first_item: int, shuffler: Shuffler) -> Arrangement:
        falling = longest_first(sizes, shuffler.pieces(len(sizes)))
        if self.max_tokens is None:
            return self._by_rows(falling, sizes, first_item, shuffler)
        bounds = _fill_batches(sizes[falling], self.max_tokens, self.pad_to_multiple_of, self.max_len)
        return _by_bounds(falling, sizes, bounds, first_item, shuffler)

    def count_sides(self, sizes: Array, widths: SideWidths, bounds: Ints) -> Ints:
        if self.max_tokens is None:
            return np.diff(bounds)
        counts = np.zeros(len(bounds) - 1, np.int64)
        for buffer, (first, stop) in enumerate(pairwise(bounds.tolist())):
            if first < stop:
                in_buffer = SideWidths(widths.first[first:stop], widths.second[first:stop], widths.limit)
                _, *padded = self._widest_first(in_buffer, np.arange(stop - first))
                counts[buffer] = len(_fill_with_sides(padded[0], padded[1], self.max_tokens)) - 1
        return counts

    def arrange_sides(
        self, sizes: Ints, widths: SideWidths, first_item: int, shuffler: Shuffler
    ) -> Arrangement:
        falling, first, second = self._widest_first(widths, shuffler.pieces(len(sizes)))
        if self.max_tokens is None:
            return self._by_rows(falling, sizes, first_item, shuffler)
        bounds = _fill_with_sides(first, second, self.max_tokens)
        return _by_bounds(falling, sizes, bounds, first_item, shuffler)

    def _widest_first(self, widths: SideWidths, order: Ints) -> tuple[Ints, Ints, Ints]:
        """Sort `order` widest first, by the first side and then the second. Returns their widths too."""
        first, second = self.padded(widths.first, self.max_len), self.padded(widths.second, widths.limit)
        falling = longest_first(first, longest_first(second, order))
        return falling, first[falling], second[falling]

    def _by_rows(self, falling: Ints, sizes: Ints, first_item: int, shuffler: Shuffler) -> Arrangement:
        count = len(falling)
        # A batch can straddle two buffers. Both give it their shortest pieces, to keep its padding small.
        head = min(-first_item % self.batch_items, count)
        bounds = np.arange(0, count - head + 1, self.batch_items)
        whole = _shuffle_batches(falling, sizes, bounds, shuffler)[0] if len(bounds) > 1 else falling[:0]
        piece = np.concatenate([falling[count - head :], whole, falling[bounds[-1] : count - head]])
        batch, row = np.divmod(first_item + np.arange(count), self.batch_items)
        return Arrangement(piece, batch, row, count)


def _by_bounds(falling: Ints, sizes: Ints, bounds: Ints, first_item: int, shuffler: Shuffler) -> Arrangement:
    piece, rows = _shuffle_batches(falling, sizes, bounds, shuffler)
    batch = first_item + np.repeat(np.arange(len(rows)), rows)
    return Arrangement(piece, batch, ranges(np.zeros_like(rows), rows), len(rows))


def _shuffle_batches(falling: Ints, sizes: Ints, bounds: Ints, shuffler: Shuffler) -> tuple[Ints, Ints]:
    """The pieces of the batches between `bounds` in their new order, and the rows of each batch."""
    order = shuffler.items(np.diff(starts_of(sizes[falling])[bounds]), falling[bounds[:-1]])
    return falling[ranges(bounds[order], bounds[order + 1])], np.diff(bounds)[order]


@kernel
def _fill_batches(falling: Ints, max_tokens: int, multiple: int, max_len: int) -> Ints:
    """Where each batch starts, if each takes all that fit. `falling` has their sizes, longest first."""
    bounds = np.zeros(len(falling) + 1, np.int64)
    batches = 0
    while bounds[batches] < len(falling):
        width = min(-(-falling[bounds[batches]] // multiple) * multiple, max_len)
        bounds[batches + 1] = min(bounds[batches] + max_tokens // width, len(falling))
        batches += 1
    return bounds[: batches + 1]


@kernel
def _fill_with_sides(first: Ints, second: Ints, max_tokens: int) -> Ints:
    """`_fill_batches` for the padded widths of two sides. Only `first` is sorted, widest first."""
    bounds = np.zeros(len(first) + 1, np.int64)
    batches, widest = 0, 0
    for i in range(len(first)):
        widest = max(widest, second[i])
        if (i + 1 - bounds[batches]) * (first[bounds[batches]] + widest) > max_tokens:
            batches, widest = batches + 1, second[i]
            bounds[batches] = i
    bounds[batches + 1] = len(first)
    return bounds[: batches + 2]


@kernel
def _count_batches(sizes: Array, bounds: Ints, max_tokens: int, multiple: int, max_len: int) -> Ints:
    counts = np.empty(len(bounds) - 1, np.int64)
    for i in range(len(counts)):
        falling = falling_sizes(sizes[bounds[i] : bounds[i + 1]])
        counts[i] = len(_fill_batches(falling, max_tokens, multiple, max_len)) - 1
    return counts
