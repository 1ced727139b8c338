"""Checking every byte of a corpus against its manifest."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import xxhash

from ..arrays import starts_of
from ..errors import DataError
from .block import LABEL_SIZE, parse_blocks
from .manifest import digest
from .reader import WRONG_CHECKSUM, Member, ShardReader, decompress
from .tar import SECTOR

_THREADS = 4
_BLOCKS_AT_ONCE = 64


def verify_corpus(reader: ShardReader, progress: Callable[[int], None] = lambda size: None) -> None:
    """Raise a `DataError` with a line for each bad file. `progress` gets the size of each shard checked."""
    manifest = reader.manifest
    if reader.cache:
        reader = ShardReader(reader.store, manifest)  # A good copy must not hide damage in the stored file.
    side_files = {file: None for shard in manifest.shards for file in shard.side_files().items()}
    checks: list[Callable[[], object]] = [
        partial(reader.read_checked, manifest.tokenizer.file, manifest.tokenizer.digest),
        *(partial(_verify_shard, reader, shard) for shard in range(len(manifest.shards))),
        *(partial(reader.read_checked, *file) for file in side_files),
    ]
    sizes = [0, *(shard.size for shard in manifest.shards), *(0 for _ in side_files)]
    findings = []
    with ThreadPoolExecutor(_THREADS) as pool:
        for finding, size in zip(pool.map(_finding, checks), sizes, strict=True):
            findings.append(finding)
            progress(size)
    if any(findings):
        raise DataError("\n".join(dict.fromkeys(filter(None, findings))))


def _finding(check: Callable[[], object]) -> str | None:
    try:
        check()
    except DataError as error:
        return str(error)
    return None


def _verify_shard(reader: ShardReader, number: int) -> None:
    store, shard = reader.store, reader.manifest.shards[number]
    wrong_size = f"it does not have the {shard.size:,} bytes written"
    archive = store.read_intact(shard.file, lambda data: len(data) == shard.size, wrong_size)

    first, stop = reader.block_starts[number : number + 2]
    bounds = (SECTOR * starts_of(reader.sectors[first:stop])).tolist()
    hasher = xxhash.xxh3_128()
    lengths = []
    for begin in range(0, shard.blocks, _BLOCKS_AT_ONCE):
        group = range(begin, min(begin + _BLOCKS_AT_ONCE, shard.blocks))
        payloads = decompress([Member(store, shard, i, archive[bounds[i] : bounds[i + 1]]) for i in group])
        for payload in payloads:
            hasher.update(memoryview(payload)[LABEL_SIZE:])
        blocks = parse_blocks(payloads)
        lengths.append(blocks.length[blocks.offset == 0])
    if hasher.hexdigest() != shard.id or digest(archive) != shard.checksum:
        raise store.damaged(shard.file, WRONG_CHECKSUM)
    if not np.array_equal(np.concatenate(lengths), reader.index(number).length):
        raise store.damaged(shard.index_file, f"its lengths are not those in {shard.file}")
