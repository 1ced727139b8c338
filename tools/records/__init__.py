"""Kinds of record, and how each becomes a document."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ...shards import UsageError
from ...shards.advice import option
from ..declaring import Option, declared
from .chat import ChatEncoder
from .classify import ClassifyEncoder
from .encoder import Encoded, Encoder
from .preference import PreferenceEncoder
from .qa import QAEncoder
from .ready_ids import keys_beside
from .seq2seq import Seq2SeqEncoder
from .tag import TagEncoder
from .text import TextEncoder

if TYPE_CHECKING:
    from ..tokenizing import ResolvedTokenizer

__all__ = [
    "KINDS",
    "Encoded",
    "Encoder",
    "has_no_use",
    "kind_options",
    "make_encoder",
    "suggest_kind",
]

#: A new kind is a subclass of `Encoder` in a file or folder of its own, and an entry here.
KINDS: dict[str, type[Encoder]] = {
    "text": TextEncoder,
    "chat": ChatEncoder,
    "qa": QAEncoder,
    "classify": ClassifyEncoder,
    "tag": TagEncoder,
    "seq2seq": Seq2SeqEncoder,
    "preference": PreferenceEncoder,
}


def kind_options(kind: str | None = None) -> dict[str, Option]:
    """The options of all kinds. Several may declare one name, and `kind`'s own declaration then counts.

    They share one flag, which has the help of each. So they must agree on how its text is parsed.
    """
    options: dict[str, Option] = {}
    for name, each in (pair for encoder in KINDS.values() for pair in declared(encoder).items()):
        first = options.setdefault(name, each)
        if first.help and each.help and each.help not in first.help:
            options[name] = dataclasses.replace(first, help=f"{first.help}; {each.help}")
    return options | (declared(KINDS[kind]) if kind else {})


def make_encoder(
    tokenizer: "ResolvedTokenizer", *, kind: str = "text", field: str = "text", **options: Any
) -> Encoder:
    """The encoder of a kind. An option of another kind is refused, unless it is at its default."""
    Option("text", choices=KINDS).check("kind", kind)
    known, its_options = kind_options(kind), declared(KINDS[kind])
    options = {name: known[name].check(name, value) for name, value in options.items()}
    for name, value in options.items():
        if name not in its_options and value != known[name].default:
            raise UsageError(has_no_use(name, kind))
    chosen = {name: value for name, value in options.items() if name in its_options}
    # `bos` and a template say how a document starts, and ready ids have their start already.
    is_decided = chosen.get("chat_template") or (chosen.get("bos") and "bos_token" in tokenizer.named)
    if tokenizer.undecided and not is_decided and not (kind in ("text", "chat") and keys_beside(field)):
        raise UsageError(f"The tokenizer {tokenizer.info.name} {tokenizer.undecided}")
    return KINDS[kind](tokenizer=tokenizer, field=field, **chosen)


def has_no_use(name: str, kind: str) -> str:
    """The message for an option that only other kinds have."""
    kinds = " or ".join(option("kind", each) for each in KINDS if name in declared(KINDS[each]))
    return f"{option(name)} has no use with {option('kind', kind)}. Pass {kinds}, or leave it out."


def suggest_kind(keys: Iterable[str]) -> str | None:
    """The kind that a record with these keys probably needs."""
    present = set(keys)
    return next((kind for kind in KINDS if any(map(present.issuperset, KINDS[kind].telling_keys))), None)
