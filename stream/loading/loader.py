"""`Loader`: a `DataLoader` that knows its place in the global sequence."""

import contextlib
import warnings
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, default_convert

from ...shards import UsageError
from ..adapters.accelerate import Prepared, find_accelerator
from ..adapters.lightning import EpochRelay
from ..core.batch import Batch
from ..core.rows import Rows
from ..core.settings import whole_number
from ..reports.summary import warn_of_rereading
from .feed import FedDataset, feed_of
from .ranks import Rank
from .workers import Workers

_WORKER_OPTIONS = (
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "worker_init_fn",
    "timeout",
)
#: What a `DataLoader` of ready batches has anyway. Lightning passes these when it makes a loader again.
_HARMLESS = {
    "in_order": True,
    "batch_size": None,
    "sampler": None,
    "batch_sampler": None,
    "collate_fn": default_convert,
    "pin_memory_device": "",
}
_REFUSED = {
    "in_order": "Batches must arrive in order, or the position would be wrong.",
    "batch_size": "The batch size belongs in the layout.",
    "shuffle": "Give it to TokenStream.",
    "drop_last": "Give it to TokenStream.",
    "collate_fn": "Batches come ready. Change them in your loop.",
}


class Loader(DataLoader[Batch]):
    """What `TokenStream.loader` returns.

    Its place is what the loop has received, whatever workers have read ahead. A new loop starts the epoch
    from the beginning, or once from a position that was loaded or sought. A shuffling loader that has
    yielded an epoch's last batch stands at the start of the next.
    """

    dataset: FedDataset

    def __init__(self, dataset: FedDataset, num_workers: int = 0, **options: Any) -> None:
        generator = options.pop("generator", None) or torch.Generator()
        options = {name: value for name, value in options.items() if (name, value) not in _HARMLESS.items()}
        for name in options.keys() - {"pin_memory", *_WORKER_OPTIONS}:
            advice = _REFUSED.get(name, f"It takes num_workers, pin_memory, {', '.join(_WORKER_OPTIONS)}.")
            raise UsageError(f"stream.loader() does not take {name}={options[name]!r}. {advice}")
        num_workers = whole_number("num_workers", num_workers, least=0)
        if not num_workers:
            # These describe workers. A script that sets them should still run with none.
            options = {name: value for name, value in options.items() if name not in _WORKER_OPTIONS}
        super().__init__(dataset, batch_size=None, num_workers=num_workers, generator=generator, **options)
        self._worker_options = {name: value for name, value in options.items() if name in _WORKER_OPTIONS}
        self._workers: Workers | None = None
        self._feed = feed_of(dataset)
        self._pipeline = self._feed.pipeline
        self._epoch, self._position = self._feed.epoch.value, 0
        #: Whether the next loop starts at `_position`, and whether that came from a state.
        self._pending = self._loaded = False
        #: The loop that the workers serve and that `_position` follows.
        self._loop: object = None
        #: Whether `set_epoch` was called since a state was loaded.
        self._told = False
        self._prepared: Prepared | None = None
        #: Whether batches pass through Lightning, which rebuilds them without their attributes.
        self._traced = False
        self._link()

    def _link(self) -> None:
        self._feed.loaders.add(self)
        # Trainers tell a loader its epoch through its sampler.
        object.__setattr__(self, "sampler", EpochRelay(self))

    def __getstate__(self) -> dict[str, Any]:
        # torch cannot hand a generator to a spawned process, and no batch depends on this one.
        return self.__dict__ | {"_workers": None, "_loop": None, "sampler": None, "generator": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, generator=torch.Generator())
        if "_feed" not in state:
            # Pickled by the first release.
            self._feed = feed_of(self.dataset)
            self._pipeline = self._feed.pipeline
        self._link()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`accelerator.prepare` reads this, and then leaves the loader as it is."""
        self._prepared = find_accelerator(self) or self._prepared
        return self._prepared is not None

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        """It sets the flag afterwards, when there is nothing left to do."""

    @property
    def use_stateful_dataloader(self) -> bool:
        """Whether `accelerator.save_state` saves this loader unasked."""
        return self._prepared is not None and self._prepared.saves_state

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def position(self) -> int:
        """The batches of this epoch that all ranks together have received."""
        return self._position

    @property
    def remaining(self) -> int:
        """The steps from `position` to the end of the epoch. `len` stays the whole epoch's."""
        return self._pipeline.steps(self._epoch, self._position, self._feed.rank().world_size).count

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. A position that was just loaded or sought in that epoch is kept."""
        epoch = self._pipeline.check_epoch(epoch)
        if self._loaded and epoch < self._epoch:
            raise UsageError(
                f"The loaded state is in epoch {self._epoch}, so set_epoch({epoch}) would train on data "
                "again. Write `for epoch in range(loader.epoch, epochs)`."
            )
        self._told = True
        if not (self._pending and epoch == self._epoch):
            self._epoch, self._position, self._pending, self._loaded = epoch, 0, True, False

    def seek(self, position: int) -> None:
        """Go to a position of this epoch, also from inside a loop. Every rank must make the same call."""
        position, end = whole_number("position", position, least=0), len(self._pipeline.sequence(self._epoch))
        if position > end:
            raise UsageError(f"There is no position {position:,}: the epoch ends at {end:,}.")
        self._position, self._pending = position, True

    def state_dict(self) -> dict[str, Any]:
        """A few JSON values, the same on every rank."""
        return self._pipeline.write_state(self._epoch, self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state that any rank saved, with any number of ranks and workers."""
        self._epoch, self._position = self._feed.load(state)
        if self._pipeline is not self._feed.pipeline:
            self._pipeline, self._workers = self._feed.pipeline, None
        self._pending, self._loaded, self._told = True, True, False

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        # A generator, so that nothing is fixed before the first batch: trainers set the epoch after iter().
        if self.use_stateful_dataloader and self._loaded and not (self._told or self.remaining):
            # accelerate also restores the loaders of evaluations that had finished. They start again.
            self._pending = False
        if not self._pending:
            if self._pipeline.shuffle and self._position and not self.remaining:
                self._pipeline.check_epoch(self._epoch + 1)
            self._position = 0
        yield from self._deliver(self._rest_of_epoch())

    def steps(self, count: int) -> Iterator[Batch]:
        """The next `count` batches from the current position, across the ends of epochs."""
        count = whole_number("count", count, least=0)
        if self._pipeline.is_last(self._epoch) and count > self.remaining:
            raise UsageError(
                f"A mixture is one epoch, and this one has {self.remaining:,} steps left, not {count:,}. "
                "Raise its tokens or add a stage."
            )
        return self._deliver(self._steps(count))

    def _deliver(self, batches: Generator[tuple[Batch, bool], None, None]) -> Iterator[Batch]:
        """`batches` come with whether each is its loop's last."""
        with contextlib.closing(batches):
            if self._prepared:
                yield from self._prepared.deliver(batches)
                return
            for batch, _ in batches:
                yield batch._trace() if self._traced else batch

    def _steps(self, count: int) -> Generator[tuple[Batch, bool], None, None]:
        while count:
            if not self.remaining:
                self._epoch, self._position = self._pipeline.check_epoch(self._epoch + 1), 0
            with contextlib.closing(self._rest_of_epoch()) as batches:
                for batch, _ in batches:
                    count -= 1
                    yield batch, not count
                    if not count:
                        break

    def _rest_of_epoch(self) -> Generator[tuple[Batch, bool], None, None]:
        rank, widen, loop = self._feed.rank(), self._pipeline.widen, object()
        pin = self._can_pin()
        rolls_over = self._pipeline.shuffle and not self._pipeline.is_last(self._epoch)
        if rank.number == 0:
            warn_of_rereading(
                self._pipeline.sequence(self._epoch), rank.world_size * max(self.num_workers, 1)
            )
        epoch, position = self._epoch, self._position
        # `DataLoader.__setattr__` is Python, and would take a tenth of a small batch's time.
        own = vars(self)
        while True:
            if self._pending:
                epoch, position = self._epoch, self._position
            self._pending, self._loaded, self._loop = False, False, loop
            steps = self._pipeline.steps(epoch, position, rank.world_size)
            if rolls_over and not steps.count:
                self._epoch, self._position = epoch + 1, 0
            with contextlib.closing(self._read(epoch, position, rank)) as found:
                for step, rows in enumerate(found, 1):
                    batch = widen(rows).pin_memory() if pin else widen(rows)
                    # The place moves first, since a trainer may never come back from the last yield.
                    position, last = steps.position(step), step == steps.count
                    own["_epoch"], own["_position"] = (
                        (epoch + 1, 0) if last and rolls_over else (epoch, position)
                    )
                    yield batch, last
                    if not last and (self._pending or self._loop is not loop):
                        break
                else:
                    return

    def _read(self, epoch: int, position: int, rank: Rank) -> Generator[Rows, None, None]:
        if not self.num_workers:
            steps = self._pipeline.steps(epoch, position, rank.world_size)
            return self._pipeline.read_steps(epoch, steps, rank.number, range(steps.count))
        self._workers = self._workers or Workers(self._pipeline, self.num_workers, self._worker_options)
        return self._workers.read(epoch, position, rank)

    def _can_pin(self) -> bool:
        if self.pin_memory and not torch.accelerator.is_available():
            warnings.warn(
                "pin_memory is set, but there is no accelerator, so nothing is pinned.", stacklevel=2
            )
            return False
        # Apple's GPUs share the host's memory, and refuse to pin it.
        return self.pin_memory and not torch.backends.mps.is_available()
