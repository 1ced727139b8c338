"""`Kinship`: recognises one document in several stored corpora, such as a corpus and a stored view of it.

A document is known by its root, which is the corpus that it was first built into, and by its number there.
The documents of a root are divided into pages, so that memory is taken only where a corpus has some.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ....shards import Corpus
from ....shards.arrays import Ints
from ....shards.corpus import reader_of
from ....shards.views.lineage import Lineage

PAGE = 1 << 20
#: The fingerprint of a root, and the number of one of its pages.
Page = tuple[str, int]


class Kinship(NamedTuple):
    """An append gives a corpus a new fingerprint, so its old documents have two roots. This joins them."""

    #: For a root: the documents and fingerprint of each earlier form that another corpus is known by.
    earlier: dict[str, list[tuple[int, str]]]

    @staticmethod
    def among(corpora: Iterable[Corpus]) -> "Kinship":
        readers = {reader_of(each).manifest.fingerprint: reader_of(each) for each in corpora}
        lineages = [Lineage(reader) for reader in readers.values()]
        forms: dict[str, list[tuple[int, str]]] = {root: [] for each in lineages for root in each.roots}
        if len(forms) > 1:
            forms |= {root: found for each in lineages for root, found in each.prefixes().items()}
        uses = Counter([*forms, *(name for each in forms.values() for name in {name for _, name in each})])
        shared = {
            root: [each for each in found if uses[each[1]] > 1] for root, found in sorted(forms.items())
        }
        return Kinship({root: found for root, found in shared.items() if found})

    def roots_of(self, corpus: Corpus) -> set[str]:
        """The roots that a corpus may have documents of."""
        roots = Lineage(reader_of(corpus)).roots
        return {*roots, *(name for root in roots for _, name in self.earlier.get(root, ()))}

    def pages(self, corpus: Corpus, shard: int) -> Iterator[tuple[Page, Ints, Ints]]:
        """Each page that has documents of a shard, with their numbers in the page and in the shard."""
        lineage = Lineage(reader_of(corpus))
        roots, numbers = lineage.of_shard(shard)
        for root in np.flatnonzero(np.bincount(roots)).tolist():
            of_root = np.flatnonzero(roots == root)
            found = numbers[of_root]
            for page, first, stop in self._stretches(lineage.roots[root], found.min(), found.max() + 1):
                if len(here := of_root[(first <= found) & (found < stop)]):
                    yield page, numbers[here] % PAGE, here

    def built_pages(self, corpus: Corpus, shard: int) -> Iterator[tuple[Page, int, range]]:
        """`pages` for a shard that is no copy, whose documents are consecutive in each page."""
        reader = reader_of(corpus)
        begin, end = reader.document_starts[shard : shard + 2].tolist()
        for page, first, stop in self._stretches(reader.manifest.fingerprint, begin, end):
            yield page, first % PAGE, range(first - begin, stop - begin)

    def _stretches(self, root: str, first: int, stop: int) -> Iterator[tuple[Page, int, int]]:
        """Divide a root's documents by page, and by the earliest form of the root that had them."""
        for documents, name in [*self.earlier.get(root, ()), (stop, root)]:
            while first < min(documents, stop):
                end = min(documents, stop, (first // PAGE + 1) * PAGE)
                yield (name, int(first // PAGE)), first, end
                first = end


#: Plan versions before 3 take a corpus that was appended to for a new one.
WITHOUT_APPENDS = Kinship({})
