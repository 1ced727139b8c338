"""Train a tiny GPT-2 with Ray Train. Run it again with more steps, and it goes on with any number of workers.

python examples/ray_train.py corpus/ --out runs/ --workers 2 --steps 100
python examples/ray_train.py corpus/ --out runs/ --workers 3 --steps 200
"""

import argparse
import os
import tempfile

import ray.train
import ray.train.torch
import torch
from ray.train.torch import TorchTrainer

from tokenfeed.shards import Corpus
from tokenfeed.stream import Pack, TokenStream


def make_model(corpus: str) -> torch.nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    ids = {"vocab_size": Corpus(corpus).tokenizer.size, "bos_token_id": None, "eos_token_id": None}
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    return GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=2, n_head=2, **ids, **no_dropout))


def train(settings: dict) -> None:
    """Ray runs this in each worker, after it has started the process group that the stream asks."""
    loader = TokenStream(settings["corpus"], Pack(128, batch_size=4)).loader()
    model = make_model(settings["corpus"])
    optimizer, done = torch.optim.AdamW(model.parameters(), lr=1e-3), 0
    device, workers = ray.train.torch.get_device(), ray.train.get_context().get_world_size()
    parallel = ray.train.torch.prepare_model(model)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(f"{folder}/state.pt", map_location="cpu")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["step"]

    for step, batch in enumerate(loader.steps(max(settings["steps"] - done, 0)), done + 1):
        # DDP gives each worker's gradient the same weight. This gives each label the same.
        labels = torch.tensor(batch.num_labels, device=device)
        torch.distributed.all_reduce(labels)
        loss = parallel(**batch.to(device)).loss
        (loss * batch.num_labels * workers / labels.clamp(min=1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % settings["save_every"] == 0 or step == settings["steps"]:
            report({"step": step} | {name: part.state_dict() for name, part in parts.items()}, loss.item())


def report(state: dict, loss: float) -> None:
    """Every worker reports. All have the same state, so only the first saves it."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            torch.save(state, f"{folder}/state.pt")
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report({"step": state["step"], "loss": loss}, checkpoint=checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="a folder or URL that every worker can read")
    parser.add_argument("--out", required=True, help="a folder or URL for the checkpoints")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=100, help="the step to stop at")
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()
    # Workers have another current folder.
    args.corpus, args.out = (at if "://" in at else os.path.abspath(at) for at in (args.corpus, args.out))

    result = TorchTrainer(
        train,
        train_loop_config=vars(args),
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
        # A run with the name and folder of an earlier one goes on from its latest checkpoint.
        run_config=ray.train.RunConfig(name="tiny-gpt2", storage_path=args.out),
    ).fit()
    print(f"step {result.metrics['step']}: loss {result.metrics['loss']:.3f}, {result.checkpoint.path}")


if __name__ == "__main__":
    main()
