"""`Guard`: checks the transformers models that are given one of a stream's first batches.

Importing this file does not import transformers, and neither does a guard in a process that has not.
"""

import itertools
import uuid
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import get_worker_info

from ...shards import UsageError
from ...shards.arrays import Array
from ..core.batch import Batch, Step, facts_of
from ..objectives import Preference
from ..planning.timeline import Timeline
from . import calls

#: A guard watches this many steps. A step is a batch that is made after some module has run. Batches that are
#: only read ahead, as for gradient accumulation, do not use up the watch.
_STEPS = 4
#: A loop over a list of batches that were made beforehand makes no steps, so this many calls of models or of
#: any modules end the watch too.
_MODEL_CALLS, _MODULE_CALLS = 32, 50_000
#: The guard recognises a batch by the values under either of these keys, so a loop may replace the other.
_KNOWN_BY = ("input_ids", "labels")
#: The guards of this process, by the name under which their copies in DataLoader workers find them.
_GUARDS: "weakref.WeakValueDictionary[str, Guard]" = weakref.WeakValueDictionary()


class _Known(NamedTuple):
    """What a guard remembers of a batch."""

    epoch: int
    position: int
    pieces: Array
    tensors: dict[str, torch.Tensor]

    def is_in(self, arguments: Mapping[str, Any]) -> bool:
        return any(_has_rows_of(arguments.get(key), tensor) for key, tensor in self.tensors.items())

    def is_lone_document(self, ids: Any) -> bool:
        """Whether these are the ids of one document that happens to fill one of the batch's several rows."""
        whole = self.tensors.get("input_ids")
        if whole is None or len(whole) == 1 or not _is_grid(ids) or ids.shape[0] != 1:
            return False
        width = ids.shape[1]
        rows = self.pieces["row"][self.pieces["length"] >= width].tolist()
        return any(whole[row, :width].equal(ids[0].cpu()) for row in rows if row < len(whole))


class _Receipt(NamedTuple):
    """An attribute of a watched batch. It keeps the guard alive, even if nothing else holds the stream.

    When a batch comes from the worker of a plain `DataLoader`, unpickling this shows it to the guard of the
    training process.
    """

    guard: "Guard"
    known: _Known

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.guard.name, self.known)


def _receive(name: str, known: _Known) -> None:
    if guard := _GUARDS.get(name):
        guard.remember(known)


class Guard:
    """One stream's guard. Every batch of the stream passes through `watching`."""

    def __init__(self, timeline: Timeline, enabled: bool, name: str | None = None) -> None:
        self._timeline, self.enabled = timeline, enabled
        self.name = name if name and name not in _GUARDS else uuid.uuid4().hex
        _GUARDS[self.name] = self
        #: The models that need no more checks, and those that have passed what applies without gradients.
        self._passed: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._passed_frozen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._known: list[_Known] = []
        self._done = False
        self._restart()

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self._timeline, self.enabled, self.name)

    def _restart(self) -> None:
        self._steps = self._model_calls = self._module_calls = 0
        self._module_has_run = False

    def watching(self) -> list[Step]:
        """A function that each batch of one loop or `batch_at` must pass through, or none."""
        # A guard that is turned off still has a job while others are watching: if their streams have the same
        # batches, it must make them forget those, or they would check this stream's model.
        if self._done or not (self.enabled or calls.is_listening()):
            return []
        return [partial(self._watch, itertools.count())]

    def _watch(self, numbers: Iterator[int], batch: Batch) -> Batch:
        if self._done or (next(numbers) > _STEPS and not self._module_has_run):
            return batch
        in_worker = get_worker_info() is not None
        if in_worker or calls.has_transformers():
            tensors = {key: batch[key].detach().cpu() for key in _KNOWN_BY if _is_grid(batch.get(key))}
            known = _Known(batch.epoch, batch.position, batch.pieces, tensors)
            facts_of(batch).receipt = _Receipt(self, known)
            if in_worker:
                self._module_has_run = False
            else:
                self.remember(known)
        return batch

    def remember(self, known: _Known) -> None:
        """Watch for models that are given this batch."""
        if self._done or not calls.has_transformers():
            return
        # Two streams can have equal batches, as when a refused stream is made again with other settings.
        for guard in calls.listeners():
            guard.forget(known)
        if not self.enabled:
            return
        self._steps += self._module_has_run
        self._module_has_run = False
        if self._steps >= _STEPS:
            self._end(for_good=True)
        else:
            self._known = [*self._known[:_STEPS], *self._known[_STEPS:][-_STEPS:], known]
            calls.listen(self)

    def forget(self, known: _Known) -> None:
        self._known = [each for each in self._known if not each.is_in(known.tensors)]

    def _end(self, for_good: bool) -> None:
        self._known, self._done = [], for_good
        self._restart()
        calls.stop(self)

    def module_called(self) -> None:
        self._module_has_run = True
        self._module_calls += 1
        if self._module_calls > _MODULE_CALLS or self._model_calls >= _MODEL_CALLS:
            # If those calls had nothing to do with this stream, its next loop is watched again.
            self._end(for_good=bool(self._passed or self._passed_frozen))

    def model_called(self, model: nn.Module, arguments: dict[str, Any], output: Any) -> None:
        self._model_calls += 1
        inner = next(filter(calls.is_model, model.modules()))
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in model.parameters())
        if inner in self._passed or (inner in self._passed_frozen and not trains):
            return
        if not (known := next((each for each in self._known if each.is_in(arguments)), None)):
            return
        alone = known.is_lone_document(arguments.get("input_ids"))
        from .check import Call, check_call

        try:
            with calls.unseen():
                check_call(self._timeline, model, Call(*known[:3], arguments, trains, alone))
        except UsageError:
            # A loop that is started again is refused again.
            self._restart()
            raise
        objective = self._timeline.at(known.epoch, known.position).objective
        if isinstance(objective, Preference):
            # Passing the labels does no harm. Only training on the loss that the model makes of them does.
            loss = getattr(output, "loss", None) if "labels" in arguments else None
            if loss is not None and loss.requires_grad:
                loss.register_hook(partial(self._refuse_own_loss, inner))
        if not alone:
            (self._passed if trains else self._passed_frozen).add(inner)

    def _refuse_own_loss(self, model: nn.Module, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._passed.discard(model)
            self._restart()
            raise UsageError(
                "A model's own loss on the batches of Preference teaches the rejected replies too. Compute "
                "the loss from its logits, as DPO does."
            )

    def trust(self, model: nn.Module) -> None:
        """Never check this model, or any inside it."""
        self._passed.update(filter(calls.is_model, model.modules()))


def _is_grid(value: Any) -> bool:
    """Whether this is a plain tensor of ids or labels in rows."""
    return (
        type(value) is torch.Tensor and value.ndim == 2 and not (value.is_meta or value.is_floating_point())
    )


def _has_rows_of(given: Any, original: torch.Tensor) -> bool:
    """Whether `given` is a copy of `original`, even flattened, cut to some rows, or one column short."""
    # A row without labels is the same in all streams.
    if not (_is_grid(given) and (given[:1] >= 0).any()):
        return False
    if given.shape == (1, original.numel()):
        return bool((given.cpu() == original.flatten()).all())
    width = given.shape[1]
    # One equal row is not enough, since two streams of one corpus often share a row.
    return 0 <= original.shape[1] - width <= 1 and all(
        (original[:, :width] == row.cpu()).all(dim=1).any() for row in given[: len(original)]
    )
