"""Where the pieces of a batch came from."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...shards.arrays import Ints, starts_of
from ...shards.corpus import Origin
from ...shards.views.table import ShardTable, can_show_annotations
from ..core.batch import Batch
from ..core.rows import Rows
from ..core.sources import Sources

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_READS_AT_ONCE = 16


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
    found: Rows = vars(batch).get("_inputs", rows)
    return found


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
        source, own = sources.locate(shard)
        table = ShardTable(sources.readers[source], own)
        numbers = documents[bounds[shard] : bounds[shard + 1]] - sources.document_starts[shard]
        inputs = table.reader.manifest.provenance.inputs
        names = [inputs[each].name for each in table.inputs()[numbers].tolist()]
        origins = map(Origin, names, table.lines()[numbers].tolist())
        return list(map(DocumentFacts, origins, table.annotations_of(numbers)))

    shards = np.flatnonzero(np.diff(bounds)).tolist()
    with ThreadPoolExecutor(_READS_AT_ONCE if sources.remote else 1) as pool:
        found = [facts for of_shard in pool.map(look_up, shards) for facts in of_shard]
    return dict(zip(documents.tolist(), found, strict=True))
