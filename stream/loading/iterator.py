"""Iterating over a stream itself: directly, in a plain `DataLoader`, or in torchdata's stateful one."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.utils.data import get_worker_info

from ...shards import UsageError
from ..core.batch import Batch
from ..core.rows import Rows
from .ranks import Rank

if TYPE_CHECKING:
    from .dataset import TokenStream


class StreamIterator(Iterator[Batch]):
    """One worker's steps. Its state is a loader state, at the step that this worker makes next."""

    def __init__(self, stream: "TokenStream", epoch: int, rank: Rank) -> None:
        self._stream, self._rank = stream, rank
        worker = get_worker_info()
        self._workers = worker.num_workers if worker else 1
        self._begin(epoch, 0, worker.id if worker else 0)

    def _begin(self, epoch: int, position: int, step: int) -> None:
        sequence = self._stream._sequence
        self._epoch, self._step = epoch, step
        self._steps = steps = sequence.steps(position, self._rank.world_size)
        wanted = range(step, steps.count, self._workers)
        self._rows: Iterator[Rows] = sequence.read_steps(epoch, steps, self._rank.number, wanted)
        self._failure: Exception | None = None

    def __next__(self) -> Batch:
        # A generator that has raised is finished, and that would pass for the end of a short epoch.
        if self._failure:
            raise self._failure
        try:
            rows = next(self._rows, None)
        except Exception as error:
            self._failure = error
            raise
        if rows is None:
            raise StopIteration
        self._step += self._workers
        return self._stream._widen(rows)

    def state_dict(self) -> dict[str, Any]:
        state = self._stream._states.write(self._epoch, self._steps.position(self._step))
        return state | {"dp_world_size": self._rank.world_size}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        epoch, position = self._stream._states.read(state)
        if self._workers > 1 and state.get("dp_world_size") != self._rank.world_size:
            raise UsageError(
                f"This state was saved by workers of {state.get('dp_world_size')} ranks, and there are now "
                f"{self._rank.world_size}. Only the state of stream.loader() resumes on another cluster size."
            )
        self._begin(epoch, position, 0)
