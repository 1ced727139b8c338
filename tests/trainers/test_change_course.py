"""examples/change_course.py: one script, four `torchrun` jobs, an append and a takedown."""

import re
from collections import Counter

import numpy as np
import pytest

from support.building import make_texts
from support.families import tiny_config
from support.scripts import EXAMPLES
from support.torchrun import torchrun
from support.vocabularies import resolved
from tokenfeed import Corpus, build


def add(path, first, count, **options):
    records = [{"id": at, "text": text} for at, text in enumerate(make_texts(count, seed=first), first)]
    return build(records, path, tokenizer=resolved("trained"), workers=1, **options)


@pytest.mark.heavy
def test_four_starts_with_other_flags_repeat_nothing(tmp_path):
    web, code = tmp_path / "web", tmp_path / "code"
    tokenizer = add(web, 0, 100, keep=["id"]).tokenizer
    add(code, 1000, 120, keep=["id"])
    tiny_config("llama", vocab_size=tokenizer.size, pad_token_id=tokenizer.pad_id).save_pretrained(
        tmp_path / "model"
    )

    def run(processes, *flags):
        """What it printed, and (the record's id, offset) for each token that its ranks trained on."""
        fixed = [web, code, "--model", tmp_path / "model", "--out", tmp_path / "run", "--tokens", 4000]
        statuses, output = torchrun(
            EXAMPLES / "change_course.py", *fixed, "--batch-size", 2, *flags, processes=processes
        )
        assert statuses == [0], output
        last = re.findall(r"^step (\d+)", output, re.MULTILINE)[-1]
        files = list(tmp_path.glob(f"run/pieces-to-step-{last}-of-rank-*.npy"))
        assert len(files) == processes
        ids = [Corpus(each).table(["id"])["id"].to_pylist() for each in (web, code)]
        # Every source but the second is a form of `web`.
        return output, [
            (ids[source == 1][document], offset + token)
            for _, _, source, document, offset, length in np.concatenate(list(map(np.load, files))).tolist()
            for token in range(length)
        ]

    _, first = run(2, "--seq-len", 16, "--steps", 12)
    output, second = run(3, "--seq-len", 32, "--steps", 4, "--web-share", 0.5)
    assert re.findall(r"^step (\d+) width (\d+)", output, re.MULTILINE)[0] == ("13", "32")
    add(web, 500, 150, append=True)
    _, third = run(1, "--seq-len", 32, "--steps", 12, "--web-share", 0.9, "--tokens", 8000)
    build(Corpus(web).select("id % 3 != 0"), web, overwrite=True)
    output, fourth = run(2, "--seq-len", 24, "--web-share", 0.6)

    tokens = first + second + third + fourth
    assert max(Counter(tokens).values()) == 1 and len(tokens) == pytest.approx(4000, abs=50)
    assert any(500 <= name < 1000 for name, _ in third)
    assert not any(name < 1000 and name % 3 == 0 for name, _ in fourth)
    assert np.mean([name < 1000 for name, _ in fourth]) == pytest.approx(0.6, abs=0.03)
    assert sum(map(int, re.findall(r"^source \d: (\d+)", output, re.MULTILINE))) == len(tokens)
