"""Rows that are split across real processes train as whole rows do."""

import json
from pathlib import Path

import pytest

from support.corpora import make_documents, varied_lengths, write_corpus
from support.torchrun import torchrun


@pytest.mark.heavy
def test_two_ranks_get_the_loss_and_gradients_of_the_unsplit_batch_in_both_orders(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", make_documents(varied_lengths(20, 60)))
    statuses, output = torchrun(Path(__file__).with_name("context_job.py"), corpus.url, tmp_path, processes=2)
    assert statuses == [0], output
    for rank in range(2):
        errors = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(errors) == 4
        for name, by_batch in errors.items():
            assert len(by_batch) > 3, name
            assert all(error < 1e-4 for error in by_batch), (name, by_batch)
