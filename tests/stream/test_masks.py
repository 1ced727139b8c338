"""`piece_ids`, `attention_mask` and `block_mask`, for a model with attention of its own."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from support.corpora import make_documents, varied_lengths, write_corpus
from support.scripts import run_example
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, CausalLM, Concat, MaskedLM, Pack, Pad, TokenStream

STREAMS = [
    (Pack(640, batch_size=3), CausalLM()),
    (Pack(600, batch_size=2, align=8), MaskedLM()),
    (Concat(512, batch_size=2), CausalLM(shift=True)),
    (Concat(300, batch_size=2, isolate=False), CausalLM()),
    (Bucket(400, batch_size=3), MaskedLM()),
    (Pad(400, batch_size=3, padding_side="left"), CausalLM()),
]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    documents = make_documents([2 + length for length in varied_lengths(40, 700)])
    return write_corpus(
        tmp_path_factory.mktemp("masks"), documents, wrap=(1, 1), mask_id=999, special_ids=(0, 999)
    )


@pytest.fixture(params=STREAMS, ids=lambda pair: pair[0].describe())
def stream(request, corpus):
    return TokenStream(corpus, request.param[0], objective=request.param[1])


def test_each_token_attends_to_its_own_piece_and_never_to_padding(stream):
    for batch in stream:
        numbers, mask = batch.piece_ids, batch.attention_mask()[:, 0]
        for number, (row, column, _, _, _, length) in enumerate(batch.pieces.tolist()):
            assert (numbers[row, column : column + length] == number).all()
        assert (batch["input_ids"][numbers < 0] == stream.pad_id).all()
        expected = (numbers[:, :, None] == numbers[:, None, :]) | (not stream.layout.isolates)
        expected = expected.tril() if stream.objective.causal else expected
        assert mask[numbers >= 0].equal(expected[numbers >= 0])
        assert mask.diagonal(dim1=1, dim2=2).all()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_block_mask_is_the_one_that_the_whole_grid_gives(stream):
    for batch in (stream.batch_at(0), stream.batch_at(len(stream) - 1)):
        dense, ours, (rows, width) = batch.attention_mask(), batch.block_mask(), batch["input_ids"].shape
        theirs = create_block_mask(
            lambda b, h, q, k, grid=dense: grid[b, 0, q, k], rows, 1, width, width, "cpu"
        )
        for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_indices"):
            assert getattr(ours, name).equal(getattr(theirs, name)), name
        query, key, value = torch.randn(3, rows, 2, width, 16, generator=batch.generator())
        expected = scaled_dot_product_attention(query, key, value, dense)
        torch.testing.assert_close(
            flex_attention(query, key, value, block_mask=ours), expected, atol=1e-5, rtol=0
        )


def test_a_context_shard_numbers_its_own_pieces_and_has_no_mask(corpus):
    shard = (
        TokenStream(corpus, Pack(640, batch_size=2, align=4), objective=CausalLM())
        .batch_at(0)
        .context_shard(1, 2)
    )
    numbers = shard.piece_ids
    assert numbers[numbers >= 0].bincount().tolist() == shard.pieces.length.tolist()
    with pytest.raises(UsageError, match="Make the mask before"):
        shard.attention_mask()


@pytest.mark.heavy
def test_the_example_learns_under_torch_compile(corpus):
    output = run_example(
        "own_attention", corpus.url, "--seq-len=128", "--width=32", "--layers=1", "--steps=40"
    )
    losses = [float(line.split()[-1]) for line in output.splitlines()]
    assert len(losses) == 40 and losses[-1] < losses[0] - 0.5
