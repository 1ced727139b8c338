"""Which sources of a stream have documents in common, as two views of one corpus often do.

A stored copy of a view counts too, since it records where each of its documents came from.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np

from ....shards import Corpus
from ....shards.arrays import Array, Ints
from ....shards.corpus import query_of, reader_of, view_of
from ....shards.lazy import cached_property
from ....shards.storage.cache import StoredArrays
from ..keys import hash_of
from ..plan_cache import CachedArrays
from .kinship import PAGE, Kinship, Page

#: With fewer documents than this, counting them is about as quick as loading the result.
_WORTH_CACHING = 1 << 20


class Overlaps:
    """Finds the sources that have documents in common. A source is given by its index in `corpora`."""

    def __init__(self, corpora: Sequence[Corpus]) -> None:
        self._corpora = corpora
        self._found: dict[str, CachedArrays] = {}

    @cached_property
    def kinship(self) -> Kinship:
        return Kinship.among(self._corpora)

    def between(self, asked: Collection[int], others: Collection[int]) -> list[int]:
        """The sources `asked` that have a document which another source, among `others`, has too."""
        roots = {source: self.kinship.roots_of(self._corpora[source]) for source in sorted({*asked, *others})}
        users = Counter(root for each in roots.values() for root in each)
        related = [source for source, each in roots.items() if any(users[root] > 1 for root in each)]
        asked, others = ([source for source in related if source in given] for given in (asked, others))
        if not (asked and others):
            return []
        names = [self._corpora[source].fingerprint for source in related]
        key = hash_of("overlaps", names, asked, others, self.kinship.earlier)
        if key not in self._found:
            cached = sum(len(self._corpora[source]) for source in related) >= _WORTH_CACHING
            stored = StoredArrays(reader_of(self._corpora[0]).store, key)
            self._found[key] = CachedArrays(stored, partial(self._find, asked, others), cached)
        return [source for source, has in zip(asked, self._found[key].arrays()["has"], strict=True) if has]

    def _find(self, asked: Collection[int], others: Collection[int]) -> dict[str, Array]:
        counts = _DocumentCounts(self.kinship)
        for source in others:
            counts.add(self._corpora[source])
        # A source that is among the others has counted each of its own documents once.
        return {"has": np.array([counts.most(self._corpora[at]) > (at in others) for at in asked], np.uint8)}

    def each_once(self, members: Sequence[int]) -> list[Corpus]:
        """All sources, with each of the `members` narrowed to the documents that no earlier member has."""
        corpora, counts = list(self._corpora), _DocumentCounts(self.kinship)
        for source in self.between(members, members):
            corpora[source] = view_of(corpora[source], partial(counts.lacks, corpora[source]))
            counts.add(corpora[source])
        return corpora

    def save(self) -> list[str]:
        """Store the answers that took long with the first corpus. Returns the files' names."""
        return [found.save() for found in self._found.values() if found.cached]


class _DocumentCounts:
    """For each document, in one byte, whether none, one or several of the added corpora have it."""

    def __init__(self, kinship: Kinship) -> None:
        self._kinship = kinship
        self._pages: dict[Page, Array] = defaultdict(partial(np.zeros, PAGE, np.uint8))

    def add(self, corpus: Corpus) -> None:
        for shard in query_of(corpus).shards():
            for page, cells, _ in self._cells(corpus, shard):
                page[cells] = np.minimum(page[cells] + 1, 2)

    def most(self, corpus: Corpus) -> int:
        """The highest count of any of a corpus's documents."""
        shards = query_of(corpus).shards()
        return max(
            (int(page[cells].max()) for shard in shards for page, cells, _ in self._cells(corpus, shard)),
            default=0,
        )

    def lacks(self, corpus: Corpus, shard: int) -> Array:
        """For each document that a shard stores, whether the view has it and no added corpus does."""
        mask = np.zeros(reader_of(corpus).manifest.shards[shard].documents, bool)
        for page, cells, documents in self._cells(corpus, shard):
            mask[documents] = page[cells] == 0
        return mask

    def _cells(self, corpus: Corpus, shard: int) -> Iterator[tuple[Array, Ints, Ints]]:
        """Where a shard's chosen documents are counted: a page, cells of it, and their own numbers."""
        mask = query_of(corpus).mask(shard)
        for page, cells, numbers in self._kinship.pages(corpus, shard) if mask.any() else ():
            if (chosen := mask[numbers]).any():
                yield self._pages[page], cells[chosen], numbers[chosen]
