"""TRL's `SFTTrainer` and `DPOTrainer` on a stream. Importing this file does not import TRL.

Three of their private names are used, all here: `_prepare_dataset`, `_reject_skip_prepare_without_labels`
and `_metrics`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ....shards import UsageError
from ....shards.format.manifest import LOSS_MASK
from ...core.batch import Batch, facts_of, set_facts
from ...loading.adapter import Adapter
from ...loading.dataset import TokenStream
from ...loading.feed import feed_of, timeline_of
from ...loading.loader import Loader, attach
from ...objectives.base import IGNORE
from .trl_settings import DPO, SFT, check_settings, refuse_preparing

#: Kept among TRL's metrics until they are logged: the labels or pairs of all ranks, for each batch.
_WEIGHTS = "tokenfeed_weights"

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class TrlOverrides(_Base):  # type: ignore[misc]
    """A base of `TokenStreamMixin`. It does nothing to other trainers, or to datasets that are no streams."""

    train_dataset: Any
    #: `SFT` or `DPO`, if this trainer is one of them.
    _trl = ""
    #: The dataset that TRL's constructor sees in place of the training stream, whose type it would refuse.
    _stand_in: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        theirs = [kind for kind in type(self).__mro__ if kind.__module__.startswith("trl.")]
        base = next((kind for kind in theirs if kind.__name__ in (SFT, DPO)), None)
        if base is None:
            if theirs and streams_in([*args, *kwargs.values()]):
                raise UsageError(
                    f"Of TRL's trainers, {SFT} and {DPO} take a stream. Give {theirs[0].__name__} a dataset."
                )
            super().__init__(*args, **kwargs)
            return
        self._trl = base.__name__
        given = dict(zip(inspect.signature(base).parameters, args, strict=False)) | kwargs
        # TRL's constructor replaces "auto" by a number that the user never chose.
        self._multiple = getattr(given.get("args"), "pad_to_multiple_of", None)
        self._has_users_collator = given.get("data_collator") is not None
        stream = given.get("train_dataset")
        if isinstance(stream, TokenStream):
            self._stand_in = _stand_in(stream)
            at = list(given).index("train_dataset")
            if at < len(args):
                args = (*args[:at], self._stand_in, *args[at + 1 :])
            else:
                kwargs = kwargs | {"train_dataset": self._stand_in}
        # For assistant_only_loss TRL demands a template with generation tags. A corpus has its mask already.
        config, held_out = given.get("args"), given.get("eval_dataset")
        all_streams = self._stand_in is not None and all(
            isinstance(each, TokenStream | None) for each in _named(held_out)
        )
        if hidden := all_streams and getattr(config, "assistant_only_loss", False):
            given["args"].assistant_only_loss = False
        try:
            super().__init__(*args, **kwargs)
        finally:
            if hidden:
                given["args"].assistant_only_loss = True
        if self._stand_in is not None:
            self.train_dataset = stream
            self._check_for_trl(self.train_dataset, "train")
        for each in streams_in([self.eval_dataset]):
            self._check_for_trl(each, "eval")

    def _check_for_trl(self, stream: TokenStream, use: str) -> None:
        refuse_preparing(self.args, getattr(self, "_formatting_func", None))
        check_settings(self._trl, self.args, self._multiple, feed_of(stream), use)

    def _fit_to_trl(self, loader: Loader, use: str) -> None:
        self._check_for_trl(loader.dataset, use)  # type: ignore[arg-type]
        if self._trl == DPO:
            attach(loader, _DpoBatches())

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._trl and (isinstance(dataset, TokenStream) or dataset is self._stand_in)):
            return super()._prepare_dataset(dataset, *args, **kwargs)
        # Right after this call, TRL would start to compute the reference's log probabilities.
        refuse_preparing(args[1], None)
        return dataset

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *args: Any) -> None:
        others = {name: each for name, each in datasets.items() if not isinstance(each, TokenStream)}
        super()._reject_skip_prepare_without_labels(others, *args)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        compute = functools.partial(super().compute_loss, model, inputs, *args, **kwargs)
        if not (self._trl and isinstance(inputs, Batch)):
            return compute()
        gather = self.accelerator.gather
        counts = gather(torch.tensor([inputs.num_labels], device=self.args.device)).tolist()
        self._metrics["train" if self.model.training else "eval"][_WEIGHTS].append(sum(counts))
        if self._trl == SFT:
            return compute()
        self.accelerator.gather = functools.partial(_gather_pairs, gather, counts)
        try:
            return compute()
        finally:
            del self.accelerator.gather

    def log(self, *args: Any, **kwargs: Any) -> None:
        """TRL logs each metric's plain mean over batches, and a stream's batches differ in size."""
        metrics = self._metrics["train" if self.model.training else "eval"] if self._trl else {}
        if any(weights := metrics.pop(_WEIGHTS, ())):
            for name, values in metrics.items():
                if len(values) == len(weights) and name != "num_tokens":
                    values[:] = [float(np.average(values, weights=weights))]
        super().log(*args, **kwargs)


def streams_in(datasets: list[Any]) -> list[TokenStream]:
    """The streams among a trainer's arguments, of which some are dicts of named datasets."""
    return [each for some in datasets for each in _named(some) if isinstance(each, TokenStream)]


def _named(datasets: Any) -> list[Any]:
    return list(datasets.values()) if isinstance(datasets, dict) else [datasets]


def _stand_in(stream: TokenStream) -> Any:
    from datasets import Dataset

    # For conversations, SFTTrainer makes generation stop at the template's end of a turn.
    if any(timeline_of(stream).last.context.stores(LOSS_MASK)):
        return Dataset.from_list([{"messages": [{"role": "user", "content": ""}]}])
    return Dataset.from_list([{"text": ""}])


class _DpoBatches(Adapter):
    """Gives the batches of `Preference` as TRL's collator would: with a mask, and only with real pairs."""

    def deliver(self, batch: Batch, last: bool) -> Batch:
        rows = np.unique(batch.pieces.row)
        batch["completion_mask"] = (batch.pop("labels") != IGNORE).long()
        # A filler needs one pair to run the model on. Its loss has no weight.
        kept = rows.tolist() or [0, 0]
        grids = {key: grid[kept] for key, grid in batch.items() if torch.is_tensor(grid)}
        batch.clear()
        batch.update(grids)
        if len(rows):
            set_facts(batch, facts_of(batch).without_empty_rows())
        batch.num_labels = len(rows) // 2
        return batch


def _gather_pairs(gather: Callable[[Any], Any], pairs: list[int], values: torch.Tensor) -> Any:
    """`Accelerator.gather` for processes with different numbers of pairs. It pads, gathers and trims."""
    if not values.ndim:
        return gather(values)
    most = max(*pairs, 1)
    gathered = gather(torch.nn.functional.pad(values, (0, most - len(values)))).view(-1, most)
    return torch.cat([of_process[:count] for of_process, count in zip(gathered, pairs, strict=True)])
