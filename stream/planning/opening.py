"""Opens a stream's `source` argument: a corpus, a list of corpora, a `Mix` or a list of `Mix`es."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from ...shards import Corpus, UsageError
from ...shards.corpus import query_of, with_cache
from ...shards.format.manifest import has_fingerprint
from ...shards.storage.block_cache import CacheDir
from ...shards.storage.opening import open_store
from ...shards.storage.store import Location
from .mixtures.mix import Blend, Mix, Sampled, shares_of

Source = Location | Corpus | Mix | list[Any] | tuple[Any, ...]
#: The `corpora`, `members` and `blends` of a `Period`.
Opened = tuple[tuple[Corpus, ...], tuple[int, ...], tuple[Blend, ...]]


class Opener(NamedTuple):
    """How a stream opens the paths and URLs that it and its forks are given."""

    storage_options: Mapping[str, Any] | None = None
    cache: CacheDir | None = None

    def open(self, source: Source, known: Sequence[Corpus] = ()) -> Opened:
        return open_sources(source, self.storage_options, known, self.cache)


def open_sources(
    source: Source,
    storage_options: Mapping[str, Any] | None,
    known: Sequence[Corpus] = (),
    cache: CacheDir | None = None,
) -> Opened:
    """The `corpora`, `members` and `blends` of a `Period` that streams `source`.

    The corpora that are `known` from earlier periods keep their numbers. New ones follow, in the order in
    which `source` first names them.
    """
    items = list(source) if isinstance(source, list | tuple) else [source]
    mixes = [item for item in items if isinstance(item, Mix)]
    if not items or 0 < len(mixes) < len(items):
        raise UsageError("A source is a corpus, a list of corpora, a Mix or a list of Mixes.")
    corpora = list(known)
    numbers = {(corpus.url, corpus.fingerprint): number for number, corpus in enumerate(known)}

    samples: dict[Sampled, Corpus] = {}

    def opened(location: Any) -> Corpus:
        if not isinstance(location, Sampled):
            return with_cache(_open(location, storage_options, corpora), cache)
        if location not in samples:
            samples[location] = _sample(opened(location.source), location.fraction)
        return samples[location]

    def shares_by_number(weighted: list[tuple[Any, Fraction]]) -> dict[int, Fraction]:
        """Each corpus's share, by its number. One that several inner `Mix`es name gets the sum."""
        shares: dict[int, Fraction] = {}
        named: dict[int, Corpus] = {}
        for location, share in weighted:
            if isinstance(location, Mix):
                inner = shares_by_number(shares_of(location.weights))
            elif not len(corpus := opened(location)):
                if share:
                    raise UsageError(
                        f"{corpus.name} has no documents, so it cannot be streamed. Loosen its filter."
                    )
                inner = {}
            else:
                number = numbers.setdefault((corpus.url, corpus.fingerprint), len(corpora))
                if number in named:
                    raise _named_twice(named[number], corpus)
                named[number], inner = corpus, {number: Fraction(1)}
                corpora.extend([corpus] if number == len(corpora) else [])
                # A source may get its name at any place that mentions it.
                if query_of(corpus).name and not query_of(corpora[number]).name:
                    corpora[number] = corpus
            for number, inner_share in inner.items():
                shares[number] = shares.get(number, 0) + share * inner_share
        return shares

    members = () if mixes else tuple(sorted(shares_by_number([(item, Fraction(1)) for item in items])))
    blends = []
    for mix in mixes:
        first = shares_by_number(shares_of(mix.weights))
        last = shares_by_number(shares_of(mix.to)) if mix.to else first
        ends = {at: (first.get(at, Fraction()), last.get(at, Fraction())) for at in sorted(first | last)}
        shares = {at: (begin + end) / 2 for at, (begin, end) in ends.items() if begin or end}
        blends.append(
            Blend(
                shares,
                mix.tokens,
                {at: (end - begin) / 2 for at, (begin, end) in ends.items() if end != begin},
            )
        )
    return tuple(corpora), members, tuple(blends)


def _named_twice(first: Corpus, second: Corpus) -> UsageError:
    if first.name == second.name:
        return UsageError(f"{first.name} is named twice. Name it once, in a Mix if it should repeat.")
    return UsageError(
        f"Two sources choose the same documents of {first.url}: ({first.name}) and ({second.name}). Correct "
        "one of the filters, or keep one with the sum of the weights."
    )


def _sample(corpus: Corpus, fraction: float) -> Corpus:
    """A part of a source by its tokens, for `Mix.scaled`."""
    if not len(corpus):
        return corpus
    sample = corpus.resample((), temperature=1, tokens=max(round(corpus.num_tokens * fraction), 1))
    if not len(sample):
        raise UsageError(
            f"{fraction:g} of {corpus.name} is less than one document. Scale the mixture by more."
        )
    return sample.named(corpus.name)


def _open(location: Any, storage_options: Mapping[str, Any] | None, known: Sequence[Corpus]) -> Corpus:
    if isinstance(location, Corpus):
        return location
    if not isinstance(location, str) and not hasattr(location, "__fspath__"):
        weights = isinstance(location, Mapping)
        advice = "Wrap weights in Mix(...)." if weights else "Run `build` on the text first."
        raise UsageError(f"A corpus is a path, a URL or a Corpus, not a {type(location).__name__}. {advice}")
    # Each stage and each fork of a long run names its corpora again, so one that is open and unchanged is
    # reused.
    store = open_store(location, storage_options)
    unchanged = (each for each in known if each.url == store.url and has_fingerprint(store, each.fingerprint))
    found = next(unchanged, None)
    return Corpus(location, storage_options=storage_options) if found is None else found
