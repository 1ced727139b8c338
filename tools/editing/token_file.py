"""What Megatron's and flat token files have in common: one run of ids in a file."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...shards import DataError
from ...shards.arrays import Array
from ..tokenizing.tokens import Tokens

#: The ids that are read at a time.
STEP = 1 << 22


class TokenFile(ABC):
    """`count` ids from byte `start` to the end of a file. The constructor checks the file's size."""

    def __init__(self, path: Path, dtype: np.dtype[Any], start: int, count: int, promised_by: str) -> None:
        self.path, self.dtype, self.start, self.count = path, dtype, start, count
        self.size = path.stat().st_size
        #: Documents that deserve a mention, by reason. It is complete once they have all been read.
        self.noted: Counter[str] = Counter()
        if self.size != (expected := start + count * dtype.itemsize):
            raise broken(path, f"it has {self.size:,} bytes, and {promised_by} says {expected:,}")

    def ids(self, first: int, stop: int) -> Array:
        offset = self.start + first * self.dtype.itemsize
        ids = np.fromfile(self.path, self.dtype, stop - first, offset=offset)
        if len(ids) != stop - first:
            raise broken(self.path, "it became shorter while it was read")
        return ids

    @abstractmethod
    def documents(self) -> Iterator[Tokens]:
        """All the file's documents in order, some at a time. Empty ones are included."""


def broken(path: Path, finding: str) -> DataError:
    return DataError(f"{path} is cut or inconsistent: {finding}. Copy it again, or make it again.")
