"""Where a batch's pieces and labels lie in its grid of input ids, for `show` and `plan --html`."""

import numpy as np

from ...shards.arrays import Array
from ...stream import Batch, Classification
from ...stream.core.rows import Rows
from ...stream.objectives.base import IGNORE
from ...stream.planning.period import Period
from ...stream.reports.explain import repeated_before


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


def has_targets(period: Period, batch: Batch) -> bool:
    """Whether the labels are a separate sequence for a decoder, and so do not line up with the inputs."""
    return bool(period.objective and period.objective.decodes and "labels" in batch)


def labelled_cells(period: Period, rows: Rows, batch: Batch) -> Array:
    """A grid that is true where the batch asks the model for that cell's token."""
    labelled = np.zeros(batch["input_ids"].shape, bool)
    if has_targets(period, batch):
        return labelled
    if isinstance(period.objective, Classification):
        # The label is for the whole row, so no token is set apart.
        labelled[:] = True
    elif "labels" in batch:
        labelled[:] = batch["labels"].numpy() != IGNORE
    elif "targets" in batch:
        labelled[:, 1:] = batch["targets"].numpy()[:, :-1] != IGNORE
        # A piece's last target is the next token of its own document, not the token that lies beside it.
        if period.layout.isolates:
            for row, columns in piece_cells(rows, batch):
                labelled[row, columns.start] = False
    elif "start_positions" in batch:
        starts, ends = (batch[key].numpy()[:, None] for key in ("start_positions", "end_positions"))
        numbers = np.arange(labelled.shape[1])
        labelled[:] = (starts <= numbers) & (numbers <= ends)
    return labelled
