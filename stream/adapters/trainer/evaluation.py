"""One evaluation or prediction of a `Trainer`. It keeps each row once, and weighs losses by labels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from ....shards.arrays import Array
from ...core.batch import Batch
from ...loading.feed import feed_of
from ...loading.loader import Loader
from ...objectives import OBJECTIVES
from ...objectives.base import IGNORE
from .outputs import Outputs, join, real_rows

_LABEL_KEYS = {"targets", "completion_mask", *(kind.label_key for kind in OBJECTIVES.values())}


def has_labels(batch: Any) -> bool:
    """Whether this is a batch of an objective, so that `num_labels` counts the terms of its loss."""
    return hasattr(batch, "num_labels") and not _LABEL_KEYS.isdisjoint(batch)


class Evaluation:
    """Stands in for `prediction_step` and collects the outputs. Trainer's own loop would keep filler rows."""

    def __init__(self, trainer: Any, loader: Loader, predicting: bool, stock_loss: bool) -> None:
        self._trainer, self._args, self._stock_loss = trainer, trainer.args, stock_loss
        feed = feed_of(loader.dataset)
        self._rank, self._pads_left = feed.rank().number, feed.timeline.last.context.layout.pads_left
        self._timeline = feed.timeline
        self._predict: Callable[..., Any] = trainer.prediction_step
        self._steps_left = len(loader)
        self._keeps = predicting or not self._args.batch_eval_metrics
        self._kept: list[Outputs] = []
        self._losses: list[torch.Tensor] = []
        self._weights: list[int] = []
        self._rows = 0
        self._metrics: dict[str, Any] = {}
        #: After `finish`, the pieces in the rows of its predictions.
        self.pieces: Array | list[Array] | None = None

    def step(self, model: Any, batch: Batch, *args: Any, **kwargs: Any) -> tuple[None, None, None]:
        trainer, wanted = self._trainer, self._args.include_for_metrics
        # Label smoothing takes the labels out of what it is given.
        loss, logits, labels = self._predict(model, batch.copy(), *args, **kwargs)
        self._steps_left -= 1
        rows = len(np.unique(batch.pieces["row"]))
        self._rows += rows
        sides = self._timeline.at(batch.epoch, batch.position).cutting.sides
        if loss is not None:
            self._losses.append(loss)
            if sides == "rows" and self._stock_loss:
                # `num_labels` counts pairs, and the model's own loss is a mean over tokens.
                self._weights.append(int((batch["labels"] != IGNORE).sum()))
            else:
                self._weights.append(batch.num_labels if has_labels(batch) else rows)
        if logits is not None:
            if trainer.preprocess_logits_for_metrics:
                logits = trainer.preprocess_logits_for_metrics(logits, labels)
            values = {"predictions": logits, "label_ids": labels}
            if "inputs" in wanted:
                values["inputs"] = batch["input_ids"]
            if "loss" in wanted and loss is not None:
                values["losses"] = loss.repeat(len(batch["input_ids"]))
            outputs = real_rows(batch, values, sides)
            if self._keeps:
                self._kept.append(outputs)
            if self._args.batch_eval_metrics and trainer.compute_metrics and labels is not None:
                values = join(self._gather(outputs), self._pads_left).for_metrics()
                device, last = self._args.device, not self._steps_left
                tensors = tree_map_only(np.ndarray, lambda a: torch.from_numpy(a).to(device), values)
                self._metrics = trainer.compute_metrics(EvalPrediction(**tensors), compute_result=last)
        return None, None, None

    def finish(self, prefix: str) -> EvalLoopOutput:
        values: dict[str, Any] = {"predictions": None, "label_ids": None}
        if self._kept:
            joined = self._join_kept()
            self.pieces = self._whole([{"pieces": each.pieces} for each in joined])["pieces"]
            values = self._whole([each.values for each in joined])
            compute = self._trainer.compute_metrics
            if compute and values["label_ids"] is not None and not self._args.batch_eval_metrics:
                self._metrics = compute(
                    EvalPrediction(**self._whole([each.for_metrics() for each in joined]))
                )
        plain = denumpify_detensorize(self._metrics or {})  # type: ignore[no-untyped-call]
        metrics = {f"{prefix}_{name.removeprefix(f'{prefix}_')}": value for name, value in plain.items()}
        losses = torch.stack(self._losses).tolist() if self._losses else []
        total = sum(loss * weight for loss, weight in zip(losses, self._weights, strict=True) if weight)
        # Under context parallelism each process has the loss of a part of its rows, so all processes count.
        total, labels = map(sum, zip(*_gather_processes((total, sum(self._weights))), strict=True))
        rows = sum(self._gather(self._rows))
        if self._losses:
            metrics[f"{prefix}_loss"] = total / labels if labels else float("nan")
        return EvalLoopOutput(values["predictions"], values["label_ids"], metrics, rows)

    def _join_kept(self) -> list[Outputs]:
        """The outputs of all ranks: as one, or under `eval_do_concat_batches=False` as one for each step."""
        steps: list[Any] = list(zip(*self._gather(self._kept), strict=True))
        groups = [[each for step in steps for each in step]] if self._args.eval_do_concat_batches else steps
        return [join(group, self._pads_left) for group in groups]

    def _whole(self, groups: list[dict[str, Any]]) -> dict[str, Any]:
        if self._args.eval_do_concat_batches:
            return groups[0]
        return {name: None if one is None else [g[name] for g in groups] for name, one in groups[0].items()}

    def _gather(self, value: Any) -> list[Any]:
        return by_rank(self._rank, value)


def by_rank(rank: int, value: Any) -> list[Any]:
    """One value for each data-parallel rank. Processes with the same rank have equal values."""
    values = dict(_gather_processes((rank, value)))
    return [values[each] for each in sorted(values)]


def _gather_processes(value: Any) -> list[Any]:
    """The value of each process."""
    from accelerate.utils import gather_object  # type: ignore[import-untyped]

    return list(gather_object([value]))
