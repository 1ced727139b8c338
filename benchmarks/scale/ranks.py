"""Large clusters on one machine: every reader's way through the plan, and what a few of them really read."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tokenfeed.shards import Corpus
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.storage.store import Range
from tokenfeed.stream import TokenStream
from tokenfeed.stream.core.rows import Rows
from tokenfeed.stream.loading.feed import timeline_of
from tokenfeed.stream.planning.sequence import GlobalSequence
from tokenfeed.stream.reading.reader import read_positions, read_steps
from tokenfeed.stream.reports.costs import estimate_costs

from ..data import Data
from ..report import Table, Target
from ..tally import require
from .corpora import PACK, brief, repeated, sizes

#: The ranks of a new run, which decide its lanes, and the ranks that then read it.
_CLUSTERS = [(8, 8), (512, 512), (4096, 4096), (4096, 512)]
_QUICK_CLUSTERS = [(8, 8), (256, 256)]
_READERS_SAMPLED = 8
_BUFFERS_SAMPLED = 64


class Traffic(NamedTuple):
    requests: float
    bytes: float


class Meter:
    """Counts what a corpus's store is asked for."""

    def __init__(self, corpus: Corpus) -> None:
        self._store = reader_of(corpus).store
        self._read_ranges = self._store.read_ranges
        self._store.read_ranges = self._count
        self._sizes: list[int] = []

    def _count(self, ranges: Sequence[Range]) -> list[bytes]:
        self._sizes += [each.size for each in ranges]
        return self._read_ranges(ranges)

    def take(self, batches: Iterator[Rows], count: int) -> np.ndarray:
        """The `Traffic` of the next `count` batches."""
        self._sizes = []
        require("The batches read", sum(1 for _ in itertools.islice(batches, count)), count)
        return np.array(Traffic(len(self._sizes), sum(self._sizes)), float)


def check_epoch(sequence: GlobalSequence, ranks: int) -> int:
    """Walk every rank through the epoch without reading. Returns the steps, which all ranks must share."""
    steps, lanes = sequence.steps(0, ranks), sequence.stages[0].lanes
    times_taken, steps_made, groups = np.zeros(len(sequence), np.uint8), [0] * ranks, {}

    def take(positions: range) -> None:
        full = positions[: len(positions) - (lanes.full in positions)]
        times_taken[lanes.full :] += lanes.full in positions
        for _, batches in lanes.tracks(full):
            times_taken[batches.start : batches.stop : batches.step] += 1

    for rank in range(ranks):
        own = range(steps.count)
        positions = steps.even_positions(rank, own)
        shared = [steps.group(step, rank) for step in own[len(positions) :]]
        take(positions)
        steps_made[rank] += len(positions) + len(shared)
        for group in shared:
            groups.setdefault(group, []).append(rank)
    for group, members in groups.items():
        require("The ranks that share some batches", members, list(group.ranks))
        take(group.positions)
    require("The numbers of steps among the ranks", set(steps_made), {steps.count})
    require("The batches not taken exactly once", np.count_nonzero(times_taken != 1), 0)
    return steps.count


def check_blocks(sequence: GlobalSequence) -> None:
    """Every block lies in exactly one buffer."""
    buffers, total = sequence.stages[0].buffers, int(sequence.recipe.sources.block_starts[-1])
    times_dealt = np.zeros(total, np.uint8)
    for first, stop in itertools.pairwise([*buffers._starts[:-1:4096], buffers._starts[-1]]):
        np.add.at(times_dealt, buffers._shuffle.blocks(np.arange(first, stop)), np.uint8(1))
    require("The blocks not dealt exactly once", np.count_nonzero(times_dealt != 1), 0)


def check_last_step(sequence: GlobalSequence, ranks: int) -> None:
    """Read the last step as the first ranks do. Together they have each piece of their batches once."""
    steps = sequence.steps(0, ranks)
    if steps.even == steps.count:
        return
    last = range(steps.count - 1, steps.count)
    group = steps.group(last[0], 0)
    shares = [rows for rank in group.ranks for rows in read_steps(sequence, 0, steps, rank, last)]
    found, whole = (
        [piece for rows in each for piece in rows.pieces[["document", "start", "size"]].tolist()]
        for each in (shares, read_positions(sequence, 0, group.positions))
    )
    require("The ranks' pieces are those of their batches", found == whole, True)


def epoch_traffic(sequence: GlobalSequence, ranks: int, meter: Meter) -> Traffic:
    """Of all readers, from a few that each read their first batches, a stretch after them, and the end."""
    steps, stage = sequence.steps(0, ranks), sequence.stages[0]
    readers, total = ranks, np.zeros(2)
    followed = stage.lanes.followed(readers)
    from_a_buffer = max(1, stage.buffer_batches / stage.lanes.followers(readers))
    stretch = followed * round(max(1, _BUFFERS_SAMPLED / followed) * from_a_buffer)
    for number in range(_READERS_SAMPLED):
        rank = (2 * number + 1) * ranks // (2 * _READERS_SAMPLED)
        own = range(steps.even)
        batches, opening = read_steps(sequence, 0, steps, rank, own), min(followed, len(own))
        total += readers * meter.take(batches, opening)
        if count := min(stretch, len(own) - opening):
            total += readers * meter.take(batches, count) * (len(own) - opening) / count
        uneven = range(steps.even, steps.count)
        total += ranks * meter.take(read_steps(sequence, 0, steps, rank, uneven), len(uneven))
    return Traffic(*(total / _READERS_SAMPLED).tolist())


def clusters(data: Data, runs: int) -> Iterator[Table | Target]:
    tokens = sizes(data)[-1]
    corpus = repeated(data, tokens)
    sequence = timeline_of(TokenStream(corpus, PACK)).sequence(0)
    timeline_of(TokenStream(corpus, PACK)).save_plans()
    if not runs:
        return
    check_blocks(sequence)
    meter, stored = Meter(corpus), sum(shard.size for shard in reader_of(corpus).manifest.shards)
    rows = []
    for first, ranks in _QUICK_CLUSTERS if data.quick else _CLUSTERS:
        sequence = timeline_of(TokenStream(corpus, PACK, dp_rank=0, dp_world_size=first)).sequence(0)
        steps = check_epoch(sequence, ranks)
        check_last_step(sequence, ranks)
        traffic = epoch_traffic(sequence, ranks, meter)
        estimate = estimate_costs(sequence, ranks, 0, corpus.num_tokens)
        lanes, reads = sequence.stages[0].lanes.number, traffic.bytes / stored
        rows.append(
            [
                ranks,
                f"{lanes:,} (begun on {first:,} ranks)",
                steps,
                reads,
                estimate.read_amplification,
                traffic.requests / steps,
                traffic.bytes / steps / 1e6,
            ]
        )
        yield Target(f"bytes read a byte used, {ranks:,} ranks, {lanes:,} lanes", reads, "at most", 1.1)
    yield Table(
        f"An epoch of {brief(tokens)} tokens, with no `lanes` given",
        [
            "ranks",
            "lanes",
            "steps",
            "bytes read a byte used",
            "as `tokenfeed plan` estimates it",
            "requests a second",
            "MB a second",
        ],
        rows,
        f"`{PACK.describe()}`, at one step a second. Every rank was walked through the whole plan: all "
        "ranks make the same steps, each batch is taken once, and each block is in one buffer. Requests and "
        f"bytes are counted at the store while {_READERS_SAMPLED} ranks read their first batches, about "
        f"{_BUFFERS_SAMPLED} more buffers and the epoch's end, and are scaled to all ranks and steps.",
    )
