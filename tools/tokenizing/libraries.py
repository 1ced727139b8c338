"""Tokenizers that belong to another library: a SentencePiece model, or a tiktoken encoding.

Converting one to `tokenizers` can change its ids, so its own library encodes. The corpus stores a
tokenizer.json with the same vocabulary, which decodes, and which raises if it is asked to encode.
"""

import importlib
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import zstandard

from ...shards import DataError, UsageError
from ...shards.arrays import Array, Ints, starts_of
from ...shards.format.manifest import digest
from .fast import offsets_of
from .searching import any_of, spells
from .tokens import Located, Tokens, flatten, from_arrays, interleave, pick, sizes_of

#: How the stored file says what it is. It is the name of its unknown token, which the error then quotes.
DECODES_ONLY = "this copy only decodes, so encode with"
_NO_TOKEN = "\U0010ffff"
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


class Library(msgspec.Struct, frozen=True):
    """All that a worker needs to load the tokenizer in its own library."""

    name: Literal["sentencepiece", "tiktoken"]
    #: `model`, compressed because it travels with every task.
    packed: bytes

    @classmethod
    def of(cls, name: Literal["sentencepiece", "tiktoken"], model: bytes) -> "Library":
        return cls(name, zstandard.ZstdCompressor(level=1).compress(model))

    @property
    def model(self) -> bytes:
        """The bytes of the .model file, or the arguments of the encoding as MessagePack."""
        return zstandard.ZstdDecompressor().decompress(self.packed)


class Foreign(NamedTuple):
    """What is read off such a tokenizer."""

    library: Library
    #: The tokenizer.json to store.
    json: str
    #: The spellings of its special tokens, and the roles that it gives to some of them.
    specials: list[str]
    named: dict[str, str]


def model_proto(model: bytes) -> Any:
    """A SentencePiece model as an object that can be read and changed."""
    try:
        messages = importlib.import_module("sentencepiece.sentencepiece_model_pb2")
    except ImportError as error:
        advice = "pip install 'tokenfeed[sentencepiece]'"
        raise UsageError(f"A SentencePiece model needs its own library ({error}): {advice}.") from None
    return messages.ModelProto.FromString(model)


def without_first_space(library: Library) -> Library:
    """The same, but for the space that SentencePiece puts before a text."""
    if library.name != "sentencepiece":
        return library
    proto = model_proto(library.model)
    proto.normalizer_spec.add_dummy_prefix = False
    return Library.of(library.name, proto.SerializeToString())


def from_sentencepiece(source: Any, role_names: set[str]) -> Foreign:
    """`source` is the bytes of a .model file, or a processor. `role_names` are as "<mask>" and "[CLS]"."""
    model = source if isinstance(source, bytes) else source.serialized_model_proto()
    proto = model_proto(model)
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor()
    processor.LoadFromSerializedProto(model)  # The constructor would let an empty file pass.
    if getattr(source, "_reverse", False):
        raise UsageError(
            "The SentencePieceProcessor reverses its ids, and a build does not. Leave out reverse=True."
        )
    vocabulary = {piece.piece: id_ for id_, piece in enumerate(proto.pieces)}
    specials = [
        piece.piece
        for piece in proto.pieces
        if piece.type in (piece.CONTROL, piece.UNKNOWN)
        or (piece.type == piece.USER_DEFINED and piece.piece in role_names)
    ]
    ids = {role: getattr(processor, f"{role}_id")() for role in ("bos", "eos", "pad", "unk")}
    named = {f"{role}_token": proto.pieces[id_].piece for role, id_ in ids.items() if id_ >= 0}
    spaces = {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}
    steps: list[Any] = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]
    if proto.normalizer_spec.add_dummy_prefix:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    library = Library.of("sentencepiece", model)
    config = _config(library, vocabulary, specials, {"type": "Sequence", "decoders": steps}, [])
    # A processor that was made with `add_bos` or `add_eos` puts those round every text.
    if not isinstance(source, bytes) and (around := source.encode("", out_type=int)):
        single = [named["bos_token"]] * (ids["bos"] in around[:1]) + ["$A"]
        single += [named["eos_token"]] * (ids["eos"] in around[-1:])
        config["post_processor"] = _template(single, vocabulary)
    return Foreign(library, msgspec.json.encode(config).decode(), specials, named)


def _template(single: list[str], vocabulary: dict[str, int]) -> Any:
    from tokenizers.processors import TemplateProcessing

    pair = single + ["$B" if each == "$A" else each for each in single]
    specials = [(each, vocabulary[each]) for each in single if each != "$A"]
    return msgspec.json.decode(TemplateProcessing(single, pair, specials).__getstate__())


def from_tiktoken(encoding: Any) -> Foreign:
    pattern, ranks, specials = _arguments_of(encoding)
    if missing := [byte for byte in _bytes_of_utf_8() if bytes([byte]) not in ranks]:
        raise UsageError(
            f"The encoding {encoding.name!r} has no token for the byte {missing[0]:#04x}, so tiktoken would "
            "crash on some text. Give each of the 256 bytes a rank."
        )
    # Byte-level BPE spells a printable byte as itself, and the others as the code points from 256 on.
    alphabet = {byte: code for code, byte in enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 256)}
    vocabulary = {token.decode("latin-1").translate(alphabet): id_ for token, id_ in ranks.items()}
    # Of two spellings with one id, the first is the one that is shown.
    shown = {id_: token for token, id_ in reversed(specials.items())}
    ordinary = set(ranks.values())
    if clashes := [token for id_, token in shown.items() if id_ in ordinary or token in vocabulary]:
        raise UsageError(
            f"In the encoding {encoding.name!r}, the special token {clashes[0]!r} has the id or the spelling "
            "of an ordinary token. Take that one out of mergeable_ranks."
        )
    vocabulary |= {token: id_ for id_, token in shown.items()}
    vocabulary = dict(sorted(vocabulary.items(), key=lambda entry: entry[1]))
    arguments = {"pat_str": pattern, "mergeable_ranks": ranks, "special_tokens": specials}
    library = Library.of("tiktoken", msgspec.msgpack.encode(arguments))
    names = [shown[id_] for id_ in sorted(shown)]
    config = _config(library, vocabulary, names, _BYTE_LEVEL, [{"type": "ByteLevel"}])
    return Foreign(library, msgspec.json.encode(config).decode(), names, {})


def _arguments_of(encoding: Any) -> tuple[str, dict[bytes, int], dict[str, int]]:
    """What made an encoding, in one order. tiktoken's own manual reads these attributes to extend one."""
    ranks = dict(sorted(encoding._mergeable_ranks.items(), key=lambda entry: entry[1]))
    return encoding._pat_str, ranks, dict(sorted(encoding._special_tokens.items()))


def _bytes_of_utf_8() -> Iterator[int]:
    return (byte for byte in range(0xF5) if byte not in (0xC0, 0xC1))


def _config(
    library: Library, vocabulary: dict[str, int], specials: list[str], decoder: Any, normalizers: list[Any]
) -> dict[str, Any]:
    """Every text is normalized to a character that has no token, and the unknown token does not exist."""
    spoil = {"type": "Replace", "pattern": {"Regex": r"[\s\S]+"}, "content": _NO_TOKEN}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    # With the hash, two tokenizers that differ only in how they split text have different files.
    unknown = f"{DECODES_ONLY} {library.name} (model {digest(library.model)})"
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[token], "content": token, **flags} for token in specials],
        "normalizer": {"type": "Sequence", "normalizers": [*normalizers, spoil]},
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": decoder,
        "model": {"type": "BPE", "unk_token": unknown, "vocab": vocabulary, "merges": []},
    }


class LibraryEngine(ABC):
    """Serves in the place of both `Guarded` and its `Reference`.

    The library gets only plain text. With `parse`, special tokens are cut out of a text by their spellings,
    and without it by their `aliases`, which no text holds.
    """

    def __init__(
        self, name: str, specials: dict[str, int], parse: bool, native: Collection[str] = ()
    ) -> None:
        """`native` are the special tokens that the library finds in a text by itself."""
        self.name, self.reference = name, self
        secret = secrets.token_hex(12)
        self.aliases = {} if parse else {token: f"<|{secret}{id_}|>" for token, id_ in specials.items()}
        self._ids = {
            self.aliases.get(token, token): id_ for token, id_ in specials.items() if token not in native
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


def library_engine(library: Library, specials: dict[str, int], parse: bool) -> LibraryEngine:
    return LIBRARY_ENGINES[library.name](library, specials, parse)
