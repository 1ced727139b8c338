"""The ways in which people loop over a loader or a stream. Each is right, or warns."""

import contextlib
import itertools

import pytest
from torch.utils.data import DataLoader

from support.batches import plains
from tokenfeed.shards import DataError
from tokenfeed.stream import Mix, Pack, TokenStream
from tokenfeed.stream.reading.pipeline import Pipeline

pytestmark = pytest.mark.filterwarnings("error:This loop", "error:itertools.cycle")
PACK = Pack(64, batch_size=128)


@pytest.fixture
def stream(corpus):
    return TokenStream(corpus, PACK)


@pytest.fixture
def mixture(corpus):
    return TokenStream(Mix({corpus: 1}, tokens=60_000), PACK)


def where(batches):
    return [(batch.epoch, batch.position) for batch in batches]


def whole(stream, *epochs):
    return [(epoch, position) for epoch in epochs for position in range(len(stream))]


def fail_at(monkeypatch, position, error, times):
    read_steps, failures = Pipeline.read_steps, [error] * times

    def failing(*arguments):
        for rows in read_steps(*arguments):
            if rows.position == position and failures:
                raise failures.pop()
            yield rows

    monkeypatch.setattr(Pipeline, "read_steps", failing)


@pytest.mark.parametrize("counted", [False, True], ids=["epoch", "steps"])
@pytest.mark.parametrize(
    ("error", "workers"), [(DataError, 0), (KeyboardInterrupt, 0), (DataError, 2)], ids=str
)
def test_next_after_an_error_tries_the_batch_again(stream, monkeypatch, error, workers, counted):
    expected = plains(stream)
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
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            next(batches)


def test_batch_at_and_summary_answer_for_the_epoch_of_the_latest_batch(corpus):
    stream = TokenStream(corpus, PACK, drop_last=True)
    loader = stream.loader()
    for batch in loader.steps(2 * len(loader)):
        assert plains([stream.batch_at(batch.position)]) == plains([batch])
    other = TokenStream(corpus, PACK, drop_last=True)
    first = other.summary()
    other.set_epoch(1)
    assert stream.summary() == other.summary() != first
    assert (stream.epoch, next(iter(stream.loader())).epoch, next(iter(stream)).epoch) == (0, 0, 0)
    assert stream.batch_at(0).epoch == 0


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


@pytest.mark.parametrize("own", [True, False], ids=["loader", "bare"])
@pytest.mark.parametrize(("source", "taken"), [("mixture", 1), ("mixture", 3), ("stream", 3)])
def test_a_loop_after_a_break_starts_again_and_warns(request, source, taken, own):
    stream = request.getfixturevalue(source)
    batches = stream.loader() if own else stream
    list(itertools.islice(batches, taken))
    with pytest.warns(UserWarning, match="epoch again") as caught:
        assert where(batches) == whole(stream, 0)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("own", [True, False], ids=["loader", "bare"])
def test_one_look_is_free_and_a_new_iterator_for_each_step_warns(stream, own):
    batches = stream.loader() if own else stream
    next(iter(batches)), next(iter(batches))
    with pytest.warns(UserWarning, match="epoch again"):
        next(iter(batches))


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_look_that_uses_up_a_loaded_position_warns(corpus, shuffle):
    loader = TokenStream(corpus, PACK, shuffle=shuffle).loader()
    loader.load_state_dict(loader.state_dict() | {"position": 2})
    next(iter(loader))
    with pytest.warns(UserWarning, match="epoch again"):
        next(iter(loader))


def test_a_restart_that_is_meant_does_not_warn(corpus, mixture):
    evaluation, loader = TokenStream(corpus, PACK, shuffle=False).loader(), mixture.loader()
    for _ in range(3):
        loader.seek(0)
        for each in (evaluation, loader):
            assert where(itertools.islice(each, 2)) == [(0, 0), (0, 1)]


@pytest.mark.parametrize("own", [True, False], ids=["loader", "bare"])
def test_cycle_warns(stream, own):
    batches = itertools.cycle(stream.loader() if own else stream)
    with pytest.warns(UserWarning, match=r"itertools.cycle keeps every batch.*steps\(n\)"):
        next(batches)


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


def test_zip_is_right_with_equal_lengths_and_warns_of_the_longer(corpus, stream):
    first, second = stream.loader(), TokenStream(corpus, PACK, seed=1).loader()
    for epoch in range(2):
        assert [where(each) for each in zip(*zip(first, second), strict=True)] == [whole(stream, epoch)] * 2  # noqa: B905
    longer = TokenStream(corpus, Pack(64, batch_size=32)).loader()
    list(zip(first, longer, strict=False))
    with pytest.warns(UserWarning, match="epoch again"):
        list(zip(first, longer, strict=False))


def test_two_loops_over_one_loader_at_once_warn(stream):
    loader = stream.loader()
    with pytest.warns(UserWarning, match="one loader at once"):
        list(zip(loader, loader, strict=False))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("told", [True, False], ids=["set_epoch", "forgotten"])
def test_a_plain_dataloader_warns_unless_it_is_given_each_epoch(stream, workers, told):
    """A worker's warning reaches the loop as an error, because this file makes it one."""
    loader = DataLoader(stream, batch_size=None, num_workers=workers)
    list(loader)
    if told:
        stream.set_epoch(1)
    with contextlib.nullcontext() if told else pytest.raises(UserWarning, match=r"stream.set_epoch\(epoch\)"):
        assert where(loader) == whole(stream, 1)
