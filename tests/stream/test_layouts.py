"""What each layout makes of known documents."""

import logging

import pytest
import torch

from support.batches import in_step_order, rank_streams, rejoin, stretches
from support.corpora import make_documents, write_corpus
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, CausalLM, Concat, Pack, Pad, TokenStream

SHORT = [[11, 12, 13, 0], [21, 0], [31, 32, 0], [0]]


def rows(path, documents, layout, key="input_ids", **corpus):
    stream = TokenStream(write_corpus(path, documents, **corpus), layout, shuffle=False, objective=None)
    return [batch[key].tolist() for batch in stream]


def test_pack_cuts_only_what_is_longer_than_a_row(tmp_path):
    assert rows(tmp_path, SHORT, Pack(3, batch_size=3), pad_id=9) == [
        [[11, 12, 13], [0, 21, 0], [31, 32, 0]],
        [[0, 9, 9], [9, 9, 9], [9, 9, 9]],
    ]


def test_concat_pads_the_remainder(tmp_path):
    assert rows(tmp_path, SHORT, Concat(4, batch_size=2), pad_id=9) == [
        [[11, 12, 13, 0], [21, 0, 31, 32]],
        [[0, 0, 9, 9], [9, 9, 9, 9]],
    ]


def test_concat_does_not_show_where_blocks_and_buffers_end(corpus, documents):
    found = stretches(TokenStream(corpus, Concat(15, batch_size=3), shuffle=False))
    expected, at = [], 0
    for number, ids in enumerate(documents):
        cuts = sorted({0, *range(-at % 15, len(ids), 15), len(ids)})
        expected += [(0, number, cuts[i], ids[cuts[i] : cuts[i + 1]]) for i in range(len(cuts) - 1)]
        at += len(ids)
    assert found == expected


def test_pad_keeps_the_order_and_pads_to_the_longest(tmp_path):
    layout = Pad(8, batch_size=2, pad_to_multiple_of=1)
    assert rows(tmp_path, SHORT, layout, pad_id=9) == [
        [[11, 12, 13, 0], [21, 0, 9, 9]],
        [[31, 32, 0], [0, 9, 9]],
    ]


def test_left_padding(tmp_path):
    layout = Pad(8, batch_size=4, pad_to_multiple_of=5, padding_side="left")
    assert rows(tmp_path, SHORT[:2], layout, pad_id=9) == [[[9, 11, 12, 13, 0], [9, 9, 9, 21, 0]]]
    assert rows(tmp_path, SHORT[:2], layout, "attention_mask") == [[[0, 1, 1, 1, 1], [0, 0, 0, 1, 1]]]


def test_bucket_groups_similar_lengths(tmp_path):
    layout = Bucket(8, batch_size=2, pad_to_multiple_of=1)
    assert rows(tmp_path, SHORT, layout, pad_id=9) == [[[11, 12, 13, 0], [31, 32, 0, 9]], [[21, 0], [0, 9]]]


def test_max_tokens_counts_padding(tmp_path):
    documents = make_documents([10, 9, 5, 4, 4, 3, 3, 2, 1])
    batches = rows(tmp_path, documents, Bucket(10, max_tokens=20, pad_to_multiple_of=4))
    assert [(len(batch), len(batch[0])) for batch in batches] == [(2, 10), (2, 8), (5, 4)]


@pytest.mark.parametrize(
    "layout",
    [
        Pack(24, batch_size=7),
        Concat(24, batch_size=7),
        Pad(24, batch_size=7, pad_to_multiple_of=24),
        Bucket(24, batch_size=7, pad_to_multiple_of=24),
        Bucket(24, max_tokens=170, pad_to_multiple_of=24),
    ],
    ids=str,
)
def test_one_shape_also_in_the_last_steps(corpus, layout):
    shapes = {batch["labels"].shape for stream in rank_streams(corpus, layout, 7) for batch in stream}
    assert shapes == {(7, 24)}


def test_every_piece_is_wrapped_where_the_objective_wants_it(tmp_path):
    document = [[7, 1, 2, 3, 4, 5, 8]]
    split = Pad(5, batch_size=9, overlap=1)
    assert rows(tmp_path, document, split, wrap=(1, 1)) == [[[7, 1, 2, 3, 8], [7, 3, 4, 5, 8]]]
    cut = Pad(5, batch_size=9, overflow="truncate")
    assert rows(tmp_path, document, cut, wrap=(1, 1)) == [[[7, 1, 2, 3, 8]]]


@pytest.mark.parametrize("kind", [Pad, Bucket])
@pytest.mark.parametrize("wrap", [(0, 0), (1, 1), (70, 2)])
def test_overlap_and_wrapping_across_blocks_are_right_and_counted(tmp_path, kind, wrap):
    documents = make_documents([73, 200, 128, 129, 90, 333] * 30)
    corpus = write_corpus(tmp_path, documents, wrap=wrap, shard_blocks=50)
    layout = kind(wrap[0] + 14, batch_size=3, overlap=5)
    streams = rank_streams(corpus, layout, 2, objective=None)
    batches = in_step_order(map(list, streams))
    assert rejoin(batches, overlap=5) == documents
    for batch in batches:
        for piece in batch.pieces:
            ids = batch["input_ids"][piece.row][batch["attention_mask"][piece.row] == 1].tolist()
            whole = documents[piece.document]
            assert (ids[: wrap[0]], ids[len(ids) - wrap[1] :]) == (
                whole[: wrap[0]],
                whole[len(whole) - wrap[1] :],
            )
    fed, cells = (
        sum(int(count(batch["attention_mask"])) for batch in batches) for count in (torch.sum, torch.numel)
    )
    summary = streams[0].summary()
    assert (summary.tokens, summary.tokens_repeated) == (fed, fed - corpus.num_tokens)
    assert summary.documents_cut == sum(len(ids) > layout.max_len for ids in documents)
    assert summary.fill == pytest.approx(fed / cells, abs=0.01)


@pytest.mark.parametrize("kind", [Pack, Pad, Bucket])
def test_truncation_is_counted_and_reported(corpus, documents, kind, caplog):
    stream = TokenStream(corpus, kind(12, batch_size=4, overflow="truncate"))
    with caplog.at_level(logging.WARNING, "tokenfeed"):
        assert rejoin(stream) == [ids[:12] for ids in documents]
    lost = sum(max(len(ids) - 12, 0) for ids in documents)
    summary = stream.summary()
    assert (summary.tokens_truncated, summary.tokens) == (lost, corpus.num_tokens - lost)
    assert f"leaves out {lost:,} of their tokens" in caplog.text


def test_buffers_that_yield_nothing_are_passed_over(tmp_path):
    documents = make_documents([9000, 3, 7000, 5000])
    stream = TokenStream(
        write_corpus(tmp_path, documents), Pad(8, batch_size=3, overflow="truncate"), lanes=2
    )
    assert rejoin(stream) == [ids[:8] for ids in documents]


def test_a_batch_can_span_many_buffers(corpus, documents):
    for layout in (Concat(16, batch_size=700), Pack(16, batch_size=700), Bucket(16, batch_size=700)):
        assert rejoin(TokenStream(corpus, layout, lanes=2)) == documents


def test_poor_fill_suggests_concat(tmp_path):
    stream = TokenStream(write_corpus(tmp_path, make_documents([17] * 100)), Pack(32, batch_size=2))
    with pytest.warns(UserWarning, match="only 53%.*Concat"):
        len(stream)


def test_wrapping_that_leaves_no_room_names_the_line(tmp_path):
    corpus = write_corpus(tmp_path, make_documents([12, 30]), wrap=(10, 2))
    with pytest.raises(UsageError, match=r"test\.txt line 2 .* room for 4, and overlap=4 must be smaller"):
        TokenStream(corpus, Pad(16, batch_size=1, overlap=4), objective=None)
    with pytest.raises(UsageError, match="no room for the text"):
        TokenStream(corpus, Pad(12, batch_size=1, overflow="truncate"), objective=None)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pack(0, batch_size=1), "seq_len must be a whole number of at least 1, not 0"),
        (lambda: Concat(8.5, batch_size=1), "not 8.5"),
        (lambda: Pad(8, batch_size=True), "batch_size must be a whole number"),
        (lambda: Pack(8, batch_size=1, overflow="skip"), '"split" or "truncate"'),
        (lambda: Concat(8, batch_size=1, isolate="no"), "True or False"),
        (lambda: Bucket(8), "exactly one of"),
        (lambda: Bucket(8, batch_size=1, max_tokens=8), "exactly one of"),
        (lambda: Bucket(8, max_tokens=7), "cannot hold one row"),
        (lambda: Pad(8, batch_size=1, overlap=8), "Lower overlap"),
        (lambda: Pad(8, batch_size=1, overlap=2, overflow="truncate"), "keeps only one"),
        (lambda: Pad(8, batch_size=1, padding_side="top"), '"right" or "left"'),
        (lambda: CausalLM(flash_pad_to=8), "needs flash_keys=True"),
    ],
)
def test_an_impossible_setting_is_refused(make, message):
    with pytest.raises(UsageError, match=message):
        make()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": 2048}, "such as Pack"),
        ({"objective": CausalLM}, "such as CausalLM()"),
        ({"dp_rank": 0}, "both dp_rank and dp_world_size"),
        ({"dp_rank": 2, "dp_world_size": 2}, "must be below"),
        ({"shuffle": False, "lanes": 2}, "one lane"),
        ({"seed": "7"}, "seed must be a whole number"),
        ({"source": {"a": 1}}, "Wrap weights in Mix"),
        ({"source": []}, "A source is a corpus"),
        ({"layout": Pack(1, batch_size=1)}, "nothing to predict"),
        ({"layout": Pad(8, batch_size=1), "objective": CausalLM(flash_keys=True)}, "needs Pack or Concat"),
    ],
)
def test_an_impossible_stream_is_refused(corpus, options, message):
    with pytest.raises(UsageError, match=message):
        TokenStream(**{"source": corpus, "layout": Pack(8, batch_size=1)} | options)


def test_a_mask_token_needs_an_explicit_objective(tmp_path):
    corpus = write_corpus(tmp_path, SHORT, mask_id=5)
    with pytest.raises(UsageError, match="has a mask token"):
        TokenStream(corpus, Pack(8, batch_size=1))
    assert len(TokenStream(corpus, Pack(8, batch_size=1), objective=CausalLM())) == 2
