"""Tiny hybrids, and comparing a packed batch with its documents run one at a time."""

import torch

from support.corpora import make_documents, varied_lengths, write_corpus
from support.families import tiny_model

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
_DELTA = {f"linear_{name}_head_dim": 32 for name in ("key", "value")} | {"head_dim": 32}
_DELTA |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": _MAMBA
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32, "num_local_experts": 2},
    "qwen3_5_text": _DELTA | {"layer_types": ["linear_attention", "full_attention"]},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense"] * 2}
    | {"linear_head_dim": 16, "linear_num_heads": 2, "kv_lora_rank": 16},
}


def write_short_documents(folder):
    documents = [[2 + id_ % 990 for id_ in ids] for ids in make_documents(varied_lengths(120, 40))]
    return write_corpus(folder, documents, pad_id=1, mask_id=999, special_ids=(0, 1, 999))


def tiny_hybrid(family):
    return tiny_model(family, "CausalLM", hidden_size=64, **HYBRIDS[family])


@torch.no_grad()
def largest_error(model, batch):
    """How far a batch's logits are from those of each piece alone, as a share of the largest logit."""
    inputs = {key: value for key, value in batch.items() if key not in ("labels", "targets")}
    logits, errors = model(**inputs).logits.float(), []
    for number in range(len(batch.pieces)):
        cells = batch.piece_ids == number
        alone = model(input_ids=batch["input_ids"][cells][None]).logits[0].float()
        errors.append((logits[cells] - alone).abs().max().item())
    return max(errors) / logits.abs().max().item()
