"""Of the processes that make one call of `build` at once, one builds and all return its corpus."""

import contextlib
import fcntl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.building import as_lines, command, make_texts, no_locks, save, snapshot, texts_of
from tokenfeed import tools
from tokenfeed.shards import Corpus
from tokenfeed.tools.building import claims
from tokenfeed.tools.records.text import TextEncoder

TEXTS = make_texts(400)
OLD = ["an old text"]
RANKS = 4


@pytest.fixture(params=["folder", "no locks", "bucket"])
def out(request, tmp_path, monkeypatch):
    if request.param == "no locks":
        monkeypatch.setattr(fcntl, "flock", no_locks)
    return f"memory://{tmp_path.name}/out" if request.param == "bucket" else tmp_path / "out"


@contextlib.contextmanager
def all_others_waiting(monkeypatch):
    """Yields a function that returns once every rank but one waits, so that none comes after the build."""
    waiting, everyone, pause = set(), threading.Event(), claims.Claim.pause

    def counted(self):
        waiting.add(threading.get_ident())
        if len(waiting) >= RANKS - 1:
            everyone.set()
        pause(self)

    monkeypatch.setattr(claims.Claim, "pause", counted)
    yield lambda: everyone.wait(60)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("mode", ["new", "overwrite", "append"])
def test_ranks_wait_and_the_records_are_tokenized_once(build, out, monkeypatch, mode):
    options = {} if mode == "new" else {mode: True}
    if options:
        build(OLD, out)
    encoded, encode, begun = [], TextEncoder.encode, threading.Event()
    with all_others_waiting(monkeypatch) as wait, ThreadPoolExecutor(RANKS) as ranks:

        def slowly(self, texts):
            begun.set()
            assert wait()
            encoded.extend(texts)
            return encode(self, texts)

        def run(rank):
            assert rank == 0 or begun.wait(60)
            return texts_of(build(iter(TEXTS), out, **options))

        monkeypatch.setattr(TextEncoder, "encode", slowly)
        results = list(ranks.map(run, range(RANKS)))
    assert results == [OLD * (mode == "append") + TEXTS] * RANKS
    assert encoded == TEXTS


def test_ranks_that_start_together_all_get_the_corpus_and_its_copy(build, out, tmp_path):
    path, start = save(tmp_path / "a.txt", as_lines(TEXTS)), threading.Barrier(RANKS, timeout=60)

    def run(_):
        start.wait()
        corpus = build(path, out)
        start.wait()
        return texts_of(tools.build(corpus.select(exclude=[0]), f"{out}-copy"))

    with ThreadPoolExecutor(RANKS) as ranks:
        assert list(ranks.map(run, range(RANKS))) == [TEXTS[1:]] * RANKS
    Corpus(out).verify()


@pytest.mark.parametrize("locks", [True, False])
def test_a_rank_takes_over_when_the_builder_is_killed(build, tokenizer_file, tmp_path, monkeypatch, locks):
    path, out = save(tmp_path / "a.txt", as_lines(TEXTS)), tmp_path / "out"
    build(path, tmp_path / "clean")
    hold = "tokenfeed.tools.building.destination.Destination.confirm = lambda _: (print(flush=True), input())"
    words = command("build", path, "--out", out, "--tokenizer", tokenizer_file, "--workers", 1, before=hold)
    if not locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
        monkeypatch.setattr(claims, "_LEASE_SECONDS", 0.3)
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as builder:
        builder.stdout.readline()
        monkeypatch.setattr(claims.Claim, "pause", lambda _: (builder.kill(), builder.wait()))
        assert texts_of(build(path, out)) == TEXTS
        assert builder.returncode == -9
    assert snapshot(out) == snapshot(tmp_path / "clean")


def test_a_builder_that_lives_keeps_its_lease(build, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(claims, "_RENEW_SECONDS", 0.01)
    leases, never = set(), threading.Event()

    def texts():
        yield from TEXTS
        for _ in range(6000):
            leases.add((tmp_path / "unfinished/owner").read_bytes())
            if len(leases) > 2:
                return
            never.wait(0.01)

    build(texts(), tmp_path)
    assert len(leases) > 2 and not (tmp_path / "unfinished").exists()
