"""An engine for WordPiece and Unigram: the reference encodes each word once, and its ids are kept."""

from array import array
from collections import defaultdict
from itertools import count, islice

import numpy as np

from ...shards.arrays import Array, Ints, owner_of, starts_of
from .reference import Reference
from .seams import LONGEST_TEXT, MARKER, SPACES, Seams
from .searching import spells
from .tokens import Tokens, flatten, interleave, pick, sizes_of

WORD_CACHE = "word cache"

# The cache starts afresh when it holds this many words or ids. That is about 200 MB.
_MOST_WORDS = 1 << 20
_MOST_IDS = 1 << 23
# New words go to the reference in texts of this many.
_WORDS_A_TEXT = 256


class WordCache:
    """An `Engine`. It keeps a number for each word, and the ids of all words end to end in that order."""

    def __init__(self, reference: Reference, seams: Seams) -> None:
        self._reference, self._seams = reference, seams
        self._lead_lengths = reference.one_by_one(seams.leads if seams.marks_spaces else []).lengths
        word, spaced = (reference.one_by_one([text]).ids for text in ("0", "0 "))
        #: What white space at the end of a text gives, which for most tokenizers is nothing.
        self._last_space = spaced[len(word) :]
        self._divider = _rare_word(reference, seams.added)
        self._clear()

    def _clear(self) -> None:
        # Word 0 is the white space at the end of a text.
        self._numbers = WordNumbers(first=1)
        self._ids = array("I", self._last_space.tolist())
        self._starts = array("q", [0, len(self._ids)])
        #: For each word, whether a text that holds it has to be encoded whole.
        self._unsafe = bytearray(1)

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
        encoded = list(map(str.encode, texts))
        text = b" ".join([b"", *encoded, b" " * SPARE_BYTES])
        starts, stops, joined = self._seams.words(text)
        numbers, new = self._numbers.number(text, starts, stops, joined)
        if new:
            self._learn(new)
        edges = starts.searchsorted(starts_of(sizes_of(encoded) + 1))
        if len(self._last_space):
            spaced = np.array([each[-1:] in SPACES and bool(each) for each in encoded], bool)
            numbers, edges = np.insert(numbers, edges[1:][spaced], 0), edges + starts_of(spaced)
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

    def _learn(self, words: list[bytes]) -> None:
        plain = np.fromiter((word.removesuffix(FLAG).isalnum() for word in words), bool, len(words))
        plain &= self._seams.plain_forms is not None
        unsafe = np.zeros(len(words), bool)
        others, unsafe[~plain] = self._by_reference(pick(words, ~plain))
        ids, lengths = interleave(plain, self._by_model(pick(words, plain)), others)
        self._starts.frombytes((lengths.cumsum() + len(self._ids)).tobytes())
        self._ids.frombytes(ids.tobytes())
        self._unsafe += unsafe.tobytes()

    def _by_model(self, words: list[bytes]) -> Tokens:
        """Words of ASCII letters and digits skip the steps before the model, which take most of the time."""
        marker, forms = MARKER * self._seams.marks_spaces, self._seams.plain_forms
        words = [word.translate(forms) for word in words]
        texts = (word[:-1].decode() if word.endswith(FLAG) else marker + word.decode() for word in words)
        tokenize = self._reference.tokenizer.model.tokenize
        return flatten([[token.id for token in tokenize(text)] for text in texts])

    def _by_reference(self, words: list[bytes]) -> tuple[Tokens, Array]:
        """The words' ids, and (n,) which words are unsafe."""
        texts = [word.removesuffix(FLAG).decode() for word in words]
        unsafe, skipped = np.zeros(len(words), bool), np.zeros(len(words), np.int64)
        for at, word in enumerate(words if self._seams.has_exceptions or self._seams.marks_spaces else ()):
            if self._seams.has_exceptions and not self._seams.stands_alone(texts[at]):
                texts[at], unsafe[at] = "0", True  # Its ids are never used, and it would disturb others.
            elif word.endswith(FLAG):
                # A word that follows no space is encoded behind one character, whose ids are then dropped.
                texts[at], skipped[at] = self._seams.leads[word[0]] + texts[at], self._lead_lengths[word[0]]
        ids, firsts, stops = self._encode(texts)
        lengths = stops - firsts - skipped
        return Tokens(_gather(ids, firsts + skipped, lengths)[0], lengths), unsafe

    def _encode(self, words: list[str]) -> tuple[Array, Ints, Ints]:
        """Ids, and where those of each word start and stop among them."""
        if self._divider and words:
            # Each text costs the reference as much as a word does, so many words share one.
            divider, divider_id = self._divider
            groups = (words[at : at + _WORDS_A_TEXT] for at in range(0, len(words), _WORDS_A_TEXT))
            ids = self._reference([f" {divider} ".join(group) + f" {divider}" for group in groups]).ids
            stops = np.flatnonzero(ids == divider_id)
            # There are more if a word has the divider's id among its own.
            if len(stops) == len(words):
                return ids, np.concatenate([[0], stops[:-1] + 1]), stops
        ids, lengths = self._reference(words)
        starts = starts_of(lengths)
        return ids, starts[:-1], starts[1:]


def _rare_word(reference: Reference, added: list[str]) -> tuple[str, int] | None:
    """A short word that is one token, and its id. Vocabularies list their rarest tokens last."""
    tokenizer = reference.tokenizer
    if any(" " in token for token in added):
        return None  # A word and the space beside it could spell that token.
    for id_ in reversed(range(tokenizer.get_vocab_size(with_added_tokens=False))):
        word = (tokenizer.id_to_token(id_) or "").removeprefix(MARKER)
        is_plain = word.isascii() and word.isalpha() and len(word) <= 4 and word not in added
        if is_plain and tokenizer.encode(word, add_special_tokens=False).ids == [id_]:
            return word, id_
    return None


def _gather(ids: Array, firsts: Ints, lengths: Ints) -> tuple[Array, Ints]:
    """Ranges of `ids` end to end, and where each of them starts there."""
    offsets = starts_of(lengths)
    places = np.repeat(firsts - offsets[:-1], lengths)
    places += np.arange(len(places))
    return ids.take(places), offsets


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
    """Gives each distinct word a number, with no Python object for most of its occurrences.

    It is a dict of all words, behind a table of short ones that numpy can search.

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
