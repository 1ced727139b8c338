"""From a stream's `source` argument to its corpora and stages."""

from collections.abc import Mapping
from typing import Any

from ...shards import Corpus, UsageError
from ...shards.store import Location
from .mix import Blend, Mix, shares_of

Source = Location | Corpus | Mix | list[Any] | tuple[Any, ...]


def open_sources(
    source: Source, storage_options: Mapping[str, Any] | None
) -> tuple[tuple[Corpus, ...], tuple[Blend, ...]]:
    """The corpora in order of first mention, and the stages if `source` is a mixture."""
    items = list(source) if isinstance(source, list | tuple) else [source]
    mixes = [item for item in items if isinstance(item, Mix)]
    if not items or 0 < len(mixes) < len(items):
        raise UsageError("A source is a corpus, a list of corpora, a Mix or a list of Mixes.")
    corpora: dict[str, Corpus] = {}

    def number_all(locations: Any) -> list[int]:
        numbers = []
        for location in locations:
            corpus = _open(location, storage_options)
            corpora.setdefault(corpus.url, corpus)
            number = list(corpora).index(corpus.url)
            if number in numbers:
                raise UsageError(f"{corpus.url} is named twice. Name it once, in a Mix if it should repeat.")
            numbers.append(number)
        return numbers

    blends: list[Blend] = []
    for mix in mixes:
        shares = sorted(zip(number_all(mix.weights), shares_of(mix), strict=True))
        blends.append(({number: share for number, share in shares if share}, mix.tokens))
    if not mixes:
        number_all(items)
    return tuple(corpora.values()), tuple(blends)


def _open(location: Any, storage_options: Mapping[str, Any] | None) -> Corpus:
    if isinstance(location, Corpus):
        return location
    if not isinstance(location, str) and not hasattr(location, "__fspath__"):
        advice = (
            "Wrap weights in Mix(...)." if isinstance(location, Mapping) else "Run `build` on the text first."
        )
        raise UsageError(f"A corpus is a path, a URL or a Corpus, not a {type(location).__name__}. {advice}")
    return Corpus(location, storage_options=storage_options)
