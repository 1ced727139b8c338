"""Loading a tokenizer from wherever the user has it."""

import contextlib
import importlib.metadata
import os
import sys
from pathlib import Path
from typing import Any

import msgspec
import zstandard
from tokenizers import Tokenizer

from ...shards import DataError, UsageError
from ...shards.arrays import FRAME_ERRORS, compressor
from ...shards.format.manifest import digest
from ...shards.storage.cache import user_cache
from . import auto
from .libraries import Foreign, Library, from_sentencepiece, from_tiktoken

_SOURCES = (
    "a hub name, a folder, a tokenizer.json, a SentencePiece .model, "
    "or a vocab.json that has merges.txt beside it"
)
_CONFIGS = ("tokenizer_config.json", "config.json")

#: How each role is usually spelled, for tokenizers that come without a config.
USUAL_NAMES = {
    "eos_token": ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>", "<EOS>", "[EOS]", "<|eos|>"),
    "bos_token": ("<|begin_of_text|>", "<|startoftext|>", "<s>", "<bos>", "<BOS>", "[BOS]", "<|endoftext|>"),
    "pad_token": ("<pad>", "<PAD>", "[PAD]", "<|pad|>", "<|padding|>"),
    "mask_token": ("<mask>", "<MASK>", "[MASK]", "<|mask|>"),
    "unk_token": ("<unk>", "<UNK>", "[UNK]"),
    "sep_token": ("[SEP]", "<sep>", "</s>"),
    "cls_token": ("[CLS]", "<cls>", "<s>"),
}


class Description(msgspec.Struct, frozen=True):
    """What a tokenizer's files or object say about it. A field is None where they say nothing."""

    json: str
    #: The spelling of each role, such as "eos_token".
    named: dict[str, str] | None = None
    chat_template: str | dict[str, str] | None = None
    token_types: bool | None = None
    model_type: str | None = None
    #: A file of the tokenizer on this machine. For a hub name, its path tells the commit.
    snapshot_file: str | None = None
    #: The ids before and after a target, where they are not those of any other text.
    target: list[list[int]] | None = None
    #: Set if another library has to do the encoding.
    library: Library | None = None


def describe(spec: Any) -> tuple[str, Description]:
    """A short name that holds no private path, and the description."""
    if isinstance(spec, str | os.PathLike):
        given = os.fspath(spec)
        path = Path(given).expanduser()
        if given and os.path.exists(path):
            return path.resolve().name, _from_path(path)
        like_a_path = given.startswith(("/", ".", "~")) or given.endswith((".json", ".model"))
        if not given or not isinstance(spec, str) or like_a_path:
            raise UsageError(f"There is no tokenizer at {given!r}. Give {_SOURCES}.")
        return given, _checked(given, _from_hub(given))
    if hasattr(spec, "special_tokens_map"):
        source = str(spec.name_or_path)
        name = (Path(source).resolve().name if os.path.exists(source) else source) or type(spec).__name__
        return name, _checked(name, auto.describe(spec))
    if hasattr(spec, "to_str"):
        return type(spec).__name__, Description(spec.to_str())
    if hasattr(spec, "serialized_model_proto"):
        return type(spec).__name__, _from_sentencepiece(spec, "The SentencePieceProcessor")
    if hasattr(spec, "encode_ordinary"):
        return str(spec.name), _from_foreign(from_tiktoken(spec))
    advice = f"Give a tokenizer of transformers, tokenizers, sentencepiece or tiktoken, {_SOURCES}."
    raise UsageError(f"The tokenizer is a {type(spec).__name__}. {advice}")


def _checked(source: object, described: dict[str, Any]) -> Description:
    if "error" in described:
        cause = described["error"].strip().partition("\n")[0].rstrip(".")
        raise UsageError(
            f"The tokenizer {str(source)!r} cannot be loaded: {cause}. Give {_SOURCES}. "
            "A gated model also needs `hf auth login`."
        )
    return Description(**described)


def _from_path(path: Path) -> Description:
    if path.name in ("vocab.json", "merges.txt"):
        return _from_vocabulary(path.parent)
    if path.suffix == ".model" and not path.is_dir():
        return _from_sentencepiece(path, str(path))
    if not path.is_dir():
        return _from_file(path)
    if any((path / name).exists() for name in _CONFIGS):
        return _checked(path, auto.load(str(path), {}))
    if (path / "tokenizer.json").exists():
        return _from_file(path / "tokenizer.json")
    models = [each for each in path.glob("*.model") if each.is_file()]
    if len(models) == 1 and not (path / "vocab.json").exists():
        return _from_path(models[0])
    return _from_vocabulary(path)


def _from_sentencepiece(source: Any, label: str) -> Description:
    role_names = {name for names in USUAL_NAMES.values() for name in names}
    try:
        foreign = from_sentencepiece(source.read_bytes() if isinstance(source, Path) else source, role_names)
    except UsageError:
        raise
    except Exception as error:  # The errors of files, protobuf and the library have no narrower common base.
        raise UsageError(
            f"{label} holds no SentencePiece model ({str(error).strip()}). Give {_SOURCES}. Llama 3's "
            "tokenizer.model is tiktoken's: for that, give the tokenizer.json, or in Python the Encoding."
        ) from None
    return _from_foreign(foreign)


def _from_foreign(foreign: Foreign) -> Description:
    """A special token that the library gives no role gets the one that its spelling usually has."""
    found = {
        role: [name for name in names if name in foreign.specials] for role, names in USUAL_NAMES.items()
    }
    named = {role: names[0] for role, names in found.items() if names} | foreign.named
    return Description(foreign.json, named, library=foreign.library)


def _from_file(path: Path) -> Description:
    """The file as it is. Only its roles and its chat template come from the files beside it."""
    try:
        json = Tokenizer.from_str(path.read_text("utf-8-sig")).to_str()
    except Exception as error:  # `tokenizers` raises plain exceptions.
        raise UsageError(f"{path} is not a tokenizer.json ({error}). Give {_SOURCES}.") from None
    if path.name != "tokenizer.json":
        return Description(json)
    folder = path.parent
    config = _read_object(folder / "special_tokens_map.json") | _read_object(folder / "tokenizer_config.json")
    named = {
        role: token["content"] if isinstance(token, dict) else token
        for role, token in config.items()
        if role.endswith("_token") and isinstance(token, str | dict)
    }
    template = config.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text("utf-8")
    elif isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}
    model_type = _read_object(folder / "config.json").get("model_type")
    return Description(json, named or None, template, model_type=model_type)


def _from_vocabulary(folder: Path) -> Description:
    """A byte-level BPE: RoBERTa's kind if it has `<s>` and `</s>`, else GPT-2's."""
    for name in ("vocab.json", "merges.txt"):
        if not (folder / name).exists():
            raise UsageError(f"{folder} holds no tokenizer: it has no {name}. Give {_SOURCES}.")
    if any((folder / name).exists() for name in _CONFIGS):
        return _checked(folder, auto.load(str(folder), {}))
    vocabulary = _read_object(folder / "vocab.json")
    # A role that is left to its default would be added to the vocabulary.
    present = vocabulary.__contains__
    options = {role: next(filter(present, names), None) for role, names in USUAL_NAMES.items()}
    options["tokenizer_type"] = "roberta" if {"<s>", "</s>"} <= vocabulary.keys() else "gpt2"
    return _checked(folder, auto.load(str(folder), options))


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise UsageError(f"{path} cannot be read ({error}). Save the tokenizer again.") from None


def _from_hub(name: str) -> dict[str, Any]:
    """`auto.load`, whose result is kept in the user's cache until the repository on the Hub changes.

    A missing or damaged cache costs time and nothing else.
    """
    if "transformers" in sys.modules:
        # There is little to save, and the caller may have registered tokenizer classes of their own.
        return auto.load(name, {})
    cache = user_cache()
    versions = [importlib.metadata.version(package) for package in ("transformers", "tokenizers")]
    entry = f"tokenizers/{digest(ascii([name, *versions, Path(auto.__file__).read_bytes()]).encode())}.zst"
    with contextlib.suppress(DataError, ValueError, *FRAME_ERRORS):
        kept: dict[str, Any] = msgspec.json.decode(zstandard.decompress(cache.read(entry)))
        if _is_current(name, Path(kept["snapshot_file"])):
            return kept
    described = auto.load(name, {})
    if described.get("snapshot_file"):
        with contextlib.suppress(DataError):
            cache.write(entry, compressor().compress(msgspec.json.encode(described)))
    return described


def _is_current(name: str, snapshot_file: Path) -> bool:
    """Whether a cached file is from the repository's latest commit, which its folder is named for."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, snapshot_file.name)) == snapshot_file
    except Exception:  # `AutoTokenizer` then meets the same fault, and words it for the user.
        return False
