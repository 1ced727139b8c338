"""Lightning tells a loader its epoch through `loader.sampler`, and counts the epoch's batches itself."""

import weakref
from typing import TYPE_CHECKING, Any

from ...shards import UsageError
from ..loading.feed import feed_of, pipeline_of
from .callers import callers
from .shares import check_shares

if TYPE_CHECKING:
    from ..loading.loader import Loader


class EpochRelay:
    """Stands where a `DataLoader` has its sampler."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = weakref.ref(loader)

    def set_epoch(self, epoch: int) -> None:
        if (loader := self._loader()) is None:
            return
        caller = next(callers("lightning.pytorch.loops", "pytorch_lightning.loops"), None)
        if caller is None:
            loader.set_epoch(epoch)
            return
        loop, stream = caller.owner, loader.dataset
        loader._traced = True
        if not feed_of(stream).ranks.given:
            sharding = loop.trainer.distributed_sampler_kwargs
            check_shares(stream, sharding["num_replicas"] if sharding else 1, "Lightning's strategy")
        if loop is not loop.trainer.fit_loop:
            # Each validation gets the same batches and masks, so that its losses compare.
            loader.set_epoch(feed_of(stream).epoch.value)
            return
        if len(loop._combined_loader.flattened) > 1:
            raise UsageError(
                "Lightning repeats or cuts short training loaders of unequal length. Give it one loader, of "
                "a TokenStream over a list of corpora or a Mix."
            )
        inside = not loop.epoch_loop.batch_progress.is_last_batch
        # Lightning restores no loader in an epoch that it has closed, and it closes one at any early stop.
        states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
        if states and inside:
            loader.load_state_dict(states[0])
        if not loader._loaded:
            loader.set_epoch(epoch)
        elif inside and loader.position and loader.remaining:
            _resume_inside(loader, loop, epoch)
        else:
            _resume_between(loader, loop, epoch)


def _resume_inside(loader: "Loader", loop: Any, epoch: int) -> None:
    loader.set_epoch(min(epoch, loader.epoch))
    if not loop.restarted_mid_epoch:
        _open_epoch(loop, loader.epoch)
        loop.epoch_loop.restarting = True
        loop.epoch_loop.update_restart_stage()
    # The count in the checkpoint is in steps of the earlier cluster, and would end the epoch early or late.
    _count_batches(loop, min(len(loader) - loader.remaining, loop.trainer.num_training_batches - 1))


def _resume_between(loader: "Loader", loop: Any, epoch: int) -> None:
    batches = loop.epoch_loop
    following = loader.epoch + bool(loader.position)
    if batches.batch_progress.is_last_batch and epoch == following - 1:
        # Lightning has yet to close the epoch that the loader has left, and takes no more batches from it.
        loader._loaded = False
        loader.set_epoch(epoch)
        loader.seek(len(pipeline_of(loader.dataset).sequence(loader.epoch)))
    else:
        loader.set_epoch(epoch)
        _open_epoch(loop, epoch)
        if not batches.restarted_on_train_batch_end:
            # With the last epoch's count of batches, it would pass over this one.
            batches.restarting = False
            batches.reset_restart_stage()
    _count_batches(loop, loop.trainer.num_training_batches)


def _open_epoch(loop: Any, epoch: int) -> None:
    """Make Lightning begin `epoch` as an unbroken run does, so that its later checkpoints resume as well."""
    for count in (loop.epoch_progress.current, loop.epoch_progress.total):
        count.ready = count.started = count.processed = count.completed = epoch
    loop.reset_restart_stage()


def _count_batches(loop: Any, done: int) -> None:
    count = loop.epoch_loop.batch_progress.current
    count.increment_by(done - count.processed)
