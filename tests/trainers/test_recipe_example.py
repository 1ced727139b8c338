"""examples/recipe.py: from scored JSONL to a run, its proxy, and the held-out loss of each topic."""

import random
import re

import pytest

from support.families import tiny_config
from support.scored import jsonl
from support.scripts import run_example
from support.vocabularies import loaded

WORDS = {"law": ["court", "judge"], "maths": ["sum", "proof", "set", "ring", "field", "group", "map", "line"]}


@pytest.mark.heavy
def test_the_proxy_has_the_runs_recipe_and_the_run_learns_more(tmp_path):
    chance, tokenizer = random.Random(0), loaded("trained")
    records = [
        {"text": " ".join(chance.choices(WORDS[topic], k=20)), "topic": topic, "score": chance.random()}
        for topic in ["law"] * 200 + ["maths"] * 800
    ]
    (tmp_path / "pages.jsonl").write_bytes(jsonl(records))
    tokenizer.save_pretrained(tmp_path / "model")
    config = tiny_config("llama", vocab_size=len(tokenizer), pad_token_id=tokenizer.eos_token_id)
    config.save_pretrained(tmp_path / "model")
    flags = ["--tokens", 100_000, "--proxy", 0.2, "--seq-len", 64, "--batch-size", 8, "--lr", 0.003]
    output = run_example(
        "recipe", tmp_path / "pages.jsonl", "--model", tmp_path / "model", "--out", tmp_path / "run", *flags
    )

    def figures(pattern):
        found = list(map(float, re.findall(pattern, output)))
        return found[: len(found) // 2], found[len(found) // 2 :]

    assert figures(r"(?:proxy|run): (\d+) tokens") == (
        [pytest.approx(20_000, abs=200)],
        [pytest.approx(100_000, abs=200)],
    )
    proxy, run = figures(r"(\d+)% of the tokens")
    assert run == pytest.approx([63, 27, 10], abs=1) and proxy == pytest.approx(run, abs=1)
    proxy, run = figures(r"held-out loss of (?:law|maths): ([\d.]+)")
    assert len(run) == 2 and all(long < short for long, short in zip(run, proxy, strict=True))
