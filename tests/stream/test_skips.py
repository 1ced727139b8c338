"""`loader.skip` leaves a loader where taking the steps would, and the state records it."""

import json
import pickle

import pytest

from support.batches import plains, without_history
from support.corpora import make_documents, write_corpus
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, MaskedLM, Mix, Pack, TokenStream
from tokenfeed.stream.loading.feed import cursor_of
from tokenfeed.stream.planning.state import Skip, Skips, skips_of

PACK = Pack(64, batch_size=40)


def points(batches):
    return [(batch.epoch, batch.position) for batch in batches]


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"drop_last": True}])
def test_a_skip_ends_where_taking_the_steps_would(corpus, options):
    stream = TokenStream(corpus, PACK, dp_rank=2, dp_world_size=3, **options)
    stream = stream.fork(4, epoch=1, layout=Pack(64, batch_size=25))
    walker = stream.loader()
    for count in range(1, 45):
        list(walker.steps(1))
        skipper = stream.loader()
        skipper.set_epoch(0)
        skipper.skip(count // 3), skipper.skip(count - count // 3)
        assert (skipper.epoch, skipper.position) == (walker.epoch, walker.position)
    assert walker.epoch > 3
    assert plains(skipper.steps(2)) == plains(walker.steps(2))


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("rolled_back", [False, True])
@pytest.mark.parametrize(("at", "count"), [(2, 3), (-4, 3), (-4, 5), (-1, 2)])
def test_a_skip_inside_a_loop_over_epochs_repeats_nothing(corpus, shuffle, rolled_back, at, count):
    loader, found = TokenStream(corpus, PACK, shuffle=shuffle).loader(), []
    at, expected = at % len(loader), [(epoch, step) for epoch in range(3) for step in range(len(loader))]
    for epoch in range(3):
        loader.set_epoch(epoch)
        for batch in loader:
            assert batch.epoch == epoch
            found.append((epoch, batch.position))
            if found[-1] == (0, at):
                if rolled_back:
                    loader.load_state_dict(loader.state_dict())
                loader.skip(count)
    assert found == expected[: at + 1] + expected[at + 1 + count :]


def test_a_skip_inside_steps_keeps_the_count_with_workers(corpus):
    loader, found = TokenStream(corpus, PACK).loader(1), []
    for batch in loader.steps(3):
        found.append(batch)
        loader.skip(len(loader))
    assert points(found) == [(0, 0), (1, 1), (2, 2)]


def test_what_a_skip_cannot_do_is_refused_and_changes_nothing(corpus):
    loader = TokenStream(Mix({corpus: 1}, tokens=20_000), PACK).loader()
    before = loader.state_dict()
    for steps, message in [(len(loader) + 1, f"ends after {len(loader)} more"), (-1, "at least 0")]:
        with pytest.raises(UsageError, match=message):
            loader.skip(steps)
    with pytest.raises(UsageError, match="skips are damaged"):
        loader.load_state_dict(before | {"position": 1, "stage_marks": "skipped 3 0:"})
    loader.skip(0)
    assert loader.state_dict() == before
    loader.skip(len(loader))
    assert list(loader) == []

    loader = TokenStream(corpus, PACK).loader()
    loader.skip(10**12 * len(loader) + 1)
    with pytest.raises(UsageError, match=f"skipped to epoch {10**12}"):
        loader.set_epoch(1)


def test_skips_outlast_a_resume_and_a_fork_and_a_seek_records_none(corpus):
    stream = TokenStream(Mix({corpus: 1}, tokens=40_000), Pack(64, batch_size=4))
    loader = stream.loader()
    loader.seek(5)
    clean = loader.state_dict()
    for _ in range(20):
        loader.skip(2)
    state = json.loads(json.dumps(loader.state_dict()))
    assert (state.keys(), skips_of(clean)) == (clean.keys(), Skips())
    assert skips_of(state) == Skips(40, tuple(Skip(0, position, 2) for position in range(13, 45, 2)))

    forked = stream.fork(state, seed=1)
    resumed, iterator = forked.loader(), iter(forked)
    resumed.load_state_dict(state), iterator.load_state_dict(state)
    list(resumed.steps(3)), resumed.skip(7)
    assert skips_of(iterator.state_dict()) == skips_of(state)
    assert skips_of(pickle.loads(pickle.dumps(resumed)).state_dict()) == skips_of(state).add(Skip(0, 48, 7))
    loader.load_state_dict(clean)
    assert loader.state_dict() == clean
    with pytest.raises(UsageError, match=r"40,000 tokens and is now .* 30,000"):
        TokenStream(Mix({corpus: 1}, tokens=30_000), stream.layout).loader().load_state_dict(state)


def test_the_largest_state_is_under_a_kilobyte_beside_its_history(tmp_path):
    corpus = write_corpus(tmp_path, make_documents([30] * 40), wrap=(1, 1), mask_id=999)
    layout = Bucket(131_072, max_tokens=1 << 20, overlap=1024, padding_side="left", pad_to_multiple_of=128)
    objective = MaskedLM(probability=0.123456, first_position=2)
    stream = TokenStream(corpus, layout, objective=objective, seed=2**63)
    loader = stream.fork(0, source=[Mix({corpus: 1}, tokens=100)] * 30).loader()
    loader.seek(len(loader))
    for _ in range(1000):
        cursor_of(loader).skips = cursor_of(loader).skips.add(Skip(999, 10**10 - 1, 999_999))
    state = loader.state_dict()
    assert (state["stages_entered"], len(skips_of(state).kept)) == (30, 16)
    # The position, and that of the fork, could each have ten digits too.
    assert len(json.dumps(without_history(state))) + 20 < 1000


def test_consumed_counts_all_ranks_and_the_skipped_steps(corpus):
    stream = TokenStream(corpus, PACK, dp_rank=0, dp_world_size=2)
    loader = stream.loader()
    loader.skip(len(loader)), list(loader.steps(2))
    tokens = sum(int(stream.batch_at(position, epoch=1).pieces.length.sum()) for position in range(4))
    assert [source.tokens for source in loader.consumed()] == [corpus.num_tokens + tokens]
