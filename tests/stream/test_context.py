"""Aligned pieces, a cap on the pieces of a row, and a member's part of a batch."""

import itertools
import pickle

import pytest
import torch

from support.batches import plain, rank_streams, rejoin, stretches
from support.corpora import EOS, VOCABULARY, make_documents, varied_lengths, write_corpus
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, CausalLM, Concat, MaskedLM, Pack, TokenStream
from tokenfeed.tools import build

ALIGNED = Pack(96, batch_size=3, align=12)
pytestmark = pytest.mark.filterwarnings("ignore:Pack fills rows")


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    """Documents with a prefix and a suffix, which `MaskedLM` repeats on each piece."""
    documents = make_documents([3 + length for length in varied_lengths(40, 250)])
    return write_corpus(tmp_path_factory.mktemp("wrapped"), documents, wrap=(1, 1), mask_id=VOCABULARY - 1)


def some_batches(corpus, layout, objective):
    """Whole batches, then portions of one row, of some pieces, and fillers."""
    stream = TokenStream(corpus, layout, objective=objective)
    batches = [stream.batch_at(position) for position in (0, 1, 2, len(stream) - 1)]
    for ranks, rank in [(3, 1), (5, 4), (200, 199)]:
        loader = TokenStream(corpus, layout, objective=objective, dp_rank=rank, dp_world_size=ranks).loader()
        loader.seek(len(stream) - 2)
        batches.extend(loader)
    assert len(batches[-1].pieces) == 0
    return batches


@pytest.mark.parametrize(
    "options", [{"align": 12}, {"max_pieces": 2}, {"align": 4, "max_pieces": 3}], ids=str
)
def test_every_token_comes_once_in_aligned_and_capped_rows(corpus, documents, options):
    layout = Pack(96, batch_size=3, **options)
    streams = rank_streams(corpus, layout, 7)
    epochs = [list(stream) for stream in streams]
    assert [len(epoch) for epoch in epochs] == [len(streams[0])] * 7
    batches = list(itertools.chain(*epochs))
    assert rejoin(batches) == documents
    assert [batch.position for batch in batches if (batch.pieces.column % layout.align).any()] == []
    most = max(torch.tensor(batch.pieces.row).bincount().max() for batch in batches)
    assert most == layout.max_pieces or not layout.max_pieces


def test_a_cap_spreads_small_pieces_over_the_rows_of_large_ones(tmp_path):
    corpus = write_corpus(tmp_path, make_documents([8] * 6 + [1] * 12))
    stream = TokenStream(corpus, Pack(16, batch_size=1, max_pieces=3))
    assert [sorted(batch.pieces.length) for batch in stream] == [[1, 1, 8]] * 6


def test_the_summary_counts_the_padding_between_pieces(tmp_path):
    stream = TokenStream(write_corpus(tmp_path, make_documents([5] * 12)), Pack(16, batch_size=2, align=8))
    summary = stream.summary()
    assert (len(stream), summary.tokens, summary.fill) == (3, 60, 10 / 16)


def test_padding_between_pieces_is_a_sequence_of_its_own_and_no_label(tmp_path):
    corpus = write_corpus(tmp_path, [[5, 6, EOS], [7, 8, 9, EOS], [4, EOS]])
    layout, x = Pack(16, batch_size=1, align=4), -100
    batch = plain(TokenStream(corpus, layout, objective=CausalLM(flash_keys=True), shuffle=False).batch_at(0))
    assert batch["input_ids"] == [[5, 6, 0, 0, 7, 8, 9, 0, 4, 0, 0, 0, 0, 0, 0, 0]]
    assert batch["position_ids"] == [[0, 1, 2, 0, 0, 1, 2, 3, 0, 1, 0, 1, 2, 3, 4, 5]]
    assert batch["labels"] == [[x, 6, 0, x, x, 8, 9, 0, x, 0, x, x, x, x, x, x]]
    assert (batch["cu_seq_lens_q"], batch["num_labels"]) == ([0, 3, 4, 8, 10, 16], 6)
    shifted = TokenStream(corpus, layout, objective=CausalLM(shift=True), shuffle=False).batch_at(0)
    assert shifted["targets"].tolist() == [[6, 0, x, x, 8, 9, 0, x, 0, x, x, x, x, x, x, x]]

    shard = plain(shifted.context_shard(1, 2))
    assert shard["input_ids"] == [[6, 0, 8, 9, 0, 0, 0, 0]]
    assert shard["shift_labels"] == [[0, x, 9, 0, x, x, x, x]]
    assert (shard["cu_seq_lens"], shard["cu_seq_lens_padded"]) == ([0, 3, 7, 9], [0, 4, 8, 16])
    assert (shard["max_length"], shard["num_labels"]) == (8, 3)


def test_masking_leaves_the_padding_between_pieces_alone(wrapped):
    for batch in TokenStream(wrapped, ALIGNED, objective=MaskedLM(1.0)):
        outside = batch.source_ids < 0
        assert (batch["labels"][outside] == -100).all()
        assert batch.num_labels == (batch["labels"] != -100).sum() > 0
        assert not (batch["input_ids"][outside] == VOCABULARY - 1).any()


def sequences_of(batch, layout, wraps):
    """(row, first column, tokens, padded length), worked out from the positions and pieces alone."""
    for row, positions in enumerate(batch["position_ids"].tolist()):
        pieces = batch.pieces[batch.pieces.row == row]
        if not len(pieces) or not layout.isolates:
            yield row, 0, int(pieces.length.sum()), layout.seq_len
            continue
        firsts = [int(piece.column - (wraps and piece.offset > 0)) for piece in pieces]
        for first, stop in itertools.pairwise([*firsts, layout.seq_len]):
            yield row, first, [*positions, 0].index(0, first + 1) - first, stop - first


@pytest.mark.parametrize(
    ("layout", "objective", "order"),
    [
        (ALIGNED, CausalLM(flash_keys=True), "zigzag"),
        (ALIGNED, CausalLM(shift=True), "zigzag"),
        (ALIGNED, MaskedLM(), "zigzag"),
        (Pack(96, batch_size=3), CausalLM(), "contiguous"),
        (Concat(96, batch_size=3), CausalLM(shift=True), "contiguous"),
        (Concat(96, batch_size=3, isolate=False), CausalLM(), "zigzag"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.describe(),
)
def test_each_member_gets_its_chunks_of_every_tensor(wrapped, layout, objective, order):
    for batch, size in itertools.product(some_batches(wrapped, layout, objective), (1, 2, 3)):
        whole, sequences = plain(batch), list(sequences_of(batch, layout, objective.wraps))
        if objective.causal:
            whole["shift_labels"] = whole.get("targets") or [[*row[1:], -100] for row in whole["labels"]]
        keys = ["input_ids", "position_ids", "shift_labels" if objective.causal else "labels"]
        shards = [batch.context_shard(rank, size, order) for rank in range(size)]
        for rank, shard in enumerate(shards):
            columns = [list(range(96 * rank // size, 96 * (rank + 1) // size))] * 3
            if order == "zigzag":
                columns = [[], [], []]
                for row, first, _, padded in sequences:
                    chunk = padded // (2 * size)
                    own = (rank, 2 * size - 1 - rank)
                    columns[row] += [first + k for k in range(padded) if k // chunk in own]
            expected = {
                key: [[whole[key][row][column] for column in columns[row]] for row in range(3)]
                for key in keys
            }
            expected["cu_seq_lens"] = [0, *itertools.accumulate(each[2] for each in sequences)]
            expected["cu_seq_lens_padded"] = [0, *itertools.accumulate(each[3] for each in sequences)]
            expected["max_length"] = max(each[3] for each in sequences)
            expected["num_labels"] = sum(label != -100 for row in expected[keys[2]] for label in row)
            assert {k: v for k, v in plain(shard).items() if k not in ("use_cache", "pieces")} == expected
            assert (shard.epoch, shard.position) == (batch.epoch, batch.position)
        assert sum(shard.num_labels for shard in shards) == batch.num_labels
        assert tokens_of(shards) == tokens_of([batch])


def tokens_of(batches):
    found = stretches(batches)
    return sorted(
        (document, at, id_) for _, document, first, ids in found for at, id_ in enumerate(ids, first)
    )


def test_a_shard_pickles_and_splits_a_tensor_that_the_user_added(corpus):
    batch = TokenStream(corpus, ALIGNED).batch_at(4)
    batch["weights"] = torch.stack([batch["input_ids"]] * 2, dim=-1)
    shard = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(batch)).to("cpu").context_shard(1, 3)))
    assert plain(shard) == plain(batch.context_shard(1, 3))
    assert shard["weights"][..., 1].equal(shard["input_ids"])
    assert shard.source_ids[shard["shift_labels"] != -100].tolist() == [0] * shard.num_labels


@pytest.mark.parametrize(
    ("layout", "arguments", "advice"),
    [
        (Pack(96, batch_size=1), (0, 2), r"multiples of 1\. Give Pack align=4\.$"),
        (Pack(96, batch_size=1, align=4), (0, 4), r"Give Pack align=8\.$"),
        (Pack(96, batch_size=1, align=4), (0, 5), r"Give Pack align=10 and seq_len=100\.$"),
        (Pack(96, batch_size=1, align=4), (0, 7, "contiguous"), r"has 96 tokens\. Use seq_len=112\.$"),
        (Concat(96, batch_size=1), (0, 2), 'Use Pack with align=4, or order="contiguous"'),
        (Concat(90, batch_size=1, isolate=False), (0, 2), "Use seq_len=92"),
        (ALIGNED, (2, 2), "has the ranks 0 to 1, not 2"),
        (ALIGNED, (-1, 2), "rank must be a whole number"),
        (ALIGNED, (0, 0), "size must be a whole number of at least 1"),
        (ALIGNED, (0, 2, "striped"), '"zigzag" or "contiguous"'),
        (Bucket(96, batch_size=2), (0, 2), "Pack or Concat"),
    ],
)
def test_a_group_that_does_not_fit_is_refused_with_what_would(corpus, layout, arguments, advice):
    with pytest.raises(UsageError, match=advice):
        TokenStream(corpus, layout).batch_at(0).context_shard(*arguments)


def test_the_shards_bytes_add_up_to_the_batchs(tmp_path):
    texts = ["One two three four five six seven", "Eight nine ten", "Größe"]
    corpus = build(texts, tmp_path, tokenizer="openai-community/gpt2", workers=1)
    batch = TokenStream(corpus, Pack(16, batch_size=2, align=4)).batch_at(0)
    assert sum(batch.context_shard(rank, 2).num_bytes for rank in range(2)) == batch.num_bytes > 40


def test_a_mapped_stream_gives_shards(corpus):
    stream = TokenStream(corpus, ALIGNED)
    mapped = stream.map(lambda batch: batch.context_shard(1, 2))
    assert plain(mapped.batch_at(3)) == plain(stream.batch_at(3).context_shard(1, 2))


def test_a_shard_is_not_split_again(corpus):
    with pytest.raises(UsageError, match="split each batch once"):
        TokenStream(corpus, ALIGNED).batch_at(0).context_shard(0, 2).context_shard(0, 2)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"align": 8}, r"align=8 does not divide a row of 100 tokens\. Use seq_len=104, or align=4\."),
        ({"align": 3}, r"Use seq_len=102\.$"),
        ({"align": 0}, "at least 1"),
        ({"max_pieces": 0}, "at least 1"),
    ],
)
def test_a_bad_align_or_cap_is_refused_with_what_would_work(options, advice):
    with pytest.raises(UsageError, match=advice):
        Pack(100, batch_size=1, **options)
