"""An epoch has an exact length and delivers every token once, on any ranks and workers."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from support.batches import in_step_order, plains, rank_streams, rejoin
from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed.stream import Bucket, Concat, Pack, Pad, TokenStream

LAYOUTS = {
    "pack": lambda width, rows: Pack(width, batch_size=rows),
    "concat": lambda width, rows: Concat(width, batch_size=rows),
    "bucket": lambda width, rows: Bucket(width, batch_size=rows),
    "max_tokens": lambda width, rows: Bucket(width, max_tokens=width * rows + 3, pad_to_multiple_of=2),
    "pad": lambda width, rows: Pad(width, batch_size=rows),
}
# A block holds 64 tokens here, and a buffer 2,048.
AWKWARD = st.sampled_from([1, 2, 3, 7, 13, 31, 63, 64, 65, 127, 128, 129, 211])
RANKS = [1, 2, 3, 7]


def check_epoch(path, lengths, layout, ranks, workers, **options):
    documents = make_documents(lengths)
    corpus = write_corpus(path, documents)
    streams = rank_streams(corpus, layout, ranks, **options)
    # Starting workers takes longer than an epoch here, so only the first rank and the last have them.
    by_rank = [list(stream.loader(workers * (rank in (0, ranks - 1)))) for rank, stream in enumerate(streams)]
    assert [len(batches) for batches in by_rank] == [len(streams[0])] * ranks == [len(s) for s in streams]
    merged = in_step_order(by_rank)
    assert rejoin(merged) == documents
    even = max(len(streams[0]) - 2, 0) * ranks
    alone = itertools.islice(TokenStream(corpus, layout, **options), even)
    assert plains(merged[:even]) == plains(alone)
    if workers:
        assert plains(by_rank[-1]) == plains(streams[-1])


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=12)
@given(
    st.lists(AWKWARD, min_size=1, max_size=11),
    st.sampled_from([1, 1, 5, 37]),
    st.sampled_from([5, 16, 17, 64, 100]),
    st.sampled_from([1, 3, 8]),
    st.sampled_from([0, 1, 2, 5, 50]),
)
def test_every_rank_yields_len_batches_and_each_token_comes_once(
    tmp_path_factory, layout, ranks, lengths, times, width, rows, lanes
):
    # The time goes with the number of batches, so large batches are the ones that cross many buffers.
    lengths = lengths * min(times, 1 + 150 * width * rows // sum(lengths))
    options = {"lanes": lanes, "seed": width} if lanes else {"shuffle": False}
    check_epoch(tmp_path_factory.mktemp("corpus"), lengths, LAYOUTS[layout](width, rows), ranks, 0, **options)


# Every two of layout, ranks and workers come together at least once.
@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_workers_change_nothing(tmp_path_factory, layout, ranks):
    workers = [1, 3][(list(LAYOUTS).index(layout) + RANKS.index(ranks)) % 2]
    # Each case gets its own sizes: from fewer batches than ranks to many buffers.
    case = list(LAYOUTS).index(layout) + 5 * RANKS.index(ranks) + workers
    lengths = varied_lengths([1, 5, 97, 211][case % 4], [65, 129, 7][case % 3])
    options = {"lanes": 1 + case % 5, "seed": case}
    check_epoch(tmp_path_factory.mktemp("corpus"), lengths, LAYOUTS[layout](16, 3), ranks, workers, **options)


def test_five_documents_on_two_ranks_take_equal_steps(tmp_path):
    documents = make_documents([3, 4, 5, 6, 7])
    streams = rank_streams(write_corpus(tmp_path, documents), Pad(16, batch_size=2), 2)
    by_rank = [list(stream) for stream in streams]
    assert [[len(batch.pieces) for batch in batches] for batches in by_rank] == [[2, 1], [2, 0]]
    assert rejoin(in_step_order(by_rank)) == documents


@pytest.mark.parametrize("workers", [0, 1, 3, 4])
def test_a_hundred_documents_in_eights_make_thirteen_batches(tmp_path, workers):
    stream = TokenStream(write_corpus(tmp_path, make_documents([5] * 100)), Pad(16, batch_size=8))
    for loader in (
        stream.loader(num_workers=workers),
        DataLoader(stream, batch_size=None, num_workers=workers),
    ):
        assert len(loader) == 13
        assert [len(batch["input_ids"]) for batch in loader] == [8] * 12 + [4]


def test_len_counts_packed_batches_not_documents(tmp_path):
    stream = TokenStream(write_corpus(tmp_path, make_documents([16] * 1000)), Pack(512, batch_size=4))
    assert len(stream) == len(list(stream)) == 8
