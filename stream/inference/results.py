"""From what a model gave for each row back to the order of the input."""

import itertools
from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ...shards import UsageError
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


class _Part(NamedTuple):
    #: The records of one batch's `pieces`, and its values by row.
    pieces: list[tuple[int, ...]]
    values: Any


def in_input_order(stream: TokenStream, results: Iterable[tuple[Batch, Any]]) -> list[Result]:
    """One result for each row of an epoch of `Bucket` or `Pad`, in the order of the input.

    `results` has `(batch, values)` for every batch, in any order. `values` is a tensor, an array or a list
    with one entry for each row of `input_ids`. Tensors are copied to the CPU, and the entries of rows that
    only fill a batch are left out. With several ranks, each must call this with its own batches, and each
    gets all results. A missing or repeated row raises a `UsageError`.
    """
    _require_rows(stream)
    parts = _from_all_ranks(stream, [_part(*pair) for pair in results])
    rows = [
        ((source, document, offset, length), part.values[row])
        for part in parts
        for row, _, source, document, offset, length in part.pieces
    ]
    rows.sort(key=lambda row: row[0])
    _require_each_once(stream, [place for place, _ in rows])
    corpora = pipeline_of(stream).corpora
    return [Result(value, *corpora[place[0]].origin(place[1]), *place) for place, value in rows]


def _require_rows(stream: TokenStream) -> None:
    if stream.layout.packed:
        raise UsageError(
            f"A row of {type(stream.layout).__name__} holds several documents, so its result belongs to no "
            "one line. Use Bucket or Pad."
        )
    if pipeline_of(stream).blends:
        raise UsageError("A mixture repeats or leaves out documents. Stream a list of the corpora instead.")


def _part(batch: Batch, values: Any) -> _Part:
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
    return _Part(batch.pieces.tolist(), _own_copy(values))


def _own_copy(values: Any) -> Any:
    """A view, such as `hidden[:, 0]`, would keep all that it is a view of, and may be written over."""
    if isinstance(values, np.ndarray):
        return values.copy()
    values = values if torch.is_tensor(values) else list(values)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), values)


def _from_all_ranks(stream: TokenStream, parts: list[_Part]) -> list[_Part]:
    rank = feed_of(stream).rank()
    if rank.world_size == 1 or not torch.distributed.is_initialized():
        return parts
    shares: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(shares, (rank.number, parts))
    # Under tensor parallelism, the processes of one data-parallel rank hold the same rows.
    return [part for share in dict(shares).values() for part in share]


def _require_each_once(stream: TokenStream, places: list[tuple[int, int, int, int]]) -> None:
    for place, following in itertools.pairwise(places):
        if place == following:
            raise UsageError(
                f"Document {place[1]:,} has two results for one row. Pass each batch of one epoch once."
            )
    expected = pipeline_of(stream).sequence(stream.epoch).total(PIECES)
    if len(places) != expected:
        raise UsageError(
            f"There are results for {len(places):,} rows, and the stream has {expected:,}. Pass every batch "
            "of one of its epochs, without drop_last. With several ranks, start the process group."
        )
