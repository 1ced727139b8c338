"""Which data-parallel rank this process is."""

import logging
import os
import sys
from typing import NamedTuple

import torch.distributed
from torch.utils.data import get_worker_info

from ...shards import UsageError
from ..core.settings import whole_number

log = logging.getLogger("tokenfeed")
#: For srun and each kind of mpirun, the variables with its number of tasks and with the number of this one.
#: SLURM_NTASKS would not do: it counts the tasks of the whole job, also in a script that runs only once.
_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}


class Rank(NamedTuple):
    number: int
    world_size: int


class Ranks:
    """The rank that the user gave, or else the one found at first use, which must then stay the same."""

    def __init__(self, dp_rank: int | None, dp_world_size: int | None) -> None:
        if (dp_rank is None) != (dp_world_size is None):
            raise UsageError("Give both dp_rank and dp_world_size, or neither.")
        self.given = None if dp_rank is None else _checked(dp_rank, dp_world_size, "dp_rank", "dp_world_size")
        self.resolved: Rank | None = None

    def likely_count(self) -> int:
        """The number of ranks as far as it is known now. A process group that starts later may change it."""
        try:
            return (self.resolved or self.given or _detect()[0]).world_size
        except UsageError:
            return 1

    def resolve(self) -> Rank:
        # A spawned worker has no process group, so it keeps what the main process found.
        if self.resolved and (self.given or get_worker_info()):
            return self.resolved
        rank, origin = (self.given, "the arguments") if self.given else _detect()
        if self.resolved is None:
            log.info("This process is data-parallel rank %d of %d, from %s.", *rank, origin)
            self.resolved = rank
        elif rank != self.resolved:
            raise UsageError(
                f"This stream was first used as rank {self.resolved.number} of {self.resolved.world_size}, "
                f"and the process is now rank {rank.number} of {rank.world_size} ({origin}). Start the "
                "process group before the first len() or loop, or pass dp_rank and dp_world_size."
            )
        return rank


def _distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def in_group() -> bool:
    """Whether this process knows its rank in a way that a process spawned from it would not."""
    return _distributed() or "torch_xla.runtime" in sys.modules


def _detect() -> tuple[Rank, str]:
    if _distributed():
        return Rank(torch.distributed.get_rank(), torch.distributed.get_world_size()), "torch.distributed"
    if xla := sys.modules.get("torch_xla.runtime"):
        # Under SPMD one process drives many devices, and feeds them all.
        if xla.is_spmd():
            return Rank(xla.process_index(), xla.process_count()), "torch_xla"
        return Rank(xla.global_ordinal(), xla.world_size()), "torch_xla"
    rank, world_size = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
    if not world_size and rank in ("", "0"):
        _refuse_unranked_tasks()
        return Rank(0, 1), "no sign of other ranks"
    if not world_size or (not rank and world_size != "1"):
        found, absent = ("WORLD_SIZE", "RANK") if world_size else ("RANK", "WORLD_SIZE")
        raise UsageError(
            f"{found} is {world_size or rank} but {absent} is not set, so this process cannot know its "
            f"rank. Set {absent}, start the process group first, or pass dp_rank and dp_world_size."
        )
    number, size = (int(text) if text.isdecimal() else text for text in (rank or "0", world_size))
    return _checked(number, size, "RANK", "WORLD_SIZE"), "RANK and WORLD_SIZE"


def _refuse_unranked_tasks() -> None:
    for size, rank in _LAUNCHERS.items():
        tasks = os.environ.get(size, "").strip()
        if tasks.isdecimal() and int(tasks) > 1:
            raise UsageError(
                f"This process is one of {tasks} tasks ({size}) and has no rank from torch, so every task "
                "would get all the data. Start the process group before the first len() or loop, or set "
                f"RANK=${rank} and WORLD_SIZE=${size} in each task. If the tasks are separate runs, pass "
                "dp_rank=0 and dp_world_size=1."
            )


def _checked(number: object, world_size: object, name: str, world_name: str) -> Rank:
    rank = Rank(whole_number(name, number, least=0), whole_number(world_name, world_size))
    if rank.number >= rank.world_size:
        raise UsageError(
            f"{name} is {rank.number}, and must be below {world_name}, which is {rank.world_size}."
        )
    return rank
