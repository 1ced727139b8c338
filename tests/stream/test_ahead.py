"""A loop with a step of its own gets its batches from a thread, and behaves as one without."""

import itertools
import os
import shutil
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

from support.batches import plains
from support.corpora import make_documents, varied_lengths, write_corpus
from tokenfeed.shards import DataError, UsageError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.storage.store import LocalStore
from tokenfeed.stream import CausalLM, Concat, Pack, TokenStream

PACK = Pack(16, batch_size=16)


def slowly(batches):
    for batch in batches:
        yield batch
        time.sleep(0.001)


def threads():
    return {each for each in threading.enumerate() if each.name.startswith("tokenfeed")}


@pytest.mark.parametrize("workers", [0, 2])
def test_seek_skip_and_states_count_only_what_the_loop_has_had(corpus, workers):
    stream = TokenStream(corpus, PACK, lanes=3)
    whole, loader, seen = plains(stream), stream.loader(workers), []
    for batch in slowly(loader):
        seen.append(batch)
        assert loader.state_dict()["position"] == (batch.position + 1) % len(whole)
        if batch.position == 9:
            assert any(each.name.startswith("tokenfeed-ahead") for each in threads())
            loader.seek(40)
        if batch.position == 50:
            loader.skip(7)
    assert plains(seen) == whole[:10] + whole[40:51] + whole[58:]


def test_a_function_runs_in_the_loops_own_thread_when_its_batch_is_asked_for(corpus):
    calls = []
    stream = TokenStream(corpus, PACK).map(
        lambda _: calls.append((threading.get_ident(), torch.rand(1).item()))
    )
    torch.manual_seed(0)
    for _ in slowly(stream.loader().steps(30)):
        calls.append((threading.get_ident(), torch.rand(1).item()))
    torch.manual_seed(0)
    assert calls == [(threading.get_ident(), torch.rand(1).item()) for _ in range(60)]


@pytest.mark.parametrize("workers", [0, 2])
def test_damage_that_was_read_ahead_is_raised_at_its_batch_and_can_be_repaired(corpus, tmp_path, workers):
    copy = shutil.copytree(corpus.url, tmp_path / "copy")
    shard = Path(copy, reader_of(corpus).manifest.shards[30].file)
    shard.rename(tmp_path / "away")
    seen, quickly = [], []
    with pytest.raises(DataError, match=shard.name):
        quickly.extend(TokenStream(copy, PACK, shuffle=False))
    batches = iter(TokenStream(copy, PACK, shuffle=False).loader(workers))
    with pytest.raises(DataError, match=shard.name):
        seen.extend(slowly(batches))
    assert len(seen) == len(quickly) > 10
    (tmp_path / "away").rename(shard)
    assert plains([*seen, *batches]) == plains(TokenStream(corpus, PACK, shuffle=False))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_abandoned_loop_leaves_no_thread(corpus, workers):
    before, loader = threads(), TokenStream(corpus, PACK).loader(workers)
    for batch in loader:
        time.sleep(0.001)
        if batch.position == 5:
            started = threads() - before
            break
    for thread in started:
        thread.join(60)
    assert started and not threads() - before


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_child_that_is_forked_in_the_middle_of_a_loop_can_go_on_with_it(corpus):
    stream = TokenStream(corpus, PACK)
    whole, batches = plains(stream), iter(stream.loader())
    for number, _ in enumerate(slowly(itertools.islice(batches, 12)), 1):
        if number % 4 == 0:
            if not (child := os.fork()):
                try:
                    os._exit(int(plains(batches) != whole[number:]))
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
    assert plains(batches) == whole[12:]


@pytest.mark.parametrize("lanes", [1, 4])
def test_workers_never_read_the_same_block(tmp_path, monkeypatch, lanes):
    corpus = write_corpus(tmp_path / "corpus", make_documents(varied_lengths(2000, 64)))
    read, log = LocalStore.read_ranges, tmp_path / "reads"

    def logged(store, ranges):
        with log.open("a") as file:
            file.write("".join(f"{each.name}:{each.start}\n" for each in ranges))
        return read(store, ranges)

    monkeypatch.setattr(LocalStore, "read_ranges", logged)
    list(TokenStream(corpus, Pack(64, batch_size=1), lanes=lanes).loader(3, multiprocessing_context="fork"))
    assert list(Counter(log.read_text().split()).values()) == [1] * reader_of(corpus).block_starts[-1]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_loop_gets_the_same_batches_at_production_sizes(production, workers):
    layout = Concat(2048, batch_size=8, isolate=False)
    stream = TokenStream(production / "long", layout, objective=CausalLM(shift=True), lanes=3)
    loader = stream.loader(workers)
    loader.seek(50)
    for batch in slowly(loader.steps(150)):
        if batch.position % 7 == 0:
            torch.testing.assert_close(dict(batch), dict(stream.batch_at(batch.position)))


def test_a_cpu_as_the_device_changes_nothing(corpus):
    stream = TokenStream(corpus, PACK)
    assert plains(stream.loader(device="cpu")) == plains(stream)


@pytest.mark.parametrize(
    ("device", "message"), [("gpu", "must be one such as"), ("xpu", "has no such device")]
)
def test_a_device_that_is_not_there_is_refused(corpus, device, message):
    with pytest.raises(UsageError, match=message):
        TokenStream(corpus, PACK).loader(device=device)
