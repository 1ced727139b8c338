"""Lightning: it tells a loader its epoch through `loader.sampler`, and counts the epoch's batches itself.

Lightning has no public way to correct those counts after a resume, so this file, and no other, uses the
insides of its fit loop. Importing this file does not import Lightning.
"""

import operator
from types import SimpleNamespace
from typing import Any

from ...shards import UsageError
from ..core.batch import Batch, trace
from ..loading.adapter import Adapter, Caller
from ..loading.cursor import Move
from ..loading.feed import FedDataset, cursor_of, feed_of
from ..loading.loader import Loader, adapter_of, attach
from ..planning.timeline import Timeline
from .common import check_ranks, follow_ramp, require_names, rows_in_a_batch

_FIT_LOOP_NAMES = """
    _combined_loader.flattened _combined_loader_states_to_load restarted_mid_epoch reset_restart_stage
    epoch_progress.current.processed epoch_progress.total.completed epoch_loop.restarting
    epoch_loop.restarted_on_train_batch_end epoch_loop.update_restart_stage epoch_loop.reset_restart_stage
    epoch_loop.batch_progress.is_last_batch epoch_loop.batch_progress.current.increment_by
    _combined_loader.limits _data_fetcher.length max_batches trainer.val_check_batch
"""
_CHECKPOINT = "_checkpoint_connector._loaded_checkpoint"


class InLightning(Adapter):
    """The adapter of a loader that a Lightning `Trainer` loops over."""

    def __init__(self, trainer: Any = None) -> None:
        #: `TokenStreamDataModule` gives its trainer. Otherwise `_CalledByLoop` finds that for each epoch.
        self._trainer = trainer
        #: DeepSpeed's engine and the stream that it trains on, under a strategy that has one.
        self.deepspeed: tuple[Any, FedDataset] | None = None

    def set_epoch(self, loader: Loader, epoch: int) -> None:
        if self._trainer:
            _set_trainers_epoch(loader, self._trainer, epoch)
        else:
            loader.set_epoch(epoch)

    def deliver(self, batch: Batch, last: bool) -> Batch:
        if self.deepspeed:
            follow_ramp(*self.deepspeed, batch)
        # Lightning rebuilds batches from their items. Tracing lets them keep their attributes.
        return trace(batch)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"deepspeed": None}


class _CalledByLoop(Adapter):
    """Serves `trainer.fit(module, loader)`, in which nobody tells the loader of the trainer."""

    modules = "lightning.pytorch.loops", "pytorch_lightning.loops"

    def __init__(self, caller: Caller) -> None:
        self._loop, self._method = caller.owner, caller.method

    @classmethod
    def for_caller(cls, caller: Caller) -> Adapter:
        return cls(caller)

    def set_epoch(self, loader: Loader, epoch: int) -> None:
        attach(loader, adapter_of(loader) or InLightning())
        _set_trainers_epoch(loader, self._loop.trainer, epoch)

    def before_length(self, measured: Loader | FedDataset) -> None:
        """Lightning measures each loader when it sets up a loop, also one for which it will set no epoch."""
        if self._method != "setup_data":
            return
        loop, trainer = self._loop, self._loop.trainer
        if not isinstance(measured, Loader):
            if loop is trainer.fit_loop and trainer.ckpt_path:
                _refuse_resuming_without_state(measured, loop)
        elif loop is trainer.fit_loop:
            if _is_among(measured, loop):
                read_checkpoint(measured, trainer)
        elif _is_among(measured, loop) and not _is_among(measured, trainer.fit_loop):
            measured.set_epoch(feed_of(measured.dataset).chosen_epoch)


class _CalledByDeepSpeedStrategy(Adapter):
    """`DeepSpeedStrategy` reads `batch_sampler.batch_size`, even of a loader that has no batch sampler."""

    modules = "lightning.pytorch.strategies.deepspeed", "pytorch_lightning.strategies.deepspeed"

    def batch_sampler(self, loader: Loader) -> Any:
        return SimpleNamespace(batch_size=rows_in_a_batch(loader.dataset, loader.epoch, loader.position))


class _CalledByFabric(Adapter):
    """Fabric's wrapper of a loader gives each loop the next epoch, by a count that no checkpoint holds."""

    modules = "lightning.fabric.wrappers", "lightning_fabric.wrappers"

    @classmethod
    def for_caller(cls, caller: Caller) -> Adapter:
        # The same file has Fabric's wrappers of models and optimizers.
        return cls() if hasattr(caller.owner, "dataset") else Adapter()

    def set_epoch(self, loader: Loader, epoch: int) -> None:
        """`epoch` is only the number of the wrapper's earlier loops, so the loader's own count decides."""
        cursor = cursor_of(loader)
        if cursor.look and cursor.look.position:
            # A look at one batch must not use up the rest of an epoch that was loaded.
            cursor.undo_look()
        if cursor.move is Move.LOAD and not (loader.remaining or cursor.timeline.is_last(cursor.epoch)):
            loader.set_epoch(cursor.epoch + 1)
        elif epoch and cursor.last_leg and not cursor.move:
            loader.set_epoch(cursor.last_leg.epoch + 1)


def _set_trainers_epoch(loader: Loader, trainer: Any, epoch: int) -> None:
    """Put a loader where a Lightning `Trainer` that begins `epoch`, or an evaluation, should find it."""
    stream, loop = loader.dataset, trainer.fit_loop
    if not feed_of(stream).ranks.given:
        sharding = trainer.distributed_sampler_kwargs
        check_ranks(stream, sharding["num_replicas"] if sharding else 1, "Lightning's strategy")
    if not trainer.training:
        # Each validation gets the same batches and masks, so that its losses compare.
        loader.set_epoch(feed_of(stream).chosen_epoch)
        return
    adapter, engine = adapter_of(loader), getattr(trainer.strategy, "deepspeed_engine", None)
    if isinstance(adapter, InLightning) and engine is not None:
        adapter.deepspeed = engine, stream
    require_names(type(loop).__module__.partition(".")[0], loop, *_FIT_LOOP_NAMES.split())
    if len(loop._combined_loader.flattened) > 1:
        raise UsageError(
            "Lightning repeats or cuts short training loaders of unequal length. Give it one loader, of "
            "a TokenStream over a list of corpora or a Mix."
        )
    inside = not loop.epoch_loop.batch_progress.is_last_batch
    # After an early stop Lightning counts the epoch as done, and then does not load the loader's state.
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    cursor = cursor_of(loader)
    cursor.accumulation = trainer.accumulate_grad_batches
    if states:
        _take_settings(loader, states[0])
    if not inside and cursor.timeline.is_forked and (states or cursor.loaded):
        saved = (
            feed_of(stream).load(states[0])[:3]
            if states
            else (cursor.timeline, cursor.epoch, cursor.position)
        )
        inside = _fork_goes_on(*saved)
        loop.epoch_loop.batch_progress.is_last_batch = not inside
    if states and inside:
        loader.load_state_dict(states[0])
    if not cursor.loaded:
        loader.set_epoch(epoch)
        _measure_epoch(loader, loop)
    elif inside and loader.position and loader.remaining:
        _resume_inside(loader, loop, epoch)
    else:
        _resume_between(loader, loop, epoch)


def read_checkpoint(loader: Loader, trainer: Any) -> None:
    """Give a training loader the seed and history of the checkpoint, since its length depends on them.

    Lightning asks for the length before it loads the state, and `estimated_stepping_batches` asks even
    before the fit loop has been restored.
    """
    require_names(type(trainer.fit_loop).__module__.partition(".")[0], trainer, _CHECKPOINT)
    saved = (
        operator.attrgetter(_CHECKPOINT)(trainer).get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    )
    states = saved.get("combined_loader") or trainer.fit_loop._combined_loader_states_to_load
    if len(states) == 1:
        _take_settings(loader, states[0])


def _take_settings(loader: Loader, state: Any) -> None:
    """Give a loader the seed and history of a state, without moving it."""
    cursor_of(loader).timeline = feed_of(loader.dataset).load(state)[0]


def _fork_goes_on(timeline: Timeline, epoch: int, position: int) -> bool:
    """Whether an epoch ended at this position, until a fork there made it longer."""
    before = timeline.plan_of(timeline.number_at(epoch, max(position - 1, 0)), epoch)
    return before.origin + len(before.sequence) == position < len(timeline.sequence(epoch))


def _measure_epoch(loader: Loader, loop: Any) -> None:
    """Lightning takes `len(loader)` once, and the epochs of a forked stream differ in length."""
    if not cursor_of(loader).timeline.is_forked:
        return
    trainer, limit = loop.trainer, loop.trainer.limit_train_batches
    batches = min(len(loader), limit) if isinstance(limit, int) else max(int(len(loader) * limit), 1)
    loop._combined_loader.limits = loop._data_fetcher.length = loop.max_batches = batches
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
        trainer.val_check_batch = max(int(batches * trainer.val_check_interval), 1)


def _resume_inside(loader: Loader, loop: Any, epoch: int) -> None:
    """Make the fit loop go on from a checkpoint that was saved in the middle of an epoch."""
    loader.set_epoch(min(epoch, loader.epoch))
    _measure_epoch(loader, loop)
    if not loop.restarted_mid_epoch:
        _open_epoch(loop, loader.epoch)
        loop.epoch_loop.restarting = True
        loop.epoch_loop.update_restart_stage()
    if (len(loader) - loader.remaining) % loop.trainer.accumulate_grad_batches:
        # Lightning's next update is then a short one, which the state's log of steps cannot tell.
        cursor_of(loader).log = None
    # The checkpoint counts the batches of the cluster that saved it, which would end the epoch early or late.
    _count_batches(loop, min(len(loader) - loader.remaining, loop.trainer.num_training_batches - 1))


def _resume_between(loader: Loader, loop: Any, epoch: int) -> None:
    """Make the fit loop go on from a checkpoint that was saved after an epoch's last batch."""
    batches = loop.epoch_loop
    following = loader.epoch + bool(loader.position)
    if batches.batch_progress.is_last_batch and epoch == following - 1:
        # Lightning has yet to close the epoch that the loader has left, and takes no more batches from it.
        cursor = cursor_of(loader)
        cursor.go_to(epoch, len(cursor.timeline.sequence(epoch)), Move.SEEK)
    else:
        loader.set_epoch(epoch)
        _open_epoch(loop, epoch)
        if not batches.restarted_on_train_batch_end:
            # Lightning would keep its count of the previous epoch's batches, and so skip this epoch.
            batches.restarting = False
            batches.reset_restart_stage()
    _measure_epoch(loader, loop)
    _count_batches(loop, loop.trainer.num_training_batches)


def _open_epoch(loop: Any, epoch: int) -> None:
    """Make Lightning begin `epoch` as an unbroken run does, so that its later checkpoints resume as well."""
    for count in (loop.epoch_progress.current, loop.epoch_progress.total):
        count.ready = count.started = count.processed = count.completed = epoch
    loop.reset_restart_stage()


def _count_batches(loop: Any, done: int) -> None:
    count = loop.epoch_loop.batch_progress.current
    count.increment_by(done - count.processed)


def _loaders_of(loop: Any) -> list[Any]:
    return list(getattr(loop._combined_loader, "flattened", ()))


def _is_among(loader: Loader, loop: Any) -> bool:
    return any(each is loader for each in _loaders_of(loop))


def _refuse_resuming_without_state(stream: FedDataset, loop: Any) -> None:
    """Lightning saves nothing of a bare stream or a plain `DataLoader`, so a resume would start it again."""
    for each in _loaders_of(loop):
        if getattr(each, "dataset", each) is stream and not hasattr(each, "load_state_dict"):
            raise UsageError(
                "Lightning saves no state of a bare stream or a plain DataLoader, so this resume would train "
                "on the first batches again. Give fit stream.loader() or a TokenStreamDataModule, whose "
                "checkpoints hold the place in the data."
            )
