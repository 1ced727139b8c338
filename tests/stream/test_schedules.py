"""Planned forks: schedules in tokens, more lanes, and forks in the TOML file."""

import itertools
from collections import Counter

import pytest

from support.batches import in_step_order, plains, rank_streams, rejoin
from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed.shards import UsageError
from tokenfeed.stream import CausalLM, Concat, Mix, Pack, Pad, TokenStream, batch_size_ramp, length_curriculum
from tokenfeed.stream.core.sources import Sources
from tokenfeed.stream.reports import notices

PACK = Pack(50, batch_size=8)


def shapes(batches):
    return [tuple(batch["input_ids"].shape) for batch in batches]


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_ramp_and_a_curriculum_change_at_their_positions_on_any_cluster(corpus, documents, ranks):
    def scheduled(stream):
        return length_curriculum(batch_size_ramp(stream, {4e3: 20, 801: 10}), {9000: 300, 12_000: 2000})

    batches = in_step_order([list(scheduled(each)) for each in rank_streams(corpus, PACK, ranks)])
    runs = [(shape, len(list(same))) for shape, same in itertools.groupby(shapes(batches))]
    # 1,200 tokens, then 4,200, 9,200 and 12,800.
    assert runs[:4] == [((8, 50), 3), ((10, 50), 6), ((20, 50), 5), ((3, 300), 4)]
    assert [shape for shape, _ in runs[4:]] == [(1, 2000)]
    assert rejoin(batches) == documents


@pytest.mark.parametrize("past", [-1, 0, 1])
def test_a_schedule_counts_through_epochs(corpus, past):
    stream = TokenStream(corpus, Concat(100, batch_size=50))
    count = 3 * len(stream) + (past > 0)
    ramp = batch_size_ramp(stream, {3 * len(stream) * 5000 + past: 60})
    assert shapes(ramp.loader().steps(count + 1)) == [(50, 100)] * count + [(60, 100)]


def test_a_schedule_that_cannot_work_names_the_cause(corpus):
    stream = TokenStream(corpus, PACK)
    for own, schedule, message in [
        (TokenStream(corpus, Pad(50, batch_size=8)), {400: 9}, "needs Pack or Concat"),
        (TokenStream(Mix({corpus: 1}, tokens=2000), PACK), {9000: 9}, "would never come"),
        (stream.fork(9, seed=1), {400: 9}, "would undo the stream's fork at position 9"),
        (stream, [(400, 9)], "is a dict"),
        (stream, {400: 0}, "value at 400 tokens"),
        (stream, dict.fromkeys(range(129), 9), "adds 129"),
        (stream, {0.5: 9}, "whole number"),
    ]:
        for function in (batch_size_ramp, length_curriculum):
            with pytest.raises(UsageError, match=message):
                function(own, schedule)


@pytest.mark.filterwarnings("error:With 8 readers")
def test_after_a_fork_of_lanes_many_readers_read_each_block_about_once(tmp_path, monkeypatch):
    corpus = write_corpus(tmp_path, make_documents(varied_lengths(13_000, 64)), shard_blocks=64)
    counts, fetch = Counter(), Sources.fetch
    monkeypatch.setattr(Sources, "fetch", lambda self, at: counts.update(at.tolist()) or fetch(self, at))

    monkeypatch.setattr(notices, "_LARGE_CORPUS_BUFFERS", 100)

    def reads_a_block(change, steps=None):
        counts.clear()
        for stream in rank_streams(corpus, Pack(16, batch_size=16), 8, lanes=1, drop_last=True):
            loader = change(stream).loader()
            loader.seek(320)
            list(loader.steps(steps or loader.remaining))
        return counts.total() / len(counts)

    with pytest.warns(UserWarning, match="each block is read"):
        assert reads_a_block(lambda stream: stream, steps=9) > 6
    assert reads_a_block(lambda stream: stream.fork(320, lanes=8)) < 1.25


def write_config(folder, corpus, forks):
    layout = 'layout = { type = "Pack", seq_len = 50, batch_size = 8 }'
    views = f'[views.half]\ncorpus = "{corpus.url}"\nfraction = 0.5'
    (folder / "run.toml").write_text(f'source = "{corpus.url}"\n{layout}\n{views}\n{forks}')
    return folder / "run.toml"


def test_the_forks_of_a_file_are_those_of_the_calls(corpus, tmp_path):
    forks = """
        [[fork]]
        at = 7
        source = "half"
        layout = { type = "Concat", seq_len = 99, batch_size = 20 }
        lanes = 2
        [[fork]]
        epoch = 1
        at = 3
        seed = 4
        objective = { type = "CausalLM", shift = true }
        [[fork.mix]]
        weights = { half = 1 }
        tokens = 9000
    """
    half = corpus.select(fraction=0.5)
    expected = TokenStream(corpus, PACK, seed=2).fork(
        7, source=half, layout=Concat(99, batch_size=20), lanes=2
    )
    expected = expected.fork(
        3, epoch=1, source=Mix({half: 1}, tokens=9000), seed=4, objective=CausalLM(shift=True)
    )
    stream = TokenStream.from_config(write_config(tmp_path, corpus, forks), seed=2)
    for epoch in (0, 1):
        stream.set_epoch(epoch), expected.set_epoch(epoch)
        assert plains(stream) == plains(expected)


@pytest.mark.parametrize(
    ("forks", "message"),
    [
        ("seed = 1", "needs at"),
        ("at = 3", "changes nothing"),
        ('at = "3"\nseed = 1', "at must be a whole number"),
        ("at = 3\nshuffle = false", "no setting shuffle"),
        ('at = 3\nsource = "half"\nmix = { weights = { half = 1 } }', "not both"),
        ("at = 3\nepoch = 1\nseed = 1\n[[fork]]\nat = 9\nseed = 2", "lies before the one above"),
        ("at = 3\nseed = 1\n[[fork]]\nat = 9999\nseed = 2", "number 2: Position 9,999 is past the end"),
    ],
)
def test_a_wrong_fork_in_a_file_names_the_cause(corpus, tmp_path, forks, message):
    with pytest.raises(UsageError, match=message):
        TokenStream.from_config(write_config(tmp_path, corpus, f"[[fork]]\n{forks}"))
