"""The end of an epoch: equal steps, split batches, fillers and drop_last."""

import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.batches import in_step_order, plains, rank_streams, rejoin, stretches
from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed.shards import UsageError
from tokenfeed.stream import Pack, Pad, TokenStream
from tokenfeed.stream.loading.feed import timeline_of
from tokenfeed.stream.planning.sequence import Steps, count_portions
from tokenfeed.stream.reading import reader
from tokenfeed.stream.reading.reader import read_positions, read_steps


@pytest.mark.parametrize(
    ("batches", "positions"),
    [(0, [0]), (3, [0, 3]), (4, [0, 4]), (5, [0, 3, 5]), (7, [0, 4, 7]), (8, [0, 4, 8]), (10, [0, 4, 7, 10])],
)
def test_the_last_two_steps_halve_what_is_left_on_four_ranks(batches, positions):
    steps = Steps(0, batches, 4, drop_last=False)
    assert [steps.position(step) for step in range(steps.count + 1)] == positions


@given(st.integers(1, 9000), st.integers(1, 4096))
def test_the_groups_of_an_uneven_step_cover_its_batches_and_ranks(batches, ranks):
    steps = Steps(0, batches, ranks, drop_last=False)
    for step in range(steps.even, steps.count):
        groups = [steps.group(step, 0)]
        while groups[-1].ranks.stop < ranks:
            groups.append(steps.group(step, groups[-1].ranks.stop))
        assert [rank for group in groups for rank in group.ranks] == list(range(ranks))
        covered = [position for group in groups for position in group.positions]
        assert covered == list(range(steps.position(step), steps.position(step + 1)))
        assert all(1 <= len(group.positions) <= min(32, len(group.ranks)) for group in groups)


def test_rows_are_split_before_pieces_and_pieces_before_fillers():
    assert count_portions([4, 1], [4, 9], 5) == [4, 1]
    assert count_portions([4, 1], [4, 9], 7) == [4, 3]
    assert count_portions([4, 1], [4, 9], 20) == [4, 9]


def test_one_packed_row_is_split_by_pieces(tmp_path):
    documents = make_documents([3, 4, 5])
    streams = rank_streams(write_corpus(tmp_path, documents), Pack(16, batch_size=2), 4, shuffle=False)
    batches = in_step_order(map(list, streams))
    assert [batch.pieces.document.tolist() for batch in batches] == [[0], [1], [2], []]
    assert [batch.num_labels for batch in batches] == [2, 3, 4, 0]
    assert rejoin(batches) == documents


def test_no_rank_of_a_large_cluster_is_idle(tmp_path):
    documents = make_documents([3] * 141)
    streams = rank_streams(write_corpus(tmp_path, documents), Pad(8, batch_size=2), 100, shuffle=False)
    batches = in_step_order(map(list, streams))
    assert min(len(batch.pieces) for batch in batches) == 1
    assert [ids for *_, ids in stretches(batches)] == documents


@pytest.mark.parametrize("ranks", [1, 2, 7])
def test_drop_last_cuts_the_end_moves_nothing_and_counts_it(tmp_path, layout, ranks):
    corpus = write_corpus(tmp_path, make_documents(varied_lengths(150, 70)))
    streams = rank_streams(corpus, layout, ranks, drop_last=True)
    kept, whole = in_step_order(map(list, streams)), list(TokenStream(corpus, layout))
    assert len(kept) == len(streams[0]) * ranks >= len(whole) - ranks
    assert plains(kept) == plains(whole[: len(kept)])
    if getattr(layout, "max_tokens", None) is None:
        assert {batch.pieces.row[-1] for batch in kept} == {4}
    dropped = sum(batch.pieces.length.sum() for batch in whole[len(kept) :])
    summary = streams[0].summary()
    assert (summary.batches, summary.tokens_dropped) == (len(kept), dropped)
    assert summary.tokens == corpus.num_tokens - dropped


def test_drop_last_is_reported_and_may_not_drop_everything(tmp_path, caplog):
    corpus, layout = write_corpus(tmp_path, make_documents([3] * 7)), Pad(8, batch_size=2)
    with caplog.at_level(logging.WARNING, "tokenfeed"):
        assert len(TokenStream(corpus, layout, drop_last=True, dp_rank=0, dp_world_size=2)) == 1
    assert "drop_last leaves out 2 batches" in caplog.text
    with pytest.raises(UsageError, match="3 full batches for 4 ranks"):
        len(TokenStream(corpus, layout, drop_last=True, dp_rank=0, dp_world_size=4))
    with pytest.raises(UsageError, match="leaves no step"):
        TokenStream(corpus, Pad(64, batch_size=99), drop_last=True).batch_at(0)


@pytest.mark.parametrize(
    ("count", "ranks"),
    [(90, 7), (90, 50), (6, 16), (3, 12)],
    ids=["two uneven steps", "several groups", "fewer rows than ranks", "fewer pieces than ranks"],
)
def test_ranks_split_the_last_batches_of_one_rank_in_order_and_evenly(tmp_path, layout, count, ranks):
    def pieces(batches):
        return [(batch.position, *piece) for batch in batches for piece in stretches([batch])]

    corpus = write_corpus(tmp_path, make_documents(varied_lengths(count, 70)))
    whole = list(TokenStream(corpus, layout))
    shared = in_step_order(map(list, rank_streams(corpus, layout, ranks)))
    assert pieces(shared) == pieces(whole)
    assert len(shared) == -(-len(whole) // ranks) * ranks
    # A rank gets a filler only when there is no piece left to give it.
    assert sum(len(batch.pieces) > 0 for batch in shared) == min(len(shared), len(pieces(whole)))
    for position, batch in enumerate(whole):
        parts = [each for each in shared if each.position == position and len(each.pieces)]
        rows = [len(set(each.pieces.row.tolist())) for each in parts]
        if len(parts) <= len(set(batch.pieces.row.tolist())):
            assert sum(rows) == len(set(batch.pieces.row.tolist())) and max(rows) - min(rows) <= 1


def test_the_end_of_an_epoch_costs_a_rank_one_batch_a_step(corpus, monkeypatch):
    sequence, asked = timeline_of(TokenStream(corpus, Pack(16, batch_size=5))).sequence(0), []
    read, steps = read_positions, sequence.steps(len(sequence) - 150, 100)
    monkeypatch.setattr(reader, "read_positions", lambda *given: asked.append(given[2]) or read(*given))
    list(read_steps(sequence, 0, steps, 0, range(steps.count)))
    assert (steps.even, [len(places) for places in asked if places]) == (0, [1, 1])
