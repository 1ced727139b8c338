"""Stop a run, and go on with other weights, longer rows and fewer documents, on any number of processes.

torchrun --nproc-per-node 2 examples/change_course.py web/ code/ --model MODEL --out run/ --steps 100
torchrun --nproc-per-node 3 examples/change_course.py web/ code/ --model MODEL --out run/ --fork-at 200 \\
    --exclude 17 42

The first command prints the position for --fork-at. Every later resume gives the same --fork-at and
--exclude. Each run writes the pieces that it trained on into its --out folder, for an audit.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from pretrain import accumulate_gradients, join_processes, load, save
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

from tokenfeed.shards import Corpus
from tokenfeed.stream import Mix, Pack, TokenStream


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("web", help="a corpus that has 80%% of the tokens before the fork, and 50%% after it")
    parser.add_argument("code", help="a corpus that has the rest")
    parser.add_argument("--model", required=True, help="the hub name or folder of a model's config")
    parser.add_argument("--out", required=True, type=Path, help="a folder that every node can read")
    parser.add_argument("--tokens", type=int, default=10**7, help="the budget, and again that of the fork")
    parser.add_argument("--seq-len", type=int, default=512, help="the fork doubles it")
    parser.add_argument("--batch-size", type=int, default=8, help="rows in one process's batch")
    parser.add_argument("--steps", type=int, help="stop after so many (default: at the end)")
    parser.add_argument("--fork-at", type=int, help="the position at which the run changes course")
    parser.add_argument("--exclude", type=int, nargs="+", default=[], help="documents of web to take down")
    return parser.parse_args()


def make_stream(args):
    web, code = Corpus(args.web), Corpus(args.code)
    stream = TokenStream(
        Mix({web: 0.8, code: 0.2}, tokens=args.tokens), Pack(args.seq_len, batch_size=args.batch_size)
    )
    if args.fork_at is None:
        return stream
    return stream.fork(
        at=args.fork_at,
        source=Mix({web.select(exclude=args.exclude): 0.5, code: 0.5}, tokens=args.tokens),
        layout=Pack(2 * args.seq_len, batch_size=args.batch_size),
    )


def main():
    args, device = parse_arguments(), join_processes()
    stream, rank = make_stream(args), dist.get_rank()
    loader = stream.loader()

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
    stream.check(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    # The forked stream takes the checkpoint of the stream that it was forked from.
    checkpoint, parts = args.out / "checkpoint.pt", {"model": model, "optimizer": optimizer, "loader": loader}
    step = load(checkpoint, parts)
    replica, pieces = DistributedDataParallel(model.train()), []

    for batch in loader.steps(args.steps or loader.remaining):
        loss = accumulate_gradients(replica, [batch], device)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        pieces.append(batch.pieces)
        if rank == 0:
            print(f"step {step} width {batch['input_ids'].shape[1]} loss {loss:.6f}", flush=True)

    save(checkpoint, step, parts)
    dist.barrier()
    if pieces:
        np.save(args.out / f"pieces-to-step-{step}-of-rank-{rank}.npy", np.concatenate(pieces))
    if rank == 0:
        print(f"stopped at position {loader.position}")
        for number, source in enumerate(stream.consumed(loader.state_dict())):
            print(f"source {number}: {source.tokens} tokens, {source.passes:.2f} passes of {source.url}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
