"""Reading a corpus or a view in order, a few million tokens at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .arrays import Array, Ints, starts_of
from .block import parse_blocks
from .documents import Documents
from .manifest import Column
from .reader import ShardReader, decompress
from .views.choice import Choice
from .views.table import ShardTable

_BLOCKS_AT_ONCE = 64


class Stretch(NamedTuple):
    """`n` whole documents that follow each other."""

    #: (n + 1,) where each starts in `ids` and in the columns.
    starts: Ints
    ids: Array
    token_columns: dict[str, Array]


def scan(
    reader: ShardReader, columns: Sequence[Column] = (), choice: Choice | None = None
) -> Iterator[Stretch]:
    """Every document, or every chosen one, in order. Only a long document makes a stretch long."""
    if choice is None:
        yield from _scan_all(reader, columns)
        return
    for shard in np.flatnonzero(choice.documents).tolist():
        for documents in read_chosen(ShardTable(reader, shard), choice.mask(shard), columns):
            yield Stretch(documents.starts, documents.ids, documents.token_columns)


def read_chosen(table: ShardTable, mask: Array, columns: Sequence[Column]) -> Iterator[Documents]:
    """The documents of one shard where `mask` is true. A block that has none of them is not read."""
    reader, index, before = table.reader, table.index, starts_of(mask)
    firsts = index.block_document.astype(np.int64)
    needed = np.flatnonzero(before[firsts + index.block_parts] > before[firsts])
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
        tokens, heads = np.repeat(chosen, np.diff(blocks.starts)), chosen & (blocks.offset == 0)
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


def _scan_all(reader: ShardReader, columns: Sequence[Column]) -> Iterator[Stretch]:
    total = int(reader.block_starts[-1])
    held: list[list[Array]] = []
    for first in range(0, total, _BLOCKS_AT_ONCE):
        numbers = np.arange(first, min(first + _BLOCKS_AT_ONCE, total), dtype=np.int64)
        blocks = parse_blocks(decompress(reader.fetch(numbers)), columns)
        held.append([blocks.ids, *blocks.token_columns.values()])
        lengths = blocks.length[blocks.stop == blocks.length]
        if len(lengths):
            starts = starts_of(lengths)
            joined = [np.concatenate(arrays) for arrays in zip(*held, strict=True)]
            ids, *others = (values[: starts[-1]] for values in joined)
            yield Stretch(starts, ids, dict(zip(blocks.token_columns, others, strict=True)))
            held = [[values[starts[-1] :] for values in joined]]
