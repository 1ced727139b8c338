"""`KinCounts`: adds up what several stored corpora have delivered of the documents that they share.

Each corpus is moved into the numbering of its roots once, and each is read back from there once. So the work
grows with the number of corpora, and not with the number of their pairs.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ....shards import Corpus
from ....shards.corpus import reader_of
from ....shards.lazy import Memo
from .kinship import Kinship, Page
from .seen import Runs, Seen

#: The sums of the pages that were needed last stay in memory, up to this many runs.
_RUNS_KEPT = 1 << 24


class KinCounts:
    def __init__(self, kinship: Kinship) -> None:
        self._kinship = kinship
        #: For each page, the compressed `Runs` that add up to its counts.
        self._parts: dict[Page, list[bytes]] = defaultdict(list)
        self._sums: Memo[Page, Runs] = Memo(_RUNS_KEPT)

    def add(self, corpus: Corpus, seen: Seen) -> "KinCounts":
        """Add a corpus's counts. All must be added before the first is read."""
        for shard in seen.touched_shards():
            runs = seen.runs(shard)
            if reader_of(corpus).manifest.shards[shard].lineage is None:
                for page, first, documents in self._kinship.built_pages(corpus, shard):
                    self._parts[page].append(runs.shifted(documents, first).dump())
                continue
            for page, cells, numbers in self._kinship.pages(corpus, shard):
                cells, firsts = np.unique(cells, return_index=True)
                self._parts[page].append(runs.moved(numbers[firsts], cells).dump())
        return self

    def counts(self, corpus: Corpus, shard: int) -> Iterator[Runs]:
        """Runs that add up to the counts of a shard's documents."""
        if reader_of(corpus).manifest.shards[shard].lineage is None:
            for page, first, documents in self._kinship.built_pages(corpus, shard):
                if page in self._parts:
                    yield self._sum(page).shifted(range(first, first + len(documents)), documents.start)
        elif self._parts:
            found = self._kinship.pages(corpus, shard)
            yield from (self._sum(page).moved(*numbers) for page, *numbers in found if page in self._parts)

    def _sum(self, page: Page) -> Runs:
        if (found := self._sums.get(page)) is None:
            found = Runs.total([Runs.load(part) for part in self._parts[page]])
            self._sums.put(page, found, len(found.keys))
        return found
