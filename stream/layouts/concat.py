"""`Concat`: documents end to end, cut into rows."""

from dataclasses import dataclass

import numpy as np

from ...shards.arrays import Array, Ints, starts_of
from ..core.cutting import Cutting
from ..core.kernels import ranges
from .base import Arrangement, PackedLayout
from .shuffler import Shuffler


@dataclass(frozen=True, kw_only=True)
class Concat(PackedLayout):
    """Documents end to end, cut every `seq_len` tokens. Only the epoch's last batch has padding.

    With `isolate=False` documents attend across, as GPT-2 was trained: positions run through the row and
    every real token is a label. Every batch has the shape `(batch_size, seq_len)`.
    """

    isolate: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_flag("isolate")

    @property
    def batch_units(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def isolates(self) -> bool:
        return self.isolate

    def cutting(self, wrap: bool) -> Cutting:
        return Cutting(0)

    def count(self, sizes: Array, bounds: Ints) -> Ints:
        return np.diff(starts_of(sizes)[bounds])

    def arrange(self, sizes: Ints, first_unit: int, shuffler: Shuffler) -> Arrangement:
        order = shuffler.units(sizes, np.arange(len(sizes)))
        starts = first_unit + starts_of(sizes[order])
        first_rows, stop_rows = starts[:-1] // self.seq_len, (starts[1:] - 1) // self.seq_len + 1
        rows = ranges(first_rows, stop_rows)
        turn = np.repeat(np.arange(len(order)), stop_rows - first_rows)
        cuts = np.maximum(rows * self.seq_len, starts[turn])
        batch, row = np.divmod(rows, self.batch_size)
        size = np.diff(cuts, append=starts[-1])
        return Arrangement(order[turn], batch, row, int(starts[-1]) - first_unit, cuts - starts[turn], size)
