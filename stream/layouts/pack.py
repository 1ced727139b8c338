"""`Pack`: whole documents, fitted into rows."""

import heapq
import itertools
import math
from dataclasses import dataclass

import numpy as np

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints, starts_of
from ..core.context import Packing
from ..core.cutting import Cutting
from ..core.kernels import falling_sizes, group_by_key, in_place, kernel
from .base import Arrangement, Overflow, PackedLayout
from .shuffler import Shuffler


@dataclass(frozen=True, kw_only=True)
class Pack(PackedLayout):
    """Rows filled with whole documents by best fit. Documents in a row do not attend to each other.

    Args:
        seq_len: The tokens in a row. Only a document longer than this is cut.
        batch_size: The rows in one rank's batch. Every batch has the shape `(batch_size, seq_len)`.
        overflow: "split" cuts a longer document into pieces; "truncate" keeps its start; "drop" leaves it
            out. With none, plain text is split, and a stream that would cut a chat or a stretch that is
            filled in the middle is refused.
        align: Start each piece at a multiple of this, which must divide the row. The padding in between is
            no label. `Batch.context_shard` needs twice the size of its group.
        max_pieces: The most pieces in a row (default: no limit).
        balance: Give each run of so many positions about the same attention cost, so that ranks do not wait
            for the longest documents. Give the data-parallel ranks, or a multiple such as the global batch.

    Raises:
        UsageError: An argument is out of range, or two do not go together.

    Examples:
        >>> from tokenfeed.stream import Pack, TokenStream
        >>> batch = TokenStream("corpus/", Pack(256, batch_size=4)).batch_at(0)
        >>> batch["input_ids"].shape
        torch.Size([4, 256])
    """

    overflow: Overflow | None = None
    align: int = 1
    max_pieces: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("overflow", ("split", "truncate", "drop"), optional=True)
        self._check_number("align")
        self._check_number("max_pieces", optional=True)
        if rest := self.seq_len % self.align:
            divisor = math.gcd(self.seq_len, self.align)
            raise UsageError(
                f"{option('align', self.align)} does not divide a row of {self.seq_len:,} tokens. Use "
                f"{option('seq_len', self.seq_len - rest + self.align)}"
                + (f", or {option('align', divisor)}." if divisor > 1 else ".")
            )

    @property
    def packing(self) -> Packing:
        return super().packing._replace(align=self.align)

    @property
    def batch_items(self) -> int:
        return self.batch_size

    def cutting(self, wrap: bool) -> Cutting:
        return Cutting(self.seq_len, 0, self.overflow == "truncate", wrap, drop=self.overflow == "drop")

    def count(self, sizes: Array, bounds: Ints) -> Ints:
        if self.align == 1 and not self.max_pieces:
            return _count_rows(sizes, bounds, self.seq_len)
        buffers = (falling_sizes(sizes[first:stop]) for first, stop in itertools.pairwise(bounds.tolist()))
        return np.array([len(self._fit(falling)[1]) for falling in buffers], np.int64)

    def arrange(self, sizes: Ints, first_item: int, shuffler: Shuffler) -> Arrangement:
        mixed = shuffler.pieces(len(sizes))
        # From here on, pieces are numbered in shuffled order, so that each step reads its arrays in sequence.
        sizes = sizes[mixed]
        counts = np.bincount(sizes)
        row_of, opened, tokens = self._fit(np.arange(len(counts))[::-1].repeat(counts[::-1]))
        rows, leads, pieces = np.empty_like(mixed), np.empty_like(opened), np.zeros_like(opened)
        _find_rows(sizes, len(sizes) - counts.cumsum(), row_of, opened, rows, leads, pieces)
        leads = mixed[leads]
        # Unshuffled, rows follow the corpus order of their longest pieces.
        natural = leads.argsort()
        order = natural[shuffler.items(tokens[natural], leads[natural])]
        pieces, starts = pieces[order], np.empty_like(order)
        starts[order] = starts_of(pieces)[:-1]
        batch, row = np.divmod(first_item + np.arange(len(order)), self.batch_size)
        return Arrangement(
            group_by_key(mixed, rows, starts), batch.repeat(pieces), row.repeat(pieces), len(order)
        )

    def _fit(self, falling: Ints) -> tuple[Ints, Ints, Ints]:
        """Pack sizes, sorted longest first. Returns their rows, and each row's first piece and tokens."""
        width, most = self.seq_len // self.align, self.max_pieces
        units = falling if self.align == 1 else (falling + self.align - 1) // self.align
        row_of, opened, room = best_fit(units, width)
        if most and np.bincount(row_of).max(initial=0) > most:
            row_of, opened = spread_fit(units, width, most, max(len(opened), -(-len(units) // most)))
        elif self.align == 1:
            return row_of, opened, width - room
        return row_of, opened, np.bincount(row_of, falling).astype(np.int64)


@in_place
def _find_rows(
    sizes: Ints, ranks: Ints, row_of: Ints, opened: Ints, rows: Ints, leads: Ints, pieces: Ints
) -> None:
    """Fill in each piece's row, and each row's longest piece and number of pieces.

    `row_of` and `opened` come from `_fit`, which numbers the pieces longest first. In that numbering,
    `ranks[size]` is the first piece of each size.
    """
    for i in range(len(sizes)):
        size = np.uint64(sizes[i])
        rank = ranks[size]
        rows[i] = row = np.uint64(row_of[np.uint64(rank)])
        ranks[size] += 1
        pieces[row] += 1
        if opened[row] == rank:
            leads[row] = i


@kernel
def best_fit(sizes: Ints, width: int) -> tuple[Ints, Ints, Ints]:
    """Put each of the falling `sizes` in the fullest row that takes it, in time linear in pieces and width.

    Returns each piece's row, and for each row its first piece and the room left.
    """
    count = len(sizes)
    row_of, opened, room = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, np.int64)
    # Rows that take the current size are on a stack, fullest on top. The others wait in a list for each
    # amount of room. Sizes only fall, so a row that stops waiting is fuller than all on the stack.
    stack, link = np.empty(count, np.int64), np.empty(count, np.int64)
    level = sizes[0] if count else 0
    waiting = np.full(level + 1, -1, np.int64)
    rows, depth = 0, 0
    for i in range(count):
        while level > sizes[i]:
            level -= 1
            row = waiting[level]
            while row >= 0:
                stack[depth] = row
                depth += 1
                row = link[row]
        if depth == 0:
            stack[0], opened[rows], room[rows] = rows, i, width
            rows += 1
            depth = 1
        row = row_of[i] = stack[depth - 1]
        room[row] -= sizes[i]
        if room[row] < level:
            depth -= 1
            link[row] = waiting[room[row]]
            waiting[room[row]] = row
    return row_of, opened[:rows], room[:rows]


@kernel
def spread_fit(sizes: Ints, width: int, most: int, least_rows: int) -> tuple[Ints, Ints]:
    """Put each of the falling `sizes` in the emptiest row that has under `most` pieces, or else in a new one.

    Best fit leaves the small pieces to the last rows, which a cap would keep nearly empty. Here they are
    spread over `least_rows` rows from the start. Returns each piece's row, and each row's first piece.
    """
    count = len(sizes)
    row_of, opened, pieces = np.empty(count, np.int64), np.empty(count, np.int64), np.zeros(count, np.int64)
    # The tokens and the number of each row that can take another piece.
    heap, rows = [(0, 0) for _ in range(0)], 0
    for i in range(count):
        if rows < least_rows or not heap or heap[0][0] + sizes[i] > width:
            used, row, opened[rows] = 0, rows, i
            rows += 1
        else:
            used, row = heapq.heappop(heap)
        row_of[i] = row
        pieces[row] += 1
        if pieces[row] < most:
            heapq.heappush(heap, (used + sizes[i], row))
    return row_of, opened[:rows]


@kernel
def _count_rows(sizes: Array, bounds: Ints, width: int) -> Ints:
    counts = np.empty(len(bounds) - 1, np.int64)
    for i in range(len(counts)):
        counts[i] = len(best_fit(falling_sizes(sizes[bounds[i] : bounds[i + 1]]), width)[1])
    return counts
