"""A run of tokens as text, divided where its labels start and stop."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ....shards.arrays import Array

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def make_spans(
    tokenizer: "Tokenizer", ids: Array, labelled: Array, stored: Array | None = None
) -> list[dict[str, Any]]:
    """Divide tokens into spans that are all labels or all not. Their texts join up to the text of `ids`.

    `stored` has the ids before an objective replaced any. A span that differs from it gets an `original`.
    """
    stored = ids if stored is None else stored
    replaced = ids != stored
    changes = np.flatnonzero((labelled[1:] != labelled[:-1]) | (replaced[1:] != replaced[:-1])) + 1
    bounds = [0, *changes.tolist(), len(ids)]
    texts = decode_spans(tokenizer, ids.tolist(), bounds)
    originals = decode_spans(tokenizer, stored.tolist(), bounds) if replaced.any() else texts
    return [
        {
            "length": stop - start,
            "labelled": bool(labelled[start]),
            "text": text,
            "original": original if replaced[start] else None,
        }
        for (start, stop), text, original in zip(itertools.pairwise(bounds), texts, originals, strict=True)
    ]


def decode_spans(tokenizer: "Tokenizer", ids: list[int], bounds: Sequence[int]) -> list[str]:
    """The text of `ids`, cut at `bounds`. A character whose bytes lie across a bound goes after it.

    Decoding each span alone would break such characters, and lose the spaces that many decoders put only
    between tokens. So a span is decoded after the one before it, and the whole text says what is right.
    """

    def decode(start: int, stop: int) -> str:
        text: str = tokenizer.decode(ids[start:stop], skip_special_tokens=False)
        return text

    whole, cuts = decode(0, len(ids)), [0]
    # The last two bounds that lay between characters, and where the later one is in the text.
    earlier = later = at = 0
    for bound in bounds[1:-1]:
        added = decode(earlier, bound)[len(decode(earlier, later)) :]
        agreed = _common_length(added, whole[at : at + len(added)])
        cuts.append(max(cuts[-1], at + agreed))
        if agreed == len(added):
            earlier, later, at = later, bound, at + agreed
    return [whole[start:stop] for start, stop in itertools.pairwise([*cuts, len(whole)])]


def _common_length(one: str, other: str) -> int:
    return next((at for at, character in enumerate(other) if character != one[at]), len(other))
