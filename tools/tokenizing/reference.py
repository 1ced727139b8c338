"""The reference engine: Hugging Face's `tokenizers`, in bounded memory."""

import multiprocessing
import os
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from tokenizers import AddedToken, Tokenizer, models

from .offsets import Located
from .stretches import in_stretches
from .tokens import Tokens, flatten, sizes_of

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
