"""Mixtures: token shares, repeats and stages."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest

from support.batches import in_step_order, plains, rank_streams, rejoin, stretches, without_history
from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, Concat, Mix, Pack, Pad, TokenStream

pytestmark = pytest.mark.filterwarnings("ignore:.*Past 4")
PACK = Pack(16, batch_size=16)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Documents of 3 tokens, of 300, and of many lengths in more shards than a region holds."""
    lengths = [[3] * 3000, [300] * 40, varied_lengths(500, 100)]
    return [
        write_corpus(tmp_path_factory.mktemp("part"), make_documents(each, salt))
        for salt, each in enumerate(lengths)
    ]


def tokens_by_source(batches, sources):
    """(batches, sources)"""
    return np.array([np.bincount(batch.pieces.source, batch.pieces.length, sources) for batch in batches])


def times_seen(batches, corpora):
    """For each source, how often each of its tokens came. Checks the ids on the way."""
    documents = [[ids.tolist() for ids in corpus] for corpus in corpora]
    seen = [[np.zeros(len(ids), int) for ids in each] for each in documents]
    for source, document, offset, ids in stretches(batches):
        assert ids == documents[source][document][offset : offset + len(ids)]
        seen[source][document][offset : offset + len(ids)] += 1
    return [np.concatenate(each) for each in seen]


def test_weights_are_shares_of_tokens_and_repeats_are_even(parts, layout):
    mix = Mix(dict(zip(parts, [5, 3, 2], strict=True)), tokens=60_000)
    streams = rank_streams(mix, layout, 3)
    by_rank = [list(stream) for stream in streams]
    assert [len(batches) for batches in by_rank] == [len(stream) for stream in streams]
    seen = times_seen(in_step_order(by_rank), parts)
    assert [counts.sum() for counts in seen] == pytest.approx([30_000, 18_000, 12_000], abs=32)
    assert [(counts.min(), counts.max()) for counts in seen] == [(3, 4), (1, 2), (0, 1)]
    assert [source.passes for source in streams[0].summary().sources] == pytest.approx(
        [counts.mean() for counts in seen]
    )


@pytest.mark.parametrize(
    ("layout", "version", "miss"),
    [
        (Pack(16, batch_size=32), 2, 0.005),
        (Bucket(16, batch_size=4), 1, 0.005),
        # By the seed, Bucket misses by up to 0.9 points here, in either version.
        (Bucket(16, batch_size=4), 2, 0.01),
        (Concat(16, batch_size=32), 1, 0.005),
        # Here a third of the tokens are in documents of five blocks, which stay whole.
        (Concat(16, batch_size=32), 2, 0.025),
    ],
    ids=["pack", "bucket-1", "bucket-2", "concat-1", "concat-2"],
)
@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.heavy
def test_shares_hold_over_any_stretch(parts, tmp_path, layout, version, miss, copies):
    # Blocks are 512 times smaller than real ones here, so 200,000 tokens stand for 100 million.
    corpora = parts + [
        write_corpus(tmp_path / str(n), make_documents([9, 40] * 50, n)) for n in range(3 * copies - 3)
    ]
    weights = np.array([0.5, 0.3, 0.001] + [0.03] * (len(corpora) - 3))
    stream = TokenStream(
        Mix(dict(zip(corpora, weights, strict=True)), tokens=600_000), layout, lanes=96, plan_version=version
    )
    running = tokens_by_source(stream, len(corpora)).cumsum(axis=0)
    ends = running.sum(axis=1).searchsorted(running.sum(axis=1) + 200_000)
    windows = running[ends[ends < len(running)]] - running[ends < len(running)]
    assert np.abs(windows / windows.sum(axis=1, keepdims=True) - weights / weights.sum()).max() < miss
    assert windows[:, 2].min() > 0


def test_without_tokens_it_ends_when_the_first_source_runs_out(parts):
    seen = times_seen(TokenStream(Mix({parts[0]: 0.5, parts[1]: 0.5}), PACK), parts[:2])
    assert seen[0].tolist() == [1] * 9000
    assert (seen[1].sum(), seen[1].max()) == (pytest.approx(9000, abs=8), 1)


def test_shares_are_of_the_tokens_that_truncation_keeps(parts):
    stream = TokenStream(Mix({parts[0]: 1, parts[1]: 1}), Pad(15, batch_size=7, overflow="truncate"))
    assert tokens_by_source(stream, 2).sum(axis=0).tolist() == [600, 600]


def test_a_source_of_one_document_repeats_and_a_weight_of_zero_is_left_out(parts, tmp_path):
    one = write_corpus(tmp_path, make_documents([5]))
    stream = TokenStream(Mix({one: 1, parts[0]: 0, parts[2]: 1}, tokens=20_000), PACK)
    with pytest.warns(UserWarning, match="in 2,000.00 passes"):
        len(stream)
    seen = times_seen(stream, [one, parts[0], parts[2]])
    assert (seen[0].tolist(), seen[1].sum()) == ([2000] * 5, 0)


def test_a_share_too_small_for_one_piece_is_reported(parts):
    with pytest.warns(UserWarning, match="less than one piece"):
        len(TokenStream(Mix({parts[0]: 1, parts[1]: 1e-6}, tokens=5000), PACK))


def test_a_mixture_is_one_epoch(parts):
    loader = TokenStream(Mix({parts[0]: 1}), PACK).loader()
    with pytest.raises(UsageError, match="raise its tokens"):
        loader.set_epoch(1)
    with pytest.raises(UsageError, match="Raise its tokens"):
        loader.steps(len(loader) + 1)
    assert len(list(loader)) == len(loader)
    with pytest.raises(UsageError, match="raise its tokens"):
        next(iter(loader))


def test_stages_run_strictly_in_order(parts, layout):
    stages = [
        Mix({corpus: 1}, tokens=tokens) for corpus, tokens in zip(parts, [7000, 100, 9000], strict=True)
    ]
    batches = in_step_order(map(list, rank_streams(stages, layout, 3, lanes=2)))
    order = [set(batch.pieces.source.tolist()) for batch in batches if len(batch.pieces)]
    assert [sources for sources, _ in itertools.groupby(order)] == [{0}, {1}, {2}]


def take(stages, ranks, state=None, steps=None):
    loaders = [stream.loader() for stream in rank_streams(stages, PACK, ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return in_step_order([list(itertools.islice(loader, steps)) for loader in loaders]), loaders[
        0
    ].state_dict()


def test_resume_across_a_stage_boundary_on_another_world_size(parts):
    stages = [Mix({parts[0]: 1, parts[2]: 1}, tokens=9000), Mix({parts[2]: 3, parts[1]: 1}, tokens=9000)]
    whole = take(stages, 1)[0]
    first, state = take(stages, 2, steps=15)
    second, state = take(stages, 3, state, steps=5)
    assert state["stages_entered"] == 2
    assert plains(first + second) == plains(whole[:45])
    assert stretches(first + second + take(stages, 7, state)[0]) == stretches(whole)


@pytest.mark.parametrize("steps", [5, None])
def test_a_future_stage_can_change_and_each_source_goes_on_from_its_place(parts, steps):
    a, b, c = parts
    begun = Mix({a: 1, b: 1}, tokens=6000)
    first, state = take([begun] + ([Mix({b: 1}, tokens=500)] if steps else []), 2, steps=steps)
    rest = take([begun, Mix({a: 2, b: 1}), Mix({b: 1, c: 1})], 3, state)[0]
    seen = times_seen(first + rest, parts)
    assert (seen[0].tolist(), seen[1].tolist(), seen[2].max()) == ([1] * 9000, [1] * 12_000, 1)


@pytest.mark.parametrize("change", [{"weights": [2, 1]}, {"tokens": 7000}])
def test_a_change_to_an_entered_stage_is_refused(parts, change):
    def stages(weights=(1, 1), tokens=6000):
        return [Mix({parts[2]: 1}, tokens=300), Mix(dict(zip(parts, weights, strict=False)), tokens=tokens)]

    state = take(stages(), 1, steps=9)[1]
    assert take(stages(weights=(0.5, 0.5)), 1, state)[0]
    for changed in (stages(**change), stages()[:1]):
        with pytest.raises(UsageError, match="then 50% part0, 50% part1 for 6,000 tokens and is now"):
            take(changed, 1, state)
        with pytest.raises(UsageError, match=r"stage 2 has changed.*or is gone"):
            take(changed, 1, without_history(state))


def test_the_marks_of_a_state_stay_few_with_many_stages(parts):
    stages = [Mix({parts[0]: 1}, tokens=30)] * 150
    state = without_history(take(stages, 1, steps=140)[1])
    assert len(json.dumps(state)) < 1024
    with pytest.raises(UsageError, match="or an earlier one has changed"):
        take([Mix({parts[0]: 1}, tokens=33), *stages[1:]], 1, state)


def test_a_list_of_corpora_is_their_union(parts, layout):
    stream = TokenStream([part.url for part in parts[1:]], layout)
    assert rejoin(stream) == [ids.tolist() for part in parts[1:] for ids in part]
    assert Counter(source.passes for source in stream.summary().sources) == {1: 2}


def test_plain_text_mixed_with_a_loss_mask_is_all_labels(tmp_path):
    masked = write_corpus(
        tmp_path / "a", [[1, 2, 3, 0]], token_columns={"loss_mask": [np.array([0, 0, 1, 1], np.uint8)]}
    )
    text = write_corpus(tmp_path / "b", [[5, 6, 7, 0]])
    [batch] = TokenStream(Mix({masked: 1, text: 1}), Pad(4, batch_size=2), shuffle=False)
    assert batch["labels"].tolist() == [[-100, -100, 3, 0], [-100, 6, 7, 0]]


def test_sources_that_cannot_be_mixed_are_refused(parts, tmp_path):
    other = write_corpus(tmp_path, make_documents([5]), size=2000)
    for source in ([parts[0], other], Mix({parts[0]: 1, other: 1}), [Mix({parts[0]: 1}), Mix({other: 1})]):
        with pytest.raises(
            UsageError, match=r"different tokenizers .*: size is 1000 in the first and 2000 in"
        ):
            TokenStream(source, PACK)
    with pytest.raises(UsageError, match="named twice"):
        TokenStream(Mix({parts[0].url: 1, parts[0].url + "/": 1}), PACK)
    with pytest.raises(UsageError, match="too small for one piece"):
        TokenStream(Mix({parts[1]: 1}, tokens=1), PACK)


@pytest.mark.parametrize("weights", [{}, {"a": 0}, {"a": -1, "b": 2}, {"a": float("nan")}, {"a": "1"}, ["a"]])
def test_impossible_weights_are_refused(weights):
    with pytest.raises(UsageError, match="weight"):
        Mix(weights)


CONFIG = """
seed = 3

[[mix]]
tokens = 4e3
weights = { "a" = 0.7, "b" = 0.3 }

[[mix]]
weights = { "b" = 1 }

[layout]
type = "bucket"
max_len = 16
max_tokens = 64

[objective]
type = "None"
"""


def test_a_config_file_gives_the_stream_that_python_gives(tmp_path):
    a, b = (write_corpus(tmp_path / name, make_documents(varied_lengths(90, 40), ord(name))) for name in "ab")
    (tmp_path / "run.toml").write_text(CONFIG, encoding="utf-8-sig")
    ranks = {"dp_rank": 1, "dp_world_size": 2}
    stages = [Mix({a: 7, b: 3}, tokens=4000), Mix({b: 1})]
    expected = TokenStream(stages, Bucket(16, max_tokens=64), objective=None, seed=3, **ranks)
    assert plains(TokenStream.from_config(tmp_path / "run.toml", **ranks)) == plains(expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed", "sead", "has no setting sead"),
        ("max_len = 16", "", "needs max_len"),
        ("bucket", "buckets", "one of Pack, Concat, Bucket, Pad"),
        ("= 64", "= 4", "cannot hold one row"),
        ("seed = 3", 'source = "a"', "either source"),
        ("seed = 3", "seed =", "not TOML.*line 2"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(tmp_path, old, new, message):
    (tmp_path / "run.toml").write_text(CONFIG.replace(old, new))
    with pytest.raises(UsageError, match=rf"run\.toml.*{message}"):
        TokenStream.from_config(tmp_path / "run.toml")
