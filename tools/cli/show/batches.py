"""`show --step` and `show --position`: batches, read from the very tensors that the model would get."""

import argparse
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ....shards.arrays import starts_of
from ....shards.views.table import as_json
from ....stream import Classification, TokenClassification
from ....stream.loading.feed import feed_of, timeline_of
from ....stream.objectives.base import IGNORE
from ....stream.objectives.classification import shared_labels
from ....stream.planning.state import Skips
from ....stream.planning.timeline import Timeline
from ....stream.reading.reader import read_batch
from ....stream.reports.explain import explain_pieces, find_origins, input_rows
from ..cells import has_targets, labelled_cells, piece_cells
from ..printing import counted, print_lines
from ..states import read_state_file
from ..streams import numbering_of, open_stream, refuse_huge_batches, settings_text
from .overview import describe_overview, overview_lines
from .spans import make_spans, piece_labels
from .steps import RankBatch, Run, read_step, steps_of
from .transcript import LEGEND, MASK_LEGEND, QA_LEGEND, batch_lines


def show_batches(arguments: argparse.Namespace) -> None:
    stream = open_stream(arguments)
    # Loading --state also checks that it fits the stream.
    run = feed_of(stream).load(read_state_file(arguments.state)) if arguments.state else feed_of(stream).start
    refuse_huge_batches(stream)
    timeline, titles = timeline_of(stream), []
    epoch = timeline.check_epoch(arguments.epoch or 0)
    if arguments.step is None:
        chosen = [RankBatch(None, None, read_batch(timeline, epoch, arguments.position))]
    else:
        skips = run.skips if run else Skips()
        if run and arguments.position is None and arguments.epoch is None:
            steps = numbering_of(arguments, timeline, run).steps_of(arguments.step)
        else:
            ranks, accumulation = arguments.dp_world_size or 1, arguments.accumulation or 1
            assumed = Run(epoch, arguments.position or 0, ranks, accumulation, skips)
            steps = steps_of(timeline, assumed, arguments.step)
        chosen = read_step(timeline, steps, arguments.dp_rank)
        _, of_epoch, _, accumulation = steps[0]
        cluster = f"on {counted(of_epoch.ranks, 'rank')} with accumulation {accumulation:,}"
        skipped = f", in a run that skipped {counted(skips.total, 'step')}" if skips.total else ""
        titles.append(f"Step {arguments.step:,} (counted from 0), {cluster}{skipped}")
    # A step that straddles a fork has the settings of both sides.
    in_force = dict.fromkeys(timeline.at(each.rows.epoch, each.rows.position) for each in chosen)
    titles += (settings_text(timeline, period) for period in in_force)
    if not arguments.summary:
        _print_batches(timeline, chosen, titles, arguments.json)
        return
    overview = describe_overview(timeline, [each.rows for each in chosen])
    if arguments.json:
        print(json.dumps(overview))
    else:
        print_lines([*titles, *overview_lines(overview)])


def _print_batches(timeline: Timeline, chosen: list[RankBatch], titles: list[str], as_json: bool) -> None:

    batches = _describe_batches(timeline, chosen)
    if as_json:
        _print_json(batches)
        return
    in_force = [timeline.at(each.rows.epoch, each.rows.position) for each in chosen]
    objectives = {period.objective for period in in_force if period.objective}
    legend = LEGEND + MASK_LEGEND * any(each.masks for each in objectives)
    legend += QA_LEGEND * any(each.label_key == "start_positions" for each in objectives)
    print_lines([*titles, legend] if objectives else titles)
    several = len(timeline.last.corpora) > 1
    for period, batch in zip(in_force, batches, strict=True):
        pads_left, has_labels = period.context.layout.pads_left, period.objective is not None
        print_lines(batch_lines(batch, pads_left=pads_left, has_labels=has_labels, several_corpora=several))


def _print_json(batches: Iterable[dict[str, Any]]) -> None:
    """Print one JSON object, a batch at a time, to bound the memory. There is at least one batch."""
    for number, batch in enumerate(batches):
        print(", " if number else '{"batches": [', json.dumps(batch), sep="", end="")
    print("]}")


def _describe_batches(timeline: Timeline, chosen: Sequence[RankBatch]) -> Iterator[dict[str, Any]]:
    """Each batch as JSON values. They are made one at a time, since a step can have millions of tokens."""
    sources = timeline.last.sources
    tokenizer = sources.widest.load_tokenizer()
    origins = find_origins([each.rows for each in chosen], sources)
    for micro_step, dp_rank, rows in chosen:
        period, batch = timeline.at(rows.epoch, rows.position), timeline.collate(rows)
        rows = input_rows(rows, batch)
        ids, labelled = batch["input_ids"].numpy(), labelled_cells(period, rows, batch)
        described: list[dict[str, Any]] = [{"pieces": [], "padding": ids.shape[1]} for _ in ids]
        stored = np.split(rows.ids, starts_of(rows.pieces["size"])[1:-1])
        pieces = explain_pieces(rows, batch, sources, origins, tokenizer)
        decodes = has_targets(period, batch)
        for piece, cells, stored_ids in zip(pieces, piece_cells(rows, batch), stored, strict=False):
            spans = make_spans(tokenizer, ids[cells], labelled[cells], None if decodes else stored_ids)
            values = {name: as_json(value) for name, value in piece.columns.items()}
            described[piece.row]["pieces"].append(piece._asdict() | {"annotations": values, "spans": spans})
            described[piece.row]["padding"] -= len(ids[cells])
        _add_gaps(described, piece_cells(rows, batch))
        for row, labels in zip(described, batch["labels"].numpy(), strict=True) if decodes else ():
            target = labels[labels != IGNORE]
            row["target"] = make_spans(tokenizer, target, np.ones(len(target), bool)) if len(target) else []
        if isinstance(period.objective, Classification | TokenClassification) and "labels" in batch:
            meaning = shared_labels(period.context, period.objective.default_for)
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
    """A tensor as lists. NaN, which marks a row without a label, becomes None, since JSON cannot hold it."""
    values = tensor.numpy()
    return (
        np.where(np.isnan(values), np.array(None), values) if values.dtype.kind == "f" else values
    ).tolist()


def _add_gaps(described: list[dict[str, Any]], cells: list[tuple[int, slice]]) -> None:
    """Give each piece its `gap`: the part of its row's padding that `align` puts before the next piece."""
    pieces = (piece for row in described for piece in row["pieces"])
    for piece, (row, columns), (next_row, after) in zip(
        pieces, cells, [*cells[1:], (-1, slice(0))], strict=False
    ):
        piece["gap"] = after.start - columns.stop if next_row == row else 0
