"""`Pad`: one piece a row, as they come."""

from dataclasses import dataclass

import numpy as np

from ...shards.arrays import Array, Ints
from .base import Arrangement, PaddedLayout
from .shuffler import Shuffler


@dataclass(frozen=True, kw_only=True)
class Pad(PaddedLayout):
    """One piece a row, padded to the longest of the batch. With `shuffle=False`, in corpus order.

    Args:
        max_len: The most tokens in a row.
        batch_size: The rows in one rank's batch.
        overflow: "split" cuts a longer document into pieces; "truncate" keeps its start; "drop" leaves it
            out. With no `overflow` or `overlap`, plain text is split, and a stream that would cut or drop
            anything else is refused. A labelled record is never split.
        overlap: The tokens that a later piece repeats from the one before, unlabelled (default: none).
        padding_side: "right" or "left" (default: left for a corpus of generation prompts, and else right).
        pad_to_multiple_of: Rounds a batch's width up (default: 8). `max_len` gives all batches one shape.

    Raises:
        UsageError: An argument is out of range, or two do not go together.

    Examples:
        >>> from tokenfeed.stream import Pad, TokenStream
        >>> batch = TokenStream("corpus/", Pad(256, batch_size=4), shuffle=False).batch_at(0)
        >>> batch.pieces.document.tolist()
        [0, 1, 2, 3]
    """

    batch_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("batch_size")

    @property
    def batch_items(self) -> int:
        return self.batch_size

    @property
    def full_rows(self) -> int:
        return self.batch_size

    def count(self, sizes: Array, bounds: Ints) -> Ints:
        return np.diff(bounds)

    def arrange(self, sizes: Ints, first_item: int, shuffler: Shuffler) -> Arrangement:
        numbers = np.arange(len(sizes))
        batch, row = np.divmod(first_item + numbers, self.batch_size)
        return Arrangement(shuffler.items(sizes, numbers), batch, row, len(sizes))
