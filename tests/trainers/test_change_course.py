"""examples/change_course.py: a fork between two `torchrun` jobs."""

import re
from collections import Counter

import numpy as np
import pytest

from support.corpora import make_documents, varied_lengths, write_corpus
from support.families import tiny_config
from support.scripts import EXAMPLES
from support.torchrun import torchrun


@pytest.mark.heavy
def test_two_ranks_stop_and_three_go_on_with_new_weights_rows_and_documents(tmp_path):
    lengths = varied_lengths(90, 50), varied_lengths(110, 50)
    for name, own in zip(("web", "code"), lengths, strict=True):
        write_corpus(tmp_path / name, make_documents(own))
    tiny_config("llama", pad_token_id=0).save_pretrained(tmp_path / "model")
    excluded = range(0, 90, 5)

    def run(processes, *flags):
        """What it printed, and (corpus, document, offset) for each token that its ranks trained on."""
        places = [
            tmp_path / "web",
            tmp_path / "code",
            "--model",
            tmp_path / "model",
            "--out",
            tmp_path / "run",
        ]
        sizes = ["--tokens", 2000, "--seq-len", 16, "--batch-size", 2]
        statuses, output = torchrun(
            EXAMPLES / "change_course.py", *places, *sizes, *flags, processes=processes
        )
        assert statuses == [0], output
        last = re.findall(r"^step (\d+)", output, re.MULTILINE)[-1]
        files = list(tmp_path.glob(f"run/pieces-to-step-{last}-of-rank-*.npy"))
        assert len(files) == processes
        pieces = np.concatenate([np.load(file) for file in files]).tolist()
        # Source 2 is the view of source 0.
        return output, [
            (source % 2, document, offset + token)
            for _, _, source, document, offset, length in pieces
            for token in range(length)
        ]

    first, before = run(2, "--steps", 15)
    assert "stopped at position 30" in first
    second, after = run(3, "--fork-at", 30, "--exclude", *excluded)
    assert re.findall(r"^step (\d+) width (\d+)", second, re.MULTILINE)[0] == ("16", "32")

    assert max(Counter(before + after).values()) == 1
    assert any(corpus == 0 and document in excluded for corpus, document, _ in before)
    assert not any(corpus == 0 and document in excluded for corpus, document, _ in after)
    shares = [Counter(corpus for corpus, _, _ in tokens) for tokens in (before, after)]
    assert shares[0][0] / len(before) == pytest.approx(0.8, abs=0.1)
    # A source's share ends with a whole piece.
    assert dict(shares[1]) == pytest.approx({0: 1000, 1: 1000}, abs=50)
    reported = [int(tokens) for tokens in re.findall(r"^source \d: (\d+)", second, re.MULTILINE)]
    assert reported == [shares[0][0], shares[0][1] + shares[1][1], shares[1][0]]
