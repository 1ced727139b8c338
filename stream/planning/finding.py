"""Finds the sources that a loader state names, wherever they are by now, and in the form that the run had."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from ...shards import Corpus, DataError, UsageError
from ...shards.advice import option, spelled
from ...shards.corpus import reader_of, with_cache
from ...shards.format.past import find_form, prefixes
from ...shards.format.reader import ShardReader
from ...shards.storage.store import Location
from ...shards.storage.urls import is_url, without_credentials
from ...shards.views.recording import ViewRecord, record_of, restore
from .opening import Opener

Locations = Mapping[Location, Location | Corpus]


def find_sources(
    records: Sequence[ViewRecord], own: Sequence[Corpus], opener: Opener, locations: Locations
) -> list[Corpus]:
    """The corpus or view for each record. The stream's `own` sources are looked through first."""
    found: dict[int, Corpus] = {}
    # Copies of a corpus have one fingerprint, so a source that has stayed in its place chooses first.
    for in_place in (True, False):
        for number, record in reversed(list(enumerate(records))):
            alike = (each for each in own if each.fingerprint == (record.fingerprint or record.stored))
            free = (
                each
                for each in alike
                if each not in found.values() and (each.url == record.url or not in_place)
            )
            if number not in found and (corpus := next(free, None)):
                found[number] = corpus
    finder = _Finder(records, own, opener, locations)
    return [
        found[number] if number in found else finder.find(record) for number, record in enumerate(records)
    ]


class _Finder:
    def __init__(
        self, records: Sequence[ViewRecord], own: Sequence[Corpus], opener: Opener, locations: Locations
    ) -> None:
        self._opener, self._readers = opener, {each.url: reader_of(each) for each in own}
        self._moved = {_normal(old): new for old, new in locations.items()}
        # `storage_options` hold credentials, so they go only to a store that they were given for. That is
        # one of the stream's own, or else the only one that the run has.
        places: list[str | Corpus] = [each.url for each in own] or [self._place(each.url) for each in records]
        self._stores = {_store_of(each) for each in places if isinstance(each, str) and is_url(each)}
        if opener.storage_options and not own and len(self._stores) > 1:
            raise UsageError(
                f"The run's sources lie in {' and '.join(sorted(self._stores))}, and storage_options are for "
                "one store. Give each its own, as in locations={url: Corpus(url, storage_options=...)}."
            )

    def find(self, record: ViewRecord) -> Corpus:
        place = self._place(record.url)
        for reader in self._candidates(record, place):
            if form := find_form(reader.store, reader.manifest, record.stored):
                reader = reader if form is reader.manifest else ShardReader(reader.store, form, reader.cache)
                return _restore_view(reader, record)
        raise UsageError(
            f"The run has read {_describe(record)}, and the corpus that is now at {_url(place)} is another: "
            f"it was rebuilt. {_where_it_went(record)}"
        )

    def _candidates(self, record: ViewRecord, place: Any) -> Iterator[ShardReader]:
        yield from list(self._readers.values())
        if isinstance(place, Corpus):
            yield reader_of(place)
        elif _url(place) not in self._readers:
            options = self._opener.storage_options if _store_of(place) in self._stores else None
            try:
                corpus = with_cache(Corpus(place, storage_options=options), self._opener.cache)
            except DataError as error:
                raise UsageError(
                    f"The run has read {_describe(record)}, which is missing. {error} "
                    f"{_where_it_went(record)}"
                ) from None
            yield self._readers.setdefault(corpus.url, reader_of(corpus))

    def _place(self, url: str) -> str | Corpus:
        """Where a corpus is by now. A location may also be given for a folder above it."""
        for old in sorted(self._moved, key=len, reverse=True):
            new = self._moved[old]
            if url == old or (url.startswith(f"{old}/") and not isinstance(new, Corpus)):
                return new if isinstance(new, Corpus) else os.fspath(new).rstrip("/") + url[len(old) :]
        return url


def _restore_view(reader: ShardReader, record: ViewRecord) -> Corpus:
    finding = "those steps now choose other documents"
    try:
        view = restore(reader, record)
        if view.fingerprint == (record.fingerprint or record.stored):
            return view
    except UsageError as error:
        finding = str(error).rstrip(".")
    raise UsageError(
        f"The run has read {_describe(record)}, and a column of that view has since been replaced: "
        f"{finding}. Annotate the corpus with the earlier values again, and give the new ones another name. "
        f"Or restore a copy of the earlier corpus. {_where_it_went(record)}"
    )


def earlier_forms(corpus: Corpus) -> Iterator[Corpus]:
    """What the steps of a corpus or view made of it before each append, the latest first."""
    reader = reader_of(corpus)
    for form in reversed(prefixes(reader.manifest)):
        record = record_of(corpus)
        try:
            # The record's key is that of the present choice.
            yield restore(
                ShardReader(reader.store, form, reader.cache),
                ViewRecord("", record.stored, record.steps, name=record.name),
            )
        except (UsageError, IndexError):
            # The view lists documents that came with the append.
            return


def _normal(location: Location) -> str:
    text = os.fspath(location)
    return (
        without_credentials(text).rstrip("/") if is_url(text) else os.path.abspath(os.path.expanduser(text))
    )


def _url(place: str | Corpus) -> str:
    return place.url if isinstance(place, Corpus) else _normal(place)


def _store_of(url: str) -> str:
    """The protocol of a URL with its host or bucket. A chain of protocols counts as a store of its own."""
    url = without_credentials(url)
    return url if "::" in url else "://".join(urlsplit(url)[:2])


def _describe(record: ViewRecord) -> str:
    what = f"{'a view of ' * bool(record.steps)}{record.url}"
    return f"{record.name} ({what})" if record.name else what


def _where_it_went(record: ViewRecord) -> str:
    call = f"TokenStream.from_state(state, locations={{{record.url!r}: NEW}})"
    how = spelled(
        python=f"{call}, and resume from the state of its loader", command=f"{option('location')} OLD=NEW"
    )
    return f"Put the run's corpus back there, or say where it is with {how}."
