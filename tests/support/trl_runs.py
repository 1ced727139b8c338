"""TRL's trainers on streams, and what they should do. `trl_runs.py FOLDER` is a rank of a `torchrun` job."""

import functools
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import trl
from torch.nn.functional import cross_entropy, logsigmoid

from support.chats import reply, user
from support.families import tiny_model
from support.hf_trainer import USUAL
from support.training import weights
from support.vocabularies import CODE, make_llama
from tokenfeed.stream import Bucket, Pack, Pad, TokenStream
from tokenfeed.stream.adapters import TokenStreamMixin
from tokenfeed.tools import build

WORDS = CODE.split()


def words(first, count):
    return " ".join(WORDS[first : first + count])


#: 13 of each, so that two ranks end unevenly.
TEXT_PAIRS = [
    {
        "prompt": words(9 * n, 1 + n % 4),
        "chosen": " " + words(200 + n, 1 + n % 5),
        "rejected": " " + words(n, 3),
    }
    for n in range(13)
]
PAIRS = [
    {
        "prompt": [user(each["prompt"])],
        "chosen": [reply(each["chosen"])],
        "rejected": [reply(each["rejected"])],
    }
    for each in TEXT_PAIRS
]
CHATS = [{"prompt": each["prompt"], "completion": each["chosen"]} for each in PAIRS]


class SFT(TokenStreamMixin, trl.SFTTrainer):
    pass


class DPO(TokenStreamMixin, trl.DPOTrainer):
    pass


@functools.cache
def tokenizer():
    made = make_llama()
    made.pad_token = "<|finetune_right_pad_id|>"
    return made


def write_corpora(folder):
    for name, records, kind in [
        ("chats", CHATS, "chat"),
        ("texts", [each["prompt"] for each in TEXT_PAIRS], "text"),
        ("pairs", PAIRS, "preference"),
        ("text-pairs", TEXT_PAIRS, "preference"),
    ]:
        build(records, folder / name, tokenizer=tokenizer(), kind=kind, workers=1)


def model(reference=False):
    """The reference differs from the start of the policy, or each first loss would be log 2."""
    ids = {"vocab_size": len(tokenizer()), "pad_token_id": tokenizer().pad_token_id}
    return tiny_model(
        "llama", "CausalLM", num_hidden_layers=1, initializer_range=0.2 + 0.1 * reference, **ids
    )


def _config(kind, folder, settings):
    return kind(str(folder), **USUAL | {"bf16": False, "activation_checkpointing": False} | settings)


def sft(folder, dataset, parts=(), kind=SFT, **settings):
    args = _config(trl.SFTConfig, folder, settings)
    return kind(model(), args, train_dataset=dataset, processing_class=tokenizer(), **dict(parts))


def dpo(folder, dataset, parts=(), kind=DPO, **settings):
    parts = {"ref_model": model(reference=True), "processing_class": tokenizer()} | dict(parts)
    return kind(model(), args=_config(trl.DPOConfig, folder, settings), train_dataset=dataset, **parts)


def run(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return SimpleNamespace(losses=[each["loss"] for each in logs], logs=logs, weights=weights(trainer.model))


def margins(policy, batch):
    """For each real pair of a `Preference` batch, how much more the policy prefers the chosen reply."""

    def log_probabilities(model):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1].transpose(1, 2)
        return -cross_entropy(logits, batch["labels"][:, 1:], reduction="none").sum(1)

    chosen, rejected = (log_probabilities(policy) - log_probabilities(model(True)).detach()).chunk(2)
    return 0.1 * (chosen - rejected)[: len(batch.pieces) // 2]


def dpo_loss(policy, batches):
    return -logsigmoid(torch.cat([margins(policy, batch) for batch in batches])).mean()


#: What the job trains on. With one record a batch, a rank ends with a filler.
JOBS = {
    "sft-packed": (sft, "chats", Pack(96, batch_size=1)),
    "sft-filler": (sft, "chats", Pad(96, batch_size=1)),
    "dpo-filler": (dpo, "pairs", Pad(96, batch_size=1)),
    "dpo-uneven": (dpo, "pairs", Bucket(96, max_tokens=330)),
    "dpo-one-shape": (dpo, "pairs", Pad(96, batch_size=3, pad_to_multiple_of=96)),
}


def job(folder):
    results = {}
    for name, (make, corpus, layout) in JOBS.items():
        stream = TokenStream(folder / corpus, layout)
        trainer = make(folder / name, stream, save_strategy="steps", save_steps=1)
        results[name] = trainer.evaluate(stream), run(trainer)
    return results


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    torch.set_num_threads(1)
    Path(sys.argv[1], f"{torch.distributed.get_rank()}.pickle").write_bytes(
        pickle.dumps(job(Path(sys.argv[1])))
    )
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
