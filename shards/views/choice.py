"""Which documents a view has: worked out from its steps, and cached or stored like a plan."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
import numpy as np

from ..arrays import Array, Ints, starts_of
from ..errors import DataError
from ..format.manifest import digest
from ..format.reader import ShardReader
from ..storage.cache import StoredArrays, user_cache
from .bitmaps import Bitmap, Bitmaps
from .steps import Among, Step
from .table import ShardTable
from .where import Where

# In a corpus of fewer blocks than this, working a choice out is about as quick as loading it.
_WORTH_CACHING = 2048
_REMOTE_THREADS = 16
_LOCAL_THREADS = 4
# Parsing a filter of more characters than this, such as a list of ids, can take longer than running it on a
# shard. It is run on groups of shards with about this many documents.
_LONG_FILTER = 1000
_GROUP_DOCUMENTS = 1 << 21

_T = TypeVar("_T")


def map_shards(
    reader: ShardReader, work: Callable[[int], _T], shards: Iterable[int], most_threads: int = _REMOTE_THREADS
) -> list[_T]:
    """Call `work` for each shard. Threads help, as most time goes to storage, zstd, Arrow or DuckDB."""
    threads = _REMOTE_THREADS if reader.store.remote else min(_LOCAL_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(min(threads, most_threads)) as pool:
        return list(pool.map(work, shards))


class Choice:
    """Some of a corpus's documents. It is safe to use from several threads."""

    def __init__(self, reader: ShardReader, steps: Sequence[Step], bitmaps: Bitmaps, tokens: Array) -> None:
        self.steps = tuple(steps)
        #: (shards,) the number of chosen documents in each shard, and the number of their tokens.
        self.documents = bitmaps.documents
        self.tokens: Ints = tokens.astype(np.int64)
        #: (shards + 1,) the chosen documents before each shard.
        self.starts = starts_of(self.documents)
        #: A hash of the corpus and the documents chosen, whichever steps chose them.
        self.fingerprint = digest(f"{reader.manifest.fingerprint} {bitmaps.digest()}".encode())
        self._reader, self._bitmaps = reader, bitmaps
        bitmaps.stores = [reader.store]
        bitmaps.recompute = functools.partial(_recompute_mask, reader, self.steps)

    def mask(self, shard: int, first: int = 0, stop: int | None = None) -> Array:
        """For the documents `first` to `stop` of a shard, whether each is chosen."""
        return self._bitmaps.mask(shard, first, stop)

    def fetch(self, shards: Iterable[int]) -> None:
        """Prepare `mask` for these shards, so that a large remote view sends its requests together."""
        self._bitmaps.fetch(shards)

    def save(self) -> str:
        """Store the choice with its corpus. Returns the file's full name."""
        self._bitmaps.save(self._reader.store)
        return _file_of(self._reader, self.steps).save(self._arrays())

    def cache(self) -> None:
        """Keep the choice in the cache folder, if that can be written."""
        with contextlib.suppress(DataError):
            self._bitmaps.save(user_cache())
            _file_of(self._reader, self.steps).cache(self._arrays())

    def _arrays(self) -> dict[str, Array]:
        return {"tokens": self.tokens, **self._bitmaps.header}


def _file_of(reader: ShardReader, steps: Sequence[Step]) -> StoredArrays:
    facts = [reader.manifest.fingerprint, *(step.key(reader) for step in steps)]
    key = f"view-{digest(msgspec.json.encode(facts))}"
    return StoredArrays(reader.store, key, label=("name", f"plans/{key}.zst"))


def find_choice(reader: ShardReader, steps: Sequence[Step]) -> Choice | None:
    """The choice that these steps make, if the cache folder or the corpus has it."""
    if arrays := _file_of(reader, steps).find():
        return Choice(reader, steps, Bitmaps(np.diff(reader.document_starts), arrays), arrays["tokens"])
    return None


def make_choice(reader: ShardReader, steps: Sequence[Step], known: Choice | None) -> Choice:
    """Apply the steps to every shard. `known` is the result of the first few steps, or None."""
    remaining = steps[len(known.steps) :] if known else steps
    remaining = [
        _run_on_groups(reader, step)
        if isinstance(step, Where) and len(step.expression) > _LONG_FILTER
        else step
        for step in remaining
    ]

    def choose(number: int) -> tuple[Bitmap, int]:
        table = ShardTable(reader, number)
        mask = _apply_steps(table, remaining, known.mask(number) if known else None)
        bitmap = Bitmap.of(mask)
        if not bitmap.frame:
            return bitmap, table.shard.tokens if bitmap.documents else 0
        return bitmap, int(np.dot(table.index.length.astype(np.int64), mask))

    bitmaps, tokens = zip(*map_shards(reader, choose, range(len(reader.manifest.shards))), strict=True)
    choice = Choice(reader, steps, Bitmaps.of(np.diff(reader.document_starts), bitmaps), np.array(tokens))
    if reader.block_starts[-1] >= _WORTH_CACHING:
        choice.cache()
    return choice


def _run_on_groups(reader: ShardReader, where: Where) -> Among:
    """The documents that pass a filter, worked out with one query for many shards."""
    starts = reader.document_starts
    bitmaps: list[Bitmap] = []
    for _, group in itertools.groupby(range(len(starts) - 1), lambda at: starts[at] // _GROUP_DOCUMENTS):
        rows = map_shards(reader, lambda number: where.rows_of(ShardTable(reader, number)), group)
        bitmaps += map(Bitmap.of, where.passes_together(reader, rows))
    return Among(Bitmaps.of(np.diff(starts), bitmaps))


def _apply_steps(table: ShardTable, steps: Sequence[Step], mask: Array | None = None) -> Array:
    """Which documents of a shard are in `mask` and pass all the steps."""
    mask = np.ones(table.shard.documents, bool) if mask is None else mask
    for step in steps:
        if mask.any():
            mask &= step.passes(table)
    return mask


def _recompute_mask(reader: ShardReader, steps: Sequence[Step], shard: int) -> Array:
    return _apply_steps(ShardTable(reader, shard), steps)
