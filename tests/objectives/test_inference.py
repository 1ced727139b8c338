"""Batched inference gives what one line at a time gives."""

import re

import numpy as np
import pytest
import torch

from support.families import tiny_model
from support.scripts import run_example
from support.vocabularies import CODE, loaded
from tokenfeed.stream import Bucket, Pad, TokenStream, in_input_order
from tokenfeed.tools import build

LINES = [line.strip() for line in CODE.splitlines()[:30]]
PROMPTS = [line for line in LINES if line]


@pytest.mark.parametrize(("family", "vocabulary"), [("gpt2", "trained"), ("llama", "llama")])
def test_left_padded_prompts_generate_what_each_does_alone(tmp_path, family, vocabulary):
    tokenizer = loaded(vocabulary)
    corpus = build(PROMPTS, tmp_path, tokenizer=tokenizer, eos=False)
    settings = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None}
    model = tiny_model(family, "CausalLM", **settings).double()

    def continuations(inputs):
        output = model.generate(
            **inputs, max_new_tokens=5, do_sample=False, pad_token_id=corpus.tokenizer.pad_id
        )
        return output[:, inputs["input_ids"].shape[1] :].tolist()

    def batched(layout):
        stream = TokenStream(corpus, layout, objective=None)
        return [each.value for each in in_input_order(stream, ((b, continuations(b)) for b in stream))]

    options = {"return_tensors": "pt", "return_token_type_ids": False}
    alone = [continuations(tokenizer(prompt, **options))[0] for prompt in PROMPTS]
    assert batched(Bucket(64, batch_size=5, padding_side="left")) == alone
    assert batched(Bucket(64, max_tokens=200, padding_side="left")) == alone
    assert batched(Pad(64, batch_size=7, padding_side="left", pad_to_multiple_of=64)) == alone
    assert batched(Pad(64, batch_size=7)) != alone


def test_the_example_embeds_each_line_and_counts_the_padding(tmp_path):
    tokenizer = loaded("bert")
    model = tiny_model("bert", "PreTraining", vocab_size=len(tokenizer), pad_token_id=0).bert
    for each in model, tokenizer:
        each.save_pretrained(tmp_path / "model")
    (tmp_path / "lines.txt").write_text("\n".join(LINES))
    options = ["--model", tmp_path / "model", "--max-len", 24, "--batch-size", 4, "--out", tmp_path / "v.npz"]
    printed = run_example("embed", tmp_path / "lines.txt", *options)

    saved = np.load(tmp_path / "v.npz")
    assert saved["lines"].tolist() == [number for number, line in enumerate(LINES, 1) if line]
    rows = [tokenizer(prompt, truncation=True, max_length=24, return_tensors="pt") for prompt in PROMPTS]
    with torch.no_grad():
        alone = torch.cat([model(**row).last_hidden_state.mean(1) for row in rows])
    np.testing.assert_allclose(saved["vectors"], alone.numpy(), atol=1e-5)

    def padding(lengths):
        batches = [lengths[at : at + 4] for at in range(0, len(lengths), 4)]
        return sum(-(-max(batch) // 8) * 8 * len(batch) - sum(batch) for batch in batches)

    lengths = [row["input_ids"].shape[1] for row in rows]
    fixed = -(-len(lengths) // 4) * 4 * 24 - sum(lengths)
    unsorted, bucketed = padding(lengths), padding(sorted(lengths, reverse=True))
    assert bucketed < unsorted < fixed
    assert re.findall(r"(\d+) padding tokens", printed) == [str(fixed), str(unsorted), str(bucketed)]
    assert re.findall(r"saves (\d+%) of the padding and -?\d+% of the time", printed) == [
        f"{(other - bucketed) / other:.0%}" for other in (fixed, unsorted)
    ]
