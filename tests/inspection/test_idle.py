"""`plan --model-width` gives the waiting that the real batches would cause."""

import dataclasses

import numpy as np
import pytest

from support.corpora import make_documents, repeat_shards, varied_lengths, write_corpus
from tokenfeed.stream import Concat, Pack, TokenStream
from tokenfeed.stream.core.sources import Sources
from tokenfeed.stream.loading.feed import timeline_of
from tokenfeed.stream.reports.attention import estimate_idle

RANKS = "--dp-world-size 4 --model-width 2"


def idle_of(batches):
    """For 4 ranks and a width of 2, from the operations of one layer."""
    costs = [
        24 * 2**2 * each["input_ids"].numel() + 2 * 2 * np.square(each.pieces.length).sum()
        for each in batches
    ]
    steps = [costs[at : at + 4] for at in range(0, len(costs) - 3, 4)]
    return 1 - sum(map(sum, steps)) / sum(4 * max(step) for step in steps)


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--seq-len 96 --batch-size 1 --align 4", Pack(96, batch_size=1, align=4, balance=4)),
        ("--layout Concat --seq-len 96 --batch-size 3 --balance 8", Concat(96, batch_size=3, balance=8)),
    ],
)
def test_both_figures_are_those_of_the_real_batches(command, many_buffers, flags, layout):
    [found] = command(f"plan {many_buffers.url} {flags} {RANKS} --lanes 3 --drop-last --json")["idle"]
    layouts = dataclasses.replace(layout, balance=None), layout
    expected = [idle_of(TokenStream(many_buffers, each, lanes=3, drop_last=True)) for each in layouts]
    assert [found["without_balance"], found["with_balance"]] == pytest.approx(expected)
    assert found["balance"] == layout.balance
    assert found["with_balance"] < 0.7 * found["without_balance"]


def test_a_large_corpus_is_estimated_from_a_few_buffers_and_no_token(tmp_path, monkeypatch):
    corpus = repeat_shards(
        write_corpus(tmp_path, make_documents(varied_lengths(1000, 60)), shard_blocks=256), 12
    )
    layout = Pack(64, batch_size=1, balance=4)
    streams = [TokenStream(corpus, each) for each in (dataclasses.replace(layout, balance=None), layout)]
    expected, [span] = list(map(idle_of, streams)), timeline_of(streams[1]).sequence(0).spans
    arranged, segments_in = [], Sources.segments_in
    monkeypatch.setattr(Sources, "segments_in", lambda *given: arranged.append(1) or segments_in(*given))
    monkeypatch.setattr(Sources, "fetch", None)
    found = estimate_idle(span, 0, 4, 2, causal=True)
    assert len(arranged) == 16 < len(span.stage.plan.counts) / 2
    assert found[:2] == pytest.approx(expected, abs=0.01)


def test_each_fork_has_a_line_and_the_report_says_that_it_is_a_model(command, many_buffers, tmp_path):
    (tmp_path / "run.toml").write_text(
        f'source = "{many_buffers.url}"\n[layout]\ntype = "Pad"\nmax_len = 64\nbatch_size = 2\n'
        '[[fork]]\nat = 40\n[fork.layout]\ntype = "Pack"\nseq_len = 128\nbatch_size = 1\nalign = 4\n'
        "max_pieces = 9\nbalance = 8\n"
    )
    lines = command(f"plan {tmp_path / 'run.toml'} {RANKS}").splitlines()
    assert lines[-3].split()[::3][:2] == ["40", "8"]
    assert lines[-3].endswith("Pack(128, align=4, balance=8, batch_size=1, max_pieces=9)")
    assert lines[-2].startswith("This is a model")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--seq-len 96 --batch-size 1 --model-width 64", "Give --dp-world-size"),
        (f"--layout Pad --max-len 96 --batch-size 1 {RANKS}", "needs Pack or Concat"),
        ("--seq-len 100 --batch-size 1 --align 8", "Use --seq-len 104, or --align 4"),
    ],
)
def test_what_cannot_be_modelled_is_refused(command, many_buffers, flags, advice):
    assert advice in command(f"plan {many_buffers.url} {flags}", status=2)
