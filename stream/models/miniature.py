"""A miniature of a transformers model: all of its layers, made narrow enough to run quickly on a CPU.

No layer is left out, since a hybrid can have its first convolution or state-space layer anywhere.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from .facts import build_model

_MOST_PARAMETERS = 60_000_000
_HEADS, _NARROW = 2, 32
#: Patterns for the names of a config's settings.
_WIDTHS = r"(.*_)?((hidden|embedding)_size|d_model|d_ssm|emb(ed)?_dim)|word_embed_proj_dim|lru_width"
_HEAD_COUNTS = r"(.*_)?(num|n)_(.*_)?heads?(_.*)?|.*_heads|multi_query_group_num"
_WINDOWS = r"_?sliding_window(_size)?|(attention_)?window_size|local_attention|attention_chunk_size"
_POSITIONS = r"(.*_)?max_position_embeddings|max_seq_len"
_SHORT_WINDOW, _LONG_WINDOW, _TABLE = 6, 128, 64
#: The largest value that a miniature has for each setting whose name matches. The first match counts.
_LIMITS = {
    r"(.*_)?vocab_size.*|.*_vocab(_size)?": 64,
    r".*(intermediate|bottleneck)_size.*|.*ffn_hidden_size|.*(ffn|mlp|ff)_dim|[nd]_inner|d_?ff|dim_ff": 32,
    r"rotary_dim|.*_lora_rank|.*(d_state|state_size)|.*chunk_size|hidden_size_per_layer_input": 16,
    # With as many experts as a token takes, no rounding error can send it to another one.
    r"(.*_)?(n|num)_(.*_)?experts|(zero_)?expert_num": 2,
    r".*experts_per_tok(en)?|top_k_experts|moe_(top_?)?k": 2,
    r"(.*_)?n_?groups?|topk_group": 1,
}


def miniatures(kind: Any, config: Any, width: int) -> Iterator[Any]:
    """Up to two small models of the class `kind`. Shrunken settings may not fit each other, so try both.

    The first is very narrow. The second keeps the width of an attention head and the ratios between numbers
    of heads, which state-space layers and the rotary positions of vision-language models depend on.

    A window of attention that is shorter than the user's rows of `width` tokens is also shorter than a
    trial's.
    """
    for proportional in False, True:
        small = _shrink(config, proportional, width)
        empty = build_model(kind, small, "meta")
        if empty is None or sum(each.numel() for each in empty.parameters()) > _MOST_PARAMETERS:
            continue
        if (model := build_model(kind, small, "cpu")) is not None:
            # Some layers start at zero, which would hide what passes through them.
            generator = torch.Generator().manual_seed(0)
            for weight in model.float().parameters():
                if weight.dim() > 1:
                    bound = (3 / max(weight.shape[-1], 1)) ** 0.5
                    weight.data.uniform_(-bound, bound, generator=generator)
            yield model


def windows_of(config: Any) -> Iterator[int]:
    """The sizes of a model's sliding windows and chunks of attention."""
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            yield from windows_of(value)
        elif type(value) is int and value > 0 and re.fullmatch(_WINDOWS, name):
            yield value


def _shrink(config: Any, proportional: bool, width: int) -> Any:
    usual_names = {special: usual for usual, special in config.attribute_map.items()}
    settings = {usual_names.get(name, name): value for name, value in vars(config).items()}
    heads = settings.get("num_attention_heads") or settings.get("num_heads")
    ratio = min(_HEADS / heads, 1) if proportional and type(heads) is int else None

    def shrunk(name: str, value: Any) -> Any:
        # A trial's rows must fit, also where the model's own are shorter.
        if type(value) is int and value > 0 and re.fullmatch(_POSITIONS, name):
            return _TABLE
        if isinstance(value, transformers.PretrainedConfig):
            return _shrink(value, proportional, width)
        if isinstance(value, dict):
            return {key: shrunk(str(key), each) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(shrunk(name, each) for each in value)
        if type(value) is not int or value < 1:
            return value
        if re.search("(pad|bos|eos)_(token_id|index)", name):
            return 1
        if width and re.fullmatch(_WINDOWS, name):
            return _SHORT_WINDOW if value < width else _LONG_WINDOW
        for names, limit in _LIMITS.items():
            if re.fullmatch(names, name):
                return min(value, limit)
        for names, limit in (_WIDTHS, _NARROW), (_HEAD_COUNTS, _HEADS):
            if re.fullmatch(names, name):
                return max(round(value * ratio), 1) if ratio else min(value, limit)
        return value

    small = copy.copy(config)
    for name, value in vars(config).items():
        vars(small)[name] = shrunk(usual_names.get(name, name), value)
    # Zamba2 derives this size from the others, but only when its config is made.
    if {"mamba_headdim", "mamba_expand", "n_mamba_heads"} <= settings.keys():
        small.mamba_headdim = small.mamba_expand * small.hidden_size // small.n_mamba_heads
    return small
