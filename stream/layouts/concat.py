"""`Concat`: documents end to end, cut into rows."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...shards import UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints, starts_of
from ..core.cutting import Cutting
from ..core.kernels import ranges
from .base import Arrangement, PackedLayout
from .shuffler import Shuffler


@dataclass(frozen=True, kw_only=True)
class Concat(PackedLayout):
    """Documents end to end, cut every `seq_len` tokens. Only the epoch's last batch has padding.

    Args:
        seq_len: The tokens in a row.
        batch_size: The rows in one rank's batch. Every batch has the shape `(batch_size, seq_len)`.
        overflow: "split" lets rows end inside a chat or a stretch that is filled in the middle. Without it,
            a stream of those is refused. Plain text needs no such choice.
        isolate: Whether the documents of a row are kept apart (default: yes). If not, they attend across, as
            GPT-2 was trained: positions run through the row, and every real token is a label.
        balance: Give each run of so many positions about the same attention cost, so that ranks do not wait
            for the longest documents. Give the data-parallel ranks, or a multiple such as the global batch.

    Raises:
        UsageError: An argument is out of range, or two do not go together.

    Examples:
        >>> from tokenfeed.stream import Concat, TokenStream
        >>> batch = TokenStream("corpus/", Concat(256, batch_size=4)).batch_at(0)
        >>> int(batch.pieces.length.sum())
        1024
    """

    overflow: Literal["split"] | None = None
    isolate: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.overflow not in (None, "split"):
            raise UsageError(
                f"Concat cuts wherever a row ends, so it takes only {option('overflow', 'split')}, not "
                f"{self.overflow!r}. To truncate or drop long documents, use Pack."
            )
        self._check_flag("isolate")
        if self.balance and not self.isolate:
            raise UsageError(
                f"With {option('isolate', False)} attention costs the same in every row, so there is nothing "
                f"to balance. Leave out {option('balance')}."
            )

    @property
    def batch_items(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def isolates(self) -> bool:
        return self.isolate

    def cutting(self, wrap: bool) -> Cutting:
        return Cutting(0)

    def count(self, sizes: Array, bounds: Ints) -> Ints:
        return np.diff(starts_of(sizes)[bounds])

    def arrange(self, sizes: Ints, first_item: int, shuffler: Shuffler) -> Arrangement:
        order = shuffler.items(sizes, np.arange(len(sizes)))
        starts = first_item + starts_of(sizes[order])
        first_rows, stop_rows = starts[:-1] // self.seq_len, (starts[1:] - 1) // self.seq_len + 1
        rows = ranges(first_rows, stop_rows)
        owner = np.repeat(np.arange(len(order)), stop_rows - first_rows)
        cuts = np.maximum(rows * self.seq_len, starts[owner])
        batch, row = np.divmod(rows, self.batch_size)
        size = np.diff(cuts, append=starts[-1])
        return Arrangement(order[owner], batch, row, int(starts[-1]) - first_item, cuts - starts[owner], size)
