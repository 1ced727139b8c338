"""Every use of `Trainer`'s private methods. No public method or callback can do these jobs."""

import inspect
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

from ...core.batch import Batch, copy_attributes
from ...loading.loader import Loader
from ...models.supply import Supply
from .evaluation import has_labels
from .source_log import SourceLog

#: The loader state in a checkpoint's folder.
STATE_FILE = "loader_state.json"
#: The methods of `Trainer` that this file relies on, each with the arguments that it relies on.
_RELIED_ON = {
    "_inner_training_loop": "resume_from_checkpoint",
    "_init_training_state": "",
    "_run_epoch": "epoch steps_trained_in_current_epoch steps_in_epoch num_update_steps_per_epoch",
    "_save_checkpoint": "model trial",
    "_get_output_dir": "trial",
    "_prepare_inputs": "inputs",
    "_get_num_items_in_batch": "batch_samples device",
}

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


def check_trainer(trainer: type) -> None:
    """Raise if a method has gone or changed, since an override that is never called would fail silently."""
    for name, arguments in _RELIED_ON.items():
        method = getattr(trainer, name, None)
        if not (method and inspect.signature(method).parameters.keys() >= set(arguments.split())):
            raise ImportError(
                f"TokenStreamTrainer relies on Trainer.{name}, which has changed in transformers "
                f"{transformers.__version__}. Upgrade tokenfeed, or pip install 'transformers==5.27.*'."
            )


class PrivateOverrides(_Base):  # type: ignore[misc]
    """The base of `TokenStreamMixin`. Each override leaves datasets that are not streams alone."""

    model_wrapped: Any
    #: The loader of the training stream, and the checkpoint that the run resumes from.
    _loader: Loader | None = None
    _checkpoint: str | None = None
    _evaluating = False
    _supply: Supply | None = None
    _source_log: SourceLog | None = None
    #: The last step whose batches were fetched, and the loader state before them.
    _fetched: tuple[int, dict[str, Any]] | None = None

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._checkpoint, self._fetched = kwargs.get("resume_from_checkpoint"), None
        return super()._inner_training_loop(*args, **kwargs)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        """The epoch to start in, and the batches for Trainer to skip. The loader is already past those."""
        usual = super()._init_training_state(*args, **kwargs)
        return usual if self._loader is None else (self._loader.epoch, 0)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        if (loader := self._loader) is not None:
            loader.set_epoch(kwargs["epoch"])
            if self._source_log:
                self._source_log.start_from(loader.epoch, loader.position)
            # Trainer updates after every `size` batches of the epoch. A resume with another accumulation
            # can start between two updates, so the count of batches done is rounded down to an update.
            size, left = self.args.gradient_accumulation_steps, loader.remaining
            behind = (len(loader) - left) // size * size
            kwargs |= {
                "steps_trained_in_current_epoch": behind,
                "steps_in_epoch": behind + left,
                "num_update_steps_per_epoch": math.ceil((behind + left) / size),
            }
        return super()._run_epoch(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._loader is not None and self.args.should_save:
            step, state = self.state.global_step, self._loader.state_dict()
            # A signal can ask for a checkpoint after a step's batches are fetched and before they are used.
            if self._fetched and self._fetched[0] == step:
                state = self._fetched[1]
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(state, indent=2) + "\n")
        super()._save_checkpoint(model, trial)

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Add the keys that the model needs, and keep the attributes, which Trainer's copy would lose."""
        if isinstance(inputs, Batch) and self._supply:
            self._supply.add_to(inputs := inputs.copy())
        prepared = super()._prepare_inputs(inputs)
        if isinstance(inputs, Batch) and isinstance(prepared, Batch):
            copy_attributes(inputs, prepared)
        return prepared

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """What a step's summed loss is divided by: the labels of all its batches on all ranks."""
        if not (batch_samples and all(has_labels(batch) for batch in batch_samples)):
            return super()._get_num_items_in_batch(batch_samples, device)
        count = torch.tensor(sum(batch.num_labels for batch in batch_samples), device=device)
        if not self.args.average_tokens_across_devices:
            return count.clamp(min=1)
        # `compute_loss` multiplies by the number of ranks. This cancels that, to give the batch's own mean.
        if self._evaluating:
            return count.clamp(min=1) * self._replicas()
        return self.accelerator.gather(count).sum().clamp(min=1) / (self.args.world_size // self._replicas())

    def _undo_evaluation(self) -> None:
        """Let training wrap a model in DDP that an earlier `evaluate` or `predict` has prepared without it.

        accelerate prepares a model only once, so each rank would silently train a copy of its own.
        """
        wrapped = any(isinstance(each, DistributedDataParallel) for each in self.model_wrapped.modules())
        if self.accelerator.distributed_type.value.startswith("MULTI_") and not wrapped:
            self.model._is_accelerate_prepared = False
            self.model_wrapped = self.model

    def _replicas(self) -> int:
        """The number of processes that get different batches."""
        return int(self.args.world_size // self.get_tp_size() // self.get_cp_size())
