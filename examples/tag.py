"""Fine-tune a tagger, as for named entities, on lists of words with one tag each.

python examples/tag.py train.jsonl --valid valid.jsonl --field tokens --label ner_tags
"""

import argparse
import tempfile

import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer, TrainingArguments

from tokenfeed.stream import Bucket, Pack, TokenStream, in_input_order
from tokenfeed.stream.adapters import TokenStreamTrainer
from tokenfeed.tools import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "train", help="JSONL or Parquet with a list of words and a list of tags in each record"
    )
    parser.add_argument("--valid", help="the records to score (default: a tenth of the training records)")
    parser.add_argument("--field", default="tokens")
    parser.add_argument("--label", default="ner_tags")
    parser.add_argument("--model", default="google-bert/bert-base-cased")
    parser.add_argument("--max-len", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--pack", action="store_true", help="put several sentences in each row")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    options = {"tokenizer": tokenizer, "kind": "tag", "field": args.field, "label": args.label}
    with tempfile.TemporaryDirectory() as folder:
        train = build(args.train, f"{folder}/train", **options)
        if args.valid:
            valid = build(args.valid, f"{folder}/valid", label_names=train, **options)
        else:
            train, valid = train.split(0.1)

        torch.manual_seed(0)
        names, padded = train.label_names, Bucket(args.max_len, batch_size=16)
        settings = {
            "num_train_epochs": args.epochs,
            "learning_rate": args.learning_rate,
            "save_strategy": "no",
        }
        trainer = TokenStreamTrainer(
            AutoModelForTokenClassification.from_pretrained(args.model, id2label=dict(enumerate(names))),
            TrainingArguments(f"{folder}/run", report_to="none", **settings),
            train_dataset=TokenStream(train, Pack(args.max_len, batch_size=2) if args.pack else padded),
            compute_metrics=accuracy,
            preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        )
        trainer.train()

        scored = TokenStream(valid, padded, shuffle=False)
        output = trainer.predict(scored)
        print(f"words tagged right: {output.metrics['test_accuracy']:.1%}")
        # The column "word" is not 0 on each word's first token.
        first = in_input_order(scored, output)[0]
        starts_word = valid.columns(0)["word"][: first.length] > 0
        print(
            f"{first.input} line {first.line}:",
            *(names[tag] for tag in first.value[: first.length][starts_word]),
        )


def accuracy(prediction):
    labelled = prediction.label_ids != -100
    return {"accuracy": (prediction.predictions == prediction.label_ids)[labelled].mean()}


if __name__ == "__main__":
    main()
