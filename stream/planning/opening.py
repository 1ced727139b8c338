"""From a stream's `source` argument to its corpora and stages."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from ...shards import Corpus, UsageError
from ...shards.store import Location
from .mix import Blend, Mix, shares_of

Source = Location | Corpus | Mix | list[Any] | tuple[Any, ...]


def open_sources(
    source: Source, storage_options: Mapping[str, Any] | None, known: Sequence[Corpus] = ()
) -> tuple[tuple[Corpus, ...], tuple[int, ...], tuple[Blend, ...]]:
    """The corpora in order of first mention, after those `known` already, and what `source` makes of them.

    That is the numbers of those in a union, or else the stages of a mixture.
    """
    items = list(source) if isinstance(source, list | tuple) else [source]
    mixes = [item for item in items if isinstance(item, Mix)]
    if not items or 0 < len(mixes) < len(items):
        raise UsageError("A source is a corpus, a list of corpora, a Mix or a list of Mixes.")
    corpora = list(known)
    numbers = {(corpus.url, corpus.fingerprint): number for number, corpus in enumerate(known)}

    def shares_by_number(weighted: list[tuple[Any, Fraction]]) -> dict[int, Fraction]:
        """A corpus that several inner `Mix`es name gets the sum of its shares."""
        shares: dict[int, Fraction] = {}
        named = set()
        for location, share in weighted:
            if isinstance(location, Mix):
                inner = shares_by_number(shares_of(location))
            else:
                corpus = _open(location, storage_options)
                number = numbers.setdefault((corpus.url, corpus.fingerprint), len(corpora))
                if number in named:
                    raise UsageError(
                        f"{corpus.url} is named twice. Name it once, in a Mix if it should repeat."
                    )
                named.add(number)
                corpora.extend([corpus] if number == len(corpora) else [])
                inner = {number: Fraction(1)}
            for number, own in inner.items():
                shares[number] = shares.get(number, 0) + share * own
        return shares

    members = (
        () if mixes else tuple(sorted(shares_by_number([(location, Fraction(1)) for location in items])))
    )
    stages = [(sorted(shares_by_number(shares_of(mix)).items()), mix.tokens) for mix in mixes]
    blends = tuple(
        ({number: share for number, share in shares if share}, tokens) for shares, tokens in stages
    )
    return tuple(corpora), members, blends


def _open(location: Any, storage_options: Mapping[str, Any] | None) -> Corpus:
    if isinstance(location, Corpus):
        if not len(location):
            raise UsageError(
                f"A view of {location.url} has no documents, so it cannot be streamed. Loosen its filter."
            )
        return location
    if not isinstance(location, str) and not hasattr(location, "__fspath__"):
        advice = (
            "Wrap weights in Mix(...)." if isinstance(location, Mapping) else "Run `build` on the text first."
        )
        raise UsageError(f"A corpus is a path, a URL or a Corpus, not a {type(location).__name__}. {advice}")
    return Corpus(location, storage_options=storage_options)
