"""torchtitan's own `Trainer` on the CPU. Import this before torchtitan.

torchtitan is written for CUDA and a newer torch than `.venv` has. So this file stands in for two names
that it imports for pipeline parallelism, the device's memory figures and the attention kernel. It also leaves
out NCCL's time-outs, and FSDP, so ranks share no gradients.
None of those touches the loader.
"""

import itertools
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed.pipelining

# isort: split
vars(torch.distributed.pipelining).update(analyze_pipeline_activation_liveness=None, PipelineStageInfo=None)

from torchtitan.tools import utils  # noqa: E402

utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    **vars(torch.cpu),
    get_device_name=lambda device: "cpu",
    get_device_properties=lambda device: SimpleNamespace(total_memory=1),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)

from torchtitan.components.checkpointer import CheckpointManager  # noqa: E402
from torchtitan.components.loss import CrossEntropyLoss  # noqa: E402
from torchtitan.components.validator import Validator  # noqa: E402
from torchtitan.distributed import utils as dist_utils  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402
from torchtitan.models.common.decoder import Decoder  # noqa: E402
from torchtitan.trainer import Trainer  # noqa: E402
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel  # noqa: E402

from support.pretraining import WIDTH  # noqa: E402
from tokenfeed.stream.adapters.torchtitan import TitanDataLoader  # noqa: E402


def attend_by_document(q, k, v, bounds, *sizes, scale, **unused):
    heads = [each.transpose(0, 1) for each in (q, k, v)]
    parts = [
        torch.nn.functional.scaled_dot_product_attention(
            *(each[:, start:stop] for each in heads), is_causal=True, scale=scale
        )
        for start, stop in itertools.pairwise(bounds.tolist())
    ]
    return torch.cat(parts, 1).transpose(0, 1)


attention.varlen_attn = attend_by_document
Decoder._apply_fsdp = dist_utils.set_pg_timeouts = lambda *args, **kwargs: None


def fit(stream, folder, steps, valid=None):
    """Train from the folder's latest checkpoint, in steps of 4 batches. Returns each step's rows and loss."""
    config = llama3_debugmodel(seq_len=WIDTH)
    config.model.layers, config.model.local_compile_regions = config.model.layers[:1], []
    config.dataloader = TitanDataLoader.Config(stream=stream)
    config.dump_folder, config.tokenizer = str(folder), mock.Mock(to_dict=dict)
    config.checkpointer = CheckpointManager.Config(last_save_model_only=False, keep_latest_k=0)
    config.loss, config.activation_remat = CrossEntropyLoss.Config(), None
    training = config.training
    training.num_tokens_per_microbatch_per_dp_rank, training.num_tokens_per_train_step = 2 * WIDTH, 8 * WIDTH
    training.steps, training.disable_cuda_graphs, training.mixed_precision_param = steps, True, "float32"
    config.debug.seed = 0
    if valid:
        config.validator = Validator.Config(dataloader=TitanDataLoader.Config(stream=valid), steps=2, freq=2)
    with mock.patch("gc.collect"), mock.patch("gc.disable"), mock.patch("torchtitan.trainer.time.sleep"):
        trainer = Trainer(config)
        run, seen, losses = trainer.engine.forward_backward, [], []

        def record(microbatch_groups, **counts):
            seen.append([[each.input.tolist(), each.labels.tolist()] for (each,) in microbatch_groups])
            result = run(microbatch_groups=microbatch_groups, **counts)
            losses.append(result.loss.item())
            return result

        trainer.engine.forward_backward = record
        trainer.train()
        trainer.close()
    return seen, losses
