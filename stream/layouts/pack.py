"""`Pack`: whole documents, fitted into rows."""

import math
from dataclasses import dataclass

import numpy as np

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints
from ..core.context import Packing
from ..core.cutting import Cutting
from ..core.kernels import falling_sizes, kernel, longest_first, sort_by
from .base import Arrangement, Overflow, PackedLayout
from .shuffler import Shuffler


@dataclass(frozen=True, kw_only=True)
class Pack(PackedLayout):
    """Rows filled with whole documents by best fit. Documents in a row do not attend to each other.

    Args:
        seq_len: The tokens in a row. Only a document longer than this is cut.
        batch_size: The rows in one rank's batch. Every batch has the shape `(batch_size, seq_len)`.
        overflow: "split" (the default) cuts a longer document into pieces; "truncate" keeps its start;
            "drop" leaves it out.
        align: Start each piece at a multiple of this, which must divide the row. The padding in between is
            no label. `Batch.context_shard` needs twice the size of its group.
        max_pieces: The most pieces in a row (default: no limit).

    Raises:
        UsageError: An argument is out of range, or two do not go together.

    Example:
        >>> from tokenfeed.stream import Pack, TokenStream
        >>> batch = TokenStream("corpus/", Pack(256, batch_size=4)).batch_at(0)
        >>> batch["input_ids"].shape
        torch.Size([4, 256])
    """

    overflow: Overflow = "split"
    align: int = 1
    max_pieces: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("overflow", ("split", "truncate", "drop"))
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
        return _count_rows(sizes, bounds, self.seq_len, self.align, self.max_pieces or 0)

    def arrange(self, sizes: Ints, first_item: int, shuffler: Shuffler) -> Arrangement:
        mixed = shuffler.pieces(len(sizes))
        falling = longest_first(sizes, mixed)
        rows = np.empty_like(sizes)
        rows[falling], opened, tokens = _fit(sizes[falling], self.seq_len, self.align, self.max_pieces or 0)
        leads = falling[opened]
        # Unshuffled, rows follow the corpus order of their longest pieces.
        natural = leads.argsort()
        order = natural[shuffler.items(tokens[natural], leads[natural])]
        new_row = np.empty_like(natural)
        new_row[order] = np.arange(len(order))
        rows = new_row[rows]
        piece = sort_by(rows, mixed)
        batch, row = np.divmod(first_item + rows[piece], self.batch_size)
        return Arrangement(piece, batch, row, len(new_row))


@kernel
def _fit(sizes: Ints, width: int, align: int, most: int) -> tuple[Ints, Ints, Ints]:
    """For falling `sizes`: each piece's row, and for each row its first piece and its tokens."""
    if align == 1:
        row_of, opened, room = best_fit(sizes, width, most)
        return row_of, opened, width - room
    row_of, opened, _ = best_fit((sizes + align - 1) // align, width // align, most)
    tokens = np.zeros(len(opened), np.int64)
    for i in range(len(sizes)):
        tokens[row_of[i]] += sizes[i]
    return row_of, opened, tokens


@kernel
def best_fit(sizes: Ints, width: int, most: int = 0) -> tuple[Ints, Ints, Ints]:
    """Put each of the falling `sizes` in the fullest row that takes it, in time linear in pieces and width.

    A row takes no more than `most` pieces, unless that is 0. Returns each piece's row, and for each row its
    first piece and the room left.
    """
    count = len(sizes)
    row_of, opened, room = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, np.int64)
    # Rows that take the current size are on a stack, fullest on top. The others wait in a list for each
    # amount of room. Sizes only fall, so a row that stops waiting is fuller than all on the stack.
    stack, link = np.empty(count, np.int64), np.empty(count, np.int64)
    level = sizes[0] if count else 0
    waiting = np.full(level + 1, -1, np.int64)
    pieces = np.zeros(count if most else 0, np.int64)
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
        if most:
            pieces[row] += 1
            if pieces[row] == most:
                depth -= 1
                continue
        if room[row] < level:
            depth -= 1
            link[row] = waiting[room[row]]
            waiting[room[row]] = row
    return row_of, opened[:rows], room[:rows]


@kernel
def _count_rows(sizes: Array, bounds: Ints, width: int, align: int, most: int) -> Ints:
    counts = np.empty(len(bounds) - 1, np.int64)
    for i in range(len(counts)):
        counts[i] = len(_fit(falling_sizes(sizes[bounds[i] : bounds[i + 1]]), width, align, most)[1])
    return counts
