"""Giving an engine a bounded amount of text at a time, also when one text is huge."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

import numpy as np
from tokenizers import Tokenizer, models

from ...shards.arrays import Ints, starts_of
from .tokens import Engine, Tokens, join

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
