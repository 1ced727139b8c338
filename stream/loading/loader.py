"""`Loader`: a `DataLoader` that knows its epoch and position, and so can resume."""

import dataclasses
import weakref
from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.utils.data import DataLoader, default_convert

from ...shards import UsageError
from ..core.batch import Batch, Step
from ..core.rows import Rows
from ..core.settings import whole_number
from ..planning.timeline import Timeline
from ..reports.notices import warn_inside_run
from ..reports.summary import SourceSummary, find_consumed
from .adapter import Adapter, calling_adapter
from .cursor import Leg
from .device import Device, Transfer, check_device
from .feed import FedDataset, cursor_of, feed_of
from .loop import Loop
from .ranks import Rank
from .updates import weighted_updates
from .workers import Workers

if TYPE_CHECKING:
    from ..models.fitting import Fit

_WORKER_OPTIONS = (
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "worker_init_fn",
    "timeout",
)
#: These options are accepted with the values that a loader has anyway. Frameworks pass them when they
#: rebuild a loader from its attributes.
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
    """What `TokenStream.loader` returns: a `DataLoader` of ready batches that can resume.

    Its `epoch` and `position` count what the loop has received, whatever workers have read ahead. A shuffling
    loader goes on where its last loop ended: with the next epoch after a whole pass, and otherwise with the
    next batch. On several ranks, a loop after one that stopped early needs `set_epoch` or `steps`. With
    `shuffle=False`, each loop starts the epoch again. A first loop that takes only one batch does not count.

    Args:
        dataset: The `TokenStream`.
        num_workers: The worker processes. With none, threads of this process read.
        device: Where the batches arrive, such as "cuda". They are copied there ahead of the loop.
        **options: `DataLoader`'s `pin_memory`, `persistent_workers`, `prefetch_factor`,
            `multiprocessing_context`, `worker_init_fn` and `timeout`.

    Raises:
        UsageError: For any other option, such as `batch_size` or `shuffle`.

    Examples:
        >>> from tokenfeed.stream import Pack, TokenStream
        >>> loader = TokenStream("corpus/", Pack(512, batch_size=8)).loader()
        >>> sum(1 for batch in loader) == len(loader)
        True
        >>> loader.epoch, loader.position
        (1, 0)
    """

    dataset: FedDataset

    def __init__(
        self, dataset: FedDataset, num_workers: int = 0, *, device: Device | None = None, **options: Any
    ) -> None:
        generator = options.pop("generator", None) or torch.Generator()
        options = {name: value for name, value in options.items() if (name, value) not in _HARMLESS.items()}
        for name in options.keys() - {"pin_memory", *_WORKER_OPTIONS}:
            advice = _REFUSED.get(
                name, f"It takes num_workers, device, pin_memory, {', '.join(_WORKER_OPTIONS)}."
            )
            raise UsageError(f"stream.loader() does not take {name}={options[name]!r}. {advice}")
        num_workers = whole_number("num_workers", num_workers, least=0)
        if not num_workers:
            # These describe workers. A script that sets them should still run with none.
            options = {name: value for name, value in options.items() if name not in _WORKER_OPTIONS}
        super().__init__(dataset, batch_size=None, num_workers=num_workers, generator=generator, **options)
        self._worker_options = {name: value for name, value in options.items() if name in _WORKER_OPTIONS}
        self._workers: Workers | None = None
        self._fit: Fit | None = None
        self._device = check_device(device)
        self._feed = feed_of(dataset)
        self._cursor = self._feed.new_cursor()
        self._adapter: Adapter | None = None
        self._follow_stream()

    def _follow_stream(self) -> None:
        """Make `stream.set_epoch` and `loader.sampler.set_epoch` reach this loader."""
        self._feed.loaders.add(self)
        vars(self)["sampler"] = _EpochSampler(self)

    def __getstate__(self) -> dict[str, Any]:
        # torch cannot hand a generator to a spawned process, and no batch depends on this one.
        unsent = dict.fromkeys(["_workers", "sampler", "generator"])
        legs = dict.fromkeys(["leg", "last_leg", "unlogged"], cast(Any, None))
        return (
            vars(self)
            | unsent
            | {"_cursor": dataclasses.replace(self._cursor, log=self._cursor.steps_taken(), **legs)}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, generator=torch.Generator())
        self._follow_stream()

    def __len__(self) -> int:
        if adapter := calling_adapter():
            adapter.before_length(self)
        ranks = self._feed.rank().world_size
        return self._cursor.timeline.steps(self.epoch, 0, ranks).count

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return _LoaderLoop(self)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, counted from 0."""
        return self._cursor.epoch

    @property
    def position(self) -> int:
        """The batches of this epoch that all ranks together have received."""
        return self._cursor.position

    @property
    def remaining(self) -> int:
        """The steps from `position` to the end of the epoch. `len` stays the whole epoch's."""
        return self._cursor.remaining(self._feed.rank().world_size)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. A position that was just loaded or sought in that epoch is kept.

        Args:
            epoch: The epoch, counted from 0.

        Raises:
            UsageError: If a state of a later epoch was just loaded, or a mixture has no such epoch.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> loader = TokenStream("corpus/", Pack(64, batch_size=2)).loader()
            >>> loader.set_epoch(3)
            >>> next(iter(loader)).epoch
            3
        """
        self._cursor.set_epoch(epoch)
        self._feed.use(self._cursor.timeline, self.epoch)

    def seek(self, position: int) -> None:
        """Go to a position of this epoch. Inside a loop, that is the epoch of the latest batch.

        Args:
            position: The position of the next step's first batch. Every rank must give the same.

        Raises:
            UsageError: If the position lies past the end of the epoch.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> loader = TokenStream("corpus/", Pack(64, batch_size=2)).loader()
            >>> loader.seek(40)
            >>> [batch.position for batch in loader.steps(2)]
            [40, 41]
        """
        self._cursor.seek(position)
        self._feed.use(self._cursor.timeline, self.epoch)
        warn_inside_run(self._cursor.timeline, self.epoch, self.position)

    def skip(self, steps: int) -> None:
        """Pass over the next steps without reading them, also across the ends of epochs.

        The state records it, so that `tokenfeed show` can tell what each later step had. A loop over one
        epoch ends if the skip leaves that epoch, and the next loop starts where the skip has led.

        Args:
            steps: How many batches each rank passes over. Every rank must give the same.

        Raises:
            UsageError: If a mixture has fewer steps left.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> loader = TokenStream("corpus/", Pack(64, batch_size=2), dp_rank=0, dp_world_size=4).loader()
            >>> loader.skip(10)
            >>> next(iter(loader)).position
            40
        """
        self._cursor.skip(steps, self._feed.rank().world_size)
        self._feed.use(self._cursor.timeline, self.epoch)
        warn_inside_run(self._cursor.timeline, self.epoch, self.position)

    def consumed(self) -> tuple[SourceSummary, ...]:
        """What lies before the present position, over all ranks and epochs. Skipped steps count too.

        Returns:
            For each source, its `name`, `url`, `tokens`, `share` of all tokens, and `passes`.

        Examples:
            >>> from tokenfeed.stream import Concat, TokenStream
            >>> loader = TokenStream("corpus/", Concat(64, batch_size=2)).loader()
            >>> batches = list(loader.steps(10))
            >>> loader.consumed()[0].tokens
            1280
        """
        return find_consumed(self._cursor.timeline, self.epoch, self.position)

    def state_dict(self) -> dict[str, Any]:
        """The epoch and position, with the run's history: each change of settings and of cluster.

        Returns:
            A few JSON values, the same on every rank. They hold no credentials.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> loader = TokenStream("corpus/", Pack(64, batch_size=2)).loader()
            >>> batches = list(loader.steps(3))
            >>> loader.state_dict()["position"]
            3
        """
        return self._cursor.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, with any number of ranks and workers.

        The stream needs only the run's latest settings. After an append the run keeps the corpus that it had.
        With `on_change="fork"` it takes in the new documents, and any other change of settings.

        Args:
            state: What `state_dict` returned, on any rank.

        Raises:
            UsageError: If the settings differ from the run's, or one of its sources is missing or was
                rebuilt. It names the cause.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> stream = TokenStream("corpus/", Pack(64, batch_size=2))
            >>> first, second = stream.loader(), stream.loader()
            >>> batches = list(first.steps(3))
            >>> second.load_state_dict(first.state_dict())
            >>> next(iter(second)).position
            3
        """
        self._cursor.load(self._feed.load(state))
        warn_inside_run(self._cursor.timeline, self.epoch, self.position)

    def steps(self, count: int) -> Iterator[Batch]:
        """The next batches from the current position, across the ends of epochs.

        Args:
            count: How many. Fewer come only if a `seek` or `skip` brings a mixture's end nearer.

        Returns:
            An iterator of this rank's batches.

        Raises:
            UsageError: If a mixture has fewer steps left.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> loader = TokenStream("corpus/", Pack(512, batch_size=8)).loader()
            >>> [batch.epoch for batch in loader.steps(len(loader) + 1)][-2:]
            [0, 1]
        """
        count = whole_number("count", count, least=0)
        if self._cursor.timeline.is_last(self.epoch) and count > self.remaining:
            raise UsageError(
                f"A mixture is one epoch, and this one has {self.remaining:,} steps left, not {count:,}. "
                "Raise its tokens or add a stage."
            )
        return _LoaderLoop(self, count)

    def updates(self, n: int, group: Any = None) -> Iterator[list[Batch]]:
        """The rest of the epoch, as lists of batches that each make one optimizer step.

        Multiply each batch's mean loss by its `loss_weight`. The gradient is then that of the mean over all
        labels of the update, on all ranks. That costs one all-reduce of one integer for each update.

        Args:
            n: The batches of one rank in an update. The epoch's last update may have fewer.
            group: The process group over which gradients are averaged. The default is all processes, which
                is also right under tensor parallelism.

        Returns:
            An iterator of lists. While the loop has one, the loader's state is that after all its batches.

        Raises:
            UsageError: If the stream has ranks that are not in the process group.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> loader = TokenStream("corpus/", Pack(512, batch_size=8)).loader()
            >>> [len(update) for update in loader.updates(4)]
            [4, 4, 1]
        """
        n = whole_number("n", n)
        loop, ranks = _LoaderLoop(self, accumulation=n), self._feed.rank().world_size
        return weighted_updates(loop, self._cursor, n, ranks, group)

    # Frameworks read these three attributes to find out what kind of loader they were given.

    @property
    def batch_sampler(self) -> Any:
        """None, since batches come ready. Only Lightning's `DeepSpeedStrategy` gets a batch size here."""
        # `DataLoader.__init__` asks too, before there is a cursor.
        adapter = calling_adapter() if "_cursor" in vars(self) else None
        return adapter.batch_sampler(self) if adapter else None

    @batch_sampler.setter
    def batch_sampler(self, value: Any) -> None:
        # Frameworks copy a loader's `vars`, and expect it there.
        vars(self)["batch_sampler"] = value

    @property
    def use_stateful_dataloader(self) -> bool:
        """Whether an `Accelerator` has prepared this loader, so that its `save_state` saves it."""
        return bool(self._adapter and self._adapter.is_prepared)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`accelerator.prepare(loader)` asks this, and leaves the loader as it is if the answer is yes."""
        if adapter := calling_adapter():
            adapter.prepare(self)
        return self.use_stateful_dataloader

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        """accelerate sets this on all that it has prepared. The adapter knows it already."""


class _LoaderLoop(Loop):
    """A loop that uses its loader's cursor, adapter, workers and pinned memory."""

    def __init__(self, loader: Loader, count: int | None = None, accumulation: int = 0) -> None:
        super().__init__(feed_of(loader.dataset), cursor_of(loader), count)
        self._loader, self._accumulation = loader, accumulation

    def _find_adapter(self) -> Adapter | None:
        return adapter_of(self._loader)

    def _read_rows(self, leg: Leg, rank: Rank) -> Generator[Rows, None, None]:
        if self._loader.num_workers:
            return workers_of(self._loader).read(leg.epoch, leg.steps.start, rank)
        return super()._read_rows(leg, rank)

    def _making(self, timeline: Timeline) -> tuple[list[Step], list[Step]]:
        return making_of(self._loader, timeline)


class _EpochSampler:
    """Stands where a `DataLoader` has its sampler, since scripts and trainers set the epoch through that."""

    def __init__(self, loader: Loader) -> None:
        self._loader = weakref.ref(loader)

    def set_epoch(self, epoch: int) -> None:
        if (loader := self._loader()) is not None:
            (calling_adapter() or adapter_of(loader) or Adapter()).set_epoch(loader, epoch)


# These are functions, because any member of a loader without an underscore would be public.
def making_of(loader: Loader, timeline: Timeline) -> tuple[list[Step], list[Step]]:
    return feed_of(loader.dataset).making(
        timeline, Transfer.of(loader._device, loader.pin_memory), loader._fit
    )


def workers_of(loader: Loader) -> Workers:
    """The loader's workers. A loaded state with another seed or plan version needs new ones."""
    timeline = loader._cursor.timeline
    if loader._workers is None or loader._workers.timeline is not timeline:
        loader._workers = Workers(timeline, loader.num_workers, loader._worker_options)
    return loader._workers


def adapter_of(loader: Loader) -> Adapter | None:
    return loader._adapter


def attach(loader: Loader, adapter: Adapter) -> None:
    """Give a loader the adapter that its later loops use."""
    loader._adapter = adapter


def set_fit(loader: Loader, fit: "Fit | None") -> None:
    """Have a loader's later loops give the batches that `for_model` would. Its stream is left alone."""
    loader._fit = fit
