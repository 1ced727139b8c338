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
from ..errors import DataError, UsageError
from ..format.manifest import digest
from ..format.reader import ShardReader
from ..storage.cache import StoredArrays, user_cache
from .bitmaps import Bitmap, Bitmaps, layers_of
from .steps import MOST_COPIES, Among, AnyStep, Weighing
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
    """Some of a corpus's documents, each with a number of copies. It is safe to use from several threads.

    The copies lie in layers. The first layer has every chosen document, the second those with at least two
    copies, and so on. Shards are numbered on through the layers, so that each layer is like one more corpus.
    """

    def __init__(
        self,
        reader: ShardReader,
        steps: Sequence[AnyStep],
        bitmaps: Bitmaps,
        tokens: Array,
        key: str | None = None,
    ) -> None:
        self.steps = tuple(steps)
        #: The `choice_key` under which it was found, if that is no longer the one of its steps.
        self.key = key
        self._shards = len(reader.manifest.shards)
        self.layers = len(tokens) // self._shards
        #: (layers * shards,) the chosen tokens of each shard in each layer.
        self.layer_tokens: Ints = tokens.astype(np.int64)
        #: (shards,) the number of chosen documents in each shard, and that of their tokens. Copies count.
        self.documents: Ints = bitmaps.documents.reshape(self.layers, -1).sum(axis=0)
        self.tokens: Ints = self.layer_tokens.reshape(self.layers, -1).sum(axis=0)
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

    def counts(self, shard: int) -> Array:
        """For each document of a stored shard, its number of copies."""
        return self._bitmaps.counts(shard, self._shards)

    def fetch(self, shards: Iterable[int]) -> None:
        """Prepare `mask` for these shards, so that a large remote view sends its requests together."""
        self._bitmaps.fetch(shards)

    def save(self) -> str:
        """Store the choice with its corpus. Returns the file's full name."""
        self._bitmaps.save(self._reader.store)
        return _file_of(self._reader, self.steps, self.key).save(self._arrays())

    def cache(self) -> None:
        """Keep the choice in the cache folder, if that can be written."""
        with contextlib.suppress(DataError):
            self._bitmaps.save(user_cache())
            _file_of(self._reader, self.steps, self.key).cache(self._arrays())

    def _arrays(self) -> dict[str, Array]:
        return {"tokens": self.layer_tokens, **self._bitmaps.header}


def choice_key(reader: ShardReader, steps: Sequence[AnyStep]) -> str:
    """The name under which the result of some steps is cached or stored."""
    return digest(msgspec.json.encode([reader.manifest.fingerprint, *(step.key(reader) for step in steps)]))


def _file_of(reader: ShardReader, steps: Sequence[AnyStep], key: str | None = None) -> StoredArrays:
    name = f"view-{key or choice_key(reader, steps)}"
    return StoredArrays(reader.store, name, label=("name", f"plans/{name}.zst"))


def find_choice(reader: ShardReader, steps: Sequence[AnyStep], key: str | None = None) -> Choice | None:
    """The choice that these steps make, if the cache folder or the corpus has it.

    With a `key`, it is the choice that they made when they had that key, before a column changed.
    """
    if arrays := _file_of(reader, steps, key).find():
        totals = np.resize(np.diff(reader.document_starts), len(arrays["tokens"]))
        return Choice(reader, steps, Bitmaps(totals, arrays), arrays["tokens"], key)
    return None


def make_choice(reader: ShardReader, steps: Sequence[AnyStep], known: Choice | None) -> Choice:
    """Apply the steps to every shard. `known` is the result of the first few steps, or None."""
    remaining = steps[len(known.steps) :] if known else steps
    remaining = [
        _run_on_groups(reader, step)
        if isinstance(step, Where) and len(step.expression) > _LONG_FILTER
        else step
        for step in remaining
    ]

    for step in remaining:
        if isinstance(step, Weighing):
            step.prepare()

    def choose(number: int) -> tuple[list[Bitmap], list[int]]:
        table = ShardTable(reader, number)
        counts = _apply_steps(table, remaining, known.counts(number) if known else None)
        layers = layers_of(counts)
        # A layer with all of a shard's documents or none needs no index.
        tokens = (
            int(np.dot(table.index.length.astype(np.int64), counts > layer))
            if bitmap.frame
            else table.shard.tokens * bool(bitmap.documents)
            for layer, bitmap in enumerate(layers)
        )
        return layers, list(tokens)

    layers, tokens = zip(*map_shards(reader, choose, range(len(reader.manifest.shards))), strict=True)
    bitmaps = Bitmaps.of_layers(np.diff(reader.document_starts), layers)
    choice = Choice(reader, steps, bitmaps, np.ravel(list(itertools.zip_longest(*tokens, fillvalue=0))))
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


def _apply_steps(table: ShardTable, steps: Sequence[AnyStep], counts: Array | None = None) -> Array:
    """The copies of each document of a shard after all the steps, if it had `counts` before them."""
    counts = np.ones(table.shard.documents, np.uint8) if counts is None else counts
    for step in steps:
        if not counts.any():
            break
        if not isinstance(step, Weighing):
            counts *= step.passes(table)
            continue
        counts = step.copies(table, counts > 0).astype(np.int64) * counts
        if counts.max() > MOST_COPIES:
            raise too_many_copies(f"Document {table.documents()[counts.argmax()]:,}", int(counts.max()))
        counts = counts.astype(np.uint8)
    return counts


def too_many_copies(what: str, count: float, cure: str = "Lower its weight") -> UsageError:
    return UsageError(
        f"{what} would come {count:,g} times, and the limit is {MOST_COPIES}. {cure}, or make a source of "
        f"such documents and give that a share in a Mix."
    )


def _recompute_mask(reader: ShardReader, steps: Sequence[AnyStep], shard: int) -> Array:
    layer, shard = divmod(shard, len(reader.manifest.shards))
    return _apply_steps(ShardTable(reader, shard), steps) > layer
