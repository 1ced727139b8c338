"""What reading an epoch costs a cluster: a worker's memory, and the tokens fetched for each one delivered.

The plan says how often buffers are read. What one buffer costs is measured on a few real ones, since that
depends on the documents: a piece can reach into a block that its buffer does not hold.
"""

import tracemalloc
from typing import NamedTuple

import numpy as np

from ...stream.planning.sequence import GlobalSequence
from ...stream.planning.stage import Order, Stage
from ...stream.planning.steps import Steps
from ...stream.reading import reader
from ...stream.reading.fetching import read_buffer
from ...stream.reports.summary import reads_a_block

_BUFFERS_SAMPLED = 4


class Costs(NamedTuple):
    #: The most bytes of buffers and tables in a worker. Python and torch themselves come on top.
    worker_memory: int
    read_amplification: float


class _Sample(NamedTuple):
    """An average buffer."""

    tokens_fetched: float
    #: The bytes that it takes once decoded, and at most while it is decoded and its batches are copied out.
    decoded: float
    peak: float


def estimate_costs(sequence: GlobalSequence, ranks: int, workers: int, tokens: int) -> Costs:
    """`tokens` is what the epoch delivers. With no workers, each rank is its own reader."""
    steps = sequence.steps(0, ranks)
    readers = ranks * max(1, min(workers, steps.count))
    fetched, memory = 0.0, 0.0
    for stage, first, stop in zip(sequence.stages, sequence.starts, sequence.starts[1:], strict=False):
        sample, own = _sample(stage), range(first, stop)
        even = len(range(first, min(stop, steps.even * ranks)))
        reads = _even_reads(stage, readers, even) + _uneven_reads(sequence, stage, steps, own)
        fetched += reads * sample.tokens_fetched
        memory = max(memory, _memory(stage, readers, sample))
    tables = sum(each.sectors.nbytes for each in sequence.recipe.sources.readers)
    return Costs(round(memory) + tables, fetched / tokens)


def _sample(stage: Stage) -> _Sample:
    order = Order(stage, 0)
    count = min(len(stage.plan.counts), _BUFFERS_SAMPLED)
    places = [order.place_of(stage.units * (2 * number + 1) // (2 * count)) for number in range(count)]
    # The first read also loads tables and compiled code, which are no part of a buffer.
    _measure(order, places[0])
    tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        found = np.array([_measure(order, place) for place in places])
    finally:
        if not tracing:
            tracemalloc.stop()
    units = sum(len(order.units(place)) for place in places)
    return _Sample(*(found.sum(axis=0) / units * stage.units / len(stage.plan.counts)).tolist())


def _measure(order: Order, place: int) -> _Sample:
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    buffer = read_buffer(order, place)
    decoded = tracemalloc.get_traced_memory()[0]
    batches = range(buffer.batch[0], buffer.batch[-1] + 1)
    buffer.take(batches, batches)
    return _Sample(len(buffer._decoded.ids), decoded - before, tracemalloc.get_traced_memory()[1] - before)


def _held_batches(stage: Stage, readers: int) -> tuple[float, int]:
    """The batches that a reader wants from a buffer, and the most that it may take at once."""
    wanted = stage.buffer_batches / stage.lanes.sharing(readers)
    return wanted, reader.batches_a_visit(stage, stage.lanes.followed(readers))


def _kept_seams(stage: Stage, readers: int) -> float:
    """The buffers where one lane ends and the next begins that a reader keeps for the second of them."""
    lanes = stage.lanes
    followed = lanes.followed(readers)
    met = min(2 * followed, lanes.number - 1, len(stage.plan.counts))
    return min(met, reader.spare_buffers(stage)) if followed > 1 else 0


def _even_reads(stage: Stage, readers: int, batches: int) -> float:
    """The buffers that all readers read for the first `batches` positions of a stage."""
    wanted, limit = _held_batches(stage, readers)
    reads = reads_a_block(stage, readers) * len(stage.plan.counts)
    if stage.lanes.followed(readers) == stage.lanes.number:
        reads -= min(_kept_seams(stage, readers) * readers, max(reads - readers * len(stage.plan.counts), 0))
    short = stage.lanes.number > 1 and batches > stage.lanes.full
    if wanted > limit:
        # Each read of a buffer becomes several visits, and the last of them is half full on average.
        reads += len(stage.plan.counts) * stage.lanes.sharing(readers) * wanted / limit - reads / 2
    return reads * batches / stage.batches + short


def _uneven_reads(sequence: GlobalSequence, stage: Stage, steps: Steps, own: range) -> float:
    """In the last two steps, a rank reads the batch that it has a share of, or else all of its group."""
    reads = 0.0
    for step in range(steps.even, steps.count):
        rank = 0
        while rank < steps.ranks:
            positions, ranks = group = steps.group(step, rank)
            rank = ranks.stop
            batches = len(range(max(positions.start, own.start), min(positions.stop, own.stop)))
            if sequence.planned_portions(group):
                reads += batches * len(ranks) / len(positions)
            elif batches:
                lanes = min(batches, stage.lanes.number)
                short = stage.lanes.number > 1 and stage.lanes.full + own.start in positions
                buffers = lanes + (batches - lanes) / stage.buffer_batches
                reads += len(ranks) * (min(buffers, len(stage.plan.counts)) + short)
    return reads


def _memory(stage: Stage, readers: int, sample: _Sample) -> float:
    wanted, limit = _held_batches(stage, readers)
    share = min(wanted, limit) / stage.buffer_batches
    copies = min(stage.lanes.followed(readers) * share, len(stage.plan.counts)) * stage.buffer_bytes
    ahead = reader.buffers_ahead(stage, stage.lanes.followed(readers))
    others = min(_kept_seams(stage, readers) + ahead, len(stage.plan.counts) - 1)
    # The epoch's order of buffers has two 64-bit numbers for each.
    order = stage.plan.counts.nbytes + 16 * len(stage.plan.counts)
    return copies + others * sample.decoded + sample.peak + order
