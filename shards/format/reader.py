"""Checked reads of a corpus's blocks and indexes."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import zstandard

from ..arrays import FRAME_ERRORS, Array, Ints, load_arrays, owner_of, starts_of
from ..errors import DataError
from ..storage.block_cache import BlockCache, CacheDir
from ..storage.store import MissingFileError, Range, Store
from .block import LABEL_SIZE, Payload, label
from .index import ShardIndex
from .manifest import Manifest, Shard, digest, read_manifest
from .tar import SECTOR, unwrap_member

WRONG_CHECKSUM = "its checksum is not the one in the manifest"


class Member(NamedTuple):
    """A block as it was fetched: still compressed, and not yet checked."""

    store: Store
    shard: Shard
    number: int
    data: bytes


def decompress(members: Sequence[Member]) -> Sequence[Payload]:
    """Each block's payload, once it has proved to be intact and the block that was asked for."""
    return _in_one_call(members, functools.partial)()


def decompress_ahead(members: Sequence[Member], pool: Executor) -> Callable[[], Sequence[Payload]]:
    """Start `decompress` on a thread, and return a function that waits for it."""
    return _in_one_call(members, lambda *call: pool.submit(*call).result)


def _in_one_call(members: Sequence[Member], start: Callable[..., Any]) -> Callable[[], Sequence[Payload]]:
    """Decompress all the blocks in one call to zstd, and return a function that gives their payloads.

    With a call for each block, passing the GIL between threads would cost more than the threads save. If
    anything goes wrong, `_one_by_one` does the work again, so that the error names the block.

    `start(function, argument)` makes or schedules the call, and returns a function that gives its result.
    """
    fallback = functools.partial(_one_by_one, members)
    if not members or "multi_decompress_to_buffer" not in zstandard.backend_features:
        return fallback
    try:
        frames = [unwrap_member(shard.id, number, data) for _, shard, number, data in members]
    except ValueError:
        return fallback
    result = start(zstandard.ZstdDecompressor().multi_decompress_to_buffer, frames)

    def wait() -> Sequence[Payload]:
        try:
            payloads = [memoryview(segment) for segment in result()]
        except (*FRAME_ERRORS, ValueError):
            return fallback()
        labels = [label(member.shard.id, member.number) for member in members]
        return payloads if [bytes(each[:LABEL_SIZE]) for each in payloads] == labels else fallback()

    return wait


def _one_by_one(members: Sequence[Member]) -> list[bytes]:
    zstd = zstandard.ZstdDecompressor()
    payloads = []
    for store, shard, number, data in members:
        try:
            payload = zstd.decompress(unwrap_member(shard.id, number, data))
        except ValueError as error:
            raise store.damaged(shard.file, f"block {number} {error}") from None
        except FRAME_ERRORS as error:
            raise store.damaged(shard.file, f"block {number} does not decompress ({error})") from None
        if not payload.startswith(label(shard.id, number)):
            raise store.damaged(shard.file, f"block {number} belongs somewhere else")
        payloads.append(payload)
    return payloads


class ShardReader:
    """Finds and fetches blocks, which it numbers through the whole corpus."""

    def __init__(self, store: Store, manifest: Manifest, cache: CacheDir | None = None) -> None:
        self.store = store
        self.manifest = manifest
        #: Where copies of what is fetched are kept. A local corpus needs none.
        self.cache = cache if store.remote else None
        self._block_cache = self.cache and BlockCache(self.cache, manifest.fingerprint)
        #: (shards + 1,) each: the number of a shard's first block and first document.
        self.block_starts = starts_of([shard.blocks for shard in manifest.shards])
        self.document_starts = starts_of([shard.documents for shard in manifest.shards])
        self._sectors: Array | None = None
        # One lock for each process: a lock that another thread held at a fork is never released in the child.
        self._table_locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker reads the table again, which is quicker than receiving it through a pipe.
        return ShardReader, (self.store, self.manifest, self.cache)

    def read_checked(self, name: str, expected_digest: str) -> bytes:
        """A whole file, from the cache or the store. Raises a `DataError` unless it has this hash."""
        if self._block_cache and (copy := self._block_cache.file(expected_digest)) is not None:
            return copy
        data = self.store.read_intact(name, lambda data: digest(data) == expected_digest, WRONG_CHECKSUM)
        if self._block_cache:
            self._block_cache.add_file(expected_digest, data)
        return data

    @property
    def sectors(self) -> Array:
        """The size of every block's tar member, in sectors."""
        if self._sectors is None:
            with self._table_locks.setdefault(os.getpid(), threading.Lock()):
                if self._sectors is None:
                    table = self.read_checked(self.manifest.table_file, self.manifest.table)
                    self._sectors = load_arrays(table)["sectors"]
        return self._sectors

    def index(self, shard: int) -> ShardIndex:
        entry = self.manifest.shards[shard]
        return ShardIndex.load(self.read_checked(entry.index_file, entry.index))

    def fetch(self, blocks: Ints) -> list[Member]:
        """The given blocks, with all their reads in flight together where the store allows."""
        sectors = self.sectors
        owners = owner_of(self.block_starts, blocks)
        firsts, wanted, ranges = self.block_starts[owners].tolist(), [], []
        for block, owner, first in zip(blocks.tolist(), owners.tolist(), firsts, strict=True):
            shard = self.manifest.shards[owner]
            wanted.append((shard, block - first))
            start = int(sectors[first:block].sum())
            ranges.append(Range(shard.file, SECTOR * start, SECTOR * int(sectors[block])))
        try:
            if self._block_cache:
                return self._fetch_missing(self._block_cache, wanted, ranges)
            found = self.store.read_ranges(ranges)
        except MissingFileError:
            if read_manifest(self.store).fingerprint == self.manifest.fingerprint:
                raise
            raise MissingFileError(
                f"{self.store.url} has been rewritten, and these tokens of its earlier form are gone. A run "
                'goes on with the new form under on_change="fork". Only a copy can give the earlier batches.'
            ) from None
        return [Member(self.store, *block, data) for block, data in zip(wanted, found, strict=True)]

    def _fetch_missing(
        self, cache: BlockCache, wanted: list[tuple[Shard, int]], ranges: list[Range]
    ) -> list[Member]:
        """Take from the cache what it has, and fetch and add the rest."""
        cache.mark_used()
        members = [
            Member(self.store, *block, cache.block(*block, where.size) or b"")
            for block, where in zip(wanted, ranges, strict=True)
        ]
        missing = [number for number, member in enumerate(members) if not member.data]
        found = self.store.read_ranges([ranges[number] for number in missing]) if missing else []
        for number, data in zip(missing, found, strict=True):
            members[number] = members[number]._replace(data=data)
            if cache.has_room():
                # A block that came damaged stays out of the cache. The caller's own check reports it.
                with contextlib.suppress(DataError):
                    decompress([members[number]])
                    cache.add_block(*wanted[number], data)
        return members
