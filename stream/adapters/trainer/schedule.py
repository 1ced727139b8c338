"""How many optimizer steps and epochs a `Trainer` run has, counted from where its loader stands."""

import math
from typing import NamedTuple

from ....shards import UsageError
from ...loading.feed import pipeline_of
from ...loading.loader import Loader


class RunLength(NamedTuple):
    #: The optimizer steps in a whole epoch.
    epoch_steps: int
    #: The run stops before this step, or before this epoch.
    max_steps: int
    epochs: int


def plan_run(loader: Loader, done: int, accumulation: int, max_steps: int, epochs: float) -> RunLength:
    """`done` steps were taken before, perhaps on another cluster, so only the loader knows what is left."""
    whole, left = math.ceil(len(loader) / accumulation), math.ceil(loader.remaining / accumulation)
    if max_steps > 0:
        wanted, setting = max_steps - done, f"max_steps={max_steps}"
    else:
        wanted, setting = math.ceil(epochs * whole) - (loader.epoch + 1) * whole + left, f"{epochs:g} epochs"
    if wanted <= 0:
        return RunLength(whole, done, loader.epoch)
    if wanted > left and pipeline_of(loader.dataset).is_last(loader.epoch):
        raise UsageError(
            f"A mixture is one epoch, which ends at step {done + left:,}, and the run asks for {setting}. "
            "Set num_train_epochs=1 and leave out max_steps. To train for longer, raise the mixture's tokens."
        )
    return RunLength(whole, done + wanted, loader.epoch + 1 + math.ceil(max(wanted - left, 0) / whole))
