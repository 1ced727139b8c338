"""Train a small GPT with attention of its own on packed rows, under torch.compile.

python examples/own_attention.py corpus/ --mask sdpa    # batch.attention_mask()
python examples/own_attention.py corpus/ --mask flex    # batch.block_mask(), which trains only on a GPU
"""

import argparse

import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from tokenfeed.shards import Corpus
from tokenfeed.stream import CausalLM, Pack, TokenStream

HEAD_SIZE = 32


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden, mask):
        # Each has the shape (rows, heads, tokens, HEAD_SIZE).
        query, key, value = self.project(hidden).unflatten(2, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        if isinstance(mask, torch.Tensor):
            attended = scaled_dot_product_attention(query, key, value, attn_mask=mask)
        else:
            attended = flex_attention(query, key, value, block_mask=mask)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class GPT(nn.Module):
    def __init__(self, vocabulary, positions, width, layers):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(positions, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, input_ids, position_ids, mask):
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            hidden = block(hidden, mask)
        return self.head(hidden)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a folder or URL that `tokenfeed build` wrote")
    parser.add_argument("--mask", choices=["sdpa", "flex"], default="sdpa")
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=100)
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    if (args.mask, device) == ("flex", "cpu"):
        parser.error("FlexAttention has no backward pass on a CPU. Use --mask sdpa.")

    corpus = Corpus(args.corpus)
    # With shift=True each cell has the token that it predicts, so the model needs no shift of its own.
    stream = TokenStream(
        corpus, Pack(args.seq_len, batch_size=args.batch_size), objective=CausalLM(shift=True)
    )
    torch.manual_seed(0)
    model = GPT(corpus.tokenizer.size, args.seq_len, args.width, args.layers).to(device)
    optimizer, compiled = torch.optim.AdamW(model.parameters(), 3e-3), torch.compile(model, fullgraph=True)
    for step, batch in enumerate(stream.loader(device=device).steps(args.steps)):
        mask = batch.attention_mask() if args.mask == "sdpa" else batch.block_mask()
        logits = compiled(batch["input_ids"], batch["position_ids"], mask)
        summed = cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")
        (loss := summed / max(batch.num_labels, 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
