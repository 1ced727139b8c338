"""What a vocabulary's spelling tells: which tokens make up a word, and how many bytes of text each has."""

import functools
import multiprocessing.context
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from ...shards import Corpus, UsageError
from ...shards.arrays import Array, Ints
from ...shards.format.manifest import digest
from ...shards.format.tokenizer import TokenizerInfo
from ...shards.storage.opening import open_store
from ...shards.storage.store import Store

if TYPE_CHECKING:
    from tokenizers import Tokenizer

#: Bits that say that a token always begins a word, or always ends one.
OPENS, CLOSES = 1, 2

# White space, or UTF-8 of a script that has no spaces: Chinese and Japanese, Thai and Lao, Burmese, Khmer.
# A whole line would otherwise be one word.
_OPENING = re.compile(rb"\s|[\xe3-\xe9]|\xe0[\xb8-\xbb]|\xe1[\x80-\x82\x9e\x9f]")
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_SPACE = "\u2581"
#: The stores that streams of this process have opened, by URL. They have the options that a bucket needs.
_STORES: dict[str, Store] = {}


def word_edges(corpus: Corpus) -> Array:
    """For each token id, its `OPENS` and `CLOSES` bits."""
    tokenizer = corpus.load_tokenizer()
    vocabulary, model = tokenizer.get_vocab(with_added_tokens=False), tokenizer.model
    if type(model).__name__ == "WordLevel":
        bits = [OPENS] * len(vocabulary)
    elif inside := getattr(model, "continuing_subword_prefix", None):
        bits = [0 if token.startswith(inside) else OPENS for token in vocabulary]
    elif end := getattr(model, "end_of_word_suffix", None):
        bits = [CLOSES if token.endswith(end) else 0 for token in vocabulary]
    elif _is_byte_level(tokenizer):
        alphabet = _byte_alphabet()
        bits = [_edges(token.translate(alphabet).encode("latin-1", "replace")) for token in vocabulary]
    elif any(token.startswith((_SPACE, " ")) for token in vocabulary):
        bits = [_edges(_sentencepiece_bytes(token)) for token in vocabulary]
    else:
        raise UsageError(
            f"The tokens of {corpus.tokenizer.name} do not show where words begin, as those of WordPiece, "
            "byte-level BPE and SentencePiece do. Leave out whole_words."
        )
    # An added token is a word of its own.
    edges = np.full(corpus.tokenizer.size, OPENS | CLOSES, np.uint8)
    edges[list(vocabulary.values())] = bits
    return edges


def _edges(text: bytes) -> int:
    # A lone space is the start of a word whose first letter has no token with a space.
    closes = text[-1:].isspace() and text != b" "
    return (OPENS if _OPENING.match(text) else 0) | (CLOSES if closes else 0)


def _is_byte_level(tokenizer: "Tokenizer") -> bool:
    steps: list[Any] = [tokenizer.normalizer, tokenizer.pre_tokenizer]
    return any(step is not None and b'"ByteLevel"' in step.__getstate__() for step in steps)


def _byte_alphabet() -> dict[int, int]:
    """Byte-level BPE spells a printable byte as itself, and the others as the code points from 256 on."""
    return dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 256))


def _sentencepiece_bytes(token: str) -> bytes:
    if fallback := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(fallback[1])
    return token.replace(_SPACE, " ").encode()


class TextBytes:
    """Counts the bytes of text that some labels stand for. The first count reads the tokenizer's file."""

    def __init__(self, corpus: Store | str, tokenizer: TokenizerInfo) -> None:
        if not isinstance(corpus, str):
            _STORES[corpus.url] = corpus
        self._url = corpus if isinstance(corpus, str) else corpus.url
        self._tokenizer = tokenizer

    def __reduce__(self) -> tuple[Any, ...]:
        # A store may hold credentials. A new process needs them, and a pickled batch must not have them.
        spawning = multiprocessing.context.get_spawning_popen()
        corpus = _STORES.get(self._url, self._url) if spawning else self._url
        return TextBytes, (corpus, self._tokenizer)

    def __call__(self, labels: Ints) -> int:
        return int(_bytes_by_id(self._url, self._tokenizer)[labels[labels >= 0]].sum())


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
    spellings = texts if _is_byte_level(tokenizer) else [_sentencepiece_bytes(text) for text in texts]
    sizes = np.zeros(info.size, np.int64)
    sizes[list(vocabulary.values())] = [len(spelling) for spelling in spellings]
    for id_, token in tokenizer.get_added_tokens_decoder().items():
        sizes[id_] = len(_sentencepiece_bytes(token.content))
    sizes[list(info.special_ids)] = 0
    return sizes
