"""Where a WordPiece or Unigram tokenizer's text can be cut, so that each word alone gives the same ids.

Only the steps named here are known to allow it. A tokenizer with any other step has no seams.
"""

import functools
import string
import unicodedata
from collections.abc import Collection
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ...shards.arrays import Array, Ints
from .reference import steps_of

#: The bytes that part words. A form feed does not: BERT deletes it, which joins the words round it.
SPACES = b" \t\n\r"
#: No word of a longer text is safe from rounding in Unigram's sums.
LONGEST_TEXT = 1 << 20

# Normalizers that treat each character on its own, but for sorting accents.
_BY_CHARACTER = {"BertNormalizer", "Lowercase", "NFD", "NFKD", "Nmt", "StripAccents"}
# Normalizers that treat a character together with its accents.
_BY_CLUSTER = {"NFC", "NFKC", "Precompiled"}
_SPLIT_AT_SPACES = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
#: What `Metaspace` makes of a space.
MARKER = "\u2581"
_METASPACE = {"type": "Metaspace", "replacement": MARKER, "prepend_scheme": "always", "split": True}
_SQUEEZES = [{"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": to} for to in (" ", MARKER)]
_ALPHANUMERIC = (string.ascii_letters + string.digits).encode()
_VISIBLE = [chr(code) for code in range(0x21, 0x7F)]
# The only letters of the first plane that Unicode joins to a space beside them.
_JOINING_LETTERS = "\u0d4e\u0e33\u0eb3"


class NoSeamsError(Exception):
    """A word's ids may depend on the words round it."""


class Seams:
    """The seams of one tokenizer: all white space, and some places beside punctuation inside words.

    `config` is the tokenizer's JSON value. No text spells the added tokens in `unspelled`.
    """

    def __init__(self, tokenizer: Tokenizer, config: dict[str, Any], unspelled: Collection[str]) -> None:
        self._normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
        steps, splits = steps_of(config["normalizer"]), steps_of(config["pre_tokenizer"])
        #: Whether spaces are dropped. If not, a run of them becomes one, which starts the next word.
        drops = bool(splits) and splits[0]["type"] in _SPLIT_AT_SPACES and splits[1:] in ([], [_METASPACE])
        if not drops:
            if splits != [_METASPACE] or not steps or steps.pop() not in _SQUEEZES:
                raise NoSeamsError
            # Stripping the ends just before that changes only what a text's last space gives.
            steps = steps[:-1] if steps and steps[-1]["type"] == "Strip" else steps
        kinds = {step["type"] for step in steps}
        spaces = [*SPACES.decode(), "\r\n"]
        parted = {self._normalize(f"x{space}x")[1:-1] for space in spaces}
        if kinds - _BY_CHARACTER - _BY_CLUSTER or parted - ({*spaces, "  "} if drops else {" ", MARKER}):
            raise NoSeamsError
        #: Whether some words fail `stands_alone`.
        self.has_exceptions = not drops or "Precompiled" in kinds
        self._drops = drops
        self._is_solid = functools.lru_cache(1 << 16)(self._test_solid)

        added = [token for token in config["added_tokens"] if token["content"] not in unspelled]
        #: Added tokens that are matched before anything else. A text that spells one must not be cut.
        self.added = [token["content"] for token in added if not token["normalized"]]
        normalized = [self._normalize(token["content"]) for token in added if token["normalized"]]
        if normalized and not (drops and all(token.split() == [token] for token in normalized)):
            raise NoSeamsError

        forms = self._normalize(_ALPHANUMERIC.decode()).encode()
        only_case = forms.lower() == _ALPHANUMERIC.lower() and not normalized
        #: For `bytes.translate`: what the steps before the model do to a word of ASCII letters and digits,
        #: apart from marking its space. None if they may change more than its case.
        self.plain_forms = bytes.maketrans(_ALPHANUMERIC, forms) if only_case else None

        # Indexed by two bytes: whether there is a seam between them.
        pairs = np.zeros((256, 256), bool)
        self._needs_ascii = True
        #: Whether a word has other ids after a space than after a seam with no space.
        self.marks_spaces = _METASPACE in splits
        if normalized:
            pass  # Such a token can span any seam inside a word, and its spellings cannot be listed.
        elif splits == [{"type": "BertPreTokenizer"}]:
            self._needs_ascii = bool(kinds & _BY_CLUSTER)
            pairs = self._round_punctuation(any(step.get("handle_chinese_chars") for step in steps))
        elif config["model"]["type"] == "Unigram" and splits[:-1] in ([], [{"type": "WhitespaceSplit"}]):
            pairs = self._unspanned(config["model"]) if self.marks_spaces else pairs
        self._pairs = np.ascontiguousarray(pairs.T).ravel()
        #: For each byte, a character that has a seam before that byte.
        self.leads = [chr(code) for code in pairs.argmax(axis=0)]

    def words(self, text: bytes) -> tuple[Ints, Ints, Array]:
        """Where each word starts and stops, and whether it lacks a space that would change its ids.

        The text starts and ends with a space.
        """
        codes = np.frombuffer(text, np.uint8)
        filled = functools.reduce(np.logical_and, (codes != space for space in SPACES))
        inside = self._pairs.take(np.ndarray(len(text) - 1, "<u2", text, strides=(1,)))
        if self._needs_ascii:
            # An accent beside one of the two characters could make it another.
            inside[1:-1] &= (codes[:-3] | codes[3:]) < 0x80
        starts = np.flatnonzero(inside | (filled[1:] > filled[:-1]))
        stops = np.flatnonzero(inside | (filled[1:] < filled[:-1]))
        joined = inside.take(starts) if self.marks_spaces else np.zeros(len(starts), bool)
        return starts + 1, stops + 1, joined

    def stands_alone(self, word: str) -> bool:
        """False for a word that reacts with a space beside it, as one that starts with an accent can."""
        if self._is_solid(word[0]) and self._is_solid(word[-1]):
            return True
        return self._ignores_spaces(word)

    def _test_solid(self, character: str) -> bool:
        category = unicodedata.category(character)
        letter = category == "Lo" and character <= "\uffff" and character not in _JOINING_LETTERS
        plain = character.isascii() or category in ("Lu", "Ll", "Nd") or category[0] == "P"
        return (letter or plain) and self._ignores_spaces(character)

    def _ignores_spaces(self, word: str) -> bool:
        alone = self._normalize(word)
        same = self._normalize(f"0 {word} 0") == self._normalize("0 0").replace(" ", f" {alone} ")
        return same and (self._drops or not alone.startswith(MARKER))

    def _round_punctuation(self, chinese: bool) -> Array:
        """BERT makes a word of each punctuation mark, and of each Chinese character."""
        marks = [ord(mark) for mark in string.punctuation if self._normalize(mark) == mark]
        others = [*map(ord, string.ascii_letters + string.digits)]
        others += [] if self._needs_ascii else range(0x80, 0x100)
        pairs = np.zeros((256, 256), bool)
        pairs[np.ix_(marks, others)] = pairs[np.ix_(others, marks)] = True
        if chinese and not self._needs_ascii:
            pairs[others, 0xE5:0xEA] = True  # These bytes start U+5000 to U+9FFF.
        return pairs

    def _unspanned(self, model: dict[str, Any]) -> Array:
        """Between two characters that no token holds side by side, every way to spell a word has a cut.

        Unigram picks the way with the best sum of scores. If no sum is ever rounded, the choice after such a
        cut is the same whatever came before it. Scores that SentencePiece made have few enough bits for that.
        """
        pairs = np.zeros((256, 256), bool)
        tokens = [token for token, _ in model["vocab"]]
        scores = np.array([score for _, score in model["vocab"]], np.float64)
        if np.abs(scores).max() > 50 or (scores * 2**24 % 1).any():
            return pairs
        codes = np.frombuffer(" ".join(tokens + self.added).encode(), np.uint8)
        spanned = np.zeros((256, 256), bool)
        spanned[codes[:-1], codes[1:]] = True
        # Unknown characters side by side become one token, so one of the two has to be known.
        unknown = "" if model["unk_id"] is None else tokens[model["unk_id"]]
        known = {token for token in tokens if len(token) == 1} - {unknown[:1], unknown[-1:]}
        forms = {each: form for each in _VISIBLE if (form := self._normalize(each)) in _VISIBLE}
        for left, first in forms.items():
            for right, second in forms.items():
                # Seams inside a run of letters, digits or marks would only make more words to look up.
                unlike = (left.isalpha(), left.isdigit()) != (right.isalpha(), right.isdigit())
                if unlike and (first in known or second in known):
                    pairs[ord(left), ord(right)] = not spanned[ord(first), ord(second)]
        return pairs
