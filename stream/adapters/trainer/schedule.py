"""How many optimizer steps and epochs a `Trainer` run has, counted from where its loader stands."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ....shards import UsageError
from ...loading.feed import feed_of, timeline_of
from ...loading.loader import Loader
from ...planning.plan import PIECES
from ...planning.sequence import GlobalSequence
from ...planning.timeline import Timeline


class RunLength(NamedTuple):
    #: The optimizer steps in the whole of the loader's present epoch.
    epoch_steps: int
    #: The run stops before this step, or before this epoch.
    max_steps: int
    epochs: int


def plan_run(loader: Loader, done: int, accumulation: int, max_steps: int, epochs: float) -> RunLength:
    """`done` steps were taken before, perhaps on another cluster, so only the loader knows what is left."""
    timeline, epoch = timeline_of(loader.dataset), loader.epoch
    steps_in = partial(_epoch_steps, loader, accumulation)
    # Steps are counted from the start of the present epoch, of which `behind` are over.
    whole = steps_in(epoch)
    behind = whole - math.ceil(loader.remaining / accumulation)
    end = behind + max_steps - done if max_steps > 0 else _steps_until(timeline, epoch, epochs, steps_in)
    if end <= behind:
        return RunLength(whole, done, epoch)
    last_epoch, last_step = timeline.pass_epochs(epoch, end - 1, steps_in)
    if (excess := last_step + 1 - steps_in(last_epoch)) > 0:
        setting = f"max_steps={max_steps}" if max_steps > 0 else f"{epochs:g} epochs"
        raise UsageError(
            f"A mixture is one epoch, which ends at step {done + end - behind - excess:,}, and the run asks "
            f"for {setting}. Set num_train_epochs={last_epoch + 1} and leave out max_steps. To train for "
            "longer, raise the mixture's tokens."
        )
    return RunLength(whole, done + end - behind, last_epoch + 1)


def _steps_until(timeline: Timeline, epoch: int, epochs: float, steps_in: Callable[[int], int]) -> int:
    """The steps from the start of `epoch` until the run has had `epochs`, which may be a fraction."""
    steps = 0
    while epoch + (alike := timeline.epochs_alike(epoch)) < epochs and not timeline.is_last(epoch):
        epoch, steps = epoch + alike, steps + alike * steps_in(epoch)
    return steps + math.ceil(epochs * steps_in(epoch)) - epoch * steps_in(epoch)


def epoch_of_step(loader: Loader, step: int, accumulation: int) -> int:
    """The epoch in which an unbroken run on this cluster takes that step."""
    return timeline_of(loader.dataset).pass_epochs(0, step, partial(_epoch_steps, loader, accumulation))[0]


def count_rows(sequence: GlobalSequence) -> int:
    """The rows of an epoch. Padded rows of a stage that a fork cuts count in proportion."""
    return sum(
        len(span.positions) * layout.shape(np.empty(0))[0]
        if (layout := span.stage.recipe.layout).packed
        else GlobalSequence([span], (), sequence.drop_last).total(PIECES)
        for span in sequence.spans
    )


def _epoch_steps(loader: Loader, accumulation: int, epoch: int) -> int:
    timeline, ranks = timeline_of(loader.dataset), feed_of(loader.dataset).rank().world_size
    return math.ceil(timeline.count_steps(epoch, ranks) / accumulation)
