"""Batches as JSON values. Tokens and labels are read from the very tensors that the model would get."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ....shards import UsageError
from ....shards.arrays import Array, starts_of
from ....shards.views.table import as_json
from ....stream import Batch, Classification, TokenClassification, TokenStream
from ....stream.core.rows import Rows
from ....stream.layouts.base import Layout, PaddedLayout
from ....stream.loading.feed import timeline_of
from ....stream.objectives.base import IGNORE
from ....stream.objectives.classes import shared_labels
from ....stream.reports.explain import explain_pieces, find_origins, input_rows, repeated_before
from .labels import piece_labels
from .spans import make_spans
from .steps import RankBatch

#: At 8 bytes a token in each of several tensors, and more in Python's lists, this is about 2 GB.
_MOST_TOKENS = 1 << 25


def refuse_huge_batches(stream: TokenStream) -> None:
    """Raise before a command makes a batch that would fill the memory."""
    for period in timeline_of(stream).since():
        _refuse_huge(period.layout, sum(corpus.num_tokens for corpus in period.corpora))


def _refuse_huge(layout: Layout, stored: int) -> None:
    # A batch of one token has the full shape if the shape is fixed. Otherwise the data bounds a batch too.
    tokens = math.prod(layout.shape(np.ones(1, np.int64)))
    if isinstance(layout, PaddedLayout):
        tokens = max(tokens, min(layout.full_rows * layout.width, stored))
    if tokens > _MOST_TOKENS:
        raise UsageError(
            f"A batch of {layout.describe()} has {tokens:,} tokens, and this command can hold "
            f"{_MOST_TOKENS:,}. Give the length of one row and the rows of one rank."
        )


def describe_batches(stream: TokenStream, chosen: Sequence[RankBatch]) -> Iterator[dict[str, Any]]:
    """One at a time, since a step of a large cluster has millions of tokens."""
    sources = timeline_of(stream).last.sources
    tokenizer = sources.widest.load_tokenizer()
    origins = find_origins([each.rows for each in chosen], sources)
    for micro_step, dp_rank, rows in chosen:
        batch = timeline_of(stream).collate(rows)
        rows = input_rows(rows, batch)
        ids, labelled = batch["input_ids"].numpy(), labelled_cells(stream, rows, batch)
        described: list[dict[str, Any]] = [{"pieces": [], "padding": ids.shape[1]} for _ in ids]
        stored = np.split(rows.ids, starts_of(rows.pieces["size"])[1:-1])
        pieces = explain_pieces(rows, batch, sources, origins, tokenizer)
        decodes = has_targets(stream, rows, batch)
        for piece, cells, own in zip(pieces, piece_cells(rows, batch), stored, strict=False):
            spans = make_spans(tokenizer, ids[cells], labelled[cells], None if decodes else own)
            values = {name: as_json(value) for name, value in piece.columns.items()}
            described[piece.row]["pieces"].append(piece._asdict() | {"annotations": values, "spans": spans})
            described[piece.row]["padding"] -= len(ids[cells])
        _add_gaps(described, piece_cells(rows, batch))
        for row, labels in zip(described, batch["labels"].numpy(), strict=True) if decodes else ():
            target = labels[labels != IGNORE]
            row["target"] = make_spans(tokenizer, target, np.ones(len(target), bool)) if len(target) else []
        settings = timeline_of(stream).at(rows.epoch, rows.position)
        if isinstance(settings.objective, Classification | TokenClassification) and "labels" in batch:
            meaning = shared_labels(settings.context, settings.objective.default_for)
            listed = (piece for row in described for piece in row["pieces"])
            for each, cells in zip(listed, piece_cells(rows, batch), strict=True):
                each |= piece_labels(meaning, batch["labels"].numpy(), ids, cells, tokenizer)
        yield {
            "epoch": batch.epoch,
            "position": batch.position,
            "micro_step": micro_step,
            "dp_rank": dp_rank,
            "shape": list(ids.shape),
            "num_labels": batch.num_labels,
            "rows": described,
            "tensors": {key: _as_lists(value) for key, value in batch.items() if torch.is_tensor(value)},
        }


def _as_lists(tensor: torch.Tensor) -> Any:
    """JSON has no NaN, which a row without a label has."""
    values = tensor.numpy()
    return (
        np.where(np.isnan(values), np.array(None), values) if values.dtype.kind == "f" else values
    ).tolist()


def _add_gaps(described: list[dict[str, Any]], cells: list[tuple[int, slice]]) -> None:
    """Give each piece its `gap`: the part of its row's padding that `align` puts before the next piece."""
    pieces = (piece for row in described for piece in row["pieces"])
    for piece, (row, own), (next_row, after) in zip(
        pieces, cells, [*cells[1:], (-1, slice(0))], strict=False
    ):
        piece["gap"] = after.start - own.stop if next_row == row else 0


def piece_cells(rows: Rows, batch: Batch) -> list[tuple[int, slice]]:
    """The row and columns of each piece, including tokens that it repeats, such as a question."""
    firsts = batch.pieces["column"] - repeated_before(rows, batch)
    numbers, stops = rows.pieces["row"], firsts + rows.pieces["size"]
    if "attention_mask" in batch:
        # SpanCorruption shortens pieces. In a padded row, each ends where the next one or the padding begins.
        mask = batch["attention_mask"].numpy()
        stops = (mask.argmax(axis=1) + mask.sum(axis=1))[numbers]
        stops[:-1] = np.where(numbers[1:] == numbers[:-1], firsts[1:], stops[:-1])
    cells = zip(numbers.tolist(), firsts.tolist(), stops.tolist(), strict=True)
    return [(row, slice(first, stop)) for row, first, stop in cells]


def has_targets(stream: TokenStream, rows: Rows, batch: Batch) -> bool:
    """Whether the batch's labels are a decoder's, and so lie in no cell of its inputs."""
    objective = timeline_of(stream).at(rows.epoch, rows.position).objective
    return bool(objective and objective.decodes and "labels" in batch)


def labelled_cells(stream: TokenStream, rows: Rows, batch: Batch) -> Array:
    """A grid that is true where the batch asks the model for that cell's token."""
    labelled = np.zeros(batch["input_ids"].shape, bool)
    if has_targets(stream, rows, batch):
        return labelled
    if isinstance(timeline_of(stream).at(rows.epoch, rows.position).objective, Classification):
        # The label is for the whole row, so no token is set apart.
        labelled[:] = True
    elif "labels" in batch:
        labelled[:] = batch["labels"].numpy() != IGNORE
    elif "targets" in batch:
        labelled[:, 1:] = batch["targets"].numpy()[:, :-1] != IGNORE
        # A piece's last target is the next token of its own document, not the token that lies beside it.
        layout = timeline_of(stream).at(rows.epoch, rows.position).layout
        for row, columns in piece_cells(rows, batch) if layout.isolates else ():
            labelled[row, columns.start] = False
    elif "start_positions" in batch:
        starts, ends = (batch[key].numpy()[:, None] for key in ("start_positions", "end_positions"))
        numbers = np.arange(labelled.shape[1])
        labelled[:] = (starts <= numbers) & (numbers <= ends)
    return labelled
