"""Getting batches to the accelerator before the loop asks for them."""

import warnings
from typing import Any

import torch

from ...shards import UsageError
from ..core.batch import Batch

Device = torch.device | str | int


def check_device(device: Device | None) -> torch.device | None:
    """The accelerator that a user named, or None for the CPU."""
    try:
        found = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f'device is {device!r}, and must be one such as "cuda": {error}') from None
    if found is None or found.type == "cpu":
        return None
    if not (torch.accelerator.is_available() and _accelerator() == found.type):
        raise UsageError(
            f'device is "{found}", and this process has no such device. Give the model\'s device, or leave '
            "it out."
        )
    return found


def _accelerator() -> str:
    found = torch.accelerator.current_accelerator()
    return found.type if found else "cpu"


class Transfer:
    """Pins batches and, given a device, copies them there on a stream of its own, beside the model's work.

    Make it on the training thread, whose current device it notes. `send` may then run on any thread.
    """

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        # Apple's GPUs share the host's memory. They refuse to pin it, and have no streams.
        self._module: Any = None if _accelerator() == "mps" else torch.get_device_module(_accelerator())
        if self._module:
            self._index = (
                self._module.current_device() if not device or device.index is None else device.index
            )
            self._stream = self._module.Stream(self._index)

    @staticmethod
    def of(device: torch.device | None, pin_memory: bool) -> "Transfer | None":
        if pin_memory and not torch.accelerator.is_available():
            warnings.warn(
                "pin_memory is set, but there is no accelerator, so nothing is pinned.", stacklevel=2
            )
            return None
        return Transfer(device) if device or pin_memory else None

    def send(self, batch: Batch) -> Batch:
        if not self._module:
            return batch.to(self._device) if self._device else batch
        # A new thread would otherwise open a context on the first GPU, in every rank.
        with self._module.device(self._index), self._module.stream(self._stream):
            pinned = batch.pin_memory()
            return pinned.to(self._device.type, non_blocking=True) if self._device else pinned

    def receive(self, batch: Batch) -> Batch:
        """Make the caller's stream wait for the copies, and keep their memory until it is done with them."""
        if self._module and self._device:
            stream = self._module.current_stream(self._index)
            stream.wait_stream(self._stream)
            for value in batch.values():
                if isinstance(value, torch.Tensor):
                    value.record_stream(stream)
        return batch
