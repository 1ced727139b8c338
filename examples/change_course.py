"""One script for a whole run. Start it again with other flags or on other processes, and nothing repeats.

torchrun --nproc-per-node 2 examples/change_course.py web/ code/ --model MODEL --out run/ --steps 100
torchrun --nproc-per-node 3 examples/change_course.py web/ code/ --model MODEL --out run/ --web-share 0.5

Between two starts, you can also append to a corpus or take documents out of it. `tokenfeed info run/` prints
the run's history. Each start writes the pieces that it trained on into the --out folder, for an audit.
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from pretrain import accumulate_gradients, join_processes, load, save
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

from tokenfeed import Mix, Pack, TokenStream


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("web", help="a corpus")
    parser.add_argument("code", help="another corpus")
    parser.add_argument("--model", required=True, help="the hub name or folder of a model's config")
    parser.add_argument("--out", required=True, type=Path, help="a folder that every node can read")
    parser.add_argument("--web-share", type=float, default=0.8, help="the rest is code")
    parser.add_argument("--tokens", type=int, default=10**7, help="the budget of the whole run")
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--batch-size", type=int, default=8, help="rows in one process's batch")
    parser.add_argument("--steps", type=int, help="stop after so many (default: at the end)")
    return parser.parse_args()


def main():
    args, device = parse_arguments(), join_processes()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
    optimizer, rank = torch.optim.AdamW(model.to(device).parameters(), lr=3e-4), dist.get_rank()

    # These are only the present settings. The checkpoint knows all earlier ones.
    mix = Mix({args.web: args.web_share, args.code: 1 - args.web_share}, tokens=args.tokens)
    stream = TokenStream(mix, Pack(args.seq_len, batch_size=args.batch_size), on_change="fork")
    loader = stream.for_model(model).loader(device=device)

    checkpoint, parts = args.out / "checkpoint.pt", {"model": model, "optimizer": optimizer, "loader": loader}
    step = load(checkpoint, parts)
    replica, pieces = DistributedDataParallel(model.train()), []
    for update in itertools.islice(loader.updates(1), args.steps):
        loss = accumulate_gradients(replica, update, device)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        pieces.append(update[0].pieces)
        if rank == 0:
            print(f"step {step} width {update[0]['input_ids'].shape[1]} loss {loss:.6f}", flush=True)

    save(checkpoint, step, parts)
    dist.barrier()
    if pieces:
        np.save(args.out / f"pieces-to-step-{step}-of-rank-{rank}.npy", np.concatenate(pieces))
    if rank == 0:
        state = loader.state_dict()
        (args.out / "loader_state.json").write_text(json.dumps(state))
        for number, source in enumerate(TokenStream.from_state(state).consumed(state)):
            print(f"source {number}: {source.tokens} tokens, {source.passes:.2f} passes of {source.name}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
