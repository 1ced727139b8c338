"""What a corpus records about its tokenizer."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec

#: Hashes name files, so a manifest must not be able to put a path in the place of one.
Hash = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
#: The tokens in a stretch of a corpus built with `fim`, unless its manifest's options name a `fim_span`.
FIM_SPAN = 2048


class TokenizerInfo(msgspec.Struct, frozen=True, kw_only=True):
    """The facts that streaming needs, so that it never loads the tokenizer itself."""

    #: The hub name, or the last name in the path, that the build was given.
    name: str
    #: The hash of the stored tokenizer file. It also names that file.
    digest: Hash
    #: The largest id plus one, added tokens included: the least size of an embedding.
    size: int
    #: The id that fills rows. See `choose_pad_id`.
    pad_id: int
    bos_id: int | None = None
    #: The id that ends a document: EOS, or the separator where the tokenizer has no EOS.
    eos_id: int | None = None
    mask_id: int | None = None
    special_ids: tuple[int, ...] = ()
    #: The position of a row's first token: pad id + 1 in the RoBERTa family, else 0.
    first_position: int = 0
    #: Whether the tokenizer's models tell the two texts of a pair apart by `token_type_ids`.
    token_types: bool = False

    @property
    def file(self) -> str:
        return f"tokenizer/{self.digest}.json"

    @property
    def dtype(self) -> Literal["uint16", "uint32"]:
        return "uint16" if self.size <= 1 << 16 else "uint32"


def choose_pad_id(tokenizer_pad_id: int | None, added_tokens: Mapping[str, int], eos_id: int | None) -> int:
    """An id to pad with that is already in the vocabulary.

    The order is: the tokenizer's pad token, one that it sets aside for padding, a reserved token, EOS.
    Padding is masked by position, so any id is correct, and 0 serves when there is none of these.
    """
    reserved = sorted(id_ for token, id_ in added_tokens.items() if "reserved" in token.lower())
    choices = [tokenizer_pad_id, added_tokens.get("<|finetune_right_pad_id|>"), *reserved, eos_id]
    return next((id_ for id_ in choices if id_ is not None), 0)


def tokenizer_difference(
    first: TokenizerInfo,
    second: TokenizerInfo,
    files: Callable[[], Iterable[bytes]],
    *,
    rules: bool = True,
    added: bool = True,
) -> str | None:
    """Describe one difference between two tokenizers, or return None. Their names do not count.

    Args:
        first: The tokenizer that the description calls "the first".
        second: The one that it calls "the second".
        files: Reads their two tokenizer.json files. It is called only if those differ.
        rules: Whether they must split a text in the same way. Otherwise only what the ids mean counts.
        added: Whether their added tokens must be the same. Otherwise the larger one may have more of them,
            and either may mark more tokens as special.
    """
    configs: Any = map(msgspec.json.decode, files()) if first.digest != second.digest else (None, None)
    one, other = configs
    ours, theirs = _vocabulary(one), _vocabulary(other)
    ignored = {"name", "digest"}
    if one and not added:
        smaller, larger, config = (
            (first, second, other) if first.size <= second.size else (second, first, one)
        )
        further = {
            each["content"]: each["id"] for each in config["added_tokens"] if each["id"] >= smaller.size
        }
        # A token that both have, under two ids, stays a difference.
        for token in further.keys() - (ours.keys() & theirs.keys()):
            ours[token] = theirs[token] = further[token]
        roles = (name for name in ("pad_id", "mask_id") if getattr(larger, name) in further.values())
        ignored |= {"size", "special_ids", *roles}
    if unequal := sorted(ours.items() ^ theirs.items(), key=lambda entry: entry[::-1]):
        (token, id_), *rest = unequal
        if rest and rest[0][1] == id_ and (token in ours) != (token in theirs) and not added:
            return f"id {id_:,} is {_side_by_side(*(token, rest[0][0])[:: 1 if token in ours else -1])}"
        return f"the id of {token!r} is {_side_by_side(ours.get(token), theirs.get(token))}"
    for name in (name for name in first.__struct_fields__ if name not in ignored):
        if getattr(first, name) != getattr(second, name):
            return f"{name} is {_side_by_side(getattr(first, name), getattr(second, name))}"
    keys = [key for key in one | other if one.get(key) != other.get(key)] if rules and one else []
    return f'their tokenizer.json files differ under "{keys[0]}"' if keys else None


def _vocabulary(config: Any) -> dict[str, int]:
    if config is None:
        return {}
    vocabulary = config["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram lists its tokens in the order of their ids, with their scores.
        vocabulary = {token: id_ for id_, (token, _) in enumerate(vocabulary)}
    return {**vocabulary, **{token["content"]: token["id"] for token in config["added_tokens"]}}


def _side_by_side(first: object, second: object) -> str:
    first, second = ("missing" if value is None else reprlib.repr(value) for value in (first, second))
    return f"{first} in the first and {second} in the second"
