"""The tokenizer of a build that fills in the middle: with its sentinels, and for text that follows a cut."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import zstandard

from ....shards import UsageError
from ....shards.advice import option, spelled
from ....shards.format.manifest import digest
from ...tokenizing import ResolvedTokenizer
from ...tokenizing.libraries import library_engine, without_first_space
from ...tokenizing.reference import Reference

#: How each family spells the sentinels of the prefix, the suffix and the middle.
_STARCODER = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
_QWEN_AND_CODEGEMMA = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
_SANTACODER = ("<fim-prefix>", "<fim-suffix>", "<fim-middle>")
_CODE_LLAMA = ("▁<PRE>", "▁<SUF>", "▁<MID>")
_DEEPSEEK = ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>")
#: A family's middles end with the first of these that its tokenizer has. That is often not the EOS, which in
#: a model that was tuned for chat ends a turn.
_ENDINGS = {
    _STARCODER: ("<file_sep>", "<|endoftext|>"),
    _QWEN_AND_CODEGEMMA: ("<|file_separator|>", "<|endoftext|>"),
    _SANTACODER: ("<|endoftext|>",),
    _CODE_LLAMA: ("▁<EOT>",),
    _DEEPSEEK: ("<｜end▁of▁sentence｜>",),
}
_PROBE = "the  other\n  one"


def with_sentinels(
    tokenizer: ResolvedTokenizer, names: Sequence[str] | None
) -> tuple[ResolvedTokenizer, tuple[int, ...]]:
    """The tokenizer with the named sentinels, or else its own, as special tokens, and their ids."""
    info, config = tokenizer.info, msgspec.json.decode(tokenizer.json)
    vocabulary, added = vocabulary_of(config), {each["content"]: each for each in config["added_tokens"]}
    native = _native_sentinels(vocabulary.keys() | added.keys(), tokenizer.named.get("eos_token"))
    if not (names := native if not names or tuple(names) == native[:3] else names):
        usual = _STARCODER
        name = option("fim_tokens").strip("`")
        named = spelled(python=f"{name}={list(usual)}", command=" ".join([name, *map(repr, usual)]))
        raise UsageError(
            f"The tokenizer {info.name} has no sentinels to fill in the middle with. Name those of the "
            f"prefix, suffix and middle, as in {named}. They are added to the tokenizer if it lacks them."
        )
    size = info.size
    for name in names:
        ordinary = name in vocabulary and name not in added and name not in native
        # EOS may end a middle, as it does anyway.
        if ordinary or (name in tokenizer.named.values() and name not in names[3:]):
            raise UsageError(
                f"{name!r} has another use in the tokenizer {info.name}, so it cannot be a sentinel. Give "
                f"{option('fim_tokens')} a spelling that is new or reserved."
            )
        if name not in added:
            flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
            added[name] = {"id": vocabulary.get(name, size), "content": name, **flags}
            size += name not in vocabulary
        # Qwen's and DeepSeek's are not marked special, and any text that spelled one would become it.
        added[name]["special"] = True
    ids = {name: added[name]["id"] for name in names}
    if tokenizer.library:
        # Its ids may have gaps, and `tokenizers` renumbers an added token that the model does not list.
        config["model"]["vocab"] |= ids
    special_ids = tuple(sorted({*info.special_ids, *ids.values()}))
    info = msgspec.structs.replace(info, size=size, special_ids=special_ids)
    tokenizer = dataclasses.replace(tokenizer, info=info, specials=tokenizer.specials | ids)
    tokens = sorted(added.values(), key=lambda each: each["id"])
    return _with_config(tokenizer, config | {"added_tokens": tokens}), tuple(ids.values())


def _native_sentinels(tokens: set[str], eos: str | None) -> tuple[str, ...]:
    """A tokenizer's three sentinels, and then the token that ends a middle, unless that is its EOS."""
    for sentinels, endings in _ENDINGS.items():
        if tokens.issuperset(sentinels):
            ending = next((each for each in endings if each in tokens), eos)
            return (*sentinels, ending) if ending and ending != eos else sentinels
    return ()


def continuing(tokenizer: ResolvedTokenizer) -> ResolvedTokenizer:
    """The tokenizer for text that follows a cut. Unlike SentencePiece, it puts no space in front."""
    config = msgspec.json.decode(tokenizer.json)
    if tokenizer.library:
        library = without_first_space(tokenizer.library)
        # Engines are told apart by the digest.
        info = msgspec.structs.replace(tokenizer.info, digest=digest(tokenizer.json + library.packed))
        later = (
            tokenizer
            if library is tokenizer.library
            else dataclasses.replace(tokenizer, info=info, library=library)
        )
    else:
        steps = {name: _without_space(config[name]) for name in ("normalizer", "pre_tokenizer")}
        later = _with_config(tokenizer, config | steps)
    whole = _speller(tokenizer)
    rest = whole if later is tokenizer else _speller(later)

    def spelling(cut: int) -> str:
        return "".join(whole(_PROBE[:cut]) + rest(_PROBE[cut:]))

    if len({spelling(cut) for cut in range(1, len(_PROBE) + 1)}) > 1:
        raise UsageError(
            f"The tokenizer {tokenizer.info.name} does not keep white space as it is, so a text that "
            f"{option('fim')} has cut would not join up again. Use a tokenizer that does, such as a "
            "byte-level BPE or Llama's."
        )
    return later


def _speller(tokenizer: ResolvedTokenizer) -> Callable[[str], list[str]]:
    """A function from a text to its tokens, as the vocabulary spells them."""
    stored = Reference(tokenizer.json.decode()).tokenizer
    if not tokenizer.library:
        return lambda text: stored.encode(text, add_special_tokens=False).tokens
    engine = library_engine(tokenizer.library, tokenizer.specials, parse=False)
    return lambda text: [str(stored.id_to_token(id_)) for id_ in engine([text]).ids.tolist()]


def vocabulary_of(config: dict[str, Any]) -> dict[str, int]:
    """The ids of a tokenizer.json's model, without the added tokens."""
    vocabulary = config["model"]["vocab"]
    listed = isinstance(vocabulary, list)
    return {token: id_ for id_, (token, _) in enumerate(vocabulary)} if listed else dict(vocabulary)


def _without_space(step: Any) -> Any:
    match step and step["type"]:
        case "Sequence":
            key = "normalizers" if "normalizers" in step else "pretokenizers"
            return step | {key: [each for each in map(_without_space, step[key]) if each]}
        case "Prepend":
            return None
        case "Metaspace":
            return step | {"prepend_scheme": "never"}
        case "ByteLevel" if step.get("add_prefix_space"):
            return step | {"add_prefix_space": False}
    return step


def _with_config(tokenizer: ResolvedTokenizer, config: dict[str, Any]) -> ResolvedTokenizer:
    json = msgspec.json.encode(config)
    if digest(json) == tokenizer.info.digest:
        return tokenizer
    info = msgspec.structs.replace(tokenizer.info, digest=digest(json))
    return dataclasses.replace(tokenizer, info=info, packed=zstandard.ZstdCompressor(level=1).compress(json))
