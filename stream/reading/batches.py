"""Reading a sequence's batches by position, and a rank's batches by step."""

from collections.abc import Generator

from ...shards import UsageError
from ..core.rows import Rows
from ..core.settings import whole_number
from ..planning.sequence import GlobalSequence
from ..planning.stage import Order
from ..planning.steps import RankGroup, Steps, count_portions
from ..planning.timeline import Timeline
from .reader import read_stage


def read_positions(sequence: GlobalSequence, epoch: int, positions: range) -> Generator[Rows, None, None]:
    """The whole batches at these positions."""
    for stage, first, own in sequence.by_stage(positions):
        yield from read_stage(Order(stage, epoch), own, first)


def read_batch(timeline: Timeline, epoch: int, position: int) -> Rows:
    """One batch, for an epoch and a position that a user gave."""
    epoch, position = timeline.check_epoch(epoch), whole_number("position", position, least=0)
    if position >= (count := timeline.count_steps(epoch, ranks=1)):
        raise UsageError(f"There is no position {position:,}: an epoch has positions 0 to {count - 1:,}.")
    return next(read_positions(timeline.sequence(epoch), epoch, range(position, position + 1)))


def read_short_batches(sequence: GlobalSequence, epoch: int) -> Generator[Rows, None, None]:
    """The short batch of each stage that has one, even where `drop_last` gives it no position."""
    for stage, first, own in sequence.spans:
        if own.stop >= stage.lanes.full:
            yield from read_stage(Order(stage, epoch), range(stage.lanes.full, stage.batches), first)


def read_steps(
    sequence: GlobalSequence, epoch: int, steps: Steps, rank: int, wanted: range
) -> Generator[Rows, None, None]:
    """A rank's batches at the `wanted` steps, all below `steps.count`."""
    positions = steps.even_positions(rank, wanted)
    yield from read_positions(sequence, epoch, positions)
    for step in wanted[len(positions) :]:
        yield _read_portion(sequence, epoch, steps.group(step, rank), rank)


def _read_portion(sequence: GlobalSequence, epoch: int, group: RankGroup, rank: int) -> Rows:
    member = group.ranks.index(rank)
    portions = sequence.planned_portions(group)
    if portions is None:
        return read_group(sequence, epoch, group)[member]
    (batch,) = read_positions(sequence, epoch, sequence.positions_to_read(group, rank))
    own = group.positions.index(batch.position)
    return batch.portion(member - sum(portions[:own]), portions[own])


def read_group(sequence: GlobalSequence, epoch: int, group: RankGroup) -> list[Rows]:
    """What each rank of a group gets in one of an epoch's last two steps, where batches are split."""
    batches = list(read_positions(sequence, epoch, group.positions))
    rows, pieces = [each.row_count for each in batches], [len(each.pieces) for each in batches]
    counts = zip(batches, count_portions(rows, pieces, len(group.ranks)), strict=True)
    portions = [batch.portion(number, count) for batch, count in counts for number in range(count)]
    return portions + [batches[-1].filler()] * (len(group.ranks) - len(portions))
