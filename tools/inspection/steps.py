"""Which batches an optimizer step of a run held."""

from collections.abc import Iterator
from typing import NamedTuple

from ...shards import UsageError
from ...stream.core.rows import Rows
from ...stream.planning.sequence import GlobalSequence
from ...stream.planning.steps import Steps
from ...stream.reading.batches import read_group, read_positions
from ...stream.reading.pipeline import Pipeline
from .printing import counted


class Run(NamedTuple):
    """A run whose step 0 begins at `position` of `epoch`."""

    epoch: int
    position: int
    dp_world_size: int
    accumulation: int


class Turn(NamedTuple):
    """One rank's batch in an optimizer step. For a batch chosen by position, the two numbers are None."""

    micro_step: int | None
    dp_rank: int | None
    rows: Rows


def read_step(pipeline: Pipeline, run: Run, step: int, dp_rank: int | None) -> list[Turn]:
    """The batches of `step`, for one rank or all. Accumulation ends with the epoch, as in trainers."""
    pipeline.require_a_step(run.epoch, run.dp_world_size)
    sequence = pipeline.sequence(run.epoch)
    epoch, steps, own = _locate(sequence, run, step)
    ranks = range(run.dp_world_size) if dp_rank is None else range(dp_rank, dp_rank + 1)
    return [
        Turn(micro_step, rank, rows)
        for micro_step, number in enumerate(own)
        for rank, rows in zip(ranks, _read_ranks(sequence, epoch, steps, number, ranks), strict=True)
    ]


def _locate(sequence: GlobalSequence, run: Run, step: int) -> tuple[int, Steps, range]:
    """An optimizer step's epoch, that epoch's steps, and the numbers of those that it accumulates."""
    if run.position > len(sequence):
        raise UsageError(f"There is no position {run.position:,}: the epoch ends at {len(sequence):,}.")
    epoch, steps = run.epoch, sequence.steps(run.position, run.dp_world_size)
    whole = sequence.steps(0, run.dp_world_size)
    left, in_epoch = (-(-each.count // run.accumulation) for each in (steps, whole))
    if step >= left:
        if sequence.mixed:
            raise UsageError(
                f"There is no step {step:,}: the mixture ends after {counted(left, 'step')}, which count "
                "from 0. Check --dp-world-size and --accumulation."
            )
        passed, step = divmod(step - left, in_epoch)
        epoch, steps = epoch + 1 + passed, whole
    return epoch, steps, range(steps.count)[step * run.accumulation : (step + 1) * run.accumulation]


def _read_ranks(
    sequence: GlobalSequence, epoch: int, steps: Steps, step: int, ranks: range
) -> Iterator[Rows]:
    """What `read_steps` gives each of the ranks, without reading a buffer once for each."""
    if step < steps.even:
        first = steps.position(step)
        yield from read_positions(sequence, epoch, range(first + ranks.start, first + ranks.stop))
        return
    rank = ranks.start
    while rank < ranks.stop:
        group = steps.group(step, rank)
        yield from read_group(sequence, epoch, group)[
            rank - group.ranks.start : ranks.stop - group.ranks.start
        ]
        rank = group.ranks.stop
