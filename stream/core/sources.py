"""One or more corpora or views, with stored shards, blocks and documents numbered through all of them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...shards import Corpus, UsageError
from ...shards.advice import option, spelled
from ...shards.arrays import Array, Ints, owner_of, starts_of
from ...shards.corpus import choice_of, reader_of, whole_of
from ...shards.format.index import ShardIndex
from ...shards.format.reader import Member, ShardReader
from ...shards.format.tokenizer import tokenizer_difference
from .cutting import Cutting, Pieces, Segments, cut_pieces, too_tight

_READS_AT_ONCE = 16
_DOCUMENTS_ADVISED = 100
_DOCUMENTS_AT_ONCE = 1 << 16


class DocumentNumbers(NamedTuple):
    """How documents are numbered through all sources and their layers."""

    #: (sources + 1,) the number of each source's first document.
    firsts: Ints
    #: (sources,) the documents of each one's stored corpus.
    stored: Ints

    def split(self, documents: Any) -> tuple[Ints, Ints]:
        """For each of these documents, its source and its number in the stored corpus."""
        source = owner_of(self.firsts, documents)
        return source, (documents - self.firsts[source]) % self.stored[source]


class Sources:
    """A stream's corpora, as if they were one. A source is one of them, named by its index in `corpora`.

    A view that repeats documents has several layers, and its shards are listed once for each. So each copy of
    a document has a number of its own here, and planning shuffles the blocks of all layers together.
    """

    def __init__(self, corpora: Sequence[Corpus]) -> None:
        self.corpora = tuple(corpora)
        widest = int(np.argmax([corpus.tokenizer.size for corpus in corpora]))
        #: The corpus whose tokenizer file can spell every id of the stream. Others may lack added tokens.
        self.widest = corpora[widest]
        # A comparison may parse two tokenizer files, so only one of the corpora that are alike is compared.
        kinds = {
            (each.tokenizer, reader_of(each).manifest.block_tokens): at for at, each in enumerate(corpora)
        }
        for source in kinds.values():
            _require_alike(corpora[min(source, widest)], corpora[max(source, widest)])
        special_ids = tuple(sorted({id_ for tokenizer, _ in kinds for id_ in tokenizer.special_ids}))
        self.tokenizer = msgspec.structs.replace(self.widest.tokenizer, special_ids=special_ids)
        self.readers = [reader_of(corpus) for corpus in corpora]
        #: For each source, the documents of its view, or None where it has them all.
        self.choices = [choice_of(corpus) for corpus in corpora]
        self.block_tokens = self.readers[0].manifest.block_tokens
        self.remote = any(reader.store.remote for reader in self.readers)
        self.layers = [choice.layers if choice else 1 for choice in self.choices]
        listed = [
            reader.manifest.shards * layers for reader, layers in zip(self.readers, self.layers, strict=True)
        ]
        shards = [shard for each in listed for shard in each]
        #: The number of each source's first shard, and then the total.
        self.shard_starts = starts_of(list(map(len, listed)))
        #: The stored blocks and documents before each shard, and then the totals.
        self.block_starts = starts_of([shard.blocks for shard in shards])
        self.document_starts = starts_of([shard.documents for shard in shards])
        #: For each shard, the number of tokens that its source's view chooses.
        self.shard_tokens = np.array([shard.tokens for shard in shards], np.int64)
        for source, choice in enumerate(self.choices):
            if choice:
                self.shard_tokens[self.shards_of(source)] = choice.layer_tokens
        #: The blocks and documents before each source, and then the totals.
        self.first_blocks = self.block_starts[self.shard_starts]
        self.first_documents = self.document_starts[self.shard_starts]
        self.numbers = DocumentNumbers(
            self.first_documents, np.diff(self.first_documents) // np.array(self.layers, np.int64)
        )

    def shards_of(self, source: int) -> Ints:
        return np.arange(self.shard_starts[source], self.shard_starts[source + 1])

    def used_shards(self, source: int) -> Ints:
        """The shards in which the source's view chooses something."""
        shards = self.shards_of(source)
        return shards[self.shard_tokens[shards] > 0]

    def fetch(self, blocks: Ints) -> list[Member]:
        """The given blocks, which are in rising order."""
        bounds = blocks.searchsorted(self.first_blocks)

        def fetch_from(source: int) -> list[Member]:
            wanted = blocks[bounds[source] : bounds[source + 1]]
            reader = self.readers[source]
            return reader.fetch((wanted - self.first_blocks[source]) % reader.block_starts[-1])

        involved = np.flatnonzero(np.diff(bounds)).tolist()
        if self.remote and len(involved) > 1:
            with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
                return [member for members in pool.map(fetch_from, involved) for member in members]
        return [member for source in involved for member in fetch_from(source)]

    def chosen(self, blocks: Ints, segments: Segments) -> Array:
        """For each segment of these blocks, whether its source's view has its document."""
        kept, shards = np.ones(len(segments.offset), bool), owner_of(self.block_starts, blocks)
        sources = owner_of(self.shard_starts, shards)
        local_shards = shards - self.shard_starts[sources]
        for source in np.unique(sources).tolist():
            if choice := self.choices[source]:
                choice.fetch(local_shards[sources == source].tolist())
        bounds = starts_of(segments.counts)
        firsts = segments.document[bounds[:-1]] - self.document_starts[shards]
        by_block = np.transpose([sources, local_shards, firsts, bounds[:-1], bounds[1:]])
        for source, shard, first, at, stop in by_block.tolist():
            if choice := self.choices[source]:
                kept[at:stop] = choice.mask(shard, first, first + stop - at)
        return kept

    def cut(self, segments: Segments, cutting: Cutting) -> Pieces:
        """`cut_pieces`, after a check that every document can be cut so."""
        if len(tight := too_tight(segments, cutting)):
            source = int(owner_of(self.first_documents, segments.document[tight[0]]))
            raise _no_room(whole_of(self.corpora[source]), self._too_tight(source, cutting), cutting)
        return cut_pieces(segments, cutting)

    def _too_tight(self, source: int, cutting: Cutting) -> dict[int, int]:
        """The tokens that each row would repeat, for every document of a source that cannot be cut."""
        found: dict[int, int] = {}
        for segments in self.segments_by_blocks(self.used_shards(source).tolist()):
            tight = too_tight(segments, cutting)
            numbers = self.numbers.split(segments.document[tight])[1]
            found.update(
                zip(numbers.tolist(), (segments.prefix + segments.suffix)[tight].tolist(), strict=True)
            )
        return found

    def segments_of(self, shards: Sequence[int], most: int | None = None) -> Iterator[Segments]:
        """For each shard, the segments that its source's view chooses, from the index alone.

        With `most`, only so many of each block's first segments are looked at.
        """
        return (self._segments(shard, index, slice(None), most) for shard, index in self._indexes(shards))

    def segments_by_blocks(self, shards: Sequence[int]) -> Iterator[Segments]:
        """Like `segments_of`, but a few blocks at a time. A whole shard of short lines would take 300 MB."""
        for shard, index in self._indexes(shards):
            step = max(1, len(index.block_parts) * _DOCUMENTS_AT_ONCE // len(index.length))
            for first in range(0, len(index.block_parts), step):
                yield self._segments(shard, index, slice(first, first + step))

    def segments_in(self, blocks: Ints) -> Segments:
        """The chosen segments of some blocks, which are in rising order, from the indexes alone."""
        shards = owner_of(self.block_starts, blocks)
        indexes = self._indexes(np.unique(shards).tolist())
        local = blocks - self.block_starts[shards]
        return Segments.join(
            [self._segments(shard, index, local[shards == shard]) for shard, index in indexes]
        )

    def _indexes(self, shards: Sequence[int]) -> Iterator[tuple[int, ShardIndex]]:
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            yield from zip(shards, (pool.map if self.remote else map)(self.index, shards), strict=True)

    def _segments(
        self, shard: int, index: ShardIndex, blocks: Ints | slice, most: int | None = None
    ) -> Segments:
        counts = index.block_parts[blocks].astype(np.int64).clip(0, most)
        firsts = starts_of(counts)
        first_documents = index.block_document[blocks].astype(np.int64)
        document = np.arange(firsts[-1]) + np.repeat(first_documents - firsts[:-1], counts)
        stored = index.length, index.prefix, index.suffix
        length, prefix, suffix = (values[document].astype(np.int64) for values in stored)
        offset = np.zeros_like(length)
        offset[firsts[:-1]] = index.block_offset[blocks]
        stop = np.minimum(length, offset + self.block_tokens)
        numbers = document + self.document_starts[shard]
        segments = Segments(counts, offset, stop, length, prefix, suffix, numbers)
        source, local_shard = self.locate(shard)
        if choice := self.choices[source]:
            return segments.where(choice.mask(local_shard)[document])
        return segments

    def index(self, shard: int) -> ShardIndex:
        reader, number = self.stored(shard)
        return reader.index(number)

    def stored(self, shard: int) -> tuple[ShardReader, int]:
        """A shard's corpus, and its number among the shards stored there."""
        source, local_shard = self.locate(shard)
        return self.readers[source], local_shard % len(self.readers[source].manifest.shards)

    def locate(self, shard: int) -> tuple[int, int]:
        """A shard's source, and its number through that source's layers."""
        source = int(owner_of(self.shard_starts, shard))
        return source, shard - int(self.shard_starts[source])


def _no_room(corpus: Corpus, repeated: dict[int, int], cutting: Cutting) -> UsageError:
    """The error for documents that cannot be cut. Each remedy that it names works for all of them."""
    document = max(repeated, key=repeated.__getitem__)
    origin, room = corpus.origin(document), cutting.width - repeated[document]
    finding = (
        f"{origin.input} line {origin.line:,} (document {document:,} of {corpus.url}) needs several rows of "
        f"{cutting.width:,} tokens, and each repeats {repeated[document]:,} tokens (special tokens and any "
        "question). That leaves "
    )
    if room < 1:
        finding += "no room for the text."
    else:
        finding += f"room for {room:,}, and {option('overlap', cutting.overlap)} must be smaller."
    if len(repeated) > 1:
        finding += f" In all, {len(repeated):,} documents have too little room."
    cures = [f"use {option('overlap', room - 1)}"] * (room > 0)
    if len(repeated) <= _DOCUMENTS_ADVISED:
        numbers = sorted(repeated)
        choice = spelled(
            python=f"select(exclude={numbers})", command=option("exclude", ",".join(map(str, numbers)))
        )
        cures.insert(0, f"leave out {'those' if numbers[1:] else 'it'} with {choice}")
    else:
        cures.append(f"leave out every document that is longer than a row with {option('overflow', 'drop')}")
    longer = (
        f"if the model allows it, use rows of {repeated[document] + cutting.overlap + 1:,} tokens or more"
    )
    return UsageError(f"{finding} To go on, {', or '.join([*cures, longer])}.")


def _require_alike(first: Corpus, other: Corpus) -> None:
    """Refuse two corpora that cannot be streamed together.

    Another library version can save the same tokenizer with other bytes, so only the ids' meanings count.
    One tokenizer may have more added tokens than the other.
    """
    ours, theirs = first.tokenizer, other.tokenizer
    readers = reader_of(first), reader_of(other)
    files = map(ShardReader.read_checked, readers, (ours.file, theirs.file), (ours.digest, theirs.digest))
    if difference := tokenizer_difference(ours, theirs, lambda: files, rules=False, added=False):
        raise UsageError(
            f"{first.url} and {other.url} have different tokenizers ({ours.name} and {theirs.name}): "
            f"{difference}. Build both with one tokenizer, or with one that only adds tokens to the other."
        )
    one, two = (reader.manifest.block_tokens for reader in readers)
    if one != two:
        finding = f"{first.url} has blocks of {one:,} tokens, and {other.url} of {two:,}"
        raise UsageError(f"{finding}. Rebuild one.")
