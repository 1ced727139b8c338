"""A run of OLMo-core's own `Trainer` on the CPU. `torchrun` starts this file for one on several ranks."""

import itertools
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from olmo_core.distributed.utils import get_rank, is_distributed
from olmo_core.nn.attention.backend import TorchAttentionBackend
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train import Duration, TrainerConfig, prepare_training_environment
from olmo_core.train import teardown_training_environment as teardown
from olmo_core.train.callbacks import Callback, CheckpointerCallback, GarbageCollectorCallback
from olmo_core.train.train_module import TransformerDataParallelConfig, TransformerTrainModule

from support.corpora import VOCABULARY
from support.pretraining import STREAMS, WIDTH
from tokenfeed.stream.adapters.olmo import OLMoDataLoader

#: 4 of the streams' batches.
GLOBAL_BATCH = 8 * WIDTH


class ByDocument(TorchAttentionBackend):
    """Only OLMo-core's CUDA back ends take boundaries. This runs its CPU back end once for each document."""

    def forward(self, qkv, cu_doc_lens=None, **unused):
        attend = super().forward
        if cu_doc_lens is None:
            return attend(qkv)
        flat, bounds = [each.flatten(0, 1)[None] for each in qkv], itertools.pairwise(cu_doc_lens.tolist())
        parts = [attend(tuple(each[:, start:stop] for each in flat)) for start, stop in bounds]
        return torch.cat(parts, 1).view(qkv[0].shape)


def train_module(width=WIDTH, backend=ByDocument, **options):
    config = TransformerConfig.llama_like(d_model=16, vocab_size=VOCABULARY, n_layers=1, n_heads=2)
    parallel = TransformerDataParallelConfig(name="ddp") if is_distributed() else None
    model = config.build()
    model.blocks["0"].attention.backend.__class__ = backend
    return TransformerTrainModule(model, AdamWConfig(), 2 * width, width, dp_config=parallel, **options)


@dataclass
class Recorder(Callback):
    #: For each step, each row's ids and labels.
    steps: list = field(default_factory=list)
    losses: list = field(default_factory=list)

    def pre_step(self, batch):
        self.steps.append(
            [list(row) for row in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)]
        )

    def log_metrics(self, step, metrics):
        if "train/CE loss" in metrics:
            self.losses.append(metrics["train/CE loss"])


def fit(stream, folder, duration, *, stop=None, width=WIDTH, tokens=GLOBAL_BATCH, every=1000, **callbacks):
    """Train from the folder's latest checkpoint, if it has one. Returns the trainer and its record."""
    module, recorder = train_module(width), Recorder()
    callbacks |= {
        "recorder": recorder,
        "checkpointer": CheckpointerCallback(
            save_interval=every, save_async=False, pre_train_checkpoint=False
        ),
        "garbage_collector": GarbageCollectorCallback(enabled=False),
    }
    config = TrainerConfig(
        save_folder=str(folder),
        max_duration=duration,
        hard_stop=stop and Duration.steps(stop),
        metrics_collect_interval=1,
        async_bookkeeping=False,
        callbacks=callbacks,
    )
    trainer = config.build(module, OLMoDataLoader(stream, module, global_batch_size=tokens))
    # Each checkpoint collects garbage, which takes longer than these runs.
    with mock.patch("gc.collect"):
        trainer.fit()
    return trainer, recorder


if __name__ == "__main__":
    corpora, folder = map(Path, sys.argv[1:3])
    prepare_training_environment(backend="gloo")
    _, record = fit(STREAMS["pack"](corpora), folder, Duration.epochs(2), stop=int(sys.argv[3]))
    (folder / f"rank-{get_rank()}.json").write_text(json.dumps([record.steps, record.losses]))
    teardown()
