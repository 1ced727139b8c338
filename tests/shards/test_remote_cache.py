"""`cache_dir`: what is downloaded again, whatever befalls the folder and the processes that share it."""

import contextlib
import errno
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest

from support.batches import plains, without_history
from support.corpora import make_documents, varied_lengths, write_corpus
from support.proxy import Proxy
from support.servers import KEY, SECRET, copy_corpus, s3_endpoint, serve_folder
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.storage import block_cache
from tokenfeed.shards.storage.block_cache import open_cache
from tokenfeed.stream import Mix, Pack, TokenStream
from tokenfeed.tools.cli import main

pytestmark = pytest.mark.usefixtures("quick_retries")

DOCUMENTS = make_documents(varied_lengths(80, 70))
LAYOUT = Pack(16, batch_size=4)
FORK = multiprocessing.get_context("fork")
#: The corpora "large" and "other" have so many blocks of production size. Each block takes about 50 KB.
BLOCKS = 48
BLOCK_BYTES = 51_200


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    write_corpus(folder / "small", DOCUMENTS, shard_blocks=16)
    write_corpus(folder / "second", make_documents(varied_lengths(30, 70), salt=5), shard_blocks=16)
    for seed, name in enumerate(["large", "other"]):
        ids = np.random.default_rng(seed).integers(1, 1000, (BLOCKS, 32_768))
        write_corpus(folder / name, list(ids), block_tokens=32_768, shard_blocks=8)
    with serve_folder(folder) as upstream:
        yield SimpleNamespace(folder=folder, upstream=upstream)


@pytest.fixture
def web(site):
    with Proxy(site.upstream) as proxy:
        yield proxy


def downloads(proxy):
    """The files asked for since the last call, but for manifests and for plans that may be stored."""
    paths = [path for _, path, _ in proxy.requests if "manifest" not in path and "/plans/" not in path]
    proxy.requests.clear()
    return paths


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)


def size_of(folder):
    return sum(path.stat().st_size for path in files_in(folder))


def read_blocks(corpus, seed=None):
    """Every block's bytes, fetched one at a time: in order, or in the order that `seed` gives."""
    reader = reader_of(corpus)
    numbers = list(range(reader.block_starts[-1]))
    if seed is not None:
        random.Random(seed).shuffle(numbers)
    found = {number: reader.fetch(np.array([number]))[0].data for number in numbers}
    return [found[number] for number in sorted(found)]


def as_lists(corpus):
    return [ids.tolist() for ids in corpus]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.heavy)])
def test_a_second_epoch_and_a_second_run_download_nothing(site, web, tmp_path, workers):
    def epoch(stream, number, workers=0):
        stream.set_epoch(number)
        return plains(stream.loader(workers))

    local = TokenStream(site.folder / "small", LAYOUT, lanes=2)
    stream = TokenStream(f"{web.url}/small", LAYOUT, lanes=2, cache_dir=tmp_path)
    assert epoch(stream, 0, workers) == epoch(local, 0)
    assert downloads(web)
    assert epoch(stream, 1, workers) == epoch(local, 1)
    assert epoch(TokenStream(f"{web.url}/small", LAYOUT, lanes=2, cache_dir=tmp_path), 2) == epoch(local, 2)
    assert epoch(pickle.loads(pickle.dumps(stream)), 3) == epoch(local, 3)
    assert downloads(web) == []
    local.set_epoch(2)
    assert without_history(stream.loader().state_dict()) == without_history(local.loader().state_dict())


@pytest.mark.heavy
def test_views_mixtures_and_forks_read_through_the_streams_cache(site, web, tmp_path):
    def run(root, **cache):
        view = Corpus(f"{root}/small").select(fraction=0.5)
        stream = TokenStream(view, LAYOUT, **cache)
        return plains(stream.fork(3, source=Mix({view: 1, f"{root}/second": 1}, tokens=3000)))

    expected = run(site.folder)
    assert run(web.url, cache_dir=tmp_path) == expected
    assert {path.split("/")[1] for path in downloads(web) if ".tar" in path} == {"small", "second"}
    assert run(web.url, cache_dir=tmp_path) == expected
    assert [path for path in downloads(web) if ".tar" in path] == []


def test_the_toml_file_and_the_flags_name_a_cache(web, tmp_path, capsys):
    layout = 'layout = { type = "Pack", seq_len = 16, batch_size = 4 }'
    text = f'source = "{web.url}/small"\ncache_dir = "copies"\ncache_limit = "1.5 MiB"\n{layout}'
    (tmp_path / "stream.toml").write_text(text)
    list(TokenStream.from_config(tmp_path / "stream.toml"))
    assert downloads(web) and files_in(tmp_path / "copies")
    words = ["plan", f"{web.url}/small", "--seq-len", "16", "--batch-size", "4"]
    assert main([*words, "--cache-dir", str(tmp_path / "copies"), "--cache-limit", "2GB"]) == 0
    assert downloads(web) == []
    assert main([*words, "--cache-limit", "2GB"]) == 2
    assert "give --cache-dir too" in capsys.readouterr().err


def test_a_local_corpus_is_not_copied(site, tmp_path):
    assert as_lists(Corpus(site.folder / "small", cache_dir=tmp_path)) == DOCUMENTS
    assert list(tmp_path.iterdir()) == []


def test_limits_are_read_as_people_write_them():
    given = [None, 10**6, 2e9, "500000", "200GB", "1.5 tb", "64MiB", "10G"]
    expected = [10**11, 10**6, 2 * 10**9, 500_000, 2 * 10**11, 15 * 10**11, 64 << 20, 10**10]
    assert [open_cache("cache", limit).limit for limit in given] == expected


@pytest.mark.parametrize("limit", [0, -1, 100, True, "", "lots", "10%", "1,5GB", float("inf")])
def test_a_limit_that_is_no_size_is_refused(limit):
    with pytest.raises(UsageError, match=r'must be a size .* cache_limit="200GB"'):
        Corpus("corpus", cache_dir="cache", cache_limit=limit)


@pytest.mark.parametrize("folder", ["s3://bucket/cache", "", True])
def test_a_cache_that_is_no_folder_is_refused(folder):
    with pytest.raises(UsageError, match="must be the path of a local folder"):
        Corpus("corpus", cache_dir=folder)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data, other: data[: len(data) // 2],
        lambda data, other: data[:5],
        lambda data, other: bytes(len(data)),
        lambda data, other: b"\xff" * len(data),
        lambda data, other: data[16:32] + data[:16] + data[32:],
        lambda data, other: other,
    ],
    ids=["a bit", "cut", "cut short", "zeros", "ones", "swapped entries", "swapped files"],
)
def test_damage_in_the_cache_is_fetched_again_once(web, tmp_path, damage):
    def read():
        corpus = Corpus(f"{web.url}/small", cache_dir=tmp_path)
        return as_lists(corpus), corpus.origin(7).line

    assert read() == (DOCUMENTS, 8)
    files = files_in(tmp_path)
    contents = [path.read_bytes() for path in files]
    for number, path in enumerate(files):
        path.write_bytes(damage(contents[number], contents[number - 1]))
    downloads(web)
    assert read() == (DOCUMENTS, 8)
    assert len(set(downloads(web))) == len(files)
    assert read() == (DOCUMENTS, 8)
    assert downloads(web) == []


def test_damage_at_the_origin_is_named_and_not_kept_and_verify_sees_past_the_cache(tmp_path):
    shard = reader_of(write_corpus(tmp_path / "corpus", DOCUMENTS)).manifest.shards[-1].file
    path = tmp_path / "corpus" / shard
    good = path.read_bytes()
    with serve_folder(tmp_path / "corpus") as upstream, Proxy(upstream) as proxy:
        corpus = Corpus(proxy.url, cache_dir=tmp_path / "cache")
        path.write_bytes(good[:540] + bytes([good[540] ^ 1]) + good[541:])
        with pytest.raises(DataError, match=f"{proxy.url}/{shard} is damaged: block 0"):
            as_lists(corpus)
        path.write_bytes(good)
        downloads(proxy)
        assert as_lists(corpus) == DOCUMENTS
        assert downloads(proxy) == [f"/{shard}"]

        index = reader_of(corpus).manifest.shards[0].index_file
        corpus.origin(0)
        (tmp_path / "corpus" / index).write_bytes(b"damaged")
        with pytest.raises(DataError, match=f"{index} is damaged"):
            corpus.verify()


def test_a_corpus_that_is_built_anew_gets_nothing_of_the_old_one(tmp_path):
    with serve_folder(tmp_path / "corpus") as url:
        for documents in (DOCUMENTS, DOCUMENTS[::-1]):
            write_corpus(tmp_path / "corpus", documents)
            assert as_lists(Corpus(url, cache_dir=tmp_path / "cache")) == documents


@pytest.mark.parametrize("seeds", [(None, None, None), (1, 2, 3)], ids=["in order", "shuffled"])
def test_a_cache_of_half_the_corpus_serves_half_of_each_later_epoch(site, web, tmp_path, seeds):
    limit, counts = BLOCK_BYTES * BLOCKS // 2, []
    expected = read_blocks(Corpus(site.folder / "large"))
    for seed in seeds:
        assert (
            read_blocks(Corpus(f"{web.url}/large", cache_dir=tmp_path, cache_limit=limit), seed) == expected
        )
        counts.append(sum(".tar" in path for path in downloads(web)))
        assert size_of(tmp_path) <= limit
    assert counts[0] == BLOCKS and counts[1] == counts[2] == pytest.approx(BLOCKS / 2, abs=2)


def test_an_earlier_runs_corpus_gives_way_and_only_the_caches_own_files_go(web, tmp_path):
    cache = {"cache_dir": tmp_path, "cache_limit": BLOCK_BYTES * (BLOCKS + 4)}
    read_blocks(Corpus(f"{web.url}/other", **cache))
    [inner], name = tmp_path.iterdir(), f"{'0' * 32}-{'1' * 32}"
    foreign = [tmp_path / name, inner / "notes.txt", inner / f"{name}.bak", inner / f"{name[:-1]}2" / name]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (inner / name).symlink_to(foreign[0])
    time.sleep(0.05)

    corpus = Corpus(f"{web.url}/large", **cache)
    read_blocks(corpus)
    downloads(web)
    read_blocks(corpus)
    assert downloads(web) == []
    assert size_of(tmp_path) <= cache["cache_limit"]

    # A lower limit takes hold even though nothing more is to be written.
    Corpus(f"{web.url}/large", cache_dir=tmp_path, cache_limit=500_000)
    assert 400_000 < size_of(tmp_path) <= 500_000
    assert [path.read_text() for path in [*foreign, inner / name]] == ["mine"] * 5


@pytest.mark.heavy
def test_a_corpus_in_use_stays_until_it_has_been_idle_for_an_hour(web, tmp_path):
    cache = {"cache_dir": tmp_path, "cache_limit": BLOCK_BYTES * (BLOCKS + 4)}
    second, first = (Corpus(f"{web.url}/{name}", **cache) for name in ("large", "other"))
    for corpus in (first, second):
        read_blocks(corpus)
    downloads(web)
    read_blocks(first)
    assert downloads(web) == []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(block_cache, "IDLE_SECONDS", 0)
        patch.setattr(block_cache, "_spaces", {})
        read_blocks(second)
    downloads(web)
    read_blocks(second)
    assert downloads(web) == []


@contextlib.contextmanager
def readers(corpus, expected, count):
    """Processes that each read all blocks in an order of their own, and exit with 0 if they were right."""

    def read(seed):
        assert read_blocks(corpus, seed) == expected

    started = [FORK.Process(target=read, args=(seed,)) for seed in range(count)]
    try:
        for process in started:
            process.start()
        yield started
    finally:
        for process in started:
            process.kill()


def exit_codes(processes):
    return [process.join(300) or process.exitcode for process in processes]


@pytest.mark.heavy
def test_the_limit_holds_with_six_writers(site, web, tmp_path):
    corpus = Corpus(f"{web.url}/large", cache_dir=tmp_path, cache_limit="700KB")
    with readers(corpus, read_blocks(Corpus(site.folder / "large")), 6) as started:
        assert exit_codes(started) == [0] * 6
    assert 700_000 - 2 * BLOCK_BYTES < size_of(tmp_path) <= 700_000 + 6 * BLOCK_BYTES


@pytest.mark.heavy
def test_killed_and_stopped_writers_hold_nobody_up(site, web, tmp_path):
    expected = read_blocks(Corpus(site.folder / "large"))
    corpus = Corpus(f"{web.url}/large", cache_dir=tmp_path)

    def halt(how):
        # Between the two steps of a write: the block is appended, and its entry is not yet filled in.
        os.pwrite = lambda *_: os.kill(os.getpid(), how)
        read_blocks(corpus)

    killed, stopped = (FORK.Process(target=halt, args=(how,)) for how in (signal.SIGKILL, signal.SIGSTOP))
    killed.start()
    assert exit_codes([killed]) == [-signal.SIGKILL]
    stopped.start()
    try:
        os.waitid(os.P_PID, stopped.pid, os.WSTOPPED)
        with readers(corpus, expected, 3) as started:
            web.inject(None, times=20)
            web.inject(started[0].kill)
            assert exit_codes(started)[1:] == [0, 0]
    finally:
        stopped.kill()
    downloads(web)
    assert read_blocks(corpus) == expected
    assert downloads(web) == []


def test_a_folder_that_cannot_be_made_costs_one_warning(web, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.warns(UserWarning, match="cannot be written: Not a directory") as caught:
        assert as_lists(Corpus(f"{web.url}/small", cache_dir=tmp_path / "file")) == DOCUMENTS
    assert sum("cache" in str(each.message) for each in caught) == 1


def test_a_read_only_cache_serves_what_it_has(web, tmp_path, monkeypatch):
    def read_only(path, flags, *more, real=os.open):
        if flags & (os.O_WRONLY | os.O_RDWR) and str(path).startswith(str(tmp_path)):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real(path, flags, *more)

    corpus = Corpus(f"{web.url}/small", cache_dir=tmp_path)
    reader_of(corpus).fetch(np.arange(reader_of(corpus).block_starts[1]))
    [first] = (path for path in downloads(web) if ".tar" in path)
    monkeypatch.setattr(os, "open", read_only)
    with pytest.warns(UserWarning, match="cannot be written: Read-only file system"):
        assert as_lists(corpus) == DOCUMENTS
    assert first not in downloads(web)


def test_writes_that_the_system_cuts_short_lose_nothing(site, web, tmp_path):
    expected = read_blocks(Corpus(site.folder / "large"))
    corpus = Corpus(f"{web.url}/large", cache_dir=tmp_path)

    def read():
        # As on a full disk, one write is cut in its middle and the next one fails.
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.warns(UserWarning, match="cannot be written: File too large"):
            assert read_blocks(corpus) == expected

    (process := FORK.Process(target=read)).start()
    assert exit_codes([process]) == [0]
    assert read_blocks(corpus) == expected


def test_the_last_of_a_disk_is_left_to_checkpoints(web, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**11, free=4 * 10**9))
    with pytest.warns(UserWarning, match="its disk is nearly full"):
        assert as_lists(Corpus(f"{web.url}/small", cache_dir=tmp_path)) == DOCUMENTS
    assert files_in(tmp_path) == []


def test_the_folder_may_be_deleted_in_the_middle_of_a_run(web, tmp_path):
    corpus = Corpus(f"{web.url}/small", cache_dir=tmp_path / "cache")
    assert as_lists(corpus) == DOCUMENTS
    shutil.rmtree(tmp_path / "cache")
    assert as_lists(corpus) == DOCUMENTS
    downloads(web)
    assert as_lists(corpus) == DOCUMENTS
    assert downloads(web) == []


def test_copies_of_a_corpus_share_a_cache_that_holds_no_address_or_credential(site, web, bucket, tmp_path):
    copy_corpus(site.folder / "small", bucket)
    with Proxy(s3_endpoint()) as proxy:
        options = {"endpoint_url": proxy.url, "key": KEY, "secret": SECRET}
        assert as_lists(Corpus(bucket, storage_options=options, cache_dir=tmp_path)) == DOCUMENTS
    signed = Corpus(web.url.replace("://", "://me:pass-word@") + "/small?sig=nature", cache_dir=tmp_path)
    assert as_lists(signed) == DOCUMENTS
    assert downloads(web) == []
    signed.origin(0)
    stored = b"".join(path.name.encode() + path.read_bytes() for path in files_in(tmp_path))
    assert [
        text for text in (KEY, SECRET, "pass-word", "nature", "127.0", "s3:") if text.encode() in stored
    ] == []
