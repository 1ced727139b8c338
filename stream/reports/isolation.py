"""Whether a model keeps packed pieces apart, found by trying a miniature of it.

The answer differs between architectures and between versions of transformers, so no list would stay true.
"""

import copy
import re
from typing import Any

import torch

from .models import make_base_model, read_tables

_LAYERS = 4
_MOST_PARAMETERS = 8_000_000
#: The most that a miniature has of each setting.
_LIMITS = {
    "vocab_size.*|.*_vocab_size": 64,
    "hidden_size.*|embedding_size|pooler_hidden_size|word_embed_proj_dim": 32,
    ".*(intermediate|ffn_hidden|bottleneck|true_hidden)_size.*|(ffn|hidden)_dim|n_inner|d_ff|d_inner|dff": 32,
    "num_attention_heads|num_key_value_heads|num_kv_heads|multi_query_group_num": 2,
    ".*head_dim|attention_head_size|kv_channels|d_head|.*_lora_rank": 16,
    "rotary_dim|(mamba_)?chunk_size": 8,
    "max_position_embeddings|max_seq_len": 64,
    "num_hidden_layers": _LAYERS,
}


def isolates(config: Any) -> bool | None:
    """Whether the output for a piece ignores the piece before it. None if no miniature can tell."""
    try:
        small = _shrink(config)
        if sum(each.numel() for each in make_base_model(small, "meta").parameters()) > _MOST_PARAMETERS:
            return None
        with torch.random.fork_rng(devices=[]):
            return _try(make_base_model(small, "cpu"))
    except Exception:  # Settings that no longer fit each other fail in any way, and so do GPU-only kernels.
        return None


def _shrink(config: Any) -> Any:
    small = copy.deepcopy(config)
    usual_names = {own: usual for usual, own in config.attribute_map.items()}
    for name, value in vars(config).items():
        if name.endswith("_token_id") and isinstance(value, int):
            vars(small)[name] = min(value, 1)
        elif isinstance(value, list) and len(value) == config.num_hidden_layers:
            vars(small)[name] = value[:_LAYERS]
        elif type(value) is int:
            for names, limit in _LIMITS.items():
                if re.fullmatch(names, name) or re.fullmatch(names, usual_names.get(name, "")):
                    vars(small)[name] = min(value, limit)
    return small


@torch.no_grad()
def _try(model: Any) -> bool | None:
    if hasattr(model, "encoder") and hasattr(model, "decoder"):
        # The user's model may be only one of the halves.
        return None
    # Some layers start at zero, which would hide what passes through them.
    generator = torch.Generator().manual_seed(0)
    for weight in model.float().parameters():
        if weight.dim() > 1:
            weight.normal_(std=0.2, generator=generator)
    positions = read_tables(model).get("first_position", 0) + torch.arange(16, device="cpu") % 8

    def second_piece(lowest_id: int) -> Any:
        ids = torch.tensor([[*range(lowest_id, lowest_id + 8), *range(3, 11)]], device="cpu")
        return model(input_ids=ids, position_ids=positions[None], use_cache=False)[0][:, 8:]

    try:
        output = second_piece(11)
    except TypeError as error:
        return False if "position_ids" in str(error) else None
    # An output that is random or NaN shows nothing.
    if not torch.equal(output, second_piece(11)):
        return None
    return bool((second_piece(19) - output).abs().max() < 1e-3 * output.abs().max())
