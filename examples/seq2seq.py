"""Fine-tune an encoder-decoder on inputs with targets, then generate for inputs that it has not seen.

python examples/seq2seq.py articles.jsonl --field article --target summary --model google-t5/t5-small
"""

import argparse
import tempfile

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, TrainingArguments

from tokenfeed.stream import Bucket, Seq2Seq, TokenStream
from tokenfeed.stream.adapters import TokenStreamTrainer
from tokenfeed.tools import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="records with an input and a target, in any format")
    parser.add_argument("--field", default="text")
    parser.add_argument("--target", default="target")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--max-len", type=int, default=512)
    parser.add_argument("--max-target-len", type=int, default=128)
    parser.add_argument("--max-tokens", type=int, default=4096, help="of a batch, targets included")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSeq2SeqLM.from_pretrained(args.model)
    layout = Bucket(args.max_len, max_tokens=args.max_tokens, overflow="truncate")
    objective = Seq2Seq(max_target_len=args.max_target_len)

    with tempfile.TemporaryDirectory() as folder:
        fields = {"field": args.field, "target": args.target}
        corpus = build(args.data, f"{folder}/corpus", tokenizer=tokenizer, kind="seq2seq", **fields)
        train, valid = (TokenStream(part, layout, objective=objective) for part in corpus.split(0.1))
        summary = train.summary()
        print(
            f"{summary.documents_cut} records are truncated, and {1 - summary.fill:.0%} of cells are padding"
        )

        settings = TrainingArguments(
            f"{folder}/run",
            num_train_epochs=args.epochs,
            learning_rate=args.learning_rate,
            save_strategy="no",
        )
        trainer = TokenStreamTrainer(model, settings, train_dataset=train, eval_dataset=valid)
        trainer.train()
        print(f"held-out loss: {trainer.evaluate()['eval_loss']:.3f}")
        batch = valid.batch_at(0).to(model.device)

    targets = [row[row != -100] for row in batch.pop("labels")]
    outputs = model.eval().generate(**batch, max_new_tokens=args.max_target_len)
    for target, output in zip(targets[:5], outputs[:5], strict=True):
        wanted, generated = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (target, output))
        print(f"target {wanted!r}, generated {generated!r}")


if __name__ == "__main__":
    main()
