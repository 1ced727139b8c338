"""Which positions of an epoch hold some documents. It reads indexes, and no token."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...shards import UsageError
from ...shards.arrays import Array, Ints, owner_of
from ..core.rows import own_stretches
from ..core.settings import whole_number
from ..core.sources import Sources
from ..planning.arranging import arrange_buffer, describe_pieces
from ..planning.stage import Order
from ..planning.timeline import Timeline

_FOUND = np.dtype([(name, np.int64) for name in ("document", "offset", "length", "position")])


def find_positions(
    timeline: Timeline, epoch: int, documents: Iterable[int], source: int
) -> np.recarray[Any, Any]:
    """One record for each piece of some documents of a source's corpus, through whichever view it comes."""
    sequence, sources = timeline.sequence(epoch), timeline.last.sources
    numbers = _numbers(sources, documents, source)
    views = [at for at, each in enumerate(sources.corpora) if each.url == sources.corpora[source].url]
    wanted = np.add.outer(sources.first_documents[views], numbers).ravel()
    blocks, found = _blocks_of(sources, wanted), [np.zeros(0, _FOUND)]
    for stage, first, own in sequence.by_stage(range(len(sequence))):
        for records in _search(Order(stage, epoch), blocks, wanted):
            records = records[(own.start <= records["position"]) & (records["position"] < own.stop)]
            records["position"] += first
            owners = owner_of(sources.first_documents, records["document"])
            records["document"] -= sources.first_documents[owners]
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
    first, stop = sources.first_documents[source : source + 2].tolist()
    if numbers and numbers[-1] >= stop - first:
        url = sources.corpora[source].url
        raise UsageError(f"There is no document {numbers[-1]:,}: {url} stores {stop - first:,}.")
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
            yield np.rec.fromarrays([pieces["document"], *own_stretches(pieces)[1:], positions], dtype=_FOUND)
