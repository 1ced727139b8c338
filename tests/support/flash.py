"""Flash attention without a GPU: transformers' own flash code, around kernels of plain attention."""

import contextlib
import itertools

import pytest
import torch
from transformers import modeling_flash_attention_utils as flash


def dense(query, key, value, causal, softmax_scale=None):
    """Tensors are (rows, tokens, heads, size), as flash-attn takes them."""
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=causal, scale=softmax_scale, enable_gqa=True
    ).transpose(1, 2)


def varlen(query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, softmax_scale):
    assert cu_seqlens_q.dtype == torch.int32
    assert cu_seqlens_q.tolist() == cu_seqlens_k.tolist()
    assert max_seqlen_q == max_seqlen_k >= cu_seqlens_q.diff().max()
    spans = [slice(*ends) for ends in itertools.pairwise(cu_seqlens_q.tolist()) if ends[0] < ends[1]]
    return torch.cat(
        [dense(query[None, at], key[None, at], value[None, at], causal, softmax_scale)[0] for at in spans]
    )


def torch_varlen(
    query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, softmax_scale
):
    """The real flash kernel that torch has for GPUs."""
    from torch.nn.attention.varlen import varlen_attn

    bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return varlen_attn(query, key, value, *bounds, scale=softmax_scale, window_size=(-1, 0 if causal else -1))


@contextlib.contextmanager
def flash_attention(model, varlen=varlen):
    """Within this, `model` runs through the real `_flash_attention_forward`."""
    kernels = dense, varlen, None, flash._pad_input, flash._unpad_input
    before = model.config._attn_implementation
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flash, "_lazy_imports", lambda *args, **kwargs: kernels)
        if hasattr(flash, "_loaded_implementation"):
            patch.setattr(flash, "_loaded_implementation", None)
        else:
            # transformers 4 keeps only the kernels, and has one fewer.
            kernels = kernels[:2] + kernels[3:]
            patch.setattr(flash, "_flash_fn", None)
        # A model that is made with flash attention makes this call too.
        flash.lazy_import_flash_attention("flash_attention_2")
        model.config._attn_implementation = "flash_attention_2"
        try:
            yield model
        finally:
            model.config._attn_implementation = before
