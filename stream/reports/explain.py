"""Where the pieces of a batch came from, and the reverse: which batches hold some documents."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...shards import UsageError
from ...shards.arrays import Array, Ints, owner_of, starts_of
from ...shards.corpus import Origin
from ...shards.views.table import ShardTable, can_show_annotations
from ..core.batch import Batch, facts_of
from ..core.rows import Rows, piece_stretches
from ..core.settings import whole_number
from ..core.sources import Sources
from ..planning.arranging import arrange_buffer, describe_pieces
from ..planning.stage import Order
from ..planning.timeline import Timeline

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_READS_AT_ONCE = 16
_FOUND = np.dtype([(name, np.int64) for name in ("document", "offset", "length", "position")])


class _PieceFields(NamedTuple):
    row: int
    column: int
    corpus: str
    document: int
    offset: int
    length: int
    input: str
    line: int
    text: str


class ExplainedPiece(_PieceFields):
    """A record of `Batch.pieces`, with its corpus, its source input and line, and its text before masking."""

    #: The document's values in the columns from `keep` and `annotate`. It is not one of the tuple's fields,
    #: because programs unpack those.
    columns: Mapping[str, Any] = MappingProxyType({})

    def __repr__(self) -> str:
        fields = super().__repr__()
        return f"{fields[:-1]}, columns={self.columns!r})" if self.columns else fields


class DocumentFacts(NamedTuple):
    origin: Origin
    columns: dict[str, Any]


def explain_batch(rows: Rows, batch: Batch, sources: Sources) -> list[ExplainedPiece]:
    """`batch` is what the objective made of `rows`."""
    tokenizer, origins = sources.widest.load_tokenizer(), find_origins([rows], sources)
    return list(explain_pieces(input_rows(rows, batch), batch, sources, origins, tokenizer))


def input_rows(rows: Rows, batch: Batch) -> Rows:
    """The pieces as they lie in `input_ids`. A target is none of them, and a preference has two."""
    return facts_of(batch).inputs or rows


def explain_pieces(
    rows: Rows, batch: Batch, sources: Sources, origins: Mapping[int, DocumentFacts], tokenizer: "Tokenizer"
) -> Iterator[ExplainedPiece]:
    firsts = starts_of(rows.pieces["size"])[:-1] + repeated_before(rows, batch)
    pieces = zip(batch.pieces.tolist(), firsts.tolist(), rows.pieces["document"].tolist(), strict=True)
    for (row, column, source, document, offset, length), first, number in pieces:
        text = tokenizer.decode(rows.ids[first : first + length].tolist(), skip_special_tokens=False)
        corpus = sources.corpora[source].url
        piece = ExplainedPiece(row, column, corpus, document, offset, length, *origins[number].origin, text)
        piece.columns = origins[number].columns
        yield piece


def repeated_before(rows: Rows, batch: Batch) -> Ints:
    """For each piece, the special tokens or question that it repeats in front of its own stretch."""
    repeated: Ints = batch.pieces["offset"] - rows.pieces["start"] + rows.pieces["prefix"]
    return repeated


def find_origins(batches: Sequence[Rows], sources: Sources) -> dict[int, DocumentFacts]:
    """The origin and columns of each document in the batches, by its number through all sources.

    Each index is read once, however many batches need it.
    """
    documents = np.unique(np.concatenate([rows.pieces["document"] for rows in batches]))
    bounds = documents.searchsorted(sources.document_starts)

    for reader in sources.readers:
        can_show_annotations(reader.manifest)  # This loads pyarrow before the threads start.

    def look_up(shard: int) -> list[DocumentFacts]:
        table = ShardTable(*sources.stored(shard))
        numbers = documents[bounds[shard] : bounds[shard + 1]] - sources.document_starts[shard]
        inputs = table.reader.manifest.provenance.inputs
        names = [inputs[each].name for each in table.inputs()[numbers].tolist()]
        origins = map(Origin, names, table.lines()[numbers].tolist())
        return list(map(DocumentFacts, origins, table.annotations_of(numbers)))

    shards = np.flatnonzero(np.diff(bounds)).tolist()
    with ThreadPoolExecutor(_READS_AT_ONCE if sources.remote else 1) as pool:
        found = [facts for of_shard in pool.map(look_up, shards) for facts in of_shard]
    return dict(zip(documents.tolist(), found, strict=True))


def find_positions(
    timeline: Timeline, epoch: int, documents: Iterable[int], source: int
) -> np.recarray[Any, Any]:
    """A record for each piece of some documents, with the position of its batch. It reads no tokens.

    The documents are numbered in the corpus of `source`, and are found through any view of that corpus.
    """
    sequence, sources = timeline.sequence(epoch), timeline.last.sources
    numbers = _numbers(sources, documents, source)
    stored = sources.readers[source].manifest.fingerprint, sources.corpora[source].url
    views = [
        at for at, each in enumerate(sources.readers) if (each.manifest.fingerprint, each.store.url) == stored
    ]
    # Each layer of each view has a number of its own for a document.
    layers = [
        first
        for at in views
        for first in range(
            sources.first_documents[at], sources.first_documents[at + 1], sources.numbers.stored[at]
        )
    ]
    wanted = np.add.outer(layers, numbers).ravel()
    blocks, found = _blocks_of(sources, wanted), [np.zeros(0, _FOUND)]
    for stage, first, in_stage in sequence.by_stage(range(len(sequence))):
        for records in _search(Order(stage, epoch), blocks, wanted):
            records = records[(in_stage.start <= records["position"]) & (records["position"] < in_stage.stop)]
            records["position"] += first
            records["document"] = sources.numbers.split(records["document"])[1]
            found.append(records)
    return np.sort(np.concatenate(found), order=["position", "document", "offset"]).view(np.recarray)


def _numbers(sources: Sources, documents: Iterable[int], source: int) -> Ints:
    """The documents' numbers in rising order. Raises if the source's corpus does not store one."""
    if whole_number("source", source, least=0) >= len(sources.corpora):
        last = len(sources.corpora) - 1
        raise UsageError(f"There is no source {source}: the stream has sources 0 to {last}.")
    if not isinstance(documents, Iterable):
        raise UsageError(f"documents is a list of numbers, such as [{documents!r}].")
    numbers = sorted({whole_number("A document's number", each, least=0) for each in documents})
    if numbers and numbers[-1] >= (count := int(sources.numbers.stored[source])):
        raise UsageError(
            f"There is no document {numbers[-1]:,}: {sources.corpora[source].url} stores {count:,}."
        )
    return np.array(numbers, np.int64)


def _blocks_of(sources: Sources, documents: Ints) -> Ints:
    shards = owner_of(sources.document_starts, documents)
    blocks: list[int] = []
    for shard in np.unique(shards).tolist():
        index, first = sources.index(shard), int(sources.block_starts[shard])
        for number in (documents[shards == shard] - sources.document_starts[shard]).tolist():
            blocks += [first + block for block in index.blocks_of(number)]
    return np.unique(np.array(blocks, np.int64))


def _search(order: Order, blocks: Ints, documents: Ints) -> Iterator[Array]:
    """The pieces of the documents in each buffer that has one of the blocks, with positions in the stage."""
    stage = order.stage
    for ordinal in order.ordinals_of(stage.buffers.holding(blocks)).tolist():
        if order.items(ordinal):
            selection = order.select(ordinal)
            segments = stage.recipe.sources.segments_in(selection.distinct)
            placed = arrange_buffer(order, ordinal, selection, segments)
            chosen = np.flatnonzero(np.isin(segments.document[placed.segment], documents))
            pieces = describe_pieces(placed, chosen, segments, stage.recipe.cutting)
            positions = stage.positions_of(placed.batch[chosen])
            yield np.rec.fromarrays(
                [pieces["document"], *piece_stretches(pieces)[1:], positions], dtype=_FOUND
            )
