"""Opens a stream's `source` argument: a corpus, a list of corpora, a `Mix` or a list of `Mix`es."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from ...shards import Corpus, UsageError
from ...shards.corpus import with_cache
from ...shards.format.manifest import has_fingerprint
from ...shards.storage.block_cache import CacheDir
from ...shards.storage.opening import open_store
from ...shards.storage.store import Location
from .mixtures.mix import Blend, Mix, shares_of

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

    def shares_by_number(weighted: list[tuple[Any, Fraction]]) -> dict[int, Fraction]:
        """Each corpus's share, by its number. One that several inner `Mix`es name gets the sum."""
        shares: dict[int, Fraction] = {}
        named = set()
        for location, share in weighted:
            if isinstance(location, Mix):
                inner = shares_by_number(shares_of(location))
            else:
                corpus = with_cache(_open(location, storage_options, corpora), cache)
                number = numbers.setdefault((corpus.url, corpus.fingerprint), len(corpora))
                if number in named:
                    advice = "Name it once, in a Mix if it should repeat."
                    raise UsageError(f"{corpus.url} is named twice. {advice}")
                named.add(number)
                corpora.extend([corpus] if number == len(corpora) else [])
                inner = {number: Fraction(1)}
            for number, inner_share in inner.items():
                shares[number] = shares.get(number, 0) + share * inner_share
        return shares

    members = () if mixes else tuple(sorted(shares_by_number([(item, Fraction(1)) for item in items])))
    blends = []
    for mix in mixes:
        shares = sorted(shares_by_number(shares_of(mix)).items())
        blends.append(({number: share for number, share in shares if share}, mix.tokens))
    return tuple(corpora), members, tuple(blends)


def _open(location: Any, storage_options: Mapping[str, Any] | None, known: Sequence[Corpus]) -> Corpus:
    if isinstance(location, Corpus):
        if not len(location):
            finding = f"A view of {location.url} has no documents, so it cannot be streamed"
            raise UsageError(f"{finding}. Loosen its filter.")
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
