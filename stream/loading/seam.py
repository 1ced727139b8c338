"""The seam through which adapters/ fits streams and loaders to training frameworks.

An `Adapter` is told of the loops of one loader. The rest is for frameworks that are handed a loader or a
stream with no call to tokenfeed: adapters/ registers functions here, and those find out who is calling.
"""

from collections.abc import Callable
from typing import Any

from ..core.batch import Batch
from .cursor import Cursor
from .feed import FedDataset

#: Each is called before a stream is iterated, pickled or given an epoch, and may raise.
STREAM_GUARDS: list[Callable[[FedDataset], None]] = []
#: Each is offered a loader and the epoch of `loader.sampler.set_epoch`, and says whether it dealt with them.
EPOCH_HOOKS: list[Callable[[Any, int], bool]] = []
#: Each is called with a loader or a stream before it gives its length, which a checkpoint can change.
LENGTH_HOOKS: list[Callable[[Any], None]] = []


class Adapter:
    """What a framework adds to a loader. This base adds nothing."""

    def set_epoch(self, loader: Any, epoch: int) -> None:
        """Answer `loader.sampler.set_epoch`."""
        if not any(hook(loader, epoch) for hook in EPOCH_HOOKS):
            loader.set_epoch(epoch)

    def before_rewind(self, cursor: Cursor, ranks: int) -> None:
        """A loop over an epoch is about to find its start."""

    def begin_loop(self) -> None:
        """A loop is about to read its first batch."""

    def deliver(self, batch: Batch, last: bool) -> Batch:
        """The batch as the loop should get it. `last` marks the loop's last."""
        return batch

    def end_loop(self) -> None:
        """A loop that had begun is finished or abandoned."""


def guard(stream: FedDataset) -> None:
    for each in STREAM_GUARDS:
        each(stream)


def before_length(measured: Any) -> None:
    for hook in LENGTH_HOOKS:
        hook(measured)


def answer(owner: type, name: str, value_of: Callable[[Any], Any]) -> None:
    """Give a class an attribute that a framework reads. It may be assigned to, but `value_of` decides it."""
    setattr(owner, name, property(value_of, lambda self, value: vars(self).update({name: value})))
