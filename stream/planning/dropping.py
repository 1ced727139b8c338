"""`overflow="drop"`, which narrows each source to a view of the documents that fit in a row.

All that holds for views then holds here too. Counts are exact, a mixture's shares are shares of delivered
tokens, and a fork to longer rows finds the dropped documents still unseen.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...shards import Corpus, UsageError
from ...shards.advice import option
from ...shards.arrays import Array
from ...shards.corpus import choice_of, reader_of, view_by
from ...shards.format.reader import ShardReader
from ...shards.format.records import row_lengths
from ...shards.views.table import ShardTable
from ..core.cutting import Cutting
from .forks.seen import Runs, Seen, times_in_epoch


@dataclass(frozen=True)
class _Fits:
    """A view's filter for documents that fit. With a `second` width, each side has to fit by itself."""

    width: int
    second: int

    def key(self, reader: ShardReader) -> Any:
        return ["fits", self.width, self.second]

    def passes(self, table: ShardTable) -> Array:
        first, second = row_lengths(table.index, bool(self.second))
        fits: Array = (first <= self.width) & (second <= self.second)
        return fits


def fitting(corpus: Corpus, cutting: Cutting) -> Corpus:
    """The view of the documents that `cutting` does not drop. If it drops none, the corpus itself."""
    return view_by(corpus, _Fits(cutting.width, cutting.second)) if cutting.drop else corpus


class Dropping(NamedTuple):
    """The sources that a stream draws on, each with its `fitting` view."""

    views: Mapping[Corpus, Corpus]
    #: After a fork that is not to a mixture, a function that tells what the run has delivered of a corpus.
    seen: Callable[[Corpus], Seen] | None = None

    def require_documents(self, cutting: Cutting, of_each: bool) -> None:
        """Raise if nothing fits. A mixture needs documents `of_each` source, and a list of corpora of any."""
        empty = [corpus.name for corpus, view in self.views.items() if not len(view)]
        if empty and (of_each or len(empty) == len(self.views)):
            other = "" if cutting.sides == "rows" else f", or use {option('overflow', 'truncate')}"
            raise UsageError(
                f"Every document of {' and '.join(empty)} is longer than a row of {cutting.width:,} tokens, "
                f"so all would be dropped. Make the rows longer{other}."
            )

    def left_out(self) -> tuple[int, int]:
        """The documents that are left out, and their tokens. Those that came before a fork do not count."""
        documents = tokens = 0
        for corpus, view in self.views.items():
            documents += len(corpus) - len(view)
            tokens += corpus.num_tokens - view.num_tokens
            if self.seen and len(view) < len(corpus):
                had = _delivered_before(self.seen(corpus), corpus, view)
                documents, tokens = documents - had[0], tokens - had[1]
        return documents, tokens


def _delivered_before(seen: Seen, corpus: Corpus, view: Corpus) -> tuple[int, int]:
    """What this epoch has already delivered of the documents that `view` lacks.

    Returns the number of them that came whole, and the number of their tokens that came.
    """
    documents = tokens = 0
    wide, narrow = choice_of(corpus), choice_of(view)
    assert narrow
    shards = len(reader_of(corpus).manifest.shards)
    for layer, shard in itertools.product(range(wide.layers if wide else 1), seen.touched_shards()):
        lacking = ~narrow.mask(shard) & (wide.mask(layer * shards + shard) if wide else True)
        keys, values = seen.runs_in(corpus, layer * shards + shard)
        had = Runs(keys, (times_in_epoch(values) > 0).astype(np.int64))
        lengths = reader_of(corpus).index(shard).length.astype(np.int64) * lacking
        tokens += int(had.sizes(lengths) @ had.values)
        documents += int(np.sum(lacking & ~Runs.of(keys, 1 - had.values).touched(len(lacking))))
    return documents, tokens
