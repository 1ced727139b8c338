"""Reading a corpus or a view in order, a few million tokens at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from .arrays import Array, starts_of
from .format.block import parse_blocks
from .format.documents import Documents
from .format.manifest import Column
from .format.reader import decompress
from .views.query import Query
from .views.table import ShardTable

_BLOCKS_AT_ONCE = 64


def scan(query: Query, columns: Sequence[Column] = ()) -> Iterator[Documents]:
    """Every document of a corpus or view, in order, and as often as the view has it."""
    for shard in query.shards():
        counts = query.counts(shard)
        groups, counts = read_chosen(ShardTable(query.reader, shard), counts > 0, columns), counts[counts > 0]
        for documents in groups:
            copies, counts = counts[: len(documents)], counts[len(documents) :]
            yield documents.repeat(copies) if query.layers > 1 else documents


def read_chosen(table: ShardTable, mask: Array, columns: Sequence[Column]) -> Iterator[Documents]:
    """The documents of one shard where `mask` is true. A block that has none of them is not read."""
    reader, index, before = table.reader, table.index, starts_of(mask)
    firsts = index.block_document.astype(np.int64)
    needed = np.flatnonzero(before[firsts + index.block_parts] > before[firsts])
    # A batch of blocks must not end in the middle of a chosen document.
    continues = (index.block_offset[needed] > 0) & mask[firsts[needed]]
    inputs, lines = table.inputs(), table.lines()
    start = 0
    while start < len(needed):
        stop = start + _BLOCKS_AT_ONCE
        while stop < len(needed) and continues[stop]:
            stop += 1
        numbers = needed[start:stop] + reader.block_starts[table.number]
        blocks = parse_blocks(decompress(reader.fetch(numbers)), columns)
        chosen = mask[blocks.document]
        tokens = slice(None) if chosen.all() else np.repeat(chosen, np.diff(blocks.starts))
        # A long document has a segment in each of its blocks. Its first segment stands for it.
        heads = chosen & (blocks.offset == 0)
        yield Documents(
            ids=blocks.ids[tokens],
            lengths=blocks.length[heads],
            prefix=blocks.prefix[heads],
            suffix=blocks.suffix[heads],
            inputs=inputs[blocks.document[heads]],
            lines=lines[blocks.document[heads]],
            token_columns={name: values[tokens] for name, values in blocks.token_columns.items()},
            document_columns={name: values[heads] for name, values in blocks.document_columns.items()},
        )
        start = stop
