"""The ways in which people loop over a loader or a stream. None repeats batches unless it is told to."""

import itertools
import multiprocessing
import sys

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from support.batches import plain
from tokenfeed.shards import DataError, UsageError
from tokenfeed.stream import Concat, Mix, Pack, TokenStream
from tokenfeed.stream.reading.reader import RankReader

PACK = Pack(64, batch_size=128)


@pytest.fixture
def stream(corpus):
    return TokenStream(corpus, PACK)


@pytest.fixture
def mixture(corpus):
    return TokenStream(Mix({corpus: 1}, tokens=60_000), PACK)


def plains(batches):
    """Unlike the shared helper, this runs a bare stream's own next loop."""
    return [plain(batch) for batch in batches]


def where(batches):
    return [(batch.epoch, batch.position) for batch in batches]


def whole(stream, *epochs):
    return [(epoch, position) for epoch in epochs for position in range(len(stream))]


def fail_at(monkeypatch, position, error, times):
    batches, failures = RankReader.batches, [error] * times

    def failing(*arguments):
        for rows in batches(*arguments):
            if rows.position == position and failures:
                raise failures.pop()
            yield rows

    monkeypatch.setattr(RankReader, "batches", failing)


@pytest.mark.parametrize("counted", [False, True], ids=["epoch", "steps"])
@pytest.mark.parametrize(
    ("error", "workers"), [(DataError, 0), (KeyboardInterrupt, 0), (DataError, 2)], ids=str
)
def test_next_after_an_error_tries_the_batch_again(stream, monkeypatch, error, workers, counted):
    expected = plains(stream)
    stream.set_epoch(0)
    fail_at(monkeypatch, 2, error("damaged"), times=2)
    loader = stream.loader(workers, persistent_workers=True)
    batches, seen, errors = loader.steps(len(loader)) if counted else iter(loader), [], 0
    for _ in range(5):
        try:
            seen.extend(batches)
        except error:
            errors += 1
            assert loader.position == 2
    assert (plains(seen), errors) == (expected, 2)


def test_a_seek_after_an_error_passes_over_the_batch(stream, monkeypatch):
    fail_at(monkeypatch, 0, DataError("damaged"), times=9)
    loader = stream.loader()
    batches = iter(loader)
    with pytest.raises(DataError):
        next(batches)
    loader.seek(1)
    assert where(batches) == whole(stream, 0)[1:]


def test_a_loaded_position_outlives_an_error_at_its_first_batch(stream, monkeypatch):
    fail_at(monkeypatch, 2, DataError("unreachable"), times=1)
    loader = stream.loader()
    loader.load_state_dict(loader.state_dict() | {"position": 2})
    with pytest.raises(DataError):
        list(loader)
    assert where(loader) == whole(stream, 0)[2:]


def test_an_interrupt_does_not_pass_for_the_end_of_a_bare_loop(stream, monkeypatch):
    fail_at(monkeypatch, 0, KeyboardInterrupt(), times=1)
    batches = iter(stream)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert where(batches) == whole(stream, 0)


def test_batch_at_and_summary_answer_for_the_epoch_of_the_latest_batch(corpus):
    stream = TokenStream(corpus, PACK, drop_last=True)
    loader = stream.loader()
    for batch in loader.steps(2 * len(loader)):
        assert plains([stream.batch_at(batch.position)]) == plains([batch])
    other = TokenStream(corpus, PACK, drop_last=True)
    first = other.summary()
    other.set_epoch(1)
    assert stream.summary() == other.summary() != first
    assert (stream.epoch, next(iter(stream)).epoch, stream.epoch, stream.batch_at(0).epoch) == (1, 2, 2, 2)


def test_explain_answers_for_an_epoch_that_a_loader_was_given(example_folder):
    stream = TokenStream("corpus/", Pack(64, batch_size=2))
    loader = stream.loader()
    loader.set_epoch(1)
    assert stream.explain(3) == stream.explain(3, epoch=1) != stream.explain(3, epoch=0)
    loader.load_state_dict(loader.state_dict() | {"epoch": 4})
    assert stream.explain(3) == stream.explain(3, epoch=4)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("how", ["seek", "load"])
def test_going_back_during_the_last_batch_stays_in_the_epoch(corpus, how, shuffle):
    loader, seen = TokenStream(corpus, PACK, shuffle=shuffle).loader(), []
    state = loader.state_dict() | {"position": 2}
    for batch in loader:
        seen.append(batch)
        if len(seen) == len(loader):
            loader.seek(2) if how == "seek" else loader.load_state_dict(state)
    assert where(seen) == whole(loader, 0) + whole(loader, 0)[2:]


def test_a_seek_to_the_end_during_the_last_batch_leaves_the_next_epoch_whole(stream):
    loader = stream.loader()
    for batch in loader:
        if batch.position == len(loader) - 1:
            loader.seek(len(loader))
    assert where(loader) == whole(stream, 1)
    loader.seek(1)
    assert where(loader) == whole(stream, 2)[1:]


@pytest.mark.parametrize("passed_over", [2, None])
def test_steps_end_with_a_mixture_that_a_seek_has_shortened(mixture, passed_over):
    loader, seen = mixture.loader(), []
    target = 2 + passed_over if passed_over else len(loader)
    for batch in loader.steps(loader.remaining):
        seen.append(batch.position)
        if batch.position == 1:
            loader.seek(target)
    assert seen == [0, 1, *range(target, len(loader))]


def plain_loader(stream, workers=0, **options):
    return DataLoader(stream, batch_size=None, num_workers=workers, **options)


def ways_to_loop(stream):
    """For each way, a function that gives what the next loop runs over."""
    loader, persistent = stream.loader(), plain_loader(stream, 2, persistent_workers=True)
    return {
        "loader": lambda: loader,
        "new loader": stream.loader,
        "bare": lambda: stream,
        "DataLoader": lambda: plain_loader(stream),
        "workers": lambda: plain_loader(stream, 2),
        "persistent": lambda: persistent,
    }


IN_PROCESS = ["loader", "new loader", "bare", "DataLoader"]
ALL_WAYS = [*IN_PROCESS, "workers", "persistent"]


@pytest.fixture
def rank(corpus):
    return TokenStream(corpus, Pack(64, batch_size=32), dp_rank=0, dp_world_size=2)


@pytest.mark.parametrize("way", ALL_WAYS)
def test_a_loop_after_a_whole_pass_has_the_next_epoch(corpus, stream, way):
    batches, expected = ways_to_loop(stream)[way], TokenStream(corpus, PACK)
    for epoch in range(3):
        expected.set_epoch(epoch)
        assert plains(batches()) == plains(expected)
        assert (stream.epoch, stream.batch_at(0).epoch) == (epoch, epoch)


def test_a_plain_loop_enters_no_adapter_and_walks_no_stack(stream, monkeypatch):
    # transformers imports accelerate in any program. Only earlier tests may have used it, or Lightning.
    monkeypatch.setattr("accelerate.data_loader.GradientState._shared_state", {})
    for name in [name for name in sys.modules if "lightning" in name.partition(".")[0]]:
        monkeypatch.delitem(sys.modules, name)
    entered = set()

    def note(frame, event, argument):
        entered.add(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}")

    sys.setprofile(note)
    try:
        stream.set_epoch(0)
        loader = stream.loader()
        loader.sampler.set_epoch(1)
        seen = [where(batches) for batches in (loader, stream, plain_loader(stream))]
    finally:
        sys.setprofile(None)
    assert seen == [whole(stream, epoch) for epoch in (1, 2, 3)]
    assert "tokenfeed.stream.loading.loop:__next__" in entered
    assert [name for name in entered if ".adapters" in name or name.endswith(":callers")] == []


@pytest.mark.parametrize("started", [False, True], ids=["new workers", "persistent workers"])
def test_workers_go_on_from_a_loop_that_is_still_open(corpus, started):
    stream = TokenStream(corpus, Pack(64, batch_size=32))
    later, unfinished = plain_loader(stream, 2, persistent_workers=True), iter(stream)
    if started:
        list(later)
    seen = where(itertools.islice(unfinished, 5))
    assert seen + where(later) == whole(stream, int(started))


def test_ways_to_loop_go_on_from_each_other(stream):
    ways = ways_to_loop(stream)
    seen = where(itertools.islice(stream, 2))
    for way in ("workers", "new loader", "persistent", "workers", "persistent", "bare"):
        seen += where(ways[way]())
    assert seen + where(plain_loader(stream, 3)) == whole(stream, *range(7))


@pytest.mark.parametrize("way", IN_PROCESS)
def test_a_loop_after_an_early_stop_goes_on_at_the_next_batch(corpus, way):
    stream = TokenStream(corpus, Pack(64, batch_size=16))
    batches = ways_to_loop(stream)[way]
    seen = [batch for _ in range(4) for batch in itertools.islice(batches(), 5)]
    assert where([*seen, *batches()]) == whole(stream, 0)


@pytest.mark.parametrize("way", IN_PROCESS)
def test_only_the_first_look_at_one_batch_starts_again(stream, way):
    batches = ways_to_loop(stream)[way]
    assert [next(iter(batches())).position for _ in range(4)] == [0, 0, 1, 2]


@pytest.mark.parametrize("way", IN_PROCESS)
def test_one_of_several_ranks_may_look_at_a_batch_first(rank, way):
    batches = ways_to_loop(rank)[way]
    first = plains([next(iter(batches()))])
    epoch = plains(batches())
    assert (epoch[:1], len(epoch)) == (first, len(rank))


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("then", ["loop", "set_epoch", "steps"])
def test_a_look_does_not_use_up_a_loaded_position(corpus, shuffle, then):
    loader = TokenStream(corpus, PACK, shuffle=shuffle).loader()
    loader.load_state_dict(loader.state_dict() | {"position": 2})
    next(iter(loader))
    if then == "set_epoch":
        loader.set_epoch(0)
    assert where(loader.steps(len(loader) - 2) if then == "steps" else loader) == whole(loader, 0)[2:]


def test_a_look_uses_up_none_of_the_steps_that_remain_or_are_skipped(mixture):
    loader = mixture.loader()
    next(iter(loader))
    assert loader.remaining == len(loader)
    loader.skip(2)
    assert where(loader.steps(loader.remaining)) == whole(mixture, 0)[2:]


def test_a_pass_over_an_epoch_of_one_batch_is_no_look(corpus):
    stream = TokenStream(corpus, Concat(64, batch_size=4096))
    assert [where(stream) for _ in range(2)] == [[(0, 0)], [(1, 0)]]


@pytest.mark.parametrize("way", ALL_WAYS)
def test_an_unshuffled_stream_starts_again(corpus, way):
    stream = TokenStream(corpus, PACK, shuffle=False, dp_rank=0, dp_world_size=2)
    batches = ways_to_loop(stream)[way]
    first = where(batches())
    assert where(itertools.islice(batches(), 2)) == first[:2] == [(0, 0), (0, 2)]
    assert where(batches()) == first


@pytest.mark.parametrize("way", ALL_WAYS)
def test_on_several_ranks_only_one_loader_counts_epochs(rank, way):
    batches = ways_to_loop(rank)[way]
    list(batches())
    if way != "loader":
        with pytest.raises(UsageError, match=r"stream\.set_epoch\(epoch\)"):
            list(batches())
        rank.set_epoch(1)
    assert [batch.epoch for batch in batches()] == [1] * len(rank)


@pytest.mark.parametrize("way", IN_PROCESS)
def test_on_several_ranks_a_loop_after_an_early_stop_is_refused(rank, way):
    batches = ways_to_loop(rank)[way]
    list(itertools.islice(batches(), 2))
    with pytest.raises(UsageError, match=r"set_epoch\(epoch\).*loader\.steps\(n\)"):
        list(batches())
    if way == "loader":
        assert where(batches().steps(2)) == [(0, 4), (0, 6)]
    rank.set_epoch(0)
    assert len(list(batches())) == len(rank)


@pytest.mark.parametrize("way", ["workers", "persistent"])
def test_a_loop_after_a_part_of_a_pass_through_plain_workers_is_refused(corpus, way):
    stream = TokenStream(corpus, Pack(64, batch_size=16))
    batches = ways_to_loop(stream)[way]
    list(itertools.islice(batches(), 3))
    for again in (batches(), stream, stream.loader()):
        with pytest.raises(UsageError, match=r"workers read ahead.*stream\.set_epoch"):
            list(again)
    stream.set_epoch(1)
    assert where(batches()) == whole(stream, 1)


@pytest.mark.parametrize("late", [False, True])
def test_a_dataset_that_loops_over_the_stream_in_workers_gets_each_epoch_once(stream, late):
    far_ahead = multiprocessing.Event()

    class Thrice(IterableDataset):
        def __iter__(self):
            worker = get_worker_info().id
            if late and worker == 3:
                far_ahead.wait()
            batches = [batch for _ in range(3) for batch in stream]
            far_ahead.set()
            yield from batches

    assert sorted(where(plain_loader(Thrice(), 4))) == whole(stream, 0, 1, 2)


@pytest.mark.parametrize("way", ["loader", "new loader", "bare"])
def test_a_mixture_has_no_second_pass_unless_it_is_told_to(mixture, way):
    batches = ways_to_loop(mixture)[way]
    assert where([*itertools.islice(batches(), 3), *batches()]) == whole(mixture, 0)
    with pytest.raises(UsageError, match="A mixture is one epoch"):
        list(batches())
    mixture.set_epoch(0)
    assert where(batches()) == whole(mixture, 0)


def test_a_fork_and_a_map_have_had_no_loops(rank):
    list(rank)
    for derived in (rank.map(lambda batch: None), rank.fork(4, seed=1)):
        assert where(itertools.islice(derived, 2)) == [(0, 0), (0, 2)]


def test_a_cycle_of_ones_own_has_new_epochs(stream):
    def cycle(loader):
        while cycle:
            yield from loader

    assert where(itertools.islice(cycle(stream.loader()), 2 * len(stream))) == whole(stream, 0, 1)


def test_a_new_iterator_after_stop_iteration_has_the_next_epoch(stream):
    loader, seen = stream.loader(), []
    batches = iter(loader)
    for _ in range(2 * len(loader)):
        try:
            seen.append(next(batches))
        except StopIteration:
            batches = iter(loader)
            seen.append(next(batches))
    assert where(seen) == whole(stream, 0, 1)


def test_zip_goes_on_in_the_longer_of_two_loaders(corpus, stream):
    first, longer = stream.loader(), TokenStream(corpus, Pack(64, batch_size=32)).loader()
    pairs = [pair for _ in range(2) for pair in zip(first, longer, strict=False)]
    assert where(pair[0] for pair in pairs) == whole(stream, 0, 1)
    assert where(pair[1] for pair in pairs) == whole(longer, 0)[: len(pairs)]


@pytest.mark.parametrize("way", ["loader", "bare"])
def test_an_iterator_that_a_newer_one_has_replaced_raises(stream, way):
    batches = ways_to_loop(stream)[way]()
    old = iter(batches)
    next(old), next(old)
    new = iter(batches)
    assert next(new).position == 2
    with pytest.raises(UsageError, match="replaced this one"):
        next(old)
    assert where(new) == whole(stream, 0)[3:]


@pytest.mark.parametrize("workers", [0, 2, 3])
@pytest.mark.parametrize("saved", ["at the last batch", "after the loop"])
def test_torchdata_resumed_at_the_end_of_an_epoch_has_all_of_the_next(corpus, workers, saved):
    def make(**options):
        stream = TokenStream(corpus, Pack(64, batch_size=23), **options)
        return stream, StatefulDataLoader(stream, batch_size=None, num_workers=workers)

    first, loader = make(seed=5)
    state = [loader.state_dict() for _ in loader][-1]
    state = loader.state_dict() if saved == "after the loop" else state
    stream, loader = make()
    loader.load_state_dict(state)
    stream.set_epoch(1)
    assert plains([*loader, *loader]) == plains([*first, *first])


def test_torchdata_refuses_an_epoch_before_that_of_its_state(stream):
    stream.set_epoch(1)
    loader = StatefulDataLoader(stream, batch_size=None)
    loader.load_state_dict([loader.state_dict() for _ in loader][1])
    stream.set_epoch(0)
    with pytest.raises(UsageError, match=r"go on with set_epoch\(1\)"):
        list(loader)


def test_a_version_1_state_leaves_the_other_loaders_in_line_with_batch_at(corpus):
    old, stream, new = (
        TokenStream(corpus, Concat(16, batch_size=50), **more) for more in ({"plan_version": 1}, {}, {})
    )
    other, resumed = stream.loader(), stream.loader()
    resumed.load_state_dict(old.loader().state_dict())
    expected = {resumed: plains(old), other: plains(new)}
    assert expected[resumed] != expected[other]
    for loader in (other, resumed):
        assert plains(loader) == expected[loader] == plains(map(stream.batch_at, range(len(loader))))


@pytest.mark.parametrize("tasks", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_several_tasks_with_no_rank_are_refused(corpus, monkeypatch, tasks):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv(tasks, "1")
    alone = len(TokenStream(corpus, PACK))
    monkeypatch.setenv(tasks, "2")
    with pytest.raises(UsageError, match=f"one of 2 tasks \\({tasks}"):
        len(TokenStream(corpus, PACK))
    assert len(TokenStream(corpus, PACK, dp_rank=0, dp_world_size=1)) == alone
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(TokenStream(corpus, PACK)) == -(-alone // 2)


@pytest.mark.parametrize("how", ["load", "fork at the state", "load after a fork", "load before a seed"])
def test_a_stream_with_no_seed_takes_that_of_a_state(corpus, how):
    def make(**seed):
        stream = TokenStream(corpus, PACK, **seed)
        if how == "load after a fork":
            return stream.fork(1, layout=Pack(64, batch_size=64))
        return stream.fork(4, seed=2) if how == "load before a seed" else stream

    saving, stream, narrow = make(seed=7).loader(), make(), Pack(32, batch_size=128)
    list(saving.steps(3))
    state = saving.state_dict()
    if how == "fork at the state":
        stream, saving = stream.fork(state, layout=narrow), make(seed=7).fork(3, layout=narrow).loader()
        saving.seek(3)
    loader = stream.loader()
    loader.load_state_dict(state)
    assert plains(loader) == plains(saving)
    assert plains([stream.batch_at(0)]) == plains([make(seed=7).batch_at(0)])
    with pytest.raises(UsageError, match=r"seed was 7 and is now 0|other data before it"):
        make(seed=0).loader().load_state_dict(state)
