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
from ...shards.arrays import Array, Ints
from .kernels import ranges


class Constant(int):
    """An int that survives `{key: value.to(device) for key, value in batch.items()}`.

    A plain int has no `.to`, and a tensor in its place would break a compiled graph.
    """

    __slots__ = ()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        return self

    cuda = cpu = to


#: The attributes of the batches that were given to `trace`, by their tensor of `input_ids`.
_TRACED = WeakIdKeyDictionary()


class _Attribute:
    """Stands in for an attribute that a batch lacks, since it was rebuilt as `type(batch)(items)`.

    DDP, FSDP and Lightning's precision plugins do that. They keep the tensor of ids, by which `trace` lets
    the attribute be found again.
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
    """A dict whose keys are only what the model takes: call `model(**batch)`. Streams and loaders make them.

    Attributes:
        num_labels: The number of terms in this batch's loss.
        epoch: The batch's epoch.
        position: Its number in the epoch's global sequence. In an epoch's last two steps, several ranks can
            have portions of one batch, and so the same position.

    Example:
        >>> from tokenfeed.stream import Pack, TokenStream
        >>> batch = TokenStream("corpus/", Pack(64, batch_size=2)).batch_at(5)
        >>> sorted(batch)
        ['input_ids', 'labels', 'position_ids', 'use_cache']
        >>> batch.position, batch.num_labels == int((batch["labels"] != -100).sum())
        (5, True)
    """

    num_labels: int
    epoch: int
    position: int
    _find_pieces: Callable[[], Array]
    _count_bytes: Callable[[Ints], int]
    if not TYPE_CHECKING:
        num_labels, epoch, position, _find_pieces, _count_bytes = (_Attribute() for _ in range(5))

    @functools.cached_property
    def pieces(self) -> np.recarray[Any, Any]:
        """One record a piece: tokens `offset` to `offset + length` of `document` lie in `row` from `column`.

        `source` numbers the corpora of a union or mixture. Special tokens or a question that a piece repeats
        lie outside that stretch, so the stretches of a document join up to the document.

        Example:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> batch = TokenStream("corpus/", Pack(64, batch_size=2)).batch_at(5)
            >>> batch.pieces.dtype.names
            ('row', 'column', 'source', 'document', 'offset', 'length')
        """
        return self._find_pieces().view(np.recarray)

    @property
    def source_ids(self) -> torch.Tensor:
        """The `pieces.source` of each cell, in the shape of the labels and on the device of `input_ids`.

        A cell outside every piece's stretch, such as padding, has -1, and never has a label. With
        `ExtractiveQA` there is one value a row. Each read makes a new tensor.

        Example:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> batch = TokenStream("corpus/", Pack(64, batch_size=2)).batch_at(5)
            >>> batch.source_ids[batch["labels"] != -100].bincount().tolist() == [batch.num_labels]
            True
        """
        pieces, ids = self.pieces, self["input_ids"]
        if "start_positions" in self:
            sources = np.full(len(ids), -1, np.int64)
            sources[pieces.row] = pieces.source
        else:
            sources, firsts = np.full(ids.shape, -1, np.int64), pieces.row * ids.shape[1] + pieces.column
            sources.ravel()[ranges(firsts, firsts + pieces.length)] = pieces.source.repeat(pieces.length)
        return torch.from_numpy(sources).to(ids.device)

    @property
    def num_bytes(self) -> int:
        """The UTF-8 bytes of the text that the `num_labels` labelled tokens stand for, for bits per byte.

        Special tokens count none, and so do the labels of `ExtractiveQA`. Each read counts the labels again.

        Raises:
            UsageError: If the labels were taken out of the batch.

        Example:
            >>> from tokenfeed.stream import Pad, TokenStream
            >>> from tokenfeed.tools import build
            >>> corpus = build(["Hello world"], "hello/", tokenizer="openai-community/gpt2")
            >>> TokenStream(corpus, Pad(8, batch_size=1)).batch_at(0).num_bytes == len(" world")
            True
        """
        if not self.num_labels or "start_positions" in self:
            return 0
        if (labels := self.get("labels", self.get("targets"))) is None:
            raise UsageError("num_bytes counts the labels, which this batch has lost. Read it before that.")
        return self._count_bytes(labels.cpu().numpy())

    def to(self, *args: Any, **kwargs: Any) -> "Batch":
        """Move or convert the tensors.

        Args:
            *args: Those of `Tensor.to`, such as a device.
            **kwargs: Those of `Tensor.to`, such as `non_blocking`.

        Returns:
            A new batch with the same attributes.

        Example:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> batch = TokenStream("corpus/", Pack(64, batch_size=2)).batch_at(5)
            >>> batch.to("cpu").position
            5
        """
        return self._map(lambda tensor: tensor.to(*args, **kwargs))

    def pin_memory(self) -> "Batch":
        """Copy the tensors to pinned memory. `stream.loader(pin_memory=True)` does this for each batch.

        Returns:
            A new batch with the same attributes.

        Raises:
            RuntimeError: If there is no accelerator.

        Example:
            >>> import torch
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> batch = TokenStream("corpus/", Pack(64, batch_size=2)).batch_at(5)
            >>> batch = batch.pin_memory() if torch.cuda.is_available() else batch
        """
        return self._map(torch.Tensor.pin_memory)

    def copy(self) -> "Batch":
        """Copy the dict, and not its tensors.

        Returns:
            A new batch with the same attributes.

        Example:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> batch = TokenStream("corpus/", Pack(64, batch_size=2)).batch_at(5)
            >>> labels = batch.copy().pop("labels")
            >>> "labels" in batch
            True
        """
        return copy.copy(self)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        batch = Batch({key: change(each) if torch.is_tensor(each) else each for key, each in self.items()})
        batch.__dict__.update(_attributes(self))
        return trace(batch) if _TRACED else batch


def new_batch(
    input_ids: torch.Tensor,
    epoch: int,
    position: int,
    find_pieces: Callable[[], Array],
    count_bytes: Callable[[Ints], int],
) -> Batch:
    """A batch with no labels yet. The two functions are called only for `pieces` and `num_bytes`."""
    batch = Batch(input_ids=input_ids)
    batch.__dict__ = {
        "num_labels": 0,
        "epoch": epoch,
        "position": position,
        "_find_pieces": find_pieces,
        "_count_bytes": count_bytes,
    }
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
