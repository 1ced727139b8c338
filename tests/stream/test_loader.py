"""Loaders, workers, epochs and ranks."""

import copy
import itertools
import multiprocessing
import pickle

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from support.batches import plains, rejoin
from tokenfeed.shards import UsageError
from tokenfeed.stream import Bucket, Pack, TokenStream

PACK = Pack(16, batch_size=64)


def epoch(corpus, number, layout=PACK, **options):
    stream = TokenStream(corpus, layout, **options)
    stream.set_epoch(number)
    return plains(stream)


@pytest.mark.usefixtures("forkserver")
@pytest.mark.parametrize(
    ("kind", "start", "count"),
    [
        *itertools.product(["loader", "DataLoader"], ["fork", "forkserver"], [2]),
        # Each spawned worker imports torch. tests/shards/test_remote_training.py spawns those of a loader.
        ("DataLoader", "spawn", 1),
    ],
)
def test_persistent_workers_follow_set_epoch(corpus, kind, start, count):
    stream = TokenStream(corpus, PACK, dp_rank=1, dp_world_size=2)
    options = {"num_workers": count, "persistent_workers": True, "multiprocessing_context": start}
    loader = stream.loader(**options) if kind == "loader" else DataLoader(stream, batch_size=None, **options)
    expected = [epoch(corpus, number, dp_rank=1, dp_world_size=2) for number in range(3)]
    assert expected[0] != expected[1]
    for number in (0, 1):
        stream.set_epoch(number)
        assert plains(loader) == expected[number]
    stream.set_epoch(5)
    next(iter(loader))
    stream.set_epoch(2)
    assert plains(loader) == expected[2]


@pytest.mark.parametrize("lanes", [1, 5])
def test_workers_give_one_rank_of_several_its_batches(corpus, layout, lanes):
    stream = TokenStream(corpus, layout, lanes=lanes, dp_rank=2, dp_world_size=3)
    assert plains(stream.loader(num_workers=3)) == plains(stream)


def test_each_epoch_has_the_same_length_and_tokens_in_a_new_order(corpus, documents, layout):
    loader = TokenStream(corpus, layout).loader()
    epochs = [list(loader) for _ in range(3)]
    assert [len(batches) for batches in epochs] == [len(loader)] * 3
    assert [rejoin(batches) for batches in epochs] == [documents] * 3
    assert plains(epochs[2]) == epoch(corpus, 2, layout) != plains(epochs[1])


def test_bucket_brings_other_pieces_together_in_each_epoch(corpus):
    first, second = (
        {
            frozenset(piece[3:5] for piece in batch["pieces"])
            for batch in epoch(corpus, number, Bucket(16, batch_size=5))
        }
        for number in (0, 1)
    )
    assert len(first & second) < len(first) / 10


def test_an_unshuffled_loader_repeats_its_epoch(corpus):
    loader = TokenStream(corpus, PACK, shuffle=False).loader()
    assert plains(loader) == plains(loader) == epoch(corpus, 0, shuffle=False)
    assert (loader.epoch, loader.remaining) == (0, 0)


def test_the_epoch_can_be_set_between_iter_and_the_first_batch(corpus):
    loader = TokenStream(corpus, PACK).loader()
    batches = iter(loader)
    loader.sampler.set_epoch(4)
    assert plains(batches) == epoch(corpus, 4)


def test_a_newer_loop_takes_over_the_persistent_workers_of_an_older_one(corpus):
    loader = TokenStream(corpus, PACK).loader(num_workers=2, persistent_workers=True)
    older = iter(loader)
    assert plains([*itertools.islice(older, 3), *loader]) == epoch(corpus, 0)
    with pytest.raises(UsageError, match="replaced this one"):
        next(older)


def test_batches_share_no_memory(corpus):
    batches = iter(TokenStream(corpus, PACK).loader())
    for batch, expected in zip(batches, epoch(corpus, 0), strict=True):
        assert plains([batch]) == [expected]
        for key in ("input_ids", "labels", "position_ids"):
            batch[key].fill_(-1)


def test_a_loop_leaves_the_random_state_alone(corpus):
    before = torch.get_rng_state()
    list(TokenStream(corpus, PACK).loader(num_workers=1))
    assert torch.equal(torch.get_rng_state(), before)


def test_breaking_out_ends_the_workers(corpus):
    before = set(multiprocessing.active_children())
    for _ in TokenStream(corpus, PACK).loader(num_workers=2):
        started = [psutil.Process(each.pid) for each in set(multiprocessing.active_children()) - before]
        break
    assert len(started) == 2
    assert not psutil.wait_procs(started, timeout=30)[1]


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_pin_memory_pins_where_there_is_an_accelerator(corpus):
    batches = list(TokenStream(corpus, PACK).loader(pin_memory=True, num_workers=1))
    assert plains(batches) == epoch(corpus, 0)
    assert batches[0]["labels"].is_pinned() == torch.cuda.is_available()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda stream: pickle.loads(pickle.dumps(stream))])
def test_a_copy_has_its_own_epoch(corpus, duplicate):
    stream = TokenStream(corpus, PACK)
    stream.set_epoch(1)
    other = duplicate(stream)
    stream.set_epoch(2)
    loader = DataLoader(other, batch_size=None, num_workers=1, persistent_workers=True)
    assert plains(loader) == epoch(corpus, 1)
    other.set_epoch(3)
    assert (plains(loader), plains(stream)) == (epoch(corpus, 3), epoch(corpus, 2))


@pytest.mark.parametrize("options", [{}, {"batch_size": 8}, {"num_workers": 1}])
def test_a_dataloader_that_batches_again_says_what_to_write(corpus, options):
    with pytest.raises(UsageError, match=r"DataLoader\(stream, batch_size=None\)"):
        next(iter(DataLoader(TokenStream(corpus, PACK), **options)))


@pytest.mark.parametrize(
    ("option", "message"),
    [({"in_order": False}, "in order"), ({"batch_size": 8}, "in the layout"), ({"sampler": [1]}, "It takes")],
)
def test_loader_options_that_would_break_the_order_are_refused(corpus, option, message):
    with pytest.raises(UsageError, match=message):
        TokenStream(corpus, PACK).loader(num_workers=1, **option)


def test_the_rank_comes_from_the_environment_and_may_not_change(corpus, monkeypatch):
    stream = TokenStream(corpus, PACK)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert plains(iter(stream)) == epoch(corpus, 0, dp_rank=2, dp_world_size=3)
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(UsageError, match="first used as rank 2 of 3, and the process is now rank 2 of 4"):
        len(stream)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        ({"RANK": "1"}, "WORLD_SIZE is not set"),
        ({"RANK": "x", "WORLD_SIZE": "2"}, "RANK must be a whole number"),
    ],
)
def test_half_an_environment_is_refused(corpus, monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=message):
        len(TokenStream(corpus, PACK))
