"""What tokenfeed leaves on a disk is bounded: the user's cache, and the files of killed commands."""

import contextlib
import os
import signal

import pytest

from support.chats import byte_tokenizer
from support.corpora import make_documents, write_corpus
from tokenfeed.shards import UsageError
from tokenfeed.shards.storage.block_cache import open_cache
from tokenfeed.shards.storage.cache import user_cache
from tokenfeed.shards.views import choice
from tokenfeed.tools import export_megatron
from tokenfeed.tools.cli import main
from tokenfeed.tools.editing.megatron import IndexWriter


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENFEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TOKENFEED_CACHE_LIMIT", "3.5KB")
    return user_cache()


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus", make_documents([30] * 40))


def test_the_cache_gives_up_what_was_used_longest_ago_and_nothing_of_the_users(cache):
    ours = [f"{folder}/{at:032x}.zst" for at, folder in enumerate(["plans", "totals", "tokenizers", "plans"])]
    theirs = ["plans/notes.txt", f"shards/{0:032x}.tar"]
    for age, name in enumerate([*theirs, *ours[:3]]):
        cache.write(name, bytes(1000))
        os.utime(cache.path(name), (age, age))
    cache.read(ours[0])
    cache.write(ours[3], bytes(1000))
    assert cache.names("") == sorted([*theirs, ours[0], ours[2], ours[3]])


@pytest.mark.parametrize("limit", [0, 3500])
def test_views_are_right_while_the_cache_stays_within_its_limit(cache, corpus, monkeypatch, limit):
    monkeypatch.setenv("TOKENFEED_CACHE_LIMIT", str(limit))
    monkeypatch.setattr(choice, "_WORTH_CACHING", 0)
    for number in [*range(20), *range(20)]:
        assert corpus.select(documents=[number]).documents.tolist() == [number]
        assert sum(os.path.getsize(cache.path(name)) for name in cache.names("")) <= limit
    assert bool(cache.names("")) == bool(limit)


def test_a_limit_that_is_no_size_is_refused(cache, monkeypatch):
    monkeypatch.setenv("TOKENFEED_CACHE_LIMIT", "lots")
    with pytest.raises(UsageError, match="TOKENFEED_CACHE_LIMIT is 'lots'"):
        cache.write("plans/a", b"")


@pytest.mark.parametrize(("size", "most"), [("1KB", 1000), ("1k", 1000), ("1KiB", 1024)])
def test_a_size_means_the_same_in_every_option(tmp_path, size, most):
    assert open_cache(tmp_path, f"100{size[1:]}").limit == 100 * most
    (tmp_path / "a.txt").write_text("a" * 1010 + "\n")
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    words = ["build", "a.txt", "--out", "out", "--tokenizer", "tokenizer.json", "--workers", "1"]
    with contextlib.chdir(tmp_path):
        assert main([*words, "--max-record-bytes", size]) == (most < 1010)


def kill_an_export(corpus, prefix):
    if not (child := os.fork()):
        try:
            IndexWriter.add = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            export_megatron(corpus, prefix)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="Only Linux has files without a name.")
def test_a_killed_command_leaves_no_file(corpus, tmp_path):
    kill_an_export(corpus, tmp_path / "out/web")
    assert os.listdir(tmp_path / "out") == []


def test_where_every_file_needs_a_name_a_later_command_deletes_those_that_were_left(
    corpus, tmp_path, monkeypatch
):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    out = tmp_path / "out"
    kill_an_export(corpus, out / "web")
    abandoned, recent = out.iterdir()
    (out / "mine.partial").touch()
    for path in (abandoned, out / "mine.partial"):
        os.utime(path, (0, 0))
    export_megatron(corpus, out / "web")
    assert sorted(os.listdir(out)) == sorted([recent.name, "mine.partial", "web.bin", "web.idx"])
