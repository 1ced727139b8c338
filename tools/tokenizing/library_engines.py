"""The engines of SentencePiece and tiktoken. Each is the reference for its own tokenizers."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection

import msgspec
import numpy as np

from ...shards import DataError, UsageError
from ...shards.arrays import Array, Ints, starts_of
from .libraries import Library, model_proto
from .offsets import Located, offsets_of
from .resolve import ResolvedTokenizer
from .spelling import any_of, spells
from .tokens import Tokens, flatten, from_arrays, interleave, pick, sizes_of


class LibraryEngine(ABC):
    """Serves in the place of both `Guarded` and its `Reference`.

    The library gets only plain text. With `parse`, special tokens are cut out of a text by their spellings,
    and without it by their `aliases`, which no text holds.
    """

    def __init__(self, name: str, specials: dict[str, int], parse: bool, own: Collection[str] = ()) -> None:
        """`own` are the special tokens that the library finds in a text by itself."""
        self.name, self.reference = name, self
        secret = secrets.token_hex(12)
        self.aliases = {} if parse else {token: f"<|{secret}{id_}|>" for token, id_ in specials.items()}
        self._ids = {
            self.aliases.get(token, token): id_ for token, id_ in specials.items() if token not in own
        }
        self._special = re.compile(f"({any_of(self._ids).pattern})")

    @abstractmethod
    def _plain(self, texts: list[str]) -> Tokens: ...

    @abstractmethod
    def _plain_with_offsets(self, text: str) -> Located: ...

    def __call__(self, texts: list[str]) -> Tokens:
        return self.encode(texts, sizes_of(texts))

    def encode(self, texts: list[str], sizes: Ints) -> Tokens:
        spelled = spells(texts, sizes, self._ids) > 0
        if not spelled.any():
            return self._plain(texts)
        parsed = from_arrays(list(map(self._parsed, pick(texts, spelled))))
        return interleave(spelled, parsed, self._plain(pick(texts, ~spelled)))

    def _parsed(self, text: str) -> Array:
        parts = self._special.split(text)
        ids, lengths = self._plain(parts[::2])
        return np.insert(ids, starts_of(lengths)[1:-1], [self._ids[token] for token in parts[1::2]])

    def locate(self, texts: list[str]) -> list[Located]:
        return list(map(self.with_offsets, texts))

    def with_offsets(self, text: str) -> Located:
        runs, at = [], 0
        for number, part in enumerate(self._special.split(text)):
            if number % 2:
                ids, offsets = np.array([self._ids[part]], np.uint32), np.array([[0, len(part)]])
            else:
                ids, offsets = self._plain_with_offsets(part)
            runs.append((ids, offsets + at))
            at += len(part)
        return np.concatenate([ids for ids, _ in runs]), np.concatenate([offsets for _, offsets in runs])


class SentencePieceEngine(LibraryEngine):
    def __init__(self, library: Library, specials: dict[str, int], parse: bool) -> None:
        proto = model_proto(library.model)
        from sentencepiece import SentencePieceProcessor

        pieces = [proto.pieces[id_] for id_ in specials.values() if id_ < len(proto.pieces)]
        matched = [piece for piece in pieces if piece.type in (piece.NORMAL, piece.USER_DEFINED)]
        for piece in [] if parse else matched:
            piece.type = piece.CONTROL  # No text gives a piece of this type.
        super().__init__(library.name, specials, parse, [piece.piece for piece in matched] * parse)
        self._processor = SentencePieceProcessor(model_proto=proto.SerializeToString())

    def _plain(self, texts: list[str]) -> Tokens:
        # The build has a process for each core already.
        return flatten(self._processor.encode(texts, num_threads=1) if texts else [])

    def _plain_with_offsets(self, text: str) -> Located:
        encoded = self._processor.encode(text, out_type="offset_mapping")
        offsets = np.array(encoded["offsets"], np.int64).reshape(-1, 2)
        # The space that is put before a text, and a character's first bytes, come with an empty range.
        offsets[:, 1] = np.maximum(offsets[:, 1], np.minimum(offsets[:, 0] + 1, len(text)))
        return np.array(encoded["ids"], np.uint32), offsets


class TiktokenEngine(LibraryEngine):
    def __init__(self, library: Library, specials: dict[str, int], parse: bool) -> None:
        from tiktoken import Encoding

        arguments = msgspec.msgpack.decode(library.model)
        self._encoding = Encoding("tokenfeed", **arguments)
        # The encoding may have several spellings for one id.
        super().__init__(library.name, arguments["special_tokens"] | specials, parse)
        ranks = arguments["mergeable_ranks"]
        self._sizes = np.zeros(max(ranks.values()) + 1, np.int64)
        self._sizes[list(ranks.values())] = list(map(len, ranks))

    def _plain(self, texts: list[str]) -> Tokens:
        return from_arrays(list(map(self._encode_one, texts)))

    def _encode_one(self, text: str) -> Array:
        try:
            return self._encoding.encode_to_numpy(text, disallowed_special=())
        except ValueError as error:
            raise DataError(
                f"tiktoken cannot encode the text that starts {text.lstrip()[:60]!r} ({error}). A run of "
                "about a million spaces or letters does that. Shorten the run, or take that record out."
            ) from None

    def _plain_with_offsets(self, text: str) -> Located:
        ids = self._encode_one(text)
        if (offsets := offsets_of(text, self._sizes[ids])) is None:
            raise UsageError(
                "This kind of record needs each token's place in the text, and the encoding's pattern skips "
                f"some of {text[:60]!r}. Use a pattern that matches every character."
            )
        return ids, offsets


LIBRARY_ENGINES = {"sentencepiece": SentencePieceEngine, "tiktoken": TiktokenEngine}


def library_engine(tokenizer: ResolvedTokenizer, parse: bool) -> LibraryEngine:
    assert tokenizer.library is not None
    return LIBRARY_ENGINES[tokenizer.library.name](tokenizer.library, tokenizer.specials, parse)
