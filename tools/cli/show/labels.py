"""The classes that a batch or a stored document gives to its texts and words, as JSON values."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ....shards.arrays import Array
from ....shards.format.columns import TAG
from ....shards.format.labels import tag_key
from ....shards.format.manifest import Labels

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def piece_labels(
    labels: Labels, values: Array, ids: Array, cells: tuple[int, slice], tokenizer: "Tokenizer"
) -> dict[str, Any]:
    """`values` and `ids` are a batch's labels and inputs, and `cells` are one piece's."""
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
    """The same, from what `Corpus.columns` gives."""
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
