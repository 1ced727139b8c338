"""`Batch`: the model's keyword arguments, with what they were made from."""

import copy
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import torch
from torch._C._nn import _parse_to
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.weak import WeakIdKeyDictionary

from ...shards import UsageError
from ...shards.arrays import Ints
from ...shards.lazy import cached_property
from .context import ContextOrder, split_cells
from .facts import BatchFacts
from .kernels import ranges
from .masks import block_mask, boolean_mask
from .randomness import Use, derive_key

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

#: The label that PyTorch's cross entropy leaves out.
IGNORE = -100
#: These keys describe the whole batch, and would be wrong for a context shard.
_WHOLE_BATCH_KEYS = (
    "num_items_in_batch",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
    "seq_idx",
)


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

    Examples:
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
    _facts: BatchFacts
    if not TYPE_CHECKING:
        num_labels, epoch, position, _facts = (_Attribute() for _ in range(4))

    @cached_property
    def pieces(self) -> np.recarray[Any, Any]:
        """One record a piece: tokens `offset` to `offset + length` of `document` lie in `row` from `column`.

        `source` numbers the corpora of a union or mixture. Special tokens or a question that a piece repeats
        lie outside that stretch, so the stretches of a document join up to the document.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> batch = TokenStream("corpus/", Pack(64, batch_size=2)).batch_at(5)
            >>> batch.pieces.dtype.names
            ('row', 'column', 'source', 'document', 'offset', 'length')
        """
        return self._facts.public_pieces().view(np.recarray)

    @property
    def source_ids(self) -> torch.Tensor:
        """The `pieces.source` of each cell, in the shape of the labels and on the device of `input_ids`.

        A cell outside every piece's stretch, such as padding, has -1, and never has a label. With
        `ExtractiveQA` and `Classification` there is one value a row. Each read makes a new tensor.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> batch = TokenStream("corpus/", Pack(64, batch_size=2)).batch_at(5)
            >>> batch.source_ids[batch["labels"] != -100].bincount().tolist() == [batch.num_labels]
            True
        """
        return torch.from_numpy(self._facts.label_sources(self.pieces)).to(self["input_ids"].device)

    @property
    def piece_ids(self) -> torch.Tensor:
        """For each cell of `input_ids`, the index of its piece in `pieces`, or -1 for padding.

        It lies on the device of `input_ids`. Each read makes a new tensor.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> batch = TokenStream("corpus/", Pack(64, batch_size=2)).batch_at(5)
            >>> batch.piece_ids[batch.piece_ids >= 0].bincount().tolist() == batch.pieces.length.tolist()
            True
        """
        return torch.from_numpy(self._facts.piece_numbers(self.pieces)).to(self["input_ids"].device)

    def attention_mask(self) -> torch.Tensor:
        """The mask for `scaled_dot_product_attention` that keeps the pieces of a row apart.

        It is causal if the objective is. Padding attends only to padding, so that no cell's output is NaN.

        Returns:
            Booleans of the shape `(rows, 1, width, width)`, on the device of `input_ids`.

        Raises:
            UsageError: If the batch is a context shard, or has been given another shape.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> TokenStream("corpus/", Pack(64, batch_size=2)).batch_at(5).attention_mask().shape
            torch.Size([2, 1, 64, 64])
        """
        return boolean_mask(*self._attention())

    def block_mask(self) -> "BlockMask":
        """`attention_mask` for `flex_attention`. It is made from the pieces' boundaries, so it is quick.

        Returns:
            A `BlockMask` on the device of `input_ids`.

        Raises:
            UsageError: If the batch is a context shard, or has been given another shape.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> TokenStream("corpus/", Pack(256, batch_size=2)).batch_at(5).block_mask().shape
            (2, 1, 256, 256)
        """
        mask: BlockMask = block_mask(*self._attention())
        return mask

    def _attention(self) -> tuple[Ints, tuple[int, int], bool, torch.device]:
        facts, ids = self._facts, self["input_ids"]
        if facts.split or ids.shape != facts.shape:
            raise UsageError(
                "A mask describes a whole batch, in the shape that the stream gave it. Make the mask before "
                "you split or reshape the batch."
            )
        return facts.stretches(), facts.shape, facts.stream.causal, ids.device

    @property
    def loss_weight(self) -> float:
        """The factor for this batch's mean loss that makes an update's loss the mean over all its labels.

        It allows for DDP and FSDP, which average over the ranks.

        Raises:
            UsageError: If the batch did not come from `Loader.updates`.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> update = next(TokenStream("corpus/", Pack(64, batch_size=2)).loader().updates(4))
            >>> round(sum(batch.loss_weight for batch in update), 6)
            1.0
        """
        if (weight := self._facts.label_weight) is None:
            raise UsageError("Only the batches of loader.updates(n) have a loss_weight. Loop over that.")
        return self.num_labels * weight

    @property
    def num_bytes(self) -> int:
        """The UTF-8 bytes of the text that the `num_labels` labelled tokens stand for, for bits per byte.

        Special tokens, classes and the labels of `ExtractiveQA` count none. Each read counts again.

        Raises:
            UsageError: If the labels were taken out of the batch.

        Examples:
            >>> from tokenfeed.stream import Pad, TokenStream
            >>> from tokenfeed.tools import build
            >>> corpus = build(["Hello world"], "hello/", tokenizer="openai-community/gpt2")
            >>> TokenStream(corpus, Pad(8, batch_size=1)).batch_at(0).num_bytes == len(" world")
            True
        """
        stream = self._facts.stream
        if not self.num_labels or stream.count_bytes is None:
            return 0
        if (labels := self.get("labels", self.get("targets", self.get("shift_labels")))) is None:
            raise UsageError("num_bytes counts the labels, which this batch has lost. Read it before that.")
        # A context shard's labels are shifted already, so its first column counts too.
        first = 0 if self._facts.split else stream.first_label
        return stream.count_bytes(labels[:, first:].cpu().numpy())

    def context_shard(self, rank: int, size: int, order: ContextOrder = "zigzag") -> "Batch":
        """One member's part of each row, for context parallelism. All members must have the same batch.

        Args:
            rank: The member's number in its group.
            size: The members of the group.
            order: "zigzag" cuts each piece, with its padding, into `2 * size` chunks, and takes the chunks
                `rank` and `2 * size - 1 - rank`. It needs `Pack(align=2 * size)`. "contiguous" cuts each
                row into `size` chunks, and takes one.

        Returns:
            A batch whose `input_ids`, `position_ids` and `shift_labels` have `seq_len // size` columns, with
            its own `num_labels` and `pieces`. `shift_labels` has the token that each cell predicts. With
            `MaskedLM` there are `labels` instead. Three more keys describe the whole flattened batch:
            `cu_seq_lens`, the running sum of the pieces' tokens; `cu_seq_lens_padded`, where each piece
            starts, and then the end; and `max_length`, the longest padded piece. An empty row counts as a
            piece of no tokens, and a row of `Concat(isolate=False)` as one piece.

        Raises:
            UsageError: If the layout is not packed, or the group cannot split it. It names what would work.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> batch = TokenStream("corpus/", Pack(64, batch_size=2, align=4)).batch_at(5)
            >>> shards = [batch.context_shard(rank, 2) for rank in range(2)]
            >>> shards[0]["input_ids"].shape, sum(each.num_labels for each in shards) == batch.num_labels
            (torch.Size([2, 32]), True)
        """
        facts, device = self._facts, self["input_ids"].device
        if (packing := facts.packing) is None or self["input_ids"].shape != packing.shape:
            raise UsageError(
                "context_shard splits a whole batch of Pack or Concat, in the shape that the stream gave it. "
                "Use one of those layouts, and split each batch once."
            )
        split = split_cells(packing, facts.cells, facts.pieces["size"], rank, size, order)
        whole = {key: value for key, value in self.items() if key not in _WHOLE_BATCH_KEYS}
        if "targets" in whole:
            whole["shift_labels"] = whole.pop("targets")
        elif facts.stream.first_label and "labels" in whole:
            whole["shift_labels"] = torch.nn.functional.pad(whole.pop("labels")[:, 1:], (0, 1), value=IGNORE)
        cells, shard = torch.from_numpy(ranges(split.firsts, split.stops)).to(device), Batch(whole)
        for key, value in whole.items():
            if torch.is_tensor(value) and value.shape[:2] == packing.shape:
                shard[key] = value.flatten(0, 1)[cells.to(value.device)].reshape(
                    len(value), -1, *value.shape[2:]
                )
        shard["cu_seq_lens"] = torch.from_numpy(split.real).to(device, torch.int32)
        shard["cu_seq_lens_padded"] = torch.from_numpy(split.padded).to(device, torch.int32)
        shard["max_length"] = Constant(np.diff(split.padded).max())

        copy_attributes(self, shard)
        set_facts(shard, dataclasses.replace(facts, split=split))
        labels = shard.get("shift_labels", shard.get("labels"))
        shard.num_labels = 0 if labels is None else int((labels != IGNORE).sum())
        return trace(shard) if _TRACED else shard

    def generator(self) -> torch.Generator:
        """Random numbers for changing this batch, which are the same after a resume and in any process.

        Returns:
            A new CPU generator, seeded by the stream's seed and the batch's epoch and position. Each call
            starts the same numbers again.

        Examples:
            >>> import torch
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> stream = TokenStream("corpus/", Pack(64, batch_size=2))
            >>> draws = [torch.rand(4, generator=stream.batch_at(at).generator()) for at in (5, 5, 6)]
            >>> draws[0].equal(draws[1]), draws[0].equal(draws[2])
            (True, False)
        """
        key = derive_key(self._facts.stream.seed, Use.GENERATOR, self.epoch, self.position)
        return torch.Generator().manual_seed(key)

    def to(self, *args: Any, **kwargs: Any) -> "Batch":
        """Move the tensors. A dtype applies only to those of its kind, so `bfloat16` leaves ids as they are.

        Args:
            *args: Those of `Tensor.to`, such as a device.
            **kwargs: Those of `Tensor.to`, such as `non_blocking`.

        Returns:
            A new batch with the same attributes.

        Raises:
            UsageError: For a dtype that cannot hold ids and labels, such as `int16`.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> batch = TokenStream("corpus/", Pack(64, batch_size=2)).batch_at(5)
            >>> batch.to("cpu").position
            5
        """
        return self._map(_mover(args, kwargs))

    def pin_memory(self) -> "Batch":
        """Copy the tensors to pinned memory. `stream.loader(pin_memory=True)` does this for each batch.

        Returns:
            A new batch with the same attributes.

        Raises:
            RuntimeError: If there is no accelerator.

        Examples:
            >>> import torch
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> batch = TokenStream("corpus/", Pack(64, batch_size=2)).batch_at(5)
            >>> batch = batch.pin_memory() if torch.cuda.is_available() else batch
        """
        return self._map(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)

    def copy(self) -> "Batch":
        """Copy the dict, and not its tensors.

        Returns:
            A new batch with the same attributes.

        Examples:
            >>> from tokenfeed.stream import Pack, TokenStream
            >>> batch = TokenStream("corpus/", Pack(64, batch_size=2)).batch_at(5)
            >>> labels = batch.copy().pop("labels")
            >>> "labels" in batch
            True
        """
        return copy.copy(self)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        batch = Batch({key: change(each) if torch.is_tensor(each) else each for key, each in self.items()})
        copy_attributes(self, batch)
        return trace(batch) if _TRACED else batch


#: Something that is done to each batch. It may change the batch in place.
Step = Callable[[Batch], Batch]


def new_batch(input_ids: torch.Tensor, epoch: int, position: int, facts: BatchFacts) -> Batch:
    """A batch with no labels yet."""
    batch = Batch(input_ids=input_ids)
    batch.num_labels, batch.epoch, batch.position, batch._facts = 0, epoch, position, facts
    return batch


def facts_of(batch: Batch) -> BatchFacts:
    """The facts behind a batch's public attributes. Copies of the batch share them."""
    return batch._facts


def set_facts(batch: Batch, facts: BatchFacts) -> None:
    """Give a batch other facts, and forget the `pieces` that were worked out from its old ones."""
    batch._facts = facts
    vars(batch).pop("pieces", None)


def has_attributes(batch: Batch) -> bool:
    """False for a batch that was rebuilt from another's items, as by `Batch(batch.items())`."""
    return "_facts" in vars(batch)


def copy_attributes(source: Batch, target: Batch) -> None:
    """Give `target` all attributes of `source`, including any that a user has set."""
    vars(target).update(_attributes(source))


def _mover(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[torch.Tensor], torch.Tensor]:
    """`Tensor.to` with these arguments, except that a float dtype leaves integers alone, and the reverse."""
    # This is how `Module.to` reads the many forms of the same arguments. It does not know `copy`.
    rest = {name: kwargs[name] for name in kwargs.keys() & {"copy", "memory_format"}}
    parsed: Any = _parse_to(*args, **{name: kwargs[name] for name in kwargs.keys() - rest.keys()})
    device, dtype, non_blocking, _ = parsed
    if not (dtype in (None, torch.int32, torch.int64) or dtype.is_floating_point):
        raise UsageError(f"{dtype} cannot hold a batch's ids and labels. Use torch.int32, or leave it out.")

    def move(tensor: torch.Tensor) -> torch.Tensor:
        applies = (
            dtype and dtype.is_floating_point == tensor.is_floating_point() and tensor.dtype != torch.bool
        )
        return tensor.to(device, dtype if applies else None, non_blocking, **rest)

    return move


def trace(batch: Batch) -> Batch:
    """Let any batch that is later rebuilt around the same `input_ids` find this one's attributes."""
    if torch.is_tensor(ids := batch.get("input_ids")):
        _TRACED[ids] = vars(batch)
    return batch


def _attributes(batch: Batch) -> dict[str, Any]:
    if has_attributes(batch) or not torch.is_tensor(ids := batch.get("input_ids")):
        return vars(batch)
    return {**_TRACED.get(ids, {}), **vars(batch)}  # type: ignore[no-untyped-call]


def _refuse_to_collate(batches: Any, *, collate_fn_map: Any = None) -> NoReturn:
    raise UsageError(
        "A TokenStream yields whole batches, and this DataLoader would batch them again. Write "
        "stream.loader(), or DataLoader(stream, batch_size=None). The batch size belongs in the layout."
    )


default_collate_fn_map[Batch] = _refuse_to_collate
