"""From JSONL with scores to a resampled, ramped and annealed run, and the held-out loss of each topic.

python examples/recipe.py pages.jsonl --model HuggingFaceTB/SmolLM2-135M --out run/ --tokens 1e8

Each line has a "text", a "topic", and a "score" from 0 to 1. A short proxy of the run is trained first. It
has the same shares and repeats its data as often, so recipes can be compared at a part of the cost.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tokenfeed import Mix, Pack, TokenStream, build


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("input", help="a JSONL file, or a folder of them")
    parser.add_argument("--model", required=True, help="a hub name or folder, for its config and tokenizer")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--tokens", type=float, required=True, help="the budget of the whole run")
    parser.add_argument("--proxy", type=float, default=0.1, help="the part of it that the proxy takes")
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--lr", type=float, default=3e-4)
    return parser.parse_args()


def make_recipe(train, tokens):
    """Small topics are raised, better pages slowly gain weight, and the last tenth has only the best."""
    even = train.resample("topic", temperature=2, max_repeats=4).named("even")
    good = train.repeat("CASE WHEN score > 0.8 THEN 3 WHEN score > 0.5 THEN 1 ELSE 0 END").named("good")
    best = train.select("score > 0.8").named("best")
    return [
        Mix({even: 0.9, good: 0.1}, to={even: 0.5, good: 0.5}, tokens=round(0.9 * tokens)),
        Mix({best: 1}, tokens=round(0.1 * tokens)),
    ]


def train_model(args, stages, layout, device):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
    stream = TokenStream(stages, layout).for_model(model.to(device))
    optimizer, steps = torch.optim.AdamW(model.train().parameters(), lr=args.lr), len(stream)
    # The learning rate falls to zero during the last stage.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 10 * (1 - step / steps)))
    for batch in stream.loader(device=device):
        model(**batch).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.eval(), stream.summary()


@torch.no_grad()
def mean_loss(model, corpus, layout, device):
    total = labels = 0
    for batch in TokenStream(corpus, layout, shuffle=False).for_model(model).loader(device=device):
        total, labels = total + model(**batch).loss.item() * batch.num_labels, labels + batch.num_labels
    return total / labels


def main():
    args, device = parse_arguments(), "cuda" if torch.cuda.is_available() else "cpu"
    corpus = build(args.input, args.out / "corpus", tokenizer=args.model, keep=["topic", "score"])
    train, held = corpus.split(0.05)
    table = held.table(["document", "topic"]).to_pydict()
    stages, layout = make_recipe(train, args.tokens), Pack(args.seq_len, batch_size=args.batch_size)

    for name, recipe in {"proxy": [each.scaled(args.proxy) for each in stages], "run": stages}.items():
        model, summary = train_model(args, recipe, layout, device)
        print(f"{name}: {summary.tokens} tokens")
        for source in summary.sources:
            print(f"  {source.name}: {source.share:.0%} of the tokens, {source.passes:.2f} passes")
        for topic in sorted(set(table["topic"]), key=str):
            documents = [at for at, each in zip(*table.values(), strict=True) if each == topic]
            loss = mean_loss(model, held.select(documents=documents), layout, device)
            print(f"  held-out loss of {topic}: {loss:.3f}")
    model.save_pretrained(args.out / "model")


if __name__ == "__main__":
    main()
