"""Pretrain a causal language model with DDP. Run it again, on any number of processes, to resume.

torchrun --nproc-per-node 8 examples/pretrain.py corpus/ --model HuggingFaceTB/SmolLM2-135M --out run/
"""

import argparse
import contextlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

from tokenfeed.stream import Pack, TokenStream


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a folder or URL that `tokenfeed build` wrote")
    parser.add_argument("--model", required=True, help="the hub name or folder of a model's config")
    parser.add_argument("--out", required=True, type=Path, help="a folder that every node can read")
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=8, help="rows in one process's batch")
    parser.add_argument("--accumulate", type=int, default=1, help="batches a process takes for one update")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--warmup", type=int, default=100, help="updates until the full learning rate")
    parser.add_argument("--num-workers", type=int, default=0)
    parser.add_argument("--save-every", type=int, default=1000, help="updates between checkpoints")
    return parser.parse_args()


def join_processes():
    """Start the process group, also without torchrun, and return this process's device."""
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group(backend, **alone)
    return device


def accumulate_gradients(model, update, device):
    """Add the gradient of the mean loss over the labels of all ranks' batches, and return that loss."""
    total = torch.zeros((), device=device)
    for batch in update:
        with contextlib.nullcontext() if batch is update[-1] else model.no_sync():
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = model(**batch).loss * batch.loss_weight
            loss.backward()
        total += loss.detach()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def save(path, step, parts):
    """One rank saves for all. The rename keeps the last checkpoint whole if this one is cut short."""
    if dist.get_rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"step": step}, path.with_suffix(".tmp"))
        path.with_suffix(".tmp").replace(path)


def load(path, parts):
    if not path.exists():
        return 0
    state = torch.load(path, map_location="cpu")
    for name, part in parts.items():
        part.load_state_dict(state[name])
    return state["step"]


def main():
    args, device = parse_arguments(), join_processes()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
    stream = TokenStream(args.corpus, Pack(args.seq_len, batch_size=args.batch_size), seed=0)
    loader = stream.for_model(model.to(device)).loader(args.num_workers, device=device)

    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / (args.warmup + 1))
    )

    checkpoint = args.out / "checkpoint.pt"
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    step = load(checkpoint, parts)
    replica = DistributedDataParallel(model.train())

    for epoch in range(loader.epoch, args.epochs):
        loader.set_epoch(epoch)
        for update in loader.updates(args.accumulate):
            # Dropout follows from the step, so a checkpoint needs no random state.
            torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
            loss = accumulate_gradients(replica, update, device)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            step += 1
            if dist.get_rank() == 0:
                print(f"epoch {epoch} step {step} loss {loss:.6f}", flush=True)
            if step % args.save_every == 0:
                save(checkpoint, step, parts)
    save(checkpoint, step, parts)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
