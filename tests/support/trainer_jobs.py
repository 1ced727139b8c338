"""Each supervised objective in a `Trainer`. `trainer_jobs.py FOLDER` is one rank of a `torchrun` job."""

import gc
import pickle
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import cross_entropy, softplus
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

from support.families import tiny_model
from support.hf_trainer import USUAL, RecordingTrainer, arguments
from tokenfeed.shards import Corpus
from tokenfeed.stream import Bucket, Pack, Pad, SpanCorruption, TokenStream, in_input_order
from tokenfeed.stream.adapters import TokenStreamMixin

WORDS = "the quick brown fox jumps over a lazy dog while seven unhurried wizards mix potions".split()  # noqa: SIM905
#: The lines that have a result. The build skips line 3, which is empty, and the layouts drop line 6.
LINES = [line for line in range(1, 16) if line not in (3, 6)]


def words(line):
    return [] if line == 3 else WORDS * 4 if line == 6 else WORDS[line % 7 : line % 7 + 3 + line * line % 7]


def text(line):
    return " ".join(words(line))


#: The tokenizer, the options of the build, and the record of each line.
CORPORA = {
    "classes": ("bert", {"kind": "classify"}, lambda n: {"text": text(n), "label": "abc"[n % 3]}),
    "numbers": (
        "bert",
        {"kind": "classify", "regression": True},
        lambda n: {"text": text(n), "label": n / 9},
    ),
    "several": (
        "bert",
        {"kind": "classify"},
        lambda n: {"text": text(n), "label": ["a", "b", "c"][: 1 + n % 3]},
    ),
    "tags": (
        "bert",
        {"kind": "tag", "field": "words"},
        lambda n: {"words": words(n), "label": ["abc"[len(word) % 3] for word in words(n)]},
    ),
    "targets": (
        "t5",
        {"kind": "seq2seq"},
        lambda n: {"text": text(n), "target": " ".join(words(n)[: n % 4 + 1])},
    ),
    "texts": ("t5", {}, lambda n: {"text": text(n)}),
    "pairs": (
        "trained",
        {"kind": "preference"},
        lambda n: {
            "prompt": "Say",
            "chosen": text(n)[: 400 if n == 6 else n + 4],
            "rejected": "no" * bool(text(n)),
        },
    ),
}


def write_corpora(folder):
    from support.vocabularies import loaded
    from tokenfeed.tools import build

    for name, (tokenizer, options, record) in CORPORA.items():
        records = [record(line) for line in range(1, 16)]
        build(records, folder / name, tokenizer=loaded(tokenizer), workers=1, **options)


def make_model(corpus):
    if corpus == "pairs":
        return tiny_model("llama", "CausalLM", num_hidden_layers=1, pad_token_id=0).train()
    if corpus in ("targets", "texts"):
        ids = {"vocab_size": 32100, "pad_token_id": 0, "decoder_start_token_id": 0}
        sizes = {"d_ff": 16, "d_kv": 8, "num_hidden_layers": 1, "num_decoder_layers": 1, "dropout_rate": 0.0}
        return tiny_model("t5", "Seq2SeqLM", **ids, **sizes).train()
    settings = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "num_hidden_layers": 1}
    settings |= {"vocab_size": 30522, "pad_token_id": 0, "num_labels": 1 if corpus == "numbers" else 3}
    head = "TokenClassification" if corpus == "tags" else "SequenceClassification"
    return tiny_model("bert", head, **settings).train()


class Job(NamedTuple):
    corpus: str
    layout: Any
    objective: Any = None

    def stream(self, folder, **options):
        """Two sources, so that the trainer logs each."""
        corpus = Corpus(folder / self.corpus)
        sources = [corpus.select(documents=range(7)), corpus.select(exclude=range(7))]
        return TokenStream(
            sources, self.layout, **{"objective": self.objective} if self.objective else {}, **options
        )


#: On three ranks, one record a batch ends with fillers, and each other layout with uneven portions.
LAYOUTS = {
    "fillers": Pad(32, batch_size=1, overflow="drop"),
    "uneven": Bucket(32, max_tokens=64, overflow="drop"),
    "one-shape": Pad(32, batch_size=3, pad_to_multiple_of=32, overflow="drop"),
}
JOBS = {
    f"{corpus}-{name}": Job(corpus, layout, SpanCorruption(0.3) if corpus == "texts" else None)
    for corpus in CORPORA
    for name, layout in LAYOUTS.items()
} | {"tags-packed": Job("tags", Pack(32, batch_size=2, overflow="drop"))}


def pair_loss(logits, batch):
    """A mean over the real pairs, as in DPO but with no reference. A filler has none, and gives NaN."""
    losses = cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none").sum(1)
    chosen, rejected = losses.chunk(2)
    return softplus(0.02 * (chosen - rejected))[: batch.num_labels].mean()


class PairLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["input_ids"], inputs["attention_mask"], use_cache=False)
        loss = pair_loss(outputs.logits, inputs)
        return (loss, outputs) if return_outputs else loss


class PairTrainer(RecordingTrainer, PairLoss):
    pass


class Generating(TokenStreamMixin, Seq2SeqTrainer):
    pass


def small(logits, labels):
    """One number for each label, and -100 elsewhere."""
    logits = logits[0] if isinstance(logits, tuple) else logits
    return logits if logits.ndim == 2 else torch.where(labels != -100, logits[..., 2], -100)


def metrics(found):
    """`products` changes if a prediction meets another row's label."""
    labels, predictions = found.label_ids, found.predictions
    known, predictions = labels != -100, predictions[:, 0] if labels.ndim == 1 else predictions
    return {
        "rows": len(labels),
        "labels": int(known.sum()),
        "products": (predictions * (labels % 7))[known].sum(),
    }


def make_trainer(folder, job, stream=None, **settings):
    parts = {"train_dataset": stream, "compute_metrics": metrics, "preprocess_logits_for_metrics": small}
    kind = PairTrainer if job.corpus == "pairs" else RecordingTrainer
    return kind(make_model(job.corpus), arguments(folder / "run", **settings), **parts)


def generate(folder, stream):
    args = Seq2SeqTrainingArguments(str(folder / "run"), predict_with_generate=True, **USUAL)
    model = make_model("targets")
    # Without this, a new T5 only repeats the token that it starts with.
    model.generation_config.no_repeat_ngram_size = 1
    trainer = Generating(model, args, compute_metrics=lambda found: {"rows": len(found.predictions)})
    output = trainer.predict(stream, max_new_tokens=3)
    return output.metrics, [(each.line, np.array(each.value[:4])) for each in in_input_order(stream, output)]


def run_jobs(folder):
    results = {}
    for name, job in JOBS.items():
        stream = job.stream(folder)
        trainer = make_trainer(folder, job, stream, gradient_accumulation_steps=2)
        # Evaluating first must not keep the training from sharing its gradients.
        evaluated, predicted = trainer.evaluate(stream), in_input_order(stream, trainer.predict(stream))
        results[name] = evaluated, predicted, trainer.run(), trainer.state.log_history
        if job.corpus == "targets":
            results[f"generated-{name}"] = generate(folder, stream)
        # Trainer collects garbage before each run, and need not look at all that was imported.
        gc.freeze()
    return results


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    torch.set_num_threads(1)
    results = run_jobs(Path(sys.argv[1]))
    Path(sys.argv[1], f"{torch.distributed.get_rank()}.pickle").write_bytes(pickle.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
