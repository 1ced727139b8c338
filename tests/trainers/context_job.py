"""A job for `torchrun`: a Llama on rows that are split across the ranks, and on whole rows beside it.

Attention knows only what a kernel would: the order's rule and the two lists of boundaries.
"""

import itertools
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.nn.functional import all_gather
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from support.corpora import VOCABULARY
from tokenfeed.stream import Concat, Pack, TokenStream

CASES = {
    "zigzag": (Pack(48, batch_size=3, align=4), "zigzag"),
    "contiguous": (Pack(48, batch_size=3, align=4), "contiguous"),
    "contiguous, unaligned": (Concat(48, batch_size=3), "contiguous"),
    "zigzag, whole rows": (Concat(48, batch_size=3, isolate=False), "zigzag"),
}


def gathered(own):
    # Flat tensors have contiguous gradients, which gloo needs.
    return torch.cat([each.view(own.shape) for each in all_gather(own.flatten())], dim=2)


def gathered_attention(module, query, key, value, attention_mask, *, visible, scaling, **_):
    key, value = gathered(key), gathered(value)
    return scaled_dot_product_attention(query, key, value, visible, scale=scaling).transpose(1, 2), None


def cells_of(shard, rank, size, order):
    """(rows, columns) where a member's cells lie in the flattened batch."""
    rows, bounds = len(shard["input_ids"]), shard["cu_seq_lens_padded"].tolist()
    if order == "contiguous":
        return torch.arange(bounds[-1]).view(rows, size, -1)[:, rank]
    chunks = (torch.arange(first, stop).view(2 * size, -1) for first, stop in itertools.pairwise(bounds))
    return torch.cat([each[[rank, -1 - rank]].flatten() for each in chunks]).view(rows, -1)


def visible_keys(shard, rank, size, order):
    """A token sees itself, and the real tokens before it in its own sequence."""
    cells = [cells_of(shard, member, size, order).contiguous() for member in range(size)]
    queries, keys = cells[rank][:, None, :, None], torch.cat(cells, dim=1)[:, None, None, :]
    starts = shard["cu_seq_lens_padded"].long()
    own = torch.searchsorted(starts, queries, right=True) - 1
    ends = starts[own] + shard["cu_seq_lens"].diff()[own]
    return (keys == queries) | ((starts[own] <= keys) & (keys < queries) & (keys < ends))


def llama(attention):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def loss_and_gradients(model, loss):
    return torch.cat(
        [loss.detach()[None], *map(torch.flatten, torch.autograd.grad(loss, model.parameters()))]
    )


def main(corpus, out):
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    transformers.AttentionInterface.register("gathered", gathered_attention)
    whole, split, errors = llama("sdpa"), llama("gathered"), {name: [] for name in CASES}
    for name, (layout, order) in CASES.items():
        for batch in TokenStream(corpus, layout, dp_rank=0, dp_world_size=1):
            shard = batch.context_shard(rank, size, order)
            inputs = {key: shard[key] for key in ("input_ids", "position_ids", "use_cache")}
            logits = split(**inputs, visible=visible_keys(shard, rank, size, order)).logits
            labels = torch.tensor(shard.num_labels)
            dist.all_reduce(labels)
            loss = cross_entropy(logits.flatten(0, 1), shard["shift_labels"].flatten(), reduction="sum")
            found = loss_and_gradients(split, loss / labels)
            dist.all_reduce(found)
            expected = loss_and_gradients(whole, whole(**batch).loss)
            errors[name].append(float((found - expected).abs().max() / expected[1:].abs().max()))
    Path(out, f"{rank}.json").write_text(json.dumps(errors))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
