"""Direct preference optimization (DPO) on pairs of a chosen and a rejected reply.

python examples/preference.py pairs.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import copy
import tempfile
from typing import Any

import torch
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from tokenfeed.stream import Bucket, TokenStream
from tokenfeed.stream.adapters import TokenStreamMixin
from tokenfeed.tools import build

BETA = 0.1


def reply_scores(model: Any, batch: dict[str, Any]) -> torch.Tensor:
    """The log probability of each row's reply."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return -cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none").sum(dim=1)


def margins(model: Any, reference: Any, batch: dict[str, Any]) -> torch.Tensor:
    """For each pair, how much more than the reference the model prefers the chosen reply."""
    with torch.no_grad():
        before = reply_scores(reference, batch)
    chosen, rejected = (reply_scores(model, batch) - before).chunk(2)
    # The rows of a filler hold no pair.
    return (chosen - rejected)[(batch["labels"] != -100).any(dim=1).chunk(2)[0]]


class DpoLoss(Trainer):
    reference: Any

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        losses = -logsigmoid(BETA * margins(model, self.reference, inputs))
        return losses.sum() / max(len(losses), 1)


class DpoTrainer(TokenStreamMixin, DpoLoss):
    """The mixin comes first, so that it can weigh each batch's mean loss by its number of pairs."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="records with prompt, chosen and rejected, as messages or text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-len", type=int, default=1024)
    parser.add_argument("--max-tokens", type=int, default=4096, help="of a batch, with both sides")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    layout = Bucket(args.max_len, max_tokens=args.max_tokens, overflow="drop")

    with tempfile.TemporaryDirectory() as folder:
        corpus = build(args.data, f"{folder}/corpus", tokenizer=tokenizer, kind="preference")
        train, valid = (TokenStream(part, layout) for part in corpus.split(0.1))
        print(f"{len(corpus)} pairs. Training drops {train.summary().documents_dropped} that are too long.")

        settings = TrainingArguments(
            f"{folder}/run",
            num_train_epochs=args.epochs,
            learning_rate=args.learning_rate,
            save_strategy="no",
        )
        trainer = DpoTrainer(model, settings, train_dataset=train)
        trainer.reference = reference = copy.deepcopy(model).eval()
        trainer.train()
        with torch.no_grad():
            found = torch.cat([margins(model.eval(), reference, batch.to(model.device)) for batch in valid])
    print(f"held out: {int((found > 0).sum())} of {len(found)} pairs moved towards the chosen reply")
    print(f"mean margin: {found.mean():.2f}")


if __name__ == "__main__":
    main()
