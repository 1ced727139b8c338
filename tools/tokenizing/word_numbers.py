"""Giving each distinct word of a text a number, with no Python object for most of its occurrences."""

from collections import defaultdict
from itertools import count, islice

import numpy as np

from ...shards.arrays import Array, Ints
from .tokens import pick, sizes_of

#: A word of more bytes is forgotten. In a script without spaces it is a sentence, and will not come again.
LONGEST_WORD = 64
#: The bytes that a text needs after its last word.
SPARE_BYTES = 16
#: A byte that UTF-8 lacks. It ends a flagged word, which is another word than the same bytes unflagged.
FLAG = b"\xfd"

_SHORT = SPARE_BYTES - 1
_TABLE_BITS = 20
_KEY = np.dtype((np.void, SPARE_BYTES))
_ROW = np.dtype((np.void, SPARE_BYTES + 8))
# For each length, what turns the 16 bytes from a word's start into its key: the rest becomes 0xFF,
# which UTF-8 lacks too. A flag is then subtracted from the last byte.
_FILLS = np.frombuffer(b"".join(bytes(n) + b"\xff" * (SPARE_BYTES - n) for n in range(SPARE_BYTES)), _KEY)
_MIX = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)


class WordNumbers:
    """A dict of all words, behind a table of short ones that numpy can search.

    A word has one row of the table, chosen by its hash, and takes it from any other word. A row holds the
    whole word, so no two words are ever confused.
    """

    def __init__(self, first: int) -> None:
        self._numbers: dict[bytes, int] = defaultdict(count(first).__next__)
        self._table = np.zeros(1 << _TABLE_BITS, _ROW)

    def __len__(self) -> int:
        return len(self._numbers)

    def number(self, text: bytes, starts: Ints, stops: Ints, flags: Array) -> tuple[Ints, list[bytes]]:
        """(n,) the numbers of these ranges of the text, and the new words in the order of their numbers."""
        sizes = stops - starts
        windows = np.ndarray(len(text) - _SHORT, _KEY, text, strides=(1,))
        keys = windows[starts].view("<u8")
        keys |= _FILLS.take(sizes, mode="clip").view("<u8")
        low, high = keys[0::2], keys[1::2] - (flags.astype(np.uint64) << np.uint64(56))
        hashes = low * _MIX[0] + high
        hashes ^= hashes >> np.uint64(32)
        places = (hashes * _MIX[1] >> np.uint64(64 - _TABLE_BITS)).view(np.int64)
        rows = self._table.take(places).view(np.uint64)
        numbers = rows[2::3].astype(np.int64)
        long = sizes > _SHORT
        missed = np.flatnonzero((rows[0::3] != low) | (rows[1::3] != high) | long)

        ranges = zip(starts[missed].tolist(), stops[missed].tolist(), flags[missed].tolist(), strict=True)
        words = [text[start:stop] + FLAG if flag else text[start:stop] for start, stop, flag in ranges]
        known = len(self._numbers)
        numbers[missed] = np.fromiter(map(self._numbers.__getitem__, words), np.int64, len(words))
        new = list(islice(reversed(self._numbers), len(self._numbers) - known))[::-1]
        for word in pick(new, sizes_of(new) > LONGEST_WORD):
            del self._numbers[word]

        short = missed[~long[missed]]
        entered = np.stack([low[short], high[short], numbers[short].view(np.uint64)], axis=1)
        self._table[places[short]] = entered.ravel().view(_ROW)
        return numbers, new
