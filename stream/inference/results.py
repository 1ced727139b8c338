"""From what a model gave for each row back to the order of the input."""

import itertools
from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ...shards import UsageError
from ...shards.corpus import whole_of
from ..core.batch import Batch
from ..loading.dataset import TokenStream
from ..loading.feed import feed_of, pipeline_of
from ..planning.plan import PIECES


class Result(NamedTuple):
    """The `value` of one row, which held tokens `offset` to `offset + length` of a document."""

    value: Any
    #: As `Corpus.origin` gives them: `line` counts from 1, and skipped lines count too.
    input: str
    line: int
    #: As in `Batch.pieces`.
    source: int
    document: int
    offset: int
    length: int


class _BatchValues(NamedTuple):
    #: The records of one batch's `pieces`, and its values by row.
    pieces: list[tuple[int, ...]]
    values: Any


def in_input_order(stream: TokenStream, results: Iterable[tuple[Batch, Any]]) -> list[Result]:
    """Put what a model gave for each row of an epoch of `Bucket` or `Pad` back into the order of the input.

    With several ranks, each must call this with its own batches, and each gets all results.

    Args:
        stream: The stream that the batches came from.
        results: `(batch, values)` for every batch, in any order. `values` is a tensor, an array or a list
            with one entry for each row of `input_ids`. Tensors are copied to the CPU.

    Returns:
        A `Result` for each row, with its `value`, input file and line. Rows that only fill a batch have none.

    Raises:
        UsageError: If a row is missing or repeated, or the stream packs rows or is a mixture.

    Example:
        >>> from tokenfeed.stream import Bucket, TokenStream, in_input_order
        >>> stream = TokenStream("corpus/", Bucket(512, batch_size=32), objective=None)
        >>> lengths = ((batch, batch["attention_mask"].sum(1)) for batch in stream)
        >>> [result.line for result in in_input_order(stream, lengths)[:3]]
        [1, 2, 3]
    """
    _require_rows(stream)
    batches = from_all_ranks(stream, [_batch_values(*pair) for pair in results])
    rows = [
        ((source, document, offset, length), each.values[row])
        for each in batches
        for row, _, source, document, offset, length in each.pieces
    ]
    rows.sort(key=lambda row: row[0])
    _require_each_once(stream, [key for key, _ in rows])
    corpora = [whole_of(corpus) for corpus in pipeline_of(stream).corpora]
    return [Result._make((value, *corpora[key[0]].origin(key[1]), *key)) for key, value in rows]


def _require_rows(stream: TokenStream) -> None:
    if stream.layout.packed:
        raise UsageError(
            f"A row of {type(stream.layout).__name__} holds several documents, so its result belongs to no "
            "one line. Use Bucket or Pad."
        )
    if pipeline_of(stream).blends or pipeline_of(stream).fork:
        raise UsageError(
            "A mixture or fork repeats or leaves out documents. Stream a list of the corpora instead."
        )


def _batch_values(batch: Batch, values: Any) -> _BatchValues:
    if not isinstance(batch, Batch):
        raise UsageError(
            f"Each result is a pair (batch, values), and this one starts with a {type(batch).__name__}. "
            "Pass the batch as the stream gave it, or batch.to(device)."
        )
    rows = len(batch["input_ids"])
    # A model's output is a mapping, and its length could equal the rows by chance.
    listed = isinstance(values, Sized) and not isinstance(values, Mapping | str | bytes)
    count = len(values) if listed and getattr(values, "ndim", None) != 0 else None
    if count != rows:
        found = f"a single {type(values).__name__}" if count is None else f"{count:,}"
        raise UsageError(
            f"A batch of {rows:,} rows needs {rows:,} values, not {found}. Give a tensor, an array or a list "
            "with one entry for each row of input_ids."
        )
    return _BatchValues(batch.pieces.tolist(), _own_copy(values))


def _own_copy(values: Any) -> Any:
    """A view, such as `hidden[:, 0]`, would keep all that it is a view of, and may be written over."""
    if isinstance(values, np.ndarray):
        return values.copy()
    values = values if torch.is_tensor(values) else list(values)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), values)


def from_all_ranks(stream: TokenStream, items: list[Any]) -> list[Any]:
    """The `items` of every data-parallel rank, joined. Each process must make this call."""
    rank = feed_of(stream).rank()
    if rank.world_size == 1 or not torch.distributed.is_initialized():
        return items
    gathered: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(gathered, (rank.number, items))
    # Under tensor parallelism, the processes of one data-parallel rank hold the same rows.
    return [item for of_rank in dict(gathered).values() for item in of_rank]


def _require_each_once(stream: TokenStream, keys: list[tuple[int, int, int, int]]) -> None:
    for key, following in itertools.pairwise(keys):
        if key == following:
            raise UsageError(
                f"Document {key[1]:,} has two results for one row. Pass each batch of one epoch once."
            )
    expected = pipeline_of(stream).sequence(feed_of(stream).epoch_in_use).total(PIECES)
    if len(keys) != expected:
        raise UsageError(
            f"There are results for {len(keys):,} rows, and the stream has {expected:,}. Pass every batch "
            "of one of its epochs, without drop_last. With several ranks, start the process group."
        )
