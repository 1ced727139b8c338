"""Everything that a build needs to know about its tokenizer, found once."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
import zstandard

from ...shards import UsageError
from ...shards.format.manifest import digest
from ...shards.format.tokenizer import TokenizerInfo, choose_pad_id
from .libraries import DECODES_ONLY, Library
from .sources import USUAL_NAMES, Description, describe
from .tokens import Wrapping, wrapping_of

#: The models whose first position is the pad id + 1.
_ROBERTA_FAMILY = frozenset(
    {"camembert", "data2vec-text", "esm", "ibert", "layoutlmv3", "lilt", "longformer", "luke", "markuplm"}
    | {"mpnet", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"}
)


@dataclass(frozen=True, kw_only=True)
class ResolvedTokenizer:
    """A tokenizer as plain values. Workers make their engines from it without importing transformers."""

    info: TokenizerInfo
    wrapping: Wrapping
    #: The id of each special token, by its spelling.
    specials: dict[str, int] = field(repr=False)
    #: The spelling of each role, such as "eos_token".
    named: dict[str, str]
    #: The id that the model gives to text that its vocabulary cannot spell, if it has one.
    unknown_id: int | None
    chat_template: str | dict[str, str] | None = field(repr=False)
    #: `json`, compressed because it travels with every task.
    packed: bytes = field(repr=False)
    #: What a tokenizer for translation puts before and after a target, whose language is not the input's.
    around_target: list[list[int]] | None = None
    #: Set if another library makes the ids. `json` then only decodes.
    library: Library | None = field(default=None, repr=False)
    #: Set if it is not known whether texts should start with `<s>` or `[CLS]`. It says how to settle that.
    undecided: str | None = field(default=None, repr=False)

    @property
    def json(self) -> bytes:
        """The tokenizer.json that makes the ids, without truncation, padding or dropout."""
        return zstandard.ZstdDecompressor().decompress(self.packed)


def resolve_tokenizer(spec: Any) -> ResolvedTokenizer:
    """`spec` is a hub name, a folder, a tokenizer.json, a vocab.json, or a loaded tokenizer."""
    if isinstance(spec, ResolvedTokenizer):
        return spec
    name, description = describe(spec)
    config = msgspec.json.decode(description.json) | {"truncation": None, "padding": None}
    model = config["model"]
    if not description.library and (unknown := model.get("unk_token") or "").startswith(DECODES_ONLY):
        raise UsageError(
            f"The tokenizer {name!r} is a corpus's copy, which only decodes. Give the original, which "
            f"belongs to{unknown.removeprefix(DECODES_ONLY)}."
        )
    if model.get("dropout"):
        model["dropout"] = None
    json = msgspec.json.encode(config)

    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):
        size, vocabulary = len(vocabulary), {token: id_ for id_, (token, _) in enumerate(vocabulary)}
    else:
        size = max(vocabulary.values(), default=-1) + 1
    added = {token["content"]: token["id"] for token in config["added_tokens"]}
    if vocabulary.keys() <= added.keys():
        raise UsageError(
            f"The tokenizer {name!r} has no vocabulary beyond its {len(added)} added tokens. "
            "Give the folder that holds its tokenizer.json, or its vocab.json and merges.txt."
        )
    ids = vocabulary | added
    wrapping = wrapping_of(config["post_processor"])
    named = _roles(description, ids, added)
    roles = {role.removesuffix("_token"): ids[token] for role, token in named.items()}
    specials = {token["content"]: token["id"] for token in config["added_tokens"] if token["special"]}
    specials |= {token: ids[token] for token in named.values()}
    eos_id = roles.get("eos", roles.get("sep", next(iter(wrapping.suffix), None)))
    pad_id = choose_pad_id(roles.get("pad"), added, eos_id)
    special_ids = {*specials.values(), *wrapping.prefix, *wrapping.suffix}
    if description.model_type:
        like_roberta = description.model_type in _ROBERTA_FAMILY
    else:
        wraps_alike = (wrapping.prefix, wrapping.suffix) == ((ids.get("<s>"),), (ids.get("</s>"),))
        like_roberta = wraps_alike and {"pad", "mask"} <= roles.keys()
    token_types = description.token_types
    model_unknown = model.get("unk_id", ids.get(model.get("unk_token")))
    info = TokenizerInfo(
        name=name,
        digest=digest(json),
        size=max(size - 1, *added.values(), *special_ids, 0) + 1,
        pad_id=pad_id,
        bos_id=roles.get("bos", next(iter(wrapping.prefix), None)),
        eos_id=eos_id,
        mask_id=roles.get("mask"),
        special_ids=tuple(sorted(special_ids)),
        first_position=pad_id + 1 if like_roberta else 0,
        token_types=wrapping.pair_types and bool(wrapping.suffix) if token_types is None else token_types,
    )
    return ResolvedTokenizer(
        info=info,
        wrapping=wrapping,
        specials=specials,
        named=named,
        unknown_id=roles.get("unk") if description.library else model_unknown,
        library=description.library,
        chat_template=description.chat_template,
        packed=zstandard.ZstdCompressor(level=1).compress(json),
        around_target=description.target,
        undecided=_undecided(config["post_processor"], added) if description.named is None else None,
    )


def _undecided(post_processor: Any, added: dict[str, int]) -> str | None:
    """Training gives a tokenizer its special tokens, but no post-processor that puts them round a text.

    transformers adds one when it loads the saved folder, so the model would later see other ids.
    """
    if post_processor is not None and post_processor["type"] != "ByteLevel":
        return None
    for first, last, kind in (("<s>", "</s>", "RobertaProcessing"), ("[CLS]", "[SEP]", "BertProcessing")):
        if first not in added:
            continue
        adding = f'TemplateProcessing("{first} $A", special_tokens=[{first, added[first]}])'
        if last in added:
            adding = f"{kind}({last, added[last]}, {first, added[first]})"
        return (
            f"has {first} but does not add it, so no document would start with it. To add it, set "
            f"tokenizer.post_processor = tokenizers.processors.{adding}. To do without {first}, set that to "
            'TemplateProcessing("$A"). For a file, do so after Tokenizer.from_file, and save it again.'
        )
    return None


def _roles(description: Description, ids: dict[str, int], added: dict[str, int]) -> dict[str, str]:
    """The token for each role, such as EOS: from the tokenizer's config, or else by its usual spelling."""
    if description.named or description.library:
        return {role: token for role, token in (description.named or {}).items() if token in ids}
    found = {role: [name for name in names if name in ids] for role, names in USUAL_NAMES.items()}
    # RoBERTa's vocabulary has an unused "<|endoftext|>", so added tokens go first.
    return {role: max(names, key=added.__contains__) for role, names in found.items() if names}
