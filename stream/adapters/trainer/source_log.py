"""What a `Trainer` logs for each source: the tokens and passes so far, and the loss since the last log."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from ....shards.corpus import query_of
from ...core.batch import Batch, facts_of
from ...loading.feed import feed_of
from ...loading.loader import Loader
from ...objectives.base import IGNORE
from ...planning.plan import consumed_tokens
from ...reports.summary import find_consumed
from .evaluation import by_rank

#: The logits that are copied at one time. As 32-bit numbers they take 128 MB.
_LOGITS_AT_ONCE = 1 << 25


class SourceLog:
    """Counts in one process. `start_from` and `report` must be called at the same steps in all of them."""

    def __init__(self, loader: Loader) -> None:
        feed = feed_of(loader.dataset)
        self._timeline, self._rank = feed.timeline, feed.rank().number
        corpora = self._timeline.last.corpora
        # Views of one corpus share its folder, and a corpus keeps its name after an append. So a source is
        # known by its name only if it was given one that no earlier source has, and else by its number too.
        given = [query_of(corpus).name for corpus in corpora]
        names = (
            name
            if name and name not in given[:number]
            else f"{number}-{name or corpus.url.rpartition('/')[2]}"
            for number, (name, corpus) in enumerate(zip(given, corpora, strict=True))
        )
        self._names = [re.sub(r"[^\w.-]", "_", name) for name in names]
        #: Both have a row for each source, with its tokens and passes. The first counts all ranks up to
        #: `start_from`, and the second counts this rank since then.
        self._before, self._since = np.zeros((2, len(corpora), 2))
        #: For each source, the summed loss and the number of its terms. It stays on the model's device.
        self._losses: torch.Tensor | None = None

    def start_from(self, epoch: int, position: int) -> None:
        """Take the counts so far from the plan. That can take seconds, so it is not done for each log."""
        found = find_consumed(self._timeline, epoch, position)
        self._before[:], self._since[:] = [(source.tokens, source.passes) for source in found], 0

    def add_tokens(self, batch: Batch) -> None:
        if not len(batch.pieces):
            return
        period = self._timeline.at(batch.epoch, batch.position)
        # `batch.pieces.length` leaves out the special tokens that a piece repeats, and the plan counts them.
        sizes = facts_of(batch).pieces["size"]
        if period.cutting.sides == "target" and "labels" in batch:
            # The pieces are the inputs, and the plan counts their targets too.
            # `source_ids` marks those as they were before any `stream.map`.
            sizes = sizes + (batch.source_ids[: len(sizes)] >= 0).sum(1).numpy()
        tokens = np.bincount(batch.pieces.source, sizes, len(self._names))
        span = next(self._timeline.sequence(batch.epoch).by_stage(range(batch.position, batch.position + 1)))
        # Overlap and truncation make a token of a batch use up less or more than one of its corpus.
        planned, used = consumed_tokens(span.stage.plan.totals, span.stage.recipe.cutting).T
        known = slice(len(planned))
        self._since[:, 0] += tokens
        # As in `stream.consumed`, a pass is over the documents that the stream's last layout does not drop.
        whole = np.array([corpus.num_tokens or 1 for corpus in self._timeline.last.sources.corpora[known]])
        self._since[known, 1] += tokens[known] * used / np.maximum(planned, 1) / whole

    @torch.no_grad()
    def add_loss(self, batch: Batch, outputs: Any) -> None:
        """Add each label's cross entropy to its source, if the model returned the logits for that."""
        if not batch.num_labels or not isinstance(outputs, Mapping):
            return
        period = self._timeline.at(batch.epoch, batch.position)
        objective, sides = period.objective, period.cutting.sides
        if sides == "rows":
            # The loss of a preference is no cross entropy.
            return
        if "start_positions" in batch:
            found = _answer_terms(batch, outputs)
        elif sides == "joined":
            found = _class_terms(batch, outputs.get("logits"))
        else:
            found = _token_terms(batch, outputs.get("logits"), bool(objective and objective.causal))
        if found is None:
            return
        losses, sources, counted = (each.flatten().to(found[0].device) for each in found)
        if self._losses is None:
            self._losses = losses.new_zeros(len(self._names), 2)
        self._losses.index_add_(0, sources.clamp(min=0), torch.stack([losses, counted.float()], dim=1))

    def report(self) -> dict[str, float]:
        """The entries for the log, over all ranks. The losses then start again."""
        local_losses = np.zeros_like(self._since) if self._losses is None else self._losses.cpu().numpy()
        counts, losses = np.sum(by_rank(self._rank, (self._since, local_losses)), axis=0)
        self._losses = None
        entries: dict[str, float] = {}
        for name, (tokens, passes), (loss, terms) in zip(
            self._names, (self._before + counts).tolist(), losses.tolist(), strict=True
        ):
            entries |= {f"tokens/{name}": int(tokens), f"passes/{name}": passes}
            if terms:
                entries[f"loss/{name}"] = loss / terms
        return entries


#: Each cell's or row's loss, its source, and whether it has a label. With no label, its loss is zero.
_Terms = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _token_terms(batch: Batch, logits: Any, causal: bool) -> _Terms | None:
    labels, sources = batch["labels"] if "labels" in batch else batch["targets"], batch.source_ids
    # Fused losses give no logits. Tensor and context parallelism give each process a part of them.
    if type(logits) is not torch.Tensor or logits.ndim != 3 or logits.shape[:2] != sources.shape:
        return None
    if causal and "labels" in batch:
        logits, labels, sources = logits[:, :-1], labels[:, 1:], sources[:, 1:]
    labels, columns = labels.to(logits.device), max(_LOGITS_AT_ONCE // logits[:, 0].numel(), 1)
    losses = [
        cross_entropy(some.float().flatten(0, 1), theirs.flatten(), reduction="none").view(theirs.shape)
        for some, theirs in zip(logits.split(columns, 1), labels.split(columns, 1), strict=True)
    ]
    return torch.cat(losses, 1), sources, labels != IGNORE


def _class_terms(batch: Batch, logits: Any) -> _Terms | None:
    """Only for one class a row. Numbers, and several classes a row, have other losses."""
    labels = batch["labels"].as_subclass(torch.Tensor)
    if not torch.is_tensor(logits) or logits.ndim != 2 or labels.is_floating_point():
        return None
    losses = cross_entropy(logits.float(), labels.to(logits.device), reduction="none")
    return losses, batch.source_ids, labels != IGNORE


def _answer_terms(batch: Batch, outputs: Mapping[str, Any]) -> _Terms | None:
    if "start_logits" not in outputs:
        return None
    sources, width = batch.source_ids, batch["input_ids"].shape[1]
    start, end = (
        cross_entropy(
            outputs[f"{edge}_logits"].float(),
            batch[f"{edge}_positions"].to(outputs[f"{edge}_logits"].device),
            ignore_index=width,
            reduction="none",
        )
        for edge in ("start", "end")
    )
    return (start + end) / 2, sources, sources >= 0
