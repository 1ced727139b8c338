"""A `TokenStreamTrainer` that takes the steps of `plain_loop`, and keeps what it trained on."""

from types import SimpleNamespace

from transformers import TrainingArguments

from support.training import RATE, weights
from tokenfeed.stream.adapters import TokenStreamTrainer


class RecordingTrainer(TokenStreamTrainer):
    def training_step(self, model, inputs, *args, **kwargs):
        self.batches.append(inputs.copy())
        return super().training_step(model, inputs, *args, **kwargs)

    def run(self, checkpoint=None):
        """`losses` start at step 1 also after a resume, since a checkpoint holds the log."""
        self.batches = []
        self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        losses = [entry["loss"] for entry in self.state.log_history if "loss" in entry]
        return SimpleNamespace(losses=losses, batches=self.batches, weights=weights(self.model))


USUAL = {
    "use_cpu": True,
    "optim": "sgd",
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "num_train_epochs": 1,
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def arguments(folder, **settings):
    return TrainingArguments(str(folder), **USUAL | settings)


def make_trainer(folder, model, stream=None, parts=(), **settings):
    """`parts` are further arguments of the Trainer, and `settings` are its `TrainingArguments`."""
    return RecordingTrainer(model, arguments(folder, **settings), train_dataset=stream, **dict(parts))


def count_labels(prediction):
    return {"rows": len(prediction.label_ids), "labels": int((prediction.label_ids != -100).sum())}


class CountByBatch:
    """`count_labels` for `batch_eval_metrics`."""

    def __init__(self):
        self._counts = []

    def __call__(self, prediction, compute_result):
        self._counts.append(count_labels(prediction))
        if compute_result:
            counts, self._counts = self._counts, []
            return {name: sum(count[name] for count in counts) for name in counts[0]}
