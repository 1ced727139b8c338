"""`Pack`: whole documents, fitted into rows."""

from dataclasses import dataclass

import numpy as np

from ...shards.arrays import Array, Ints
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
        overflow: "split" (the default) cuts a longer document into pieces; "truncate" keeps its start.

    Raises:
        UsageError: An argument is out of range, or two do not go together.

    Example:
        >>> from tokenfeed.stream import Pack, TokenStream
        >>> batch = TokenStream("corpus/", Pack(256, batch_size=4)).batch_at(0)
        >>> batch["input_ids"].shape
        torch.Size([4, 256])
    """

    overflow: Overflow = "split"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_choice("overflow", ("split", "truncate"))

    @property
    def batch_items(self) -> int:
        return self.batch_size

    def cutting(self, wrap: bool) -> Cutting:
        return Cutting(self.seq_len, 0, self.overflow == "truncate", wrap)

    def count(self, sizes: Array, bounds: Ints) -> Ints:
        return _count_rows(sizes, bounds, self.seq_len)

    def arrange(self, sizes: Ints, first_item: int, shuffler: Shuffler) -> Arrangement:
        mixed = shuffler.pieces(len(sizes))
        falling = longest_first(sizes, mixed)
        rows = np.empty_like(sizes)
        rows[falling], opened, room = best_fit(sizes[falling], self.seq_len)
        leads = falling[opened]
        # Unshuffled, rows follow the corpus order of their longest pieces.
        natural = leads.argsort()
        order = natural[shuffler.items((self.seq_len - room)[natural], leads[natural])]
        new_row = np.empty_like(natural)
        new_row[order] = np.arange(len(order))
        rows = new_row[rows]
        piece = sort_by(rows, mixed)
        batch, row = np.divmod(first_item + rows[piece], self.batch_size)
        return Arrangement(piece, batch, row, len(new_row))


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
def _count_rows(sizes: Array, bounds: Ints, width: int) -> Ints:
    counts = np.empty(len(bounds) - 1, np.int64)
    for i in range(len(counts)):
        counts[i] = len(best_fit(falling_sizes(sizes[bounds[i] : bounds[i + 1]]), width)[1])
    return counts
