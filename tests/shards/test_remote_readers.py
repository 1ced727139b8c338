"""Readers leave nothing behind, however they end, and hold few files open."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from support.batches import plains, rejoin
from support.corpora import make_documents, varied_lengths, write_corpus
from support.processes import Script
from support.servers import copy_corpus, serve_folder
from tokenfeed.shards.storage.opening import open_store
from tokenfeed.stream import Pack, TokenStream

# It reads one batch from each corpus, says so, and reads the rest when a line arrives.
READER = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
from tokenfeed.stream import Pack, TokenStream

loops = [iter(TokenStream(url, Pack(16, batch_size=4)).loader(int(sys.argv[1]))) for url in sys.argv[2:]]
firsts = [next(loop) for loop in loops]
print("reading", flush=True)
sys.stdin.readline()
epochs = [[first, *loop] for first, loop in zip(firsts, loops)]
print(json.dumps([[batch["input_ids"].tolist() for batch in epoch] for epoch in epochs]))
"""


@pytest.fixture
def start_reader(tmp_path, forkserver):
    """Readers share a plan cache and a folder for temporary files, as those of one user do."""
    (tmp_path / "temporary").mkdir()
    folders = {"TMPDIR": str(tmp_path / "temporary"), "TOKENFEED_CACHE": str(tmp_path / "cache")}
    started = []

    def start(workers, *urls, fresh=False):
        words, env = [READER, str(workers), *map(str, urls)], os.environ | folders | {"no_proxy": "127.0.0.1"}
        if fresh:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            started.append(subprocess.Popen([sys.executable, "-c", *words], env=env, **pipes))
        else:
            started.append(Script(forkserver, *words, env=env))
        return started[-1]

    yield start
    for reader in started:
        reader.kill()
        reader.wait()


def finish(reader):
    print("go", file=reader.stdin, flush=True)
    output = reader.stdout.read()
    assert reader.wait() == 0
    return json.loads(output.splitlines()[-1])


def rows_of(folder, documents):
    batches = list(TokenStream(folder, Pack(16, batch_size=4)).loader())
    assert rejoin(batches) == documents
    return [batch["input_ids"].tolist() for batch in batches]


def contents(*locations):
    return [{name: store.read(name) for name in store.names("")} for store in map(open_store, locations)]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_after_kill_9_two_readers_at_once_need_no_clean_up(tmp_path, bucket, start_reader):
    documents, folder = make_documents(varied_lengths(150, 70)), tmp_path / "corpus"
    write_corpus(folder, documents, shard_blocks=32)
    copy_corpus(folder, bucket)
    before = contents(folder, bucket)

    victim = start_reader(2, folder, bucket, fresh=True)
    assert victim.stdout.readline() == "reading\n"
    workers = psutil.Process(victim.pid).children(recursive=True)
    mapped = {each.path for process in workers for each in process.memory_maps()}
    assert len(workers) >= 4
    victim.kill()
    victim.wait()

    readers = [start_reader(count, folder, bucket) for count in (0, 2)]
    assert [reader.stdout.readline() for reader in readers] == ["reading\n"] * 2
    assert [finish(reader) for reader in readers] == [[rows_of(folder, documents)] * 2] * 2
    deadline = time.monotonic() + 120
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert list(filter(is_alive, workers)) == []
    assert [path for path in mapped if path.startswith("/dev/shm/") and os.path.exists(path)] == []
    assert [path for path in (tmp_path / "temporary").rglob("*") if path.is_file()] == []
    assert contents(folder, bucket) == before


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_breaking_out_of_a_loop_does_not_disturb_the_next(tmp_path, bucket, options):
    documents = make_documents(varied_lengths(100, 70))
    expected = plains(TokenStream(write_corpus(tmp_path, documents, shard_blocks=32), Pack(16, batch_size=4)))
    copy_corpus(tmp_path, bucket)
    others = set(psutil.Process().children())
    loader = TokenStream(bucket, Pack(16, batch_size=4)).loader(**options)
    for _ in range(2):
        for _ in loader:
            break
    kept = set(psutil.Process().children()) - others
    assert len(kept) == (2 if "persistent_workers" in options else 0)
    loader.set_epoch(0)
    assert plains(loader) == expected


def test_2000_shards_on_disk_and_300_on_the_web_stream_with_256_open_files(
    tmp_path, start_reader, monkeypatch
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    expected = []
    for count in (2000, 300):
        documents = [[1 + number // 999, 1 + number % 999, 0] for number in range(count)]
        write_corpus(tmp_path / str(count), documents, block_tokens=4, shard_blocks=1)
        assert len(os.listdir(tmp_path / f"{count}/shards")) == count
        expected.append(rows_of(tmp_path / str(count), documents))
    with serve_folder(tmp_path / "300") as url:
        assert finish(start_reader(0, tmp_path / "2000", url)) == expected
