"""`Pad`: one piece a row, as they come."""

from dataclasses import dataclass

import numpy as np

from ...shards.arrays import Array, Ints
from .base import Arrangement, PaddedLayout
from .shuffler import Shuffler


@dataclass(frozen=True, kw_only=True)
class Pad(PaddedLayout):
    """`batch_size` pieces a batch, one a row, padded to the longest. With `shuffle=False`, in corpus order.

    A document longer than `max_len` is split into pieces that share `overlap` tokens, or with
    `overflow="truncate"` cut to its start. `pad_to_multiple_of=max_len` gives every batch one shape.
    """

    batch_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("batch_size")

    @property
    def batch_units(self) -> int:
        return self.batch_size

    @property
    def full_rows(self) -> int:
        return self.batch_size

    def count(self, sizes: Array, bounds: Ints) -> Ints:
        return np.diff(bounds)

    def arrange(self, sizes: Ints, first_unit: int, shuffler: Shuffler) -> Arrangement:
        numbers = np.arange(len(sizes))
        batch, row = np.divmod(first_unit + numbers, self.batch_size)
        return Arrangement(shuffler.units(sizes, numbers), batch, row, len(sizes))
