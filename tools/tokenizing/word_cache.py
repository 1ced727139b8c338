"""An engine for WordPiece and Unigram: the reference encodes each word once, and its ids are kept."""

from array import array
from collections import defaultdict
from itertools import count, islice

import numpy as np

from ...shards.arrays import Array, Ints, owner_of, starts_of
from .reference import Reference
from .seams import LONGEST_TEXT, SPACES, Seams
from .spelling import spells
from .tokens import Tokens, interleave, pick, sizes_of

WORD_CACHE = "word cache"

# The cache starts afresh when it holds this many words or ids. That is about 100 MB.
_MOST_WORDS = 1 << 19
_MOST_IDS = 1 << 22
# A word of more bytes is not kept. In a script without spaces it is a sentence, and will not come again.
_LONGEST_WORD = 64

# Bytes that UTF-8 lacks. One is a word that ends each text, and one starts a word that follows no space.
_END, _JOINED = b"\xfe", b"\xff"
# Two more stand in for the vertical tab and the form feed, at which `bytes.split` must not cut.
_HIDE, _SHOW = bytes.maketrans(b"\v\f", b"\xfc\xfd"), bytes.maketrans(b"\xfc\xfd", b"\v\f")


class WordCache:
    """An `Engine`. It keeps a number for each word, and the ids of all words end to end in that order."""

    def __init__(self, reference: Reference, seams: Seams) -> None:
        self._reference, self._seams = reference, seams
        leads = reference.one_by_one(seams.leads if seams.marks_spaces else [])
        self._lead_lengths = leads.lengths
        word, spaced = (reference.one_by_one([text]).ids for text in ("0", "0 "))
        #: What white space at the end of a text gives, which for most tokenizers is nothing.
        self._last_space = spaced[len(word) :]
        self._clear()

    def _clear(self) -> None:
        # Word 0 ends a text. Word 1 ends one whose last character is white space.
        self._numbers = defaultdict(count(2).__next__, {_END: 0})
        self._ids = array("I", self._last_space.tolist())
        self._starts = array("q", [0, 0, len(self._ids)])
        #: For each word, whether a text that holds it has to be encoded whole.
        self._unsafe = bytearray(2)

    def __call__(self, texts: list[str]) -> Tokens:
        sizes = sizes_of(texts)
        whole = sizes > LONGEST_TEXT
        if self._seams.added:
            whole |= spells(texts, sizes, self._seams.added) > 0
        if len(self._last_space):
            whole |= np.fromiter(map(str.isspace, texts), bool, len(texts))
        if len(self._unsafe) > _MOST_WORDS or len(self._ids) > _MOST_IDS:
            self._clear()
        try:
            tokens, unsafe = self._by_words(pick(texts, ~whole) if whole.any() else texts)
        except BaseException:
            self._clear()  # Some words may have a number and no ids.
            raise
        whole[~whole] = unsafe
        return interleave(whole, self._reference(pick(texts, whole)), tokens) if whole.any() else tokens

    def _by_words(self, texts: list[str]) -> tuple[Tokens, Array]:
        """The ids of the texts that have no unsafe word, and (n,) which texts have one."""
        numbers = self._number(self._split(texts))
        ends = np.flatnonzero(numbers == 0)
        if len(self._last_space):
            numbers[ends] = [text.endswith(tuple(SPACES.decode())) for text in texts]
        edges = np.concatenate([[0], ends + 1])
        unsafe = np.zeros(len(texts), bool)
        if self._seams.has_exceptions:
            unsafe[owner_of(edges, np.flatnonzero(np.frombuffer(self._unsafe, bool).take(numbers)))] = True
        if unsafe.any():
            numbers = numbers[np.repeat(~unsafe, np.diff(edges))]
            edges = starts_of(np.diff(edges)[~unsafe])
        starts = np.frombuffer(self._starts, np.int64)
        firsts = starts.take(numbers)
        ids, offsets = _gather(np.frombuffer(self._ids, np.uint32), firsts, starts[1:].take(numbers) - firsts)
        return Tokens(ids, np.diff(offsets[edges])), unsafe

    def _split(self, texts: list[str]) -> list[bytes]:
        """The words of all texts, with `_END` after each text's."""
        joined = b" " + (b" " + _END + b" ").join([*map(str.encode, texts), b""]) + b" "
        if b"\v" in joined or b"\f" in joined:
            joined = joined.translate(_HIDE)
        gap = b" " + _JOINED * self._seams.marks_spaces
        seams = self._seams.inside(joined)
        seams += np.arange(0, len(seams) * len(gap), len(gap))
        spaced = np.empty(len(joined) + len(seams) * len(gap), np.uint8)
        is_text = np.ones(len(spaced), bool)
        for step, byte in enumerate(gap):
            spaced[step:][seams], is_text[step:][seams] = byte, False
        spaced[is_text] = np.frombuffer(joined, np.uint8)
        return spaced.tobytes().split()

    def _number(self, words: list[bytes]) -> Ints:
        """Each word's number. Words that are new get the next numbers, and are encoded."""
        known = len(self._numbers)
        numbers = np.fromiter(map(self._numbers.__getitem__, words), np.int64, len(words))
        new = list(islice(reversed(self._numbers), len(self._numbers) - known))[::-1]
        if new:
            self._learn(new)
        for word in pick(new, sizes_of(new) > _LONGEST_WORD):
            del self._numbers[word]
        return numbers

    def _learn(self, words: list[bytes]) -> None:
        texts = [word.removeprefix(_JOINED).translate(_SHOW).decode() for word in words]
        unsafe = [not self._seams.stands_alone(text) for text in texts] if self._seams.has_exceptions else []
        # A word that follows no space is encoded behind one character, whose ids are then dropped.
        skipped = np.zeros(len(words), np.int64)
        for at, word in enumerate(words):
            if word.startswith(_JOINED):
                texts[at], skipped[at] = self._seams.leads[word[1]] + texts[at], self._lead_lengths[word[1]]
        ids, lengths = self._reference(texts)
        ids, offsets = _gather(ids, starts_of(lengths)[:-1] + skipped, lengths - skipped)
        self._starts.frombytes((offsets[1:] + len(self._ids)).tobytes())
        self._ids.frombytes(ids.tobytes())
        self._unsafe += bytes(unsafe or len(words))


def _gather(ids: Array, firsts: Ints, lengths: Ints) -> tuple[Array, Ints]:
    """Ranges of `ids` end to end, and where each of them starts there."""
    offsets = starts_of(lengths)
    places = np.repeat(firsts - offsets[:-1], lengths)
    places += np.arange(len(places))
    return ids.take(places), offsets
