"""`Mix`: corpora with their shares of the tokens."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import Any

from ....shards import UsageError
from ....shards.storage.urls import hide_credentials, without_credentials
from ...core.settings import Settings

#: A stage of a mixture: the share of each source in it, by its number, and the token budget.
Blend = tuple[dict[int, Fraction], int | None]
#: A plan has a row for every few million tokens, so a larger budget would fill the memory.
MOST_TOKENS = 10**14


@dataclass(frozen=True)
class Mix(Settings):
    """Corpora blended by their shares of tokens.

    A list of `Mix`es runs as stages, strictly in order. Each source carries on from where the stage before
    left it.

    Args:
        weights: A weight for each source, which is a path, a URL, a `Corpus` or another `Mix`, whose weights
            then multiply by its own. They need not add up to 1. A source that is too small for its share
            repeats, in passes.
        tokens: The budget, up to 100 trillion. Without it, the mixture ends when its first source runs out.

    Raises:
        UsageError: A weight is no number of at least 0, all are 0, or an inner `Mix` has `tokens`.

    Example:
        >>> from tokenfeed.stream import Mix, Pack, TokenStream
        >>> stream = TokenStream(Mix({"corpus/": 1}, tokens=100_000), Pack(256, batch_size=4))
        >>> round(stream.summary().tokens, -3)
        100000
    """

    weights: Mapping[Any, float]
    _: KW_ONLY
    tokens: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.weights, Mapping):
            example = 'Mix({"web/": 0.7, "code/": 0.3})'
            raise UsageError(f"Mix takes a dict of corpora and weights, as in {example}.")
        object.__setattr__(self, "weights", dict(self.weights))
        for source, weight in self.weights.items():
            if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or not 0 <= weight < math.inf:
                name = _name(source)
                raise UsageError(f"The weight of {name} must be a number of at least 0, not {weight!r}.")
            if isinstance(source, Mix) and source.tokens is not None:
                raise UsageError("A Mix inside a Mix gets its tokens from its weight. Leave out its tokens.")
        if not any(self.weights.values()):
            raise UsageError("Mix needs at least one corpus with a weight above 0.")
        if isinstance(self.tokens, float) and self.tokens.is_integer():
            object.__setattr__(self, "tokens", int(self.tokens))
        self._check_number("tokens", optional=True)
        if (self.tokens or 0) > MOST_TOKENS:
            raise UsageError(
                f"A Mix can have at most {MOST_TOKENS:,} tokens, not {self.tokens:,}. Lower them."
            )

    def __repr__(self) -> str:
        return hide_credentials(f"Mix(weights={self.weights!r}, tokens={self.tokens!r})")

    def __hash__(self) -> int:
        return hash((frozenset(self.weights.items()), self.tokens))


def shares_of(mix: Mix) -> list[tuple[Any, Fraction]]:
    """Each source with its share. Weights are read as decimals, so that 0.7 to 0.3 is exactly 7 to 3."""
    weights = [Fraction(repr(float(weight))) for weight in mix.weights.values()]
    total = sum(weights)
    return [(source, weight / total) for source, weight in zip(mix.weights, weights, strict=True)]


def _name(source: Any) -> str:
    if isinstance(source, Mix):
        return "an inner Mix"
    return without_credentials(str(getattr(source, "url", source)))
