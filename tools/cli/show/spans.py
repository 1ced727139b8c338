"""Tokens as text, divided into spans where their labels start and stop, and their classes by name."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ....shards.arrays import Array
from ....shards.format.columns import TAG
from ....shards.format.labels import tag_key
from ....shards.format.manifest import Labels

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


def piece_labels(
    labels: Labels, values: Array, ids: Array, cells: tuple[int, slice], tokenizer: "Tokenizer"
) -> dict[str, Any]:
    """The class or tags of the piece at `cells`. `values` and `ids` are its batch's labels and inputs."""
    if labels.problem == "tags":
        return {"tags": _tags(labels, values[cells], ids[cells], tokenizer)}
    value = values[cells[0]]
    if labels.problem == "single":
        return {"label": labels.names[value] if value >= 0 else None}
    if np.isnan(value).any():
        return {"label": None}
    if labels.problem == "regression":
        return {"label": float(str(value))}
    return {"label": [labels.names[number] for number in np.flatnonzero(value)]}


def document_labels(
    labels: Labels, columns: dict[str, Any], ids: Array, tokenizer: "Tokenizer"
) -> dict[str, Any]:
    """The class or tags of a stored document, from what `Corpus.columns` gives."""
    if labels.problem == "tags":
        numbers = {tag_key(name): number for number, name in enumerate(labels.names)}
        classes = np.array([numbers.get(key, -1) for key in columns[TAG.name].tolist()])
        return {"tags": _tags(labels, classes, ids, tokenizer)}
    if not (text := columns["label"]) or labels.problem == "single":
        return {"label": text or None}
    return {"label": float(text) if labels.problem == "regression" else list(filter(None, text.split("\n")))}


def _tags(labels: Labels, classes: Array, ids: Array, tokenizer: "Tokenizer") -> list[tuple[str, str]]:
    """The text and the tag of each labelled token."""
    tagged = zip(ids[classes >= 0].tolist(), classes[classes >= 0].tolist(), strict=True)
    return [(tokenizer.decode([id_], False).strip(), labels.names[number]) for id_, number in tagged]
