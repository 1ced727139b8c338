"""Corpora of any size and document length, made from the tokens of real text."""

import itertools
import os
import shutil
from pathlib import Path

import numpy as np

from tokenfeed.shards import Corpus
from tokenfeed.shards.arrays import Array, Ints
from tokenfeed.shards.corpus import query_of, reader_of
from tokenfeed.shards.format.block import BLOCK_TOKENS
from tokenfeed.shards.format.documents import Documents
from tokenfeed.shards.format.manifest import MANIFEST, Counts, Input, Provenance
from tokenfeed.shards.format.writer import SHARD_BLOCKS, Schema, ShardWriter, WrittenShard, publish
from tokenfeed.shards.scan import scan
from tokenfeed.shards.storage.opening import open_store
from tokenfeed.stream import Pack

from ..data import Data, made

PACK = Pack(2048, batch_size=8)
_SHARDS = 4
_QUICK_SHARD_BLOCKS = 8


def brief(tokens: int) -> str:
    """Such as 100B."""
    unit, letter = next(pair for pair in [(10**12, "T"), (10**9, "B"), (10**6, "M")] if tokens >= pair[0])
    return f"{tokens / unit:.4g}{letter}"


def all_ids(corpus: Corpus) -> Array:
    return np.concatenate([documents.ids for documents in scan(query_of(corpus))])


def cut(ids: Array, mean: int, eos: int) -> tuple[Array, Ints]:
    """The ids as documents that end in EOS, and their lengths: log-normal, as those of web pages are."""
    # RandomState, unlike Generator, gives the same numbers in every version of numpy.
    draws = np.random.RandomState(mean).lognormal(np.log(mean) - 0.5, 1, 2 * len(ids) // mean + 1)
    ends = np.cumsum(np.ceil(draws).astype(np.int64))
    ends = np.append(ends[ends < len(ids)], len(ids))
    return np.insert(ids, ends, eos), np.diff(ends, prepend=0) + 1


def write(path: Path, like: Corpus, ids: Array, lengths: Ints, shard_blocks: int = SHARD_BLOCKS) -> None:
    """Store documents as a corpus with the tokenizer of `like`."""
    writer = ShardWriter(open_store(path), Schema(like.tokenizer, shard_blocks=shard_blocks))
    none, lines = np.zeros_like(lengths), np.arange(len(lengths)) + 1
    writer.add(Documents(ids=ids, lengths=lengths, prefix=none, suffix=none + 1, inputs=none, lines=lines))
    _publish(path, like, writer.close())


def _publish(path: Path, like: Corpus, shards: list[WrittenShard]) -> None:
    documents = sum(each.shard.documents for each in shards)
    counts = Counts(read=documents, stored=documents)
    provenance = Provenance(inputs=[Input(name="text")], options={}, counts=counts)
    tokenizer = reader_of(like).store.read(like.tokenizer.file)
    publish(open_store(path), Schema(like.tokenizer), tokenizer, shards, provenance)


def recut(data: Data, mean: int) -> Corpus:
    """About four shards of the code, in documents of `mean` tokens on average."""

    def make(path: Path) -> None:
        code, blocks = data.corpus("code"), _QUICK_SHARD_BLOCKS if data.quick else SHARD_BLOCKS
        ids = all_ids(code)[: _SHARDS * blocks * BLOCK_TOKENS]
        write(path, code, *cut(ids, mean, code.tokenizer.eos_id), blocks)

    return Corpus(made(data.folder / "scale" / f"documents-of-{mean}", make))


def repeated(data: Data, tokens: int, mean: int = 1000) -> Corpus:
    """A corpus whose manifest lists the full shards of `recut` over and over, until it has `tokens`.

    A shard's file is named for its content, so each needs one hard link however often it is listed.
    """

    def make(path: Path) -> None:
        base = recut(data, mean)
        reader = reader_of(base)
        shutil.copytree(base.url, path, copy_function=os.link, ignore=shutil.ignore_patterns(MANIFEST))
        bounds = itertools.pairwise(reader.block_starts)
        full = [
            WrittenShard(shard, reader.sectors[first:stop])
            for shard, (first, stop) in zip(reader.manifest.shards[:-1], bounds, strict=False)
        ]
        times = -(-tokens // sum(each.shard.tokens for each in full))
        _publish(path, base, full * times)

    return Corpus(made(data.folder / "scale" / f"documents-of-{mean}-to-{brief(tokens)}", make))


def sizes(data: Data) -> list[int]:
    """The tokens of the corpora that show how costs grow."""
    return [10**7, 10**8, 2 * 10**9] if data.quick else [10**10, 10**11, 10**12]
