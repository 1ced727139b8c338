"""From what a model gave for each row back to the order of the input."""

import itertools
from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ...shards import UsageError
from ...shards.arrays import Array
from ...shards.corpus import whole_of
from ..core.batch import Batch
from ..layouts import Concat, Layout
from ..loading.dataset import TokenStream
from ..loading.feed import feed_of, timeline_of
from ..planning.plan import PIECES
from .predicted import Predicted, pieces_with_predictions


class Result(NamedTuple):
    """The `value` of one piece, which is tokens `offset` to `offset + length` of a document."""

    value: Any
    #: As `Corpus.origin` gives them: `line` counts from 1, and skipped lines count too.
    input: str
    line: int
    #: As in `Batch.pieces`.
    source: int
    document: int
    offset: int
    length: int


#: A piece's source, document, offset and length.
_Key = tuple[int, int, int, int]


def in_input_order(stream: TokenStream, results: Iterable[tuple[Batch, Any]] | Predicted) -> list[Result]:
    """Put what a model gave for each row of an epoch back into the order of the input.

    With several ranks, each must call this with its own batches, and each gets all results.

    Args:
        stream: The stream that the batches came from.
        results: `(batch, values)` for every batch, in any order. `values` is a tensor, an array or a list
            with one entry for each row of `input_ids`. Tensors are copied to the CPU. Or what
            `trainer.predict(stream)` returned, which has the rows of all ranks.

    Returns:
        A `Result` for each piece, with its `value`, input file and line. The value is its row's entry or,
        with `Pack` and `Concat`, its own tokens' part of that. A preference has one result, with the values
        of its chosen and its rejected row. Rows that only fill a batch have none.

    Raises:
        UsageError: If a row is missing or repeated, a packed row has no value for each token, or the stream
            is a mixture.

    Examples:
        >>> from tokenfeed.stream import Bucket, TokenStream, in_input_order
        >>> stream = TokenStream("corpus/", Bucket(512, batch_size=32), objective=None)
        >>> lengths = ((batch, batch["attention_mask"].sum(1)) for batch in stream)
        >>> [result.line for result in in_input_order(stream, lengths)[:3]]
        [1, 2, 3]
    """
    timeline = timeline_of(stream)
    if timeline.last.blends or timeline.is_forked or max(timeline.last.sources.layers) > 1:
        raise UsageError(
            "A mixture, a fork or a repeated view repeats or leaves out documents. Stream a list of the "
            "corpora instead."
        )
    if stream.layout.packed and stream.objective and stream.objective.decodes:
        raise UsageError(
            "The documents of a Concat row share one target, which has no one line. Use Bucket or Pad."
        )
    if isinstance(results, Predicted):
        groups = [(pieces, _by_row(pieces, arrays)) for pieces, arrays in pieces_with_predictions(results)]
    else:
        groups = from_all_ranks(stream, [_batch_values(*pair) for pair in results])
    rows = [
        (tuple(key), _cells(values[row], column, key[-1], stream.layout))
        for pieces, values in groups
        for row, column, *key in pieces.tolist()
    ]
    rows.sort(key=lambda row: row[0])
    if timeline.last.cutting.sides == "rows":
        rows = [_pair(*both) for both in zip(rows[::2], rows[1::2], strict=True)]
    _require_each_once(stream, [key for key, _ in rows])
    corpora = [whole_of(corpus) for corpus in timeline.last.corpora]
    return [Result._make((value, *corpora[key[0]].origin(key[1]), *key)) for key, value in rows]


def _pair(chosen: tuple[_Key, Any], rejected: tuple[_Key, Any]) -> tuple[_Key, Any]:
    """A preference's two rows, which are the two stretches of one document, as one."""
    if chosen[0] == rejected[0]:
        raise _repeated(chosen[0])
    source, document, offset, length = chosen[0]
    return (source, document, offset, length + rejected[0][-1]), (chosen[1], rejected[1])


def _repeated(key: _Key) -> UsageError:
    return UsageError(f"Document {key[1]:,} has two results for one row. Pass each batch of one epoch once.")


def _by_row(pieces: Array, arrays: Any) -> list[Any]:
    """Split a Trainer's nested arrays by row. An array without an entry for each row becomes None."""
    height = int(pieces["row"].max()) + 1
    leaves, nesting = tree_flatten(arrays)
    listed = (isinstance(leaf, Sized) and len(leaf) == height for leaf in leaves)
    columns = [leaf if by_row else [None] * height for leaf, by_row in zip(leaves, listed, strict=True)]
    return [tree_unflatten(row, nesting) for row in zip(*columns, strict=True)]


def _cells(value: Any, column: int, length: int, layout: Layout) -> Any:
    """The part of a row's value that belongs to one of its pieces."""
    if not layout.packed:
        return value
    leaves, nesting = tree_flatten(value)
    # `for_model` may have joined a batch's rows into one.
    widths = (layout.width,), (layout.width * layout.shape(np.empty(0))[0],)
    if not all(getattr(leaf, "shape", ())[:1] in widths for leaf in leaves):
        raise UsageError(
            f"A row of {type(layout).__name__} holds several documents, so only values for each token belong "
            f"to one line. Give a tensor or an array of shape (rows, {layout.width}, ...). Use Bucket or Pad "
            "for one value a row."
        )
    return tree_unflatten([leaf[column : column + length] for leaf in leaves], nesting)


def _batch_values(batch: Batch, values: Any) -> tuple[Array, Any]:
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
    return batch.pieces, _detached_copy(values)


def _detached_copy(values: Any) -> Any:
    """A copy on the CPU. A view such as `hidden[:, 0]` would keep its whole tensor alive, and may change."""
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


def _require_each_once(stream: TokenStream, keys: list[_Key]) -> None:
    """Raise unless these sorted pieces are those of an epoch."""
    for key, following in itertools.pairwise(keys):
        if key == following:
            raise _repeated(key)
    timeline = timeline_of(stream)
    if isinstance(stream.layout, Concat):
        # Its pieces are cut where rows end, so the plan does not know their number.
        noun, found = "tokens", sum(key[-1] for key in keys)
        expected = sum(timeline.last.corpora[member].num_tokens for member in timeline.last.members)
    else:
        noun, found = "pieces" if stream.layout.packed else "rows", len(keys)
        expected = timeline.sequence(feed_of(stream).epoch_in_use).total(PIECES)
    if found != expected:
        raise UsageError(
            f"There are results for {found:,} {noun}, and the stream has {expected:,}. Pass every batch "
            "of one of its epochs, without drop_last. With several ranks, start the process group."
        )
