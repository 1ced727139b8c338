"""The bytes of text that a batch's labels stand for, told from how the vocabulary spells its tokens."""

import functools
import multiprocessing.context
from typing import Any

import numpy as np

from ...shards.arrays import Ints
from ...shards.format.manifest import digest
from ...shards.format.tokenizer import TokenizerInfo
from ...shards.storage.opening import open_store
from ...shards.storage.store import Store
from .words import is_byte_level, sentencepiece_bytes

#: The stores that streams of this process have opened, by URL. They have the options that a bucket needs.
_STORES: dict[str, Store] = {}


class TextBytes:
    """Counts the bytes of a grid of labels from `first_column` on. The first count reads the tokenizer."""

    def __init__(self, corpus: Store | str, tokenizer: TokenizerInfo, first_column: int) -> None:
        if not isinstance(corpus, str):
            _STORES[corpus.url] = corpus
        self._url = corpus if isinstance(corpus, str) else corpus.url
        self._tokenizer, self._first_column = tokenizer, first_column

    def __reduce__(self) -> tuple[Any, ...]:
        # A store may hold credentials. A new process needs them, and a pickled batch must not have them.
        spawning = multiprocessing.context.get_spawning_popen()
        corpus = _STORES.get(self._url, self._url) if spawning else self._url
        return TextBytes, (corpus, self._tokenizer, self._first_column)

    def __call__(self, labels: Ints) -> int:
        terms = labels[:, self._first_column :]
        return int(_bytes_by_id(self._url, self._tokenizer)[terms[terms >= 0]].sum())


@functools.lru_cache(maxsize=8)
def _bytes_by_id(url: str, info: TokenizerInfo) -> Ints:
    from tokenizers import Tokenizer

    data = (_STORES.get(url) or open_store(url)).read_intact(
        info.file, lambda data: digest(data) == info.digest, "its checksum is not the one in its name"
    )
    tokenizer = Tokenizer.from_str(data.decode())
    vocabulary, model = tokenizer.get_vocab(with_added_tokens=False), tokenizer.model
    texts = list(vocabulary)
    # These vocabularies drop white space, so each word counts one space.
    if type(model).__name__ == "WordLevel":
        texts = [f" {text}" for text in texts]
    elif inside := getattr(model, "continuing_subword_prefix", None):
        texts = [text.removeprefix(inside) if text.startswith(inside) else f" {text}" for text in texts]
    elif end := getattr(model, "end_of_word_suffix", None):
        texts = [f"{text.removesuffix(end)} " if text.endswith(end) else text for text in texts]
    # Byte-level BPE spells each byte as one character.
    spellings = texts if is_byte_level(tokenizer) else [sentencepiece_bytes(text) for text in texts]
    sizes = np.zeros(info.size, np.int64)
    sizes[list(vocabulary.values())] = [len(spelling) for spelling in spellings]
    for id_, token in tokenizer.get_added_tokens_decoder().items():
        sizes[id_] = len(sentencepiece_bytes(token.content))
    sizes[list(info.special_ids)] = 0
    return sizes
