"""Reading evenly spaced positions of a stage, by following a schedule of visits to its buffers."""

import itertools
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

from ...shards.format.manifest import LOSS_MASK
from ..core.memory import keep_freed_memory
from ..core.rows import NO_TARGET, Rows
from ..planning.stage import Order
from . import visits
from .buffer import Buffer
from .fetching import read_ahead, read_buffer
from .visits import Schedule, Visit

_Loaded = tuple[Visit, Iterator[Rows]]


def read_stage(order: Order, positions: range, first_position: int) -> Generator[Rows, None, None]:
    """The batches at `positions`, counted from the stage's start. `first_position` is that start."""
    keep_freed_memory()
    for schedule in visits.schedules(order, positions):
        if schedule.short_of_memory:
            warnings.warn(
                f"One reader follows {schedule.followed} lanes, whose buffers do not fit in its "
                f"{visits.MEMORY >> 20} MB, so it reads blocks several times. Use more workers or ranks, or "
                "start the run with fewer lanes.",
                stacklevel=2,
            )
        loads = _load(schedule, first_position)
        try:
            followers = itertools.cycle([_follow(order, loads) for _ in range(schedule.followed)])
            yield from map(next, itertools.islice(followers, len(schedule.positions)))
        finally:
            loads.close()


def _load(schedule: Schedule, first_position: int) -> Generator[_Loaded, None, None]:
    """Each visit with its batches. Later buffers are on their way meanwhile."""
    order, upcoming = schedule.order, iter(schedule)
    remote = order.stage.recipe.sources.remote
    pool = ThreadPoolExecutor(schedule.ahead if remote else 1, "tokenfeed")
    kept: dict[int, _KeptBuffer] = {}

    def request(visit: Visit) -> Callable[[], Buffer]:
        if visit.kept and visit.ordinal not in kept:
            kept[visit.ordinal] = _KeptBuffer(read_ahead(order, visit.ordinal, pool))
        return kept.get(visit.ordinal) or read_ahead(order, visit.ordinal, pool)

    queue: deque[tuple[Visit, Callable[[], Buffer]]] = deque()
    # Local reads happen on this thread, so the first batch waits for only one buffer besides its own.
    wanted = schedule.ahead + 1 if remote else 2
    try:
        while True:
            queue.extend((each, request(each)) for each in itertools.islice(upcoming, wanted - len(queue)))
            visit, wanted = queue[0][0], schedule.ahead + 1
            # No name holds the buffer, so it is freed as soon as its batches are copied out.
            yield visit, queue.popleft()[1]().take(visit.track, first_position)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _KeptBuffer:
    """A buffer that two lanes need. It is read once, and its compressed bytes are then let go."""

    def __init__(self, read: Callable[[], Buffer]) -> None:
        self._held: Buffer | Callable[[], Buffer] = read

    def __call__(self) -> Buffer:
        if not isinstance(self._held, Buffer):
            self._held = self._held()
        return self._held


def _follow(order: Order, loads: Iterator[_Loaded]) -> Iterator[Rows]:
    """The batches of one lane. All lanes draw on `loads`, which is in the order in which they ask."""
    stage, recipe = order.stage, order.stage.recipe
    #: The start of a batch that earlier buffers have begun.
    begun: list[Rows] = []
    for visit, batches in loads:
        for left in range(len(visit.track.batches) - 1, -1, -1):
            rows = next(batches)
            if begun and recipe.links:
                mask = rows.token_columns.get(LOSS_MASK.name)
                begun[-1].pieces["following"][-1] = rows.ids[0] if mask is None or mask[0] else NO_TARGET
            if not left and visit.open_ended:
                begun.append(Rows.join([rows]))
                break
            if begun:
                rows = Rows.join([*begun, rows])
                rows, begun = rows.fused() if recipe.fuses else rows, []
            if not left and recipe.links:
                end = (visit.track.batches[-1] + 1) * recipe.layout.batch_items
                if end == order.items(visit.ordinal).stop < stage.items:
                    rows.pieces["following"][-1] = read_buffer(order, order.ordinal_of(end)).first_target()
            yield rows
