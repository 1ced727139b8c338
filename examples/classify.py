"""Fine-tune a classifier on texts or pairs with one class each.

python examples/classify.py train.csv --valid valid.csv              # through Trainer
python examples/classify.py train.csv --valid valid.csv --compare    # plain PyTorch, batched in three ways
"""

import argparse
import tempfile
import time

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments

from tokenfeed.stream import Bucket, Pad, TokenStream, in_input_order
from tokenfeed.stream.adapters import TokenStreamTrainer
from tokenfeed.tools import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", help="JSONL, CSV or Parquet with a text and a label in each record")
    parser.add_argument("--valid", help="the records to score (default: a tenth of the training records)")
    parser.add_argument("--field", default="text")
    parser.add_argument("--pair", help="the field of a second text")
    parser.add_argument("--label", default="label")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--max-len", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument(
        "--compare", action="store_true", help="train with fixed, unsorted and bucketed batches"
    )
    args = parser.parse_args()

    fields = {"field": args.field, "pair": args.pair, "label": args.label}
    options = {"tokenizer": AutoTokenizer.from_pretrained(args.model), "kind": "classify", **fields}
    with tempfile.TemporaryDirectory() as folder:
        train = build(args.train, f"{folder}/train", **options)
        if args.valid:
            valid = build(args.valid, f"{folder}/valid", label_names=train, **options)
        else:
            train, valid = train.split(0.1)
        # Sorting by length saves work in evaluation too.
        scored = TokenStream(valid, make_layout(Bucket, args), shuffle=False)
        if args.compare:
            compare_batching(args, train, scored)
        else:
            with_trainer(args, train, scored, folder)


def make_layout(kind, args, **options):
    # A record that is longer than a row keeps its start, and the stream logs how many do.
    return kind(args.max_len, batch_size=args.batch_size, overflow="truncate", **options)


def new_model(args, train):
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(
        args.model, id2label=dict(enumerate(train.label_names)), pad_token_id=train.tokenizer.pad_id
    )


def with_trainer(args, train, scored, folder) -> None:
    def accuracy(prediction):
        labelled = prediction.label_ids != -100
        return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids)[labelled].mean()}

    settings = {"num_train_epochs": args.epochs, "learning_rate": args.learning_rate, "save_strategy": "no"}
    trainer = TokenStreamTrainer(
        new_model(args, train),
        TrainingArguments(f"{folder}/run", report_to="none", **settings),
        train_dataset=TokenStream(train, make_layout(Bucket, args)),
        compute_metrics=accuracy,
    )
    trainer.train()
    output = trainer.predict(scored)
    print(f"accuracy: {output.metrics['test_accuracy']:.1%}")
    for result in in_input_order(scored, output)[:3]:
        print(f"{result.input} line {result.line}: {train.label_names[result.value.argmax()]}")


def compare_batching(args, train, scored) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layouts = {
        "fixed": make_layout(Pad, args, pad_to_multiple_of=args.max_len),
        "unsorted": make_layout(Pad, args),
        "bucketed": make_layout(Bucket, args),
    }
    cells, seconds, accuracy = {}, {}, {}
    for name, layout in layouts.items():
        stream, model = TokenStream(train, layout), new_model(args, train).to(device)
        stream.check(model)
        optimizer, loader = torch.optim.AdamW(model.parameters(), lr=args.learning_rate), stream.loader()
        # The first pass through a model is slow, whatever its batches.
        model(**stream.batch_at(0).to(device)).loss.backward()
        model.train().zero_grad()
        tokens, cells[name], start = 0, 0, time.perf_counter()
        for epoch in range(args.epochs):
            loader.set_epoch(epoch)
            for batch in loader:
                tokens += int(batch["attention_mask"].sum())
                cells[name] += batch["attention_mask"].numel()
                model(**batch.to(device)).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds[name] = time.perf_counter() - start
        accuracy[name] = score(model, scored)
    print("batches   padding   seconds  accuracy")
    for name in layouts:
        print(f"{name:8}  {1 - tokens / cells[name]:7.1%}  {seconds[name]:8.1f}  {accuracy[name]:8.1%}")
    for name in ("fixed", "unsorted"):
        padding = 1 - (cells["bucketed"] - tokens) / max(cells[name] - tokens, 1)
        saved = 1 - seconds["bucketed"] / seconds[name]
        print(f"Against {name}, bucketing saves {padding:.0%} of the padding and {saved:.0%} of the time.")


@torch.no_grad()
def score(model, stream) -> float:
    model.eval()
    right = total = 0
    for batch in stream.loader():
        batch = batch.to(model.device)
        right += int((model(**batch).logits.argmax(-1) == batch["labels"]).sum())
        total += batch.num_labels
    return right / total


if __name__ == "__main__":
    main()
