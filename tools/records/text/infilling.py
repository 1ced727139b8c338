"""Fill in the middle: moving a random part of each stretch of a text to that stretch's end.

Every stretch but a document's last has exactly `span` stored tokens. Layouts cut a long document at multiples
of the row's length, so rows of a multiple of `span` never part a middle from its prefix and suffix.
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from ....shards.arrays import Array, Ints, starts_of
from ...tokenizing import ResolvedTokenizer
from ...tokenizing.guard import load_engine
from ...tokenizing.tokens import Tokens, sizes_of
from ..encoder import INNER_TERMINATORS
from .sentinels import vocabulary_of

FILLED = "filled in the middle"
ORDERS = ("stretches, prefix first", "stretches, suffix first")
#: How often a stretch's cuts are drawn before it is left as it is. Only a cut at its very edge can fail.
_TRIES = 8
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
#: The bytes that each id stands for, by the tokenizer's digest. Each process makes its own.
_SIZES: dict[str, Ints] = {}


class _Stretch(NamedTuple):
    """Offsets in a text's tokens, before any has moved: a prefix, a middle and a suffix lie between them."""

    start: int
    middle: int
    suffix: int
    stop: int
    suffix_first: bool


#: Yields ranges of a text's characters and is sent their ids. It returns all ids, and the stretches to fill.
_Cutter = Generator[list[tuple[int, int]], list[Array], tuple[list[Array], list[_Stretch]]]


@dataclass(frozen=True, kw_only=True)
class Infiller:
    """A text's result depends on that text and these fields alone."""

    share: float
    suffix_first: float
    span: int
    seed: int
    #: The tokenizer for the start of a text, and the one for what follows a cut.
    tokenizers: tuple[ResolvedTokenizer, ResolvedTokenizer]
    fast: bool
    #: The ids that open the prefix, the suffix and the middle.
    sentinels: tuple[int, ...]
    #: The ids that start a document, end a middle, and end a document.
    head: tuple[int, ...]
    closing: tuple[int, ...]
    tail: tuple[int, ...]

    def fill(self, texts: list[str], plain: Tokens, noted: Counter[str]) -> dict[int, Array]:
        """The whole documents of the texts that change, by index. `plain` has their ids without wrapping."""
        edges = itertools.pairwise(starts_of(plain.lengths).tolist())
        cutters = [self._cut(text, plain.ids[at:stop]) for text, (at, stop) in zip(texts, edges, strict=True)]
        # A text's next cuts depend on the ids up to its last. All texts advance together, so that the engine
        # gets many parts in a call.
        replies: dict[int, list[Array] | None] = dict.fromkeys(range(len(texts)))
        documents = {}
        while replies:
            wanted = {}
            for index, reply in replies.items():
                try:
                    wanted[index] = cutters[index].send(reply)  # type: ignore[arg-type]
                except StopIteration as end:
                    runs, stretches = end.value
                    if stretches:
                        documents[index] = self._arrange(runs, stretches, noted)
            parts = [(at > 0, texts[index][at:stop]) for index, cuts in wanted.items() for at, stop in cuts]
            found = iter(self._encode(parts))
            replies = {index: [next(found) for _ in cuts] for index, cuts in wanted.items()}
        return dict(sorted(documents.items()))

    def is_ended_by_tail(self, stored: Iterable[Array]) -> bool:
        """Whether the first middle in a corpus's ids ends with `tail`, where `closing` differs.

        Version 0.2.0 ended every middle so, and a manifest does not say which token it was.
        """
        if self.closing == self.tail or not self.tail:
            return False
        for ids in stored:
            if len(middles := np.flatnonzero(ids == self.sentinels[2])):
                rest = ids[middles[0] :]
                ends = rest[(rest == self.closing[0]) | (rest == self.tail[0])]
                return bool(ends[:1].tolist() == [self.tail[0]])
        return False

    def _encode(self, parts: list[tuple[bool, str]]) -> list[Array]:
        """The ids of each part. A part comes with whether it follows a cut, which picks its tokenizer."""
        found: dict[int, Array] = {}
        for later, tokenizer in enumerate(self.tokenizers):
            if chosen := {at: text for at, (follows, text) in enumerate(parts) if follows == later}:
                texts = list(chosen.values())
                ids, lengths = load_engine(tokenizer, parse=False, fast=self.fast).encode(
                    texts, sizes_of(texts)
                )
                edges = itertools.pairwise(starts_of(lengths).tolist())
                found |= {at: ids[first:stop] for at, (first, stop) in zip(chosen, edges, strict=True)}
        return [found[at] for at in range(len(parts))]

    def _cut(self, text: str, plain: Array) -> _Cutter:
        """Choose stretches, and two characters in each. The parts between cuts are tokenized on their own.

        That changes the number of tokens, so `plain` only tells about where a stretch will lie in the text.
        Its exact ends are counted in the new tokens, and its suffix is as many of them as still fit.
        """
        key = xxhash.xxh3_64_intdigest(text.encode(), self.seed)

        def draw(*numbers: int) -> int:
            return xxhash.xxh3_64_intdigest(b"%d " * len(numbers) % numbers, key)

        added = len(self.sentinels) + len(self.closing)
        is_long = len(self.head) + len(plain) + added > self.span
        characters = self._characters(text, plain) if is_long else None
        runs: list[Array] = []
        stretches: list[_Stretch] = []
        # `runs` has `count` tokens, for the characters before `done`. Of `plain`, about `passed` lie there.
        done = count = passed = start = 0
        for number in itertools.count():
            room, first = self.span - (0 if number else len(self.head)), passed + start - count
            if first >= len(plain):
                break
            for attempt in range(_TRIES if draw(number) < self.share * 2**64 else 0):
                low, high = done, len(text)
                if characters is not None:
                    ends = characters[[first, min(first + room - added, len(plain))]]
                    low, high = np.maximum(ends, done).tolist()
                one, other = sorted(low + draw(number, attempt, cut) % (high - low + 1) for cut in range(2))
                before, middle = yield [(done, one), (one, other)]
                offsets = start, count + len(before), count + len(before) + len(middle), start + room - added
                if list(offsets) == sorted(offsets) and (offsets[2] > start or other < len(text)):
                    runs += before, middle
                    stretches.append(_Stretch(*offsets, draw(number, -1) < self.suffix_first * 2**64))
                    done, count, room = other, offsets[2], room - added
                    passed = len(plain) if characters is None else int(characters.searchsorted(done))
                    break
            start += room
        if stretches:
            runs += yield [(done, len(text))]
        return runs, stretches

    def _characters(self, text: str, plain: Array) -> Ints:
        """About which character each token starts at, and then the text's length.

        The fast engines give no offsets, so the text's bytes are shared out by each token's spelling.
        """
        encoded = np.frombuffer(text.encode(), np.uint8)
        offsets = starts_of(_token_sizes(self.tokenizers[0])[plain])
        offsets = offsets * len(encoded) // offsets[-1]
        # All bytes of a character but the first are 10xxxxxx.
        found: Ints = offsets if text.isascii() else np.flatnonzero(encoded >> 6 != 2).searchsorted(offsets)
        return found

    @functools.cached_property
    def _marks(self) -> list[Array]:
        marks = self.head, self.closing, self.tail, *((each,) for each in self.sentinels)
        return [np.array(each, np.uint32) for each in marks]

    def _arrange(self, runs: list[Array], stretches: list[_Stretch], noted: Counter[str]) -> Array:
        ids, done = np.concatenate(runs), 0
        head, closing, tail, opens_prefix, opens_suffix, opens_middle = self._marks
        parts = [head]
        for start, middle, suffix, stop, suffix_first in stretches:
            prefix, rest = ids[start:middle], [opens_suffix, ids[suffix:stop], opens_middle]
            moved = [*rest, prefix] if suffix_first else [prefix, *rest]
            parts += ids[done:start], opens_prefix, *moved, ids[middle:suffix], closing
            noted[ORDERS[suffix_first]] += 1
            done = stop
        is_ended = done >= len(ids) and self.closing == self.tail
        parts += [] if is_ended else [ids[done:], tail]
        noted[FILLED] += 1
        # The EOS after a middle is meant, so it is taken off the count of those inside documents.
        noted[INNER_TERMINATORS] -= self.closing.count(self.tokenizers[0].info.eos_id) * (
            len(stretches) - is_ended
        )
        return np.concatenate(parts)


def _token_sizes(tokenizer: ResolvedTokenizer) -> Ints:
    if (sizes := _SIZES.get(tokenizer.info.digest)) is None:
        config = msgspec.json.decode(tokenizer.json)
        tokens = vocabulary_of(config) | {each["content"]: each["id"] for each in config["added_tokens"]}
        # Byte-level BPE spells each byte as one character, and SentencePiece a space as one sign.
        plain = b'"ByteLevel"' in msgspec.json.encode([config["normalizer"], config["pre_tokenizer"]])
        spellings = (
            each if plain else _BYTE_TOKEN.sub("_", each).replace("▁", " ").encode() for each in tokens
        )
        sizes = np.ones(tokenizer.info.size, np.int64)
        sizes[list(tokens.values())] = [len(each) or 1 for each in spellings]
        _SIZES[tokenizer.info.digest] = sizes
    return sizes
