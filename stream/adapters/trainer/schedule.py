"""How many optimizer steps and epochs a `Trainer` run has, counted from where its loader stands.

The epochs of a forked stream differ in length, up to the first one after its last fork.
"""

import math
from typing import NamedTuple

import numpy as np

from ....shards import UsageError
from ...loading.feed import feed_of, timeline_of
from ...loading.loader import Loader
from ...planning.plan import PIECES
from ...planning.sequence import GlobalSequence


class RunLength(NamedTuple):
    #: The optimizer steps in the whole of the loader's present epoch.
    epoch_steps: int
    #: The run stops before this step, or before this epoch.
    max_steps: int
    epochs: int


def plan_run(loader: Loader, done: int, accumulation: int, max_steps: int, epochs: float) -> RunLength:
    """`done` steps were taken before, perhaps on another cluster, so only the loader knows what is left."""
    timeline, epoch = timeline_of(loader.dataset), loader.epoch
    first = whole = _epoch_steps(loader, epoch, accumulation)
    left = math.ceil(loader.remaining / accumulation)
    while True:
        wanted = max_steps - done if max_steps > 0 else math.ceil(epochs * whole) - (epoch + 1) * whole + left
        if wanted <= 0:
            return RunLength(first, done, epoch)
        if wanted > left and timeline.is_last(epoch):
            setting = f"max_steps={max_steps}" if max_steps > 0 else f"{epochs:g} epochs"
            raise UsageError(
                f"A mixture is one epoch, which ends at step {done + left:,}, and the run asks for "
                f"{setting}. Set num_train_epochs={epoch + 1} and leave out max_steps. To train for longer, "
                "raise the mixture's tokens."
            )
        if wanted <= left or not timeline.is_forked or epoch > timeline.last.start.epoch:
            return RunLength(first, done + wanted, epoch + 1 + math.ceil(max(wanted - left, 0) / whole))
        done, epoch = done + left, epoch + 1
        whole = left = _epoch_steps(loader, epoch, accumulation)


def epoch_of_step(loader: Loader, step: int, accumulation: int) -> int:
    """The epoch in which an unbroken run on this cluster takes that step."""
    timeline = timeline_of(loader.dataset)
    return timeline.pass_epochs(0, step, lambda epoch: _epoch_steps(loader, epoch, accumulation))[0]


def count_rows(sequence: GlobalSequence) -> int:
    """The rows of an epoch. Padded rows of a stage that a fork cuts count in proportion."""
    return sum(
        len(span.positions) * layout.shape(np.empty(0))[0]
        if (layout := span.stage.recipe.layout).packed
        else GlobalSequence([span], (), sequence.drop_last).total(PIECES)
        for span in sequence.spans
    )


def _epoch_steps(loader: Loader, epoch: int, accumulation: int) -> int:
    timeline, ranks = timeline_of(loader.dataset), feed_of(loader.dataset).rank().world_size
    return math.ceil(timeline.count_steps(epoch, ranks) / accumulation)
