"""Characters that no tokenizer takes, and characters on which engines may disagree."""

import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from ...shards.arrays import Array, owner_of, starts_of

_CHARACTERS_AT_ONCE = 1 << 18
_UNSEEN, _OUTSIDE, _INSIDE = 2, 0, 1


class CharacterSet:
    """A set of non-ASCII characters, given by a test that runs once for each character that turns up."""

    def __init__(self, test: Callable[[str], bool]) -> None:
        self._test = test
        self._table = np.full(0x110000, _UNSEEN, np.uint8)
        self._table[:128] = _OUTSIDE

    def found_in(self, texts: Sequence[str]) -> Array:
        """(n,) whether each text holds a character of the set."""
        found = np.zeros(len(texts), bool)
        wide = np.flatnonzero(~np.frombuffer(bytes(map(str.isascii, texts)), bool))
        chosen = list(map(texts.__getitem__, wide.tolist()))
        joined, starts = "".join(chosen), starts_of(list(map(len, chosen)))
        for at in range(0, len(joined), _CHARACTERS_AT_ONCE):
            encoded = joined[at : at + _CHARACTERS_AT_ONCE].encode("utf-32-le", "surrogatepass")
            codes = np.frombuffer(encoded, "<u4")
            offsets = np.flatnonzero(codes > 127)
            offsets = offsets[self._table[codes[offsets]] != _OUTSIDE]
            codes = codes[offsets]
            for code in np.unique(codes[self._table[codes] == _UNSEEN]).tolist():
                self._table[code] = self._test(chr(code))
            found[wide[owner_of(starts, at + offsets[self._table[codes] == _INSIDE])]] = True
        return found


#: Halves of UTF-16 pairs, which a JSON escape or a Python string can hold but UTF-8 cannot.
SURROGATES = CharacterSet(lambda character: "\ud800" <= character <= "\udfff")


def disputed(normalizes: bool) -> CharacterSet:
    """Characters that an engine built on another Unicode version may treat differently from the reference."""
    from tokenizers import Regex, normalizers

    drop_unassigned = normalizers.Replace(Regex(r"\p{Cn}"), "")

    def test(character: str) -> bool:
        if unicodedata.category(character) == "Cn" or not drop_unassigned.normalize_str(character):
            return True
        if not normalizes or unicodedata.ucd_3_2_0.category(character) != "Cn":
            return False
        # The reference's normalizers use far older tables than its patterns do.
        return unicodedata.category(character)[0] == "M" or bool(unicodedata.decomposition(character))

    return CharacterSet(test)
