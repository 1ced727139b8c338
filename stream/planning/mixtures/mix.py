"""`Mix`: corpora with their shares of the tokens."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from ....shards import Corpus, UsageError
from ....shards.storage.urls import hide_credentials, without_credentials
from ....shards.views.weights import check_amount
from ...core.settings import Settings

#: A plan has a row for every few million tokens, so a larger budget would fill the memory.
MOST_TOKENS = 10**14


class Blend(NamedTuple):
    """A stage of a mixture. Sources are given by their numbers, in rising order."""

    #: Each source's share of the whole stage.
    shares: dict[int, Fraction]
    tokens: int | None
    #: For a ramp: by how much a source's share at the end exceeds that. At the start it is as much below.
    slopes: dict[int, Fraction] = {}  # noqa: RUF012

    def renumbered(self, numbers: Mapping[int, int]) -> "Blend":
        shares, slopes = (
            dict(sorted((numbers[at], value) for at, value in each.items())) for each in self[::2]
        )
        return Blend(shares, self.tokens, slopes)


def blends_after(blends: Sequence[Blend], spent: int) -> Sequence[Blend]:
    """What is left of some stages once a run has had so many tokens."""
    left = spent
    for number, (shares, tokens, slopes) in enumerate(blends):
        if not left or (tokens is None and number == len(blends) - 1):
            return blends[number:]
        if tokens is None:
            raise UsageError(
                f"Stage {number + 1} of the mixture has no tokens, so it is unknown which stage a run is in "
                f"after {spent:,}. Give tokens to every stage but the last."
            )
        if left < tokens:
            done = Fraction(left, tokens)
            shares = {at: share + slopes.get(at, 0) * done for at, share in shares.items()}
            rest = Blend(shares, tokens - left, {at: slope * (1 - done) for at, slope in slopes.items()})
            return [rest, *blends[number + 1 :]]
        left -= tokens
    if not blends:
        return blends
    raise UsageError(
        f"The run has had {spent:,} tokens, so the mixture's budget of {spent - left:,}, which counts from "
        f"the run's start, is already spent. Raise its tokens, or add a stage."
    )


def describe_shares(members: Sequence[int], blends: Sequence[Blend], name: Callable[[int], str]) -> str:
    """A list of sources or the stages of a mixture in words, such as "70% web, 30% code for 1,000 tokens"."""

    def share(blend: Blend, source: int) -> str:
        mean, slope = blend.shares[source], blend.slopes.get(source, 0)
        ends = dict.fromkeys(f"{100 * float(each):.4g}%" for each in (mean - slope, mean + slope))
        return f"{' to '.join(ends)} {name(source)}"

    stages = (
        ", ".join(share(blend, at) for at in blend.shares)
        + (f" for {blend.tokens:,} tokens" if blend.tokens else "")
        for blend in blends
    )
    return ", then ".join(stages) or ", ".join(map(name, members))


@dataclass(frozen=True)
class Mix(Settings):
    """Corpora blended by their shares of tokens.

    A list of `Mix`es runs as stages, strictly in order. Each source carries on from where the stage before
    left it.

    Args:
        weights: A weight for each source, which is a path, a URL, a `Corpus` or another `Mix`, whose weights
            then multiply by its own. They need not add up to 1. A source that is too small for its share
            repeats, in passes.
        to: The weights at the end, to which the shares move in a straight line. A source that only one of the
            two names has the weight 0 in the other.
        tokens: The budget, up to 100 trillion. Without it, the mixture ends when its first source runs out.

    Raises:
        UsageError: A weight is no number of at least 0, all are 0, or an inner `Mix` has `tokens` or `to`.

    Examples:
        >>> from tokenfeed.stream import Mix, Pack, TokenStream
        >>> stream = TokenStream(Mix({"corpus/": 1}, tokens=100_000), Pack(256, batch_size=4))
        >>> round(stream.summary().tokens, -3)
        100000
    """

    weights: Mapping[Any, float]
    _: KW_ONLY
    to: Mapping[Any, float] | None = None
    tokens: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", _checked(self.weights))
        object.__setattr__(self, "to", None if self.to is None else _checked(self.to))
        if isinstance(self.tokens, float) and self.tokens.is_integer():
            object.__setattr__(self, "tokens", int(self.tokens))
        self._check_number("tokens", optional=True)
        if (self.tokens or 0) > MOST_TOKENS:
            raise UsageError(
                f"A Mix can have at most {MOST_TOKENS:,} tokens, not {self.tokens:,}. Lower them."
            )

    def scaled(self, fraction: float) -> "Mix":
        """A short run that stands in for this one: it has the same shares, and repeats each source as often.

        Args:
            fraction: The part that is kept, of the budget and of each source's tokens.

        Returns:
            A new `Mix`. Its sources are sampled when a stream opens them.

        Raises:
            UsageError: `fraction` is not above 0 and at most 1.

        Examples:
            >>> from tokenfeed.stream import Mix, Pack, TokenStream
            >>> mix = Mix({"corpus/": 1}, tokens=100_000)
            >>> streams = [TokenStream(each, Pack(256, batch_size=4)) for each in (mix, mix.scaled(0.25))]
            >>> [round(stream.summary().sources[0].passes) for stream in streams]
            [3, 3]
        """
        if check_amount("The fraction", fraction, above_zero=True) > 1:
            raise UsageError(
                f"The fraction is {fraction!r}, and can be at most 1. For a longer run, raise tokens."
            )

        def sampled(weights: Mapping[Any, float]) -> dict[Any, float]:
            return {
                each.scaled(fraction) if isinstance(each, Mix) else Sampled(each, fraction): weight
                for each, weight in weights.items()
            }

        tokens = self.tokens and max(round(self.tokens * fraction), 1)
        return Mix(sampled(self.weights), to=self.to and sampled(self.to), tokens=tokens)

    def __repr__(self) -> str:
        to = f", to={self.to!r}" * bool(self.to)
        return hide_credentials(f"Mix(weights={self.weights!r}{to}, tokens={self.tokens!r})")

    def __hash__(self) -> int:
        return hash((frozenset(self.weights.items()), self.tokens))


@dataclass(frozen=True)
class Sampled:
    """A source of `Mix.scaled`: this fraction of the tokens of another."""

    source: Any
    fraction: float


def _checked(weights: Any) -> dict[Any, float]:
    if not isinstance(weights, Mapping):
        raise UsageError('Mix takes a dict of corpora and weights, as in Mix({"web/": 0.7, "code/": 0.3}).')
    for source, weight in weights.items():
        check_amount(f"The weight of {_name(source)}", weight)
        if isinstance(source, Mix) and (source.tokens or source.to):
            raise UsageError(
                "A Mix inside a Mix gets its tokens from its weight. Leave out its tokens, and any `to`."
            )
    if not any(weights.values()):
        raise UsageError("Mix needs at least one corpus with a weight above 0.")
    return dict(weights)


def shares_of(weights: Mapping[Any, float]) -> list[tuple[Any, Fraction]]:
    """Each source with its share. Weights are read as decimals, so that 0.7 to 0.3 is exactly 7 to 3."""
    exact = [Fraction(repr(float(weight))) for weight in weights.values()]
    total = sum(exact)
    return [(source, weight / total) for source, weight in zip(weights, exact, strict=True)]


def _name(source: Any) -> str:
    if isinstance(source, Mix):
        return "an inner Mix"
    return source.name if isinstance(source, Corpus) else without_credentials(str(source))
