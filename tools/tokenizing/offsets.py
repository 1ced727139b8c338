"""Where each token lies in its text, told from its number of bytes. The fast engines give only ids."""

from typing import Any

import numpy as np

from ...shards.arrays import Array, Ints, starts_of
from .steps import steps_of

#: (t,) ids, and (t, 2) the characters that each stands for, its leading space included.
Located = tuple[Array, Array]

_CHANGES_TOKENS = ("unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")


def token_sizes(config: dict[str, Any]) -> Ints | None:
    """The bytes of text in each id of a tokenizer.json, if it is a byte-level BPE that adds none.

    Such a tokenizer may still drop bytes, and its NFC may change a text. The caller checks each for both.
    """
    model, splits = config["model"], steps_of(config["pre_tokenizer"])
    kinds = [step["type"] for step in splits if step["type"] not in ("Split", "Digits", "Punctuation")]
    if kinds != ["ByteLevel"] or any(step.get("add_prefix_space") for step in splits):
        return None
    if model["type"] != "BPE" or any(map(model.get, _CHANGES_TOKENS)):
        return None
    if steps_of(config["normalizer"]) not in ([], [{"type": "NFC"}]):
        return None
    # Byte-level BPE spells each byte as one character.
    sizes = {id_: len(token) for token, id_ in model["vocab"].items()}
    for token in config["added_tokens"]:
        size = len(token["content"].encode())
        if sizes.setdefault(token["id"], size) != size:
            return None
    table = np.zeros(max(sizes) + 1, np.int64)
    table[list(sizes)] = list(sizes.values())
    return table


def offsets_of(text: str, sizes: Ints) -> Array | None:
    """(t, 2) the characters that tokens of these sizes touch, or None if they do not add up to the text."""
    edges = starts_of(sizes)
    if text.isascii():
        return np.stack([edges[:-1], edges[1:]], axis=1) if edges[-1] == len(text) else None
    codes = np.frombuffer(text.encode(), np.uint8)
    if edges[-1] != len(codes):
        return None
    # For each byte, how many characters have begun.
    begun = np.cumsum(codes & 0xC0 != 0x80)
    return np.stack([begun[edges[:-1]] - 1, begun[edges[1:] - 1]], axis=1)
