"""What reading an epoch costs a cluster: a rank's memory, and the tokens fetched for each one delivered.

The schedules of a few ranks say how often buffers are read. What one buffer costs is measured on a few real
ones, since that depends on the documents: a piece can reach into a block that its buffer does not hold.
"""

import math
import tracemalloc
from collections import Counter
from typing import NamedTuple

import numpy as np

from ...shards.arrays import starts_of
from ..planning.sequence import GlobalSequence
from ..planning.stage import Order
from ..reading.buffer import read_buffer
from ..reading.schedule import Schedule, schedules

_BUFFERS_MEASURED = 4
_RANKS_SAMPLED = 12
#: In a stage with more buffers than this, only the start is simulated, and the result is scaled up.
_BUFFERS_WALKED = 10_000


class Costs(NamedTuple):
    #: The most bytes of buffers and tables in one process of a rank. Python and torch themselves come on top.
    worker_memory: int
    read_amplification: float


class _BufferCosts(NamedTuple):
    tokens_fetched: float
    #: The bytes that it takes once decoded, and at most while it is decoded and its batches are copied out.
    decoded: float
    peak: float


def estimate_costs(sequence: GlobalSequence, ranks: int, workers: int, tokens: int) -> Costs:
    """`tokens` is what the epoch delivers."""
    steps, sampled_ranks = sequence.steps(0, ranks), _spread(ranks, _RANKS_SAMPLED)
    orders = {stage: Order(stage, 0) for stage in sequence.stages}
    average = {stage: _average_buffer(order) for stage, order in orders.items()}
    reads = [steps.even_positions(rank, range(steps.count)) for rank in sampled_ranks] + [
        sequence.positions_to_read(steps.group(step, rank), rank)
        for rank in sampled_ranks
        for step in range(steps.even, steps.count)
    ]
    fetched, memory = 0.0, 0.0
    for positions in reads:
        for stage, _, in_stage in sequence.by_stage(positions):
            walked = in_stage[: math.ceil(len(in_stage) * _BUFFERS_WALKED / len(stage.plan.counts))]
            for schedule in schedules(orders[stage], walked, workers):
                buffers, most = _walk(schedule, average[stage])
                fetched += buffers * average[stage].tokens_fetched * len(in_stage) / len(walked)
                memory = max(memory, most)
    tables = sum(each.sectors.nbytes for each in sequence.recipe.sources.readers)
    return Costs(round(memory) + tables, fetched * ranks / len(sampled_ranks) / tokens)


def _spread(count: int, most: int) -> list[int]:
    """Up to `most` evenly spaced numbers below `count`."""
    return sorted({count * (2 * number + 1) // (2 * most) for number in range(most)})


def _walk(schedule: Schedule, buffer: _BufferCosts) -> tuple[int, float]:
    """How many buffers a rank reads on this schedule, and the most bytes that it holds at once."""
    stage, visits = schedule.order.stage, list(schedule)
    kept = len({visit.ordinal for visit in visits if visit.kept})
    passing = starts_of([not visit.kept for visit in visits]).tolist()
    #: For each lane, the batches of its latest visit.
    copied: Counter[int] = Counter()
    batches, most = 0, 0.0
    for number, visit in enumerate(visits, 1):
        lane = visit.position % stage.lanes.number
        # The batches of a kept buffer are counted with that buffer.
        count = 0 if visit.kept else len(visit.track.batches)
        batches, copied[lane] = batches + count - copied[lane], count
        copies = (batches / stage.buffer_batches + kept) * stage.buffer_bytes
        most = max(
            most,
            copies + (passing[min(number + schedule.ahead, len(visits))] - passing[number]) * buffer.decoded,
        )
    # The epoch's order of buffers has two 64-bit numbers for each.
    order = stage.plan.counts.nbytes + 16 * len(stage.plan.counts)
    return kept + passing[-1], most + buffer.peak + order


def _average_buffer(order: Order) -> _BufferCosts:
    stage = order.stage
    ordinals = [order.ordinal_of(item) for item in _spread(stage.items, _BUFFERS_MEASURED)]
    # The first read also loads tables and compiled code, which are no cost of a buffer.
    _measure(order, ordinals[0])
    tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        found = np.array([_measure(order, ordinal) for ordinal in ordinals])
    finally:
        if not tracing:
            tracemalloc.stop()
    items = sum(len(order.items(ordinal)) for ordinal in ordinals)
    return _BufferCosts(*(found.sum(axis=0) / items * stage.items / len(stage.plan.counts)).tolist())


def _measure(order: Order, ordinal: int) -> _BufferCosts:
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    buffer = read_buffer(order, ordinal)
    decoded = tracemalloc.get_traced_memory()[0]
    buffer.take()
    peak = tracemalloc.get_traced_memory()[1]
    return _BufferCosts(buffer.decoded.tokens_fetched, decoded - before, peak - before)
