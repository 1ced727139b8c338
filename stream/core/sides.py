"""Labelled records, each of which is one piece: how much of a record's two sides is kept.

A record's first side is its `prefix`, and its second side is the rest. A side that is too long loses the end
of its text, and keeps its special tokens. The piece then looks like a record that was stored that short.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from ...shards import UsageError
from ...shards.arrays import Array, Ints
from ...shards.format.columns import FIRST_START, FIRST_STOP

#: "joined": one text, or a pair, in one row. "target": an input and its target, each with a width of its own.
#: "rows": two rows of the same batch. "" is for documents that are no labelled records.
Sides = Literal["", "joined", "target", "rows"]


class SideWidths(NamedTuple):
    """The columns that each piece needs in the two grids of its batch, and the most that the second has."""

    first: Ints
    second: Ints
    limit: int


def kept_of_joined(first: Ints, second: Ints, room: Ints) -> Ints:
    """The tokens that the first of two texts keeps under the tokenizer's `truncation="longest_first"`.

    The longer text is cut first. Where both must be cut, it gets the odd token, and in a tie the second does.
    """
    half = (room + (first > second)) // 2
    kept: Ints = np.minimum(first, np.maximum(room - second, half))
    return kept


def record_stretches(
    sides: Sides, width: int, size: Ints, whole: tuple[Ints, Ints, Ints], columns: Mapping[str, Array]
) -> tuple[Ints, Ints, Ints]:
    """The offsets and sizes of the three stretches that are kept of each record, and its first side's size.

    The stretches are the start of the first side, what follows its text, and the closing special tokens.
    `whole` has each record's length, prefix and suffix. Without the columns that delimit the first side's
    text, that side is never cut.
    """
    length, prefix, suffix = whole
    start, stop = (columns.get(each.name, 0 * size).astype(np.int64) for each in (FIRST_START, FIRST_STOP))
    text = stop - start
    if sides == "joined":
        kept = kept_of_joined(text, length - prefix - suffix, size - (prefix - text) - suffix)
    else:
        kept = text - np.maximum(prefix - width, 0)
    head, first = start + kept, prefix - text + kept
    if (kept < 0).any() or (size - first < suffix).any():
        raise UsageError("The rows have no room even for a record's special tokens. Make them longer.")
    at = np.stack([0 * size, stop, length - suffix], axis=1)
    return at, np.stack([head, size - head - suffix, suffix], axis=1), first
