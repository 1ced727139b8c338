"""A GPT-2 small enough to see a whole epoch on one core, through a sample of each global batch."""

from typing import NamedTuple

import numpy as np
import torch

from tokenfeed.shards.arrays import Array

WINDOWS, WIDTH = 32, 64
VOCABULARY = 1024
_CHECKS = 25
_WARM_UP = 30


class Losses(NamedTuple):
    #: At each step.
    training: list[float]
    #: After some of the steps.
    held_out: dict[int, float]


def train(batches: Array, held_out: Array, seed: int = 0, checks: int = _CHECKS) -> Losses:
    """`batches` is (steps, windows, width) and `held_out` (windows, width), of ids below `VOCABULARY`.

    For packed rows, each cell is a record with a field for each of the model's inputs.
    """
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    sizes = {"vocab_size": VOCABULARY, "n_positions": WIDTH, "n_embd": 48, "n_layer": 2, "n_head": 2}
    plain = dict.fromkeys(["embd_pdrop", "resid_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"], 0)
    model = GPT2LMHeadModel(GPT2Config(**sizes, **plain, activation_function="relu", use_cache=False))
    model.loss_type = "ForCausalLM"
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, betas=(0.9, 0.95), fused=True)
    steps, losses = len(batches), Losses([], {})
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARM_UP, 1 - 0.9 * step / steps)
    )

    def loss_of(ids: Array) -> torch.Tensor:
        if keys := ids.dtype.names:
            return model(**{key: torch.from_numpy(ids[key].astype(np.int64)) for key in keys}).loss
        tensor = torch.from_numpy(ids.astype(np.int64))
        return model(input_ids=tensor, labels=tensor).loss

    checked = {steps * number // checks for number in range(1, checks + 1)}
    for step, ids in enumerate(batches, 1):
        loss = loss_of(ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.training.append(loss.item())
        if step in checked:
            with torch.no_grad():
                parts = held_out.reshape(-1, WINDOWS, WIDTH)
                losses.held_out[step] = sum(loss_of(part).item() for part in parts) / len(parts)
    return losses
