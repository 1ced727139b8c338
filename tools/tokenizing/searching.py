"""Searching many texts at once, for the spellings of special tokens and for troublesome characters."""

import itertools
import re
import secrets
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ...shards.arrays import Array, Ints, owner_of, starts_of

# A word, a single character or a fallback byte that is marked special is still needed to spell text.
_ORDINARY = re.compile(r"[^\W_]+|.|<0x[0-9A-F]{2}>", re.DOTALL)


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the spellings, as `tokenizers` does. With none, it never matches."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def spells(texts: Sequence[str], sizes: Ints, spellings: Iterable[str]) -> Array:
    """(n,) how many of the spellings each text holds. `sizes` are the texts' lengths."""
    found = np.zeros(len(texts), np.int64)
    joined, starts = "\0".join(texts), starts_of(sizes + 1)
    # `re` is many times faster when all alternatives start alike.
    for _, alike in itertools.groupby(sorted(spellings), key=lambda spelling: spelling[:1]):
        offsets = np.fromiter(map(re.Match.start, any_of(alike).finditer(joined)), np.int64)
        np.add.at(found, owner_of(starts, offsets), 1)
    return found


def rename_specials(config: dict[str, Any], specials: Iterable[str]) -> dict[str, str]:
    """Give the special tokens of a tokenizer.json names that no text holds, and return the new names.

    Ids stay as they are. This works in every engine, and also where the model's own vocabulary lists the
    special tokens (T5, XLM-R), on which `split_special_tokens` has no effect.
    """
    model = config["model"]
    vocabulary = model["vocab"]
    tokens = vocabulary if isinstance(vocabulary, dict) else {token for token, _ in vocabulary}
    secret = secrets.token_hex(12)
    ordinary = {name for name in specials if name in tokens and _ORDINARY.fullmatch(name)}
    names = {name: f"<|{secret}{number}|>" for number, name in enumerate(specials) if name not in ordinary}
    config["added_tokens"] = [
        token | {"content": names.get(token["content"], token["content"])}
        for token in config["added_tokens"]
        if token["content"] not in ordinary
    ]
    if isinstance(vocabulary, dict):
        vocabulary.update({new: vocabulary.pop(old) for old, new in names.items() if old in vocabulary})
    else:
        model["vocab"] = [(names.get(token, token), score) for token, score in vocabulary]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        skip = len(model.get("continuing_subword_prefix") or "")
        model["merges"] = [
            (left, right)
            for left, right in model["merges"]
            if not (left in names or right in names or left + right[skip:] in names)
        ]
    return names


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
