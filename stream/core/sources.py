"""One or more corpora, with shards, blocks and documents numbered through all of them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ...shards import Corpus, UsageError
from ...shards.advice import option
from ...shards.arrays import Ints, owner_of, starts_of
from ...shards.corpus import reader_of
from ...shards.index import ShardIndex
from ...shards.reader import Member
from ...shards.tokenizer import tokenizer_difference
from .cutting import Cutting, Pieces, Segments, cut_pieces, too_tight

_READS_AT_ONCE = 16


class Sources:
    def __init__(self, corpora: Sequence[Corpus]) -> None:
        for corpus in corpora[1:]:
            _require_alike(corpora[0], corpus)
        self.corpora = tuple(corpora)
        self.tokenizer = corpora[0].tokenizer
        self.readers = [reader_of(corpus) for corpus in corpora]
        self.block_tokens = self.readers[0].manifest.block_tokens
        self.remote = any(reader.store.remote for reader in self.readers)
        shards = [shard for reader in self.readers for shard in reader.manifest.shards]
        #: (sources + 1,) the number of each source's first shard.
        self.shard_starts = starts_of([len(reader.manifest.shards) for reader in self.readers])
        #: (shards + 1,) each: the blocks, documents and tokens before each shard.
        self.block_starts = starts_of([shard.blocks for shard in shards])
        self.document_starts = starts_of([shard.documents for shard in shards])
        self.token_starts = starts_of([shard.tokens for shard in shards])
        #: (sources + 1,) each: the blocks and documents before each source.
        self.first_blocks = self.block_starts[self.shard_starts]
        self.first_documents = self.document_starts[self.shard_starts]

    def shards_of(self, source: int) -> range:
        return range(self.shard_starts[source], self.shard_starts[source + 1])

    def fetch(self, blocks: Ints) -> list[Member]:
        """The given blocks, which are in rising order."""
        bounds = blocks.searchsorted(self.first_blocks)

        def fetch_from(source: int) -> list[Member]:
            own = blocks[bounds[source] : bounds[source + 1]]
            return self.readers[source].fetch(own - self.first_blocks[source])

        involved = np.flatnonzero(np.diff(bounds)).tolist()
        if self.remote and len(involved) > 1:
            with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
                return [member for members in pool.map(fetch_from, involved) for member in members]
        return [member for source in involved for member in fetch_from(source)]

    def pieces_of(self, shards: Sequence[int], cutting: Cutting) -> Iterator[Pieces]:
        """Each shard's pieces, from its index alone."""
        for segments in self.segments_of(shards):
            if len(tight := too_tight(segments, cutting)):
                document, wrapping = (
                    segments.document[tight[0]],
                    (segments.prefix + segments.suffix)[tight[0]],
                )
                source = owner_of(self.first_documents, document)
                number = int(document - self.first_documents[source])
                raise _no_room(self.corpora[source], number, int(wrapping), cutting)
            yield cut_pieces(segments, cutting)

    def segments_of(self, shards: Sequence[int]) -> Iterator[Segments]:
        """Each shard's segments, from its index alone."""
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            indexes = (pool.map if self.remote else map)(self.index, shards)
            for shard, index in zip(shards, indexes, strict=True):
                counts = index.block_parts.astype(np.int64)
                firsts = starts_of(counts)
                document = np.arange(firsts[-1]) + np.repeat(
                    index.block_document.astype(np.int64) - firsts[:-1], counts
                )
                length, prefix, suffix = (
                    values[document].astype(np.int64) for values in (index.length, index.prefix, index.suffix)
                )
                offset = np.zeros_like(length)
                offset[firsts[:-1]] = index.block_offset
                stop = np.minimum(length, offset + self.block_tokens)
                yield Segments(
                    counts, offset, stop, length, prefix, suffix, document + self.document_starts[shard]
                )

    def index(self, shard: int) -> ShardIndex:
        source = int(owner_of(self.shard_starts, shard))
        return self.readers[source].index(shard - int(self.shard_starts[source]))


def _no_room(corpus: Corpus, document: int, wrapping: int, cutting: Cutting) -> UsageError:
    origin = corpus.origin(document)
    room = cutting.width - wrapping
    finding = (
        f"{origin.input} line {origin.line:,} (document {document:,} of {corpus.url}) needs several rows of "
        f"{cutting.width:,} tokens, and each repeats {wrapping:,} tokens (special tokens and any question)."
    )
    if room < 1:
        return UsageError(f"{finding} That leaves no room for the text. Make the rows longer.")
    return UsageError(
        f"{finding} That leaves room for {room:,}, and {option('overlap', cutting.overlap)} must be smaller "
        "than the room left. Lower overlap, or make the rows longer."
    )


def _require_alike(first: Corpus, other: Corpus) -> None:
    """Another library version can save the same tokenizer with other bytes, so compare what matters."""
    ours, theirs = first.tokenizer, other.tokenizer
    files = (
        reader_of(each).read_checked(each.tokenizer.file, each.tokenizer.digest) for each in (first, other)
    )
    if difference := tokenizer_difference(ours, theirs, lambda: files, rules=False):
        raise UsageError(
            f"{first.url} and {other.url} have different tokenizers ({ours.name} and {theirs.name}): "
            f"{difference}. Build both with one tokenizer."
        )
    one, two = (reader_of(each).manifest.block_tokens for each in (first, other))
    if one != two:
        raise UsageError(
            f"{first.url} has blocks of {one:,} tokens, and {other.url} of {two:,}. Rebuild one."
        )
