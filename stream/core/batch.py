"""`Batch`: the model's keyword arguments, with what they were made from."""

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.weak import WeakIdKeyDictionary

from ...shards import UsageError
from ...shards.arrays import Array


class Constant(int):
    """An int that survives `{key: value.to(device) for key, value in batch.items()}`.

    A plain int has no `.to`, and a tensor in its place would break a compiled graph.
    """

    __slots__ = ()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        return self

    cuda = cpu = to


#: The attributes of traced batches, by their `input_ids`.
_TRACED = WeakIdKeyDictionary()


class _Attribute:
    """Stands in for an attribute that a batch lacks, since it was rebuilt as `type(batch)(items)`.

    DDP, FSDP and Lightning's precision plugins do that, and keep the tensor of ids.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: "Batch | None", owner: type) -> Any:
        if batch is None:
            return self
        if self._name not in (known := _attributes(batch)):
            raise AttributeError(
                "This batch was rebuilt from its items, and has lost num_labels, pieces, epoch and position. "
                "Move batches with batch.to(device), or read those first."
            )
        return known[self._name]


class Batch(dict[str, Any]):
    """A dict whose keys are only what the model takes: call `model(**batch)`."""

    #: The terms in this batch's loss.
    num_labels: int
    #: Where the batch is in the global sequence. In an epoch's last two steps, ranks can share a position.
    epoch: int
    position: int
    _find_pieces: Callable[[], Array]
    if not TYPE_CHECKING:
        num_labels, epoch, position, _find_pieces = (_Attribute() for _ in range(4))

    @functools.cached_property
    def pieces(self) -> np.recarray[Any, Any]:
        """One record a piece: tokens `offset` to `offset + length` of `document` lie in `row` from `column`.

        `source` numbers the corpora of a union or mixture. Special tokens or a question that a piece repeats
        lie outside that stretch, so the stretches of a document join up to the document.
        """
        return self._find_pieces().view(np.recarray)

    def to(self, *args: Any, **kwargs: Any) -> "Batch":
        """A batch with `Tensor.to` applied to each tensor."""
        return self._map(lambda tensor: tensor.to(*args, **kwargs))

    def pin_memory(self) -> "Batch":
        return self._map(torch.Tensor.pin_memory)

    def copy(self) -> "Batch":
        return copy.copy(self)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        batch = Batch(
            {key: change(value) if torch.is_tensor(value) else value for key, value in self.items()}
        )
        batch.__dict__.update(_attributes(self))
        return trace(batch) if _TRACED else batch


def new_batch(input_ids: torch.Tensor, epoch: int, position: int, find_pieces: Callable[[], Array]) -> Batch:
    """A batch with no labels yet. `find_pieces` is called only if its `pieces` are asked for."""
    batch = Batch(input_ids=input_ids)
    batch.__dict__ = {"num_labels": 0, "epoch": epoch, "position": position, "_find_pieces": find_pieces}
    return batch


def trace(batch: Batch) -> Batch:
    """Let any batch that is later rebuilt around the same `input_ids` find this one's attributes."""
    if torch.is_tensor(ids := batch.get("input_ids")):
        _TRACED[ids] = vars(batch)
    return batch


def _attributes(batch: Batch) -> dict[str, Any]:
    if "position" in vars(batch) or not torch.is_tensor(ids := batch.get("input_ids")):
        return vars(batch)
    return {**_TRACED.get(ids, {}), **vars(batch)}  # type: ignore[no-untyped-call]


def _refuse_to_collate(batches: Any, *, collate_fn_map: Any = None) -> NoReturn:
    raise UsageError(
        "A TokenStream yields whole batches, and this DataLoader would batch them again. Write "
        "stream.loader(), or DataLoader(stream, batch_size=None). The batch size belongs in the layout."
    )


default_collate_fn_map[Batch] = _refuse_to_collate
