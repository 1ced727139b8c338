"""The ids of many texts as every engine returns them, and the special tokens that go round a text."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from itertools import chain, compress, pairwise
from typing import Any, AnyStr, NamedTuple

import msgspec
import numpy as np

from ...shards.arrays import Array, Ints, starts_of
from ...shards.format.documents import Documents


class Tokens(NamedTuple):
    """The ids of some texts end to end, and how many belong to each text."""

    ids: Array
    lengths: Ints

    def same_as(self, other: "Tokens") -> bool:
        return np.array_equal(self.lengths, other.lengths) and np.array_equal(self.ids, other.ids)


#: (t,) ids, and (t, 2) the characters that each stands for, its leading space included.
Located = tuple[Array, Array]
#: Turns texts into ids, and adds no special tokens round them.
Engine = Callable[[list[str]], Tokens]


def interleave(chosen: Array, these: Tokens, others: Tokens) -> Tokens:
    """One sequence from two: `these` go where the (n,) boolean array `chosen` is true."""
    lengths = np.empty(len(chosen), np.int64)
    lengths[chosen], lengths[~chosen] = these.lengths, others.lengths
    ids = np.empty(lengths.sum(), np.result_type(these.ids, others.ids))
    mask = np.repeat(chosen, lengths)
    ids[mask], ids[~mask] = these.ids, others.ids
    return Tokens(ids, lengths)


def join(runs: Sequence[Tokens]) -> Tokens:
    if len(runs) == 1:
        return runs[0]
    return Tokens(*map(np.concatenate, zip(flatten([]), *runs, strict=True)))


def flatten(rows: Sequence[Sequence[int]]) -> Tokens:
    lengths = sizes_of(rows)
    return Tokens(np.fromiter(chain.from_iterable(rows), np.uint32, lengths.sum()), lengths)


def from_arrays(rows: Sequence[Array]) -> Tokens:
    return Tokens(np.concatenate([np.empty(0, np.uint32), *rows]), sizes_of(rows))


def sizes_of(items: Sequence[Sized]) -> Ints:
    return np.fromiter(map(len, items), np.int64, len(items))


def pick(texts: Sequence[AnyStr], chosen: Array) -> list[AnyStr]:
    return list(compress(texts, chosen.tolist()))


# From this many tokens in the average document on, `wrap` copies documents whole.
_LONG = 1000


@dataclass(frozen=True)
class Wrapping:
    """What a tokenizer puts round one text, and round a pair: `pair[0]` A `pair[1]` B `pair[2]`."""

    prefix: tuple[int, ...]
    suffix: tuple[int, ...]
    pair: tuple[tuple[int, ...], ...]
    #: Whether the second text of a pair has another type id than the first.
    pair_types: bool

    def documents(self, ids: Array, lengths: Ints, source: int, lines: Ints) -> Documents:
        """The documents of one input. Each has a prefix or suffix only where its ids hold this wrapping."""
        prefix = has_at(ids, lengths, self.prefix, end=False) * len(self.prefix)
        suffix = has_at(ids, lengths, self.suffix, end=True) * len(self.suffix)
        # A document of nothing but wrapping would leave no tokens to wrap.
        wrapped = prefix + suffix < lengths
        prefix, suffix, inputs = prefix * wrapped, suffix * wrapped, np.full_like(lines, source)
        return Documents(ids=ids, lengths=lengths, prefix=prefix, suffix=suffix, inputs=inputs, lines=lines)


def wrapping_of(post_processor: Any) -> Wrapping:
    """Run a post-processor, given as its JSON value, on texts of one token and see what it adds."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    marker = 2**31 - 1
    plain = Tokenizer(models.WordLevel({"a": 0}, "a"))
    plain.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    config = msgspec.json.decode(plain.to_str())
    config["model"]["vocab"] = {"a": marker}
    tokenizer = Tokenizer.from_str(msgspec.json.encode(config | {"post_processor": post_processor}).decode())

    def around(ids: list[int]) -> tuple[tuple[int, ...], ...]:
        edges = [-1, *(at for at, id_ in enumerate(ids) if id_ == marker), len(ids)]
        return tuple(tuple(ids[edges[i] + 1 : edges[i + 1]]) for i in range(len(edges) - 1))

    single, pair = around(tokenizer.encode("a").ids), tokenizer.encode("a", "a")
    return Wrapping(single[0], single[-1], around(pair.ids), len(set(pair.type_ids)) > 1)


def has_at(ids: Array, lengths: Ints, tokens: tuple[int, ...], *, end: bool) -> Array:
    """(n,) whether each document starts, or ends, with `tokens`."""
    starts = starts_of(lengths)
    found = lengths >= len(tokens)
    at = (starts[1:] - len(tokens) if end else starts[:-1])[found]
    same = np.ones(len(at), bool)
    for step, token in enumerate(tokens):
        same &= ids[at + step] == token
    found[found] = same
    return found


def wrap(
    ids: Array, lengths: Ints, head: tuple[int, ...], tail: tuple[int, ...], *, once: bool
) -> tuple[Array, Ints]:
    """Put `head` and `tail` round each document. With `once`, not where the document already has them."""
    if not head and not tail:
        return ids, lengths
    if not once and len(lengths) * _LONG < len(ids):
        # Copying long documents whole is several times faster than a mask over their tokens.
        before, after = np.array(head, ids.dtype), np.array(tail, ids.dtype)
        edges = pairwise(starts_of(lengths).tolist())
        runs = [run for start, stop in edges for run in (before, ids[start:stop], after)]
        return np.concatenate(runs), lengths + len(head) + len(tail)
    everywhere = np.ones(len(lengths), bool)
    add_head = ~has_at(ids, lengths, head, end=False) if once else everywhere
    add_tail = ~has_at(ids, lengths, tail, end=True) if once else everywhere
    lengths = lengths + add_head * len(head) + add_tail * len(tail)
    starts = starts_of(lengths)
    wrapped = np.empty(starts[-1], ids.dtype)
    content = np.ones(len(wrapped), bool)
    for tokens, at in ((head, starts[:-1][add_head]), (tail, starts[1:][add_tail] - len(tail))):
        for step, token in enumerate(tokens):
            wrapped[at + step] = token
            content[at + step] = False
    wrapped[content] = ids
    return wrapped, lengths
