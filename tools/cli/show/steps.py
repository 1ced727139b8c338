"""Which batches an optimizer step of a run held."""

from collections.abc import Iterator
from typing import NamedTuple

from ....shards import UsageError
from ....stream.core.rows import Rows
from ....stream.planning.sequence import GlobalSequence, Steps
from ....stream.planning.state import Skip, Skips
from ....stream.planning.timeline import Timeline
from ....stream.reading.reader import read_group, read_positions
from ..printing import counted


class Run(NamedTuple):
    """A run whose step 0 begins at `position` of `epoch`."""

    epoch: int
    position: int
    dp_world_size: int
    accumulation: int
    skips: Skips


class RankBatch(NamedTuple):
    """One rank's batch in an optimizer step. For a batch chosen by position, the two numbers are None."""

    micro_step: int | None
    dp_rank: int | None
    rows: Rows


def read_step(
    timeline: Timeline, parts: list[tuple[int, Steps, int, int]], dp_rank: int | None
) -> list[RankBatch]:
    """The batches of an optimizer step, for one rank or all. `parts` is what `steps_of` returns."""
    batches = []
    for micro_step, (epoch, steps, number, _) in enumerate(parts):
        if (dp_rank or 0) >= steps.ranks:
            raise UsageError(
                f"--dp-rank is {dp_rank}, and must be below --dp-world-size, which is {steps.ranks}."
            )
        ranks = range(steps.ranks) if dp_rank is None else range(dp_rank, dp_rank + 1)
        read = _read_ranks(timeline.sequence(epoch), epoch, steps, number, ranks)
        batches += [RankBatch(micro_step, rank, rows) for rank, rows in zip(ranks, read, strict=True)]
    return batches


def steps_of(timeline: Timeline, run: Run, step: int) -> list[tuple[int, Steps, int, int]]:
    """`Numbering.steps_of`, for a run that has no log of its steps and has never changed its cluster."""
    if run.position > (end := len(timeline.sequence(run.epoch))):
        raise UsageError(f"There is no position {run.position:,}: the epoch ends at {end:,}.")
    epoch, position, kept, left = run.epoch, run.position, run.skips.kept, step
    skips = [skip for skip in kept if skip[:2] >= (epoch, position)]
    # A state lists only the latest skips, and has just a total for the older ones. We act as if all of those
    # steps had been skipped at the start of the run. That is right for every step after the oldest listed
    # skip, unless accumulation is used and an epoch ended before it.
    forgotten = run.skips.total - sum(skip.steps for skip in kept) if kept and kept[0][:2] > run[:2] else 0
    if forgotten and (epoch or position or (kept[0].epoch and run.accumulation > 1)):
        raise _forgotten(run, "the steps before them cannot be counted")
    owed = forgotten
    while True:
        timeline.count_steps(epoch, run.dp_world_size)
        steps = timeline.steps(epoch, position, run.dp_world_size)
        if not (position or owed):
            # Jump over whole epochs of this length, but not past the next one in which the run skipped.
            in_epoch = -(-steps.count // run.accumulation)
            to_skips = (skip.epoch - epoch for skip in skips if skip.epoch >= epoch)
            passed = min(left // in_epoch, timeline.epochs_alike(epoch) - 1, *to_skips)
            epoch, left = epoch + passed, left - passed * in_epoch
        taken, owed = _taken(steps, [skip for skip in skips if skip.epoch == epoch], owed)
        if left < (count := -(-sum(map(len, taken)) // run.accumulation)):
            break
        left -= count
        if timeline.is_last(epoch):
            raise UsageError(
                f"There is no step {step:,}: the mixture ends after {counted(step - left, 'step')}, which "
                "count from 0. Check --dp-world-size and --accumulation."
            )
        epoch, position = epoch + 1, 0
    accumulated: list[int] = []
    before = left * run.accumulation
    for numbers in taken:
        accumulated += numbers[before:][: run.accumulation - len(accumulated)]
        before = max(before - len(numbers), 0)
    if forgotten and (epoch, steps.position(accumulated[0])) < kept[0][:2]:
        raise _forgotten(run, f"step {step:,} is before them")
    return [(epoch, steps, number, run.accumulation) for number in accumulated]


def _taken(steps: Steps, skips: list[Skip], owed: int) -> tuple[list[range], int]:
    """The ranges of an epoch's steps that the run did not skip.

    A skip can reach into the next epoch. `owed` is the number of steps that reach into this one, and the
    number that reach beyond it is returned too.
    """
    taken, first = [], owed
    for skip in skips:
        number = steps.holding(skip.position)
        if number < first or steps.position(number) != skip.position:
            raise UsageError(
                f"The run skipped from position {skip.position:,} of epoch {skip.epoch:,}, and a run on "
                f"{counted(steps.ranks, 'rank')} does not stop there. Check --dp-world-size. After a seek or "
                "another cluster size, give the --epoch and --position where the run went on."
            )
        taken.append(range(first, number))
        first = number + skip.steps
    return [*taken, range(first, steps.count)], max(first - steps.count, 0)


def _forgotten(run: Run, consequence: str) -> UsageError:
    oldest = run.skips.kept[0]
    return UsageError(
        f"The state keeps only the last {len(run.skips.kept)} skips, and {consequence}. Give the state of an "
        f"earlier checkpoint, or count --step from --epoch {oldest.epoch} --position {oldest.position}."
    )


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
        portions = read_group(sequence, epoch, group)
        yield from portions[rank - group.ranks.start : ranks.stop - group.ranks.start]
        rank = group.ranks.stop
