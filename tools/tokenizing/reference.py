"""The reference engine, which is Hugging Face's `tokenizers`, run in bounded memory."""

import multiprocessing
import os
import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import Any

import msgspec
import numpy as np
from tokenizers import AddedToken, Tokenizer, models

from ...shards.arrays import Ints, starts_of
from .tokens import Engine, Located, Tokens, flatten, join, sizes_of

REFERENCE = "tokenizers"

# `tokenizers` needs over 100 bytes for each character that it is given at once.
_CHARACTERS_AT_ONCE = 1 << 19


def _load(json: str | dict[str, Any]) -> Tokenizer:
    """`Tokenizer.from_str` reads some scores one bit off, which makes Unigram settle ties the other way."""
    if isinstance(json, str) and '"type":"Unigram"' not in json:
        return Tokenizer.from_str(json)
    config = msgspec.json.decode(json) if isinstance(json, str) else dict(json)
    model, added = config["model"], config["added_tokens"]
    config.update(model={"type": "BPE", "vocab": {}, "merges": []}, added_tokens=[])
    tokenizer = Tokenizer.from_str(msgspec.json.encode(config).decode())
    vocabulary = list(map(tuple, model["vocab"]))
    tokenizer.model = models.Unigram(vocabulary, model["unk_id"], model["byte_fallback"])
    tokenizer.add_tokens([AddedToken(**{key: each[key] for key in each if key != "id"}) for each in added])
    return tokenizer


class Reference:
    """An `Engine`. A text longer than `stretch` characters is encoded in stretches of about that size.

    `json` is a tokenizer.json. For Unigram it may be the parsed value, which saves parsing it again.
    """

    def __init__(self, json: str | dict[str, Any], stretch: int = _CHARACTERS_AT_ONCE) -> None:
        if multiprocessing.parent_process() is not None:
            # The pool has a process for each core already.
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        self.tokenizer = _load(json)
        self._stretch = stretch

    def __call__(self, texts: list[str]) -> Tokens:
        return in_stretches(self._encode, self.tokenizer, texts, sizes_of(texts), self._stretch)

    def one_by_one(self, texts: list[str]) -> Tokens:
        """The same ids for a few short texts, without starting threads."""
        return flatten([self.tokenizer.encode(text, add_special_tokens=False).ids for text in texts])

    def with_offsets(self, text: str) -> Located:
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64, 2 * len(encoding))
        return np.array(encoding.ids, np.uint32), offsets.reshape(-1, 2)

    def _encode(self, texts: list[str]) -> Tokens:
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return flatten([each.ids for each in encodings])


_CONTEXT = 256
# Where a long text may be cut: after a word and before a space, or failing that, before any other sign.
_WORD_ENDS = (re.compile(r"(?<=[^\W_]) "), re.compile(r"(?<=[^\W\d_])[\W\d]|(?<=\d)[^\w.,]"))
_TRIES = 8


def in_stretches(engine: Engine, tokenizer: Tokenizer, texts: list[str], sizes: Ints, stretch: int) -> Tokens:
    """`engine(texts)`, by calls of about `stretch` characters. `sizes` are the texts' lengths."""
    long = np.flatnonzero(sizes > stretch)
    # Each text also has a fixed cost, which matters when they are very short.
    full = np.flatnonzero(np.diff(starts_of(sizes + 8) // stretch))
    edges = np.unique(np.concatenate([[0, len(texts)], full, long, long + 1])).tolist()
    runs = [
        _encode_long(engine, tokenizer, texts[at], stretch) if sizes[at] > stretch else engine(texts[at:stop])
        for at, stop in pairwise(edges)
    ]
    return join(runs)


def _encode_long(engine: Engine, tokenizer: Tokenizer, text: str, stretch: int) -> Tokens:
    # A stretch starts with some of the text before it, whose ids are dropped. So what the tokenizer does at
    # the start of a text, such as adding a space, does not reach the ids that are kept.
    edges = pairwise([(0, 0), *cuts(tokenizer, text, stretch), (len(text), 0)])
    runs = [engine([text[max(at - _CONTEXT, 0) : stop]]).ids[drop:] for (at, drop), (stop, _) in edges]
    ids = np.concatenate(runs)
    return Tokens(ids, np.array([len(ids)]))


def cuts(tokenizer: Tokenizer, text: str, stretch: int) -> Iterator[tuple[int, int]]:
    """Ends of words that no token spans, each with the number of tokens in the context before it."""
    # Unigram settles ties by scores summed from the start of its own word, so that must stay whole.
    whole_words = isinstance(tokenizer.model, models.Unigram)
    for start in range(stretch, len(text) - _CONTEXT, stretch):
        searches = (islice(pattern.finditer(text, start, start + stretch), _TRIES) for pattern in _WORD_ENDS)
        for at in (found.start() for search in searches for found in search):
            before = text[max(at - _CONTEXT, 0) : at]
            left = tokenizer.encode(before, add_special_tokens=False).ids
            both = tokenizer.encode(before + text[at : at + _CONTEXT], add_special_tokens=False)
            count = len(left)
            unspanned = 0 < count < len(both) and both.ids[:count] == left
            if unspanned and not (whole_words and both.word_ids[count] == both.word_ids[count - 1]):
                yield at, count
                break


def steps_of(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of a normalizer or a pre-tokenizer, in order."""
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    parts = part["normalizers" if "normalizers" in part else "pretokenizers"]
    return [step for inner in parts for step in steps_of(inner)]
