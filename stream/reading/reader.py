"""Reading evenly spaced positions of a stage, with each buffer decoded as seldom as memory allows."""

import functools
import heapq
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ...shards.manifest import LOSS_MASK
from ..core.rows import NO_TARGET, Rows
from ..planning.lanes import Track
from ..planning.stage import Order, Stage
from .buffer import Buffer
from .fetching import read_ahead, read_buffer

#: A reader's memory for buffers. A spare part is for reading ahead, and another for buffers that lanes share.
MEMORY = 512 << 20
_SPARE = 3 / 32
_REMOTE_READS = 16


class _Visit(NamedTuple):
    """Consecutive batches of a track that take from one buffer. Visits sort in the order of need."""

    position: int
    place: int
    track: Track
    #: Whether the last batch goes on in the next buffer.
    open_ended: bool


def batches_a_visit(stage: Stage, tracks: int) -> int:
    """The most batches that each of so many tracks may hold."""
    return max(1, int(MEMORY * (1 - 2 * _SPARE) / tracks / stage.buffer_bytes * stage.buffer_batches))


def spare_buffers(stage: Stage) -> int:
    """How many whole buffers fit in a spare part. One takes about twice the memory of its batches."""
    return int(MEMORY * _SPARE) // (2 * stage.buffer_bytes)


def buffers_ahead(stage: Stage, tracks: int) -> int:
    """Tracks tend to change buffers at the same time, so a local reader looks ahead by one for each."""
    return max(1, min(_REMOTE_READS if stage.recipe.sources.remote else tracks, spare_buffers(stage)))


def read_stage(order: Order, positions: range, first_position: int) -> Generator[Rows, None, None]:
    """The batches at `positions`, counted from the stage's start. `first_position` is that start."""
    _keep_freed_memory()
    lanes = order.stage.lanes
    # The short batch follows the last lane, so with several lanes it is in no lane's turn.
    short = range(lanes.full, lanes.full + (lanes.number > 1 and lanes.full in positions))
    for tracks in (
        lanes.tracks(positions[: len(positions) - len(short)]),
        [Track(short, short)] * len(short),
    ):
        shifted = [
            Track(range(own.start + first_position, own.stop + first_position, own.step), batches)
            for own, batches in tracks
        ]
        if shifted:
            yield from _read_tracks(order, shifted)


@functools.cache
def _keep_freed_memory() -> None:
    """glibc keeps freed memory up to twice the largest block that it has freed, if that was under 32 MB.

    A process that has had no such block gives each buffer's pages back, and faults them in again.
    """
    np.empty(16 << 20, np.uint8)


def _read_tracks(order: Order, tracks: list[Track]) -> Iterator[Rows]:
    stage = order.stage
    limit = batches_a_visit(stage, len(tracks))
    if limit < min(stage.buffer_batches / tracks[0].batches.step, len(tracks[0].batches)):
        warnings.warn(
            f"One reader follows {len(tracks)} lanes, whose buffers do not fit in its {MEMORY >> 20} MB, so "
            "it reads blocks several times. Use more workers or ranks, or start the run with fewer lanes.",
            stacklevel=2,
        )
    visits = heapq.merge(*(_visits(order, track, limit) for track in tracks))
    loads = _load(order, visits, len(tracks))
    try:
        followers = itertools.cycle([_follow(order, loads) for _ in tracks])
        yield from map(next, itertools.islice(followers, sum(len(track.batches) for track in tracks)))
    finally:
        loads.close()


def _visits(order: Order, track: Track, limit: int) -> Iterator[_Visit]:
    size, batches = order.stage.recipe.layout.batch_units, track.batches
    first, unit = 0, batches[0] * size
    while first < len(batches):
        place = order.place_of(unit)
        end = order.units(place).stop
        stop = min(len(range(batches.start, -(-end // size), batches.step)), len(batches), first + limit)
        open_ended = end < min((batches[stop - 1] + 1) * size, order.stage.units)
        yield _Visit(
            track.positions[first], place, Track(track.positions[first:stop], batches[first:stop]), open_ended
        )
        first = stop - open_ended
        unit = end if open_ended else (batches.start + first * batches.step) * size


def _load(
    order: Order, visits: Iterator[_Visit], tracks: int
) -> Generator[tuple[_Visit, Iterator[Rows]], None, None]:
    """Each visit with its batches. Later buffers are on their way meanwhile."""
    stage = order.stage
    depth, remote = buffers_ahead(stage, tracks), stage.recipe.sources.remote
    pool = ThreadPoolExecutor(depth if remote else 1, "tokenfeed")
    size, lanes = stage.recipe.layout.batch_units, stage.lanes
    seams = {order.place_of(lanes.start(lane) * size) for lane in range(1, lanes.number) if tracks > 1}
    kept: dict[int, _Once] = {}

    def request(place: int) -> Callable[[], Buffer]:
        if place in kept:
            return kept[place]
        read = read_ahead(order, place, pool)
        if place in seams and len(kept) < spare_buffers(stage):
            read = kept[place] = _Once(read)
        return read

    queue: deque[tuple[_Visit, Callable[[], Buffer]]] = deque()
    # Local reads happen on this thread, so the first batch does not wait for those of later ones.
    wanted = depth + 1 if remote else 1
    try:
        while True:
            queue.extend(
                (each, request(each.place)) for each in itertools.islice(visits, wanted - len(queue))
            )
            visit, wanted = queue[0][0], depth + 1
            # No name holds the buffer, so it is freed as soon as its batches are copied out.
            yield visit, queue.popleft()[1]().take(*visit.track)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _Once:
    """Keeps a read's buffer, and lets go of the bytes that it was made from."""

    def __init__(self, read: Callable[[], Buffer]) -> None:
        self._held: Buffer | Callable[[], Buffer] = read

    def __call__(self) -> Buffer:
        if not isinstance(self._held, Buffer):
            self._held = self._held()
        return self._held


def _follow(order: Order, loads: Iterator[tuple[_Visit, Iterator[Rows]]]) -> Iterator[Rows]:
    """The batches of one track. Whenever a track needs a visit, the next in order of need is its own."""
    stage, recipe = order.stage, order.stage.recipe
    begun: list[Rows] = []
    for visit, parts in loads:
        for number in range(len(visit.track.batches) - 1, -1, -1):
            rows = next(parts)
            if begun and recipe.links:
                mask = rows.token_columns.get(LOSS_MASK.name)
                begun[-1].pieces["following"][-1] = rows.ids[0] if mask is None or mask[0] else NO_TARGET
            if not number and visit.open_ended:
                begun.append(Rows.join([rows]))
                break
            if begun:
                rows = Rows.join([*begun, rows])
                rows, begun = rows.fused() if recipe.fuses else rows, []
            if not number and recipe.links:
                end = (visit.track.batches[-1] + 1) * recipe.layout.batch_units
                if end == order.units(visit.place).stop < stage.units:
                    rows.pieces["following"][-1] = read_buffer(order, order.place_of(end)).first_target()
            yield rows
