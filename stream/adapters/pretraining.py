"""What OLMo-core, torchtitan and Megatron share: they take rows of one shape, with shifted labels."""

import copy
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...shards import UsageError
from ...shards.arrays import Array, Ints
from ..core.batch import IGNORE, Batch, facts_of
from ..core.context import Packing
from ..core.kernels import kernel, ranges
from ..loading.dataset import TokenStream
from ..loading.feed import feed_of
from ..loading.ranks import Ranks
from ..models.guard import Guard
from ..objectives import CausalLM
from ..planning.period import Period
from ..planning.timeline import Timeline

#: Raises a `UsageError` if a framework's settings disagree with a period's layout.
Check = Callable[[Period], object]


def on_rank(stream: TokenStream, rank: int, ranks: int, framework: str) -> TokenStream:
    """A copy of the stream for the framework's data-parallel rank, which is seldom the process's rank."""
    if not isinstance(stream, TokenStream):
        raise UsageError(f"The loader for {framework} takes a TokenStream, not a {type(stream).__name__}.")
    if (given := feed_of(stream).ranks.given) and given != (rank, ranks):
        raise UsageError(
            f"The stream was made for rank {given.number} of {given.world_size}, and {framework} makes this "
            f"process data-parallel rank {rank} of {ranks}. Leave out dp_rank and dp_world_size."
        )
    script = feed_of(stream).timeline
    script = script.for_cluster(ranks) if script is feed_of(stream).script else script
    feed, stream = feed_of(stream).derive(script=script, ranks=Ranks(rank, ranks)), copy.copy(stream)
    # These frameworks have models of their own, which the guard would watch in vain.
    feed.guard = Guard(feed.timeline, enabled=False)
    vars(stream)["_feed"] = feed
    return stream


def packing_of(period: Period, framework: str) -> Packing:
    """The shape of a period's batches. Raises unless they are what a pretraining framework takes."""
    layout, objective = period.layout, period.objective
    if layout.packing is None:
        raise UsageError(
            f"{framework} takes full rows in batches of one shape, and {type(layout).__name__} pads each "
            f"batch to its longest row. Use Pack({layout.width}, batch_size=...) or Concat."
        )
    if not isinstance(objective, CausalLM):
        found = f"{type(objective).__name__}()" if objective else None
        raise UsageError(f"{framework} predicts the next token. Use objective=CausalLM(), not {found}.")
    if first := period.context.first_position:
        raise UsageError(
            f"{framework} numbers each document from 0, and this stream from {first}. Use "
            "objective=CausalLM(first_position=0)."
        )
    return layout.packing


def check_rest(timeline: Timeline, epoch: int, position: int, check: Check) -> None:
    """Check the layouts from a position up to the last fork. A resumed run never meets the earlier ones."""
    for each, following in itertools.pairwise(timeline.since(epoch, position)):
        try:
            check(each)
        except UsageError as error:
            raise UsageError(
                f"{error} That layout lasts until the fork at position {following.start.position:,} of epoch "
                f"{following.start.epoch}. To change the shape, train up to there without the fork, and "
                "resume with it."
            ) from None


def steps_until(timeline: Timeline, epoch: int, position: int, last_epoch: int, ranks: int) -> int:
    """The steps that so many ranks take from a position to the end of `last_epoch`."""
    steps = 0
    while epoch <= last_epoch:
        epochs = 1 if position else min(timeline.epochs_alike(epoch), last_epoch + 1 - epoch)
        steps += epochs * timeline.steps(epoch, position, ranks).count
        epoch, position = epoch + epochs, 0
    return steps


class Shifted(NamedTuple):
    """A packed batch in which each cell's label is the token that it predicts."""

    ids: Ints
    labels: Ints
    #: For each row, the lengths of the stretches that attend to themselves, and then zeros. They fill the
    #: row: padding counts to the piece before it, which cannot see it, and an empty row is one stretch.
    spans: Array
    #: Where each piece starts in the flattened batch, and its tokens.
    cells: Ints
    sizes: Array

    @staticmethod
    def of(batch: Batch) -> "Shifted":
        facts = facts_of(batch)
        packing, cells, pieces = facts.packing, facts.cells, facts.pieces
        grids = batch.get("input_ids"), batch.get("targets", batch.get("labels"))
        if packing is None or any(getattr(grid, "shape", None) != packing.shape for grid in grids):
            raise UsageError(
                "A function of stream.map has removed or reshaped input_ids or the labels, so the documents' "
                "boundaries no longer hold. Change only their values. The framework splits batches itself."
            )
        ids = batch["input_ids"].numpy()
        if "targets" in batch:
            labels = batch["targets"].numpy()
        else:
            labels = np.empty(ids.shape, np.int64)
            labels.ravel()[:-1] = batch["labels"].numpy().ravel()[1:]
            labels[:, -1] = IGNORE
        spans = find_spans(cells[: len(cells) * packing.isolates], *packing.shape)
        return Shifted(ids, labels, spans, cells, pieces["size"])

    @property
    def used_rows(self) -> int:
        """The rows with tokens. They come first, and only a short batch or a filler has others."""
        return int(self.cells[-1]) // self.ids.shape[1] + 1 if len(self.cells) else 0

    def positions(self) -> Ints:
        """Each cell's number in its span."""
        lengths = self.spans.ravel().astype(np.int64)
        return ranges(np.zeros_like(lengths), lengths).reshape(self.ids.shape)


@kernel
def find_spans(cells: Ints, rows: int, width: int) -> Array:
    """Cut each row at `cells`, which are sorted flat indexes. Returns the lengths, padded with zeros."""
    counts = np.ones(rows, np.int64)
    for cell in cells:
        counts[cell // width] += cell % width > 0
    spans, i = np.zeros((rows, counts.max()), np.int32), 0
    for row in range(rows):
        at, end, count = row * width, (row + 1) * width, 0
        while i < len(cells) and cells[i] < end:
            if cells[i] > at:
                spans[row, count], at, count = cells[i] - at, cells[i], count + 1
            i += 1
        spans[row, count] = end - at
    return spans
