"""`Loader.updates`: the batches of one optimizer step, each weighted by its share of the step's labels."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ...shards import UsageError
from ..core.batch import Batch, facts_of
from .cursor import Cursor, Move
from .loop import Loop


def weighted_updates(loop: Loop, cursor: Cursor, size: int, ranks: int, group: Any) -> Iterator[list[Batch]]:
    """`loop` gives this rank's batches and moves `cursor`. The stream has so many `ranks`."""
    if group is None and ranks > 1 and dist.is_initialized():
        group = dist.group.WORLD
    processes = 1 if group is None else dist.get_world_size(group)
    if processes % ranks:
        raise UsageError(
            f"The stream has {ranks:,} ranks, and updates can count the labels of {processes:,}. Start the "
            "process group first, and give as `group` one that has every data-parallel rank."
        )
    return _Updates(loop, cursor, size, processes, group)


@dataclasses.dataclass
class _Updates(Iterator[list[Batch]]):
    """This is no generator, because one that has raised is finished, which would pass for the epoch's end."""

    loop: Loop
    cursor: Cursor
    size: int
    processes: int
    group: Any

    def __next__(self) -> list[Batch]:
        update = [next(self.loop)]
        leg = self.cursor.leg
        assert leg
        try:
            while len(update) < self.size and not leg.is_over:
                update.append(next(self.loop))
        except BaseException:
            # The loop never gets these batches, so a state that is saved now must lie before them.
            leg.taken -= len(update)
            self.cursor.go_to(leg.epoch, leg.position, Move.SEEK)
            raise
        labels = self._count(sum(batch.num_labels for batch in update))
        for batch in update:
            facts_of(batch).label_weight = self.processes / max(labels, 1)
        return update

    def _count(self, labels: int) -> int:
        """The labels of all processes."""
        if self.group is None:
            return labels
        # Only some back ends, such as gloo, take a tensor on the CPU.
        on_cpu = any(name in dist.get_backend(self.group) for name in ("gloo", "mpi"))
        total = torch.tensor(labels, device="cpu" if on_cpu else torch.accelerator.current_accelerator())
        dist.all_reduce(total, group=self.group)
        return int(total)
