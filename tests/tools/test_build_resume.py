"""A build that is stopped, in any way and at any point, goes on to the bytes of a clean one."""

import contextlib
import fcntl
import functools
import os
import random
import signal
import subprocess
import time
import warnings

import psutil
import pytest

from support.building import (
    COMPRESSORS,
    as_jsonl,
    as_lines,
    command,
    make_texts,
    no_locks,
    save,
    snapshot,
    texts_of,
)
from tokenfeed.shards import Corpus, DataError
from tokenfeed.shards.storage.store import LocalStore
from tokenfeed.tools.building import claims
from tokenfeed.tools.records.text import TextEncoder

TEXTS = make_texts(900)
pytestmark = pytest.mark.filterwarnings("ignore:Some records")


class Crash(BaseException):
    """Stands for `kill -9`."""


@pytest.fixture
def encoded(monkeypatch):
    """Every text that this process tokenizes."""
    seen, encode = [], TextEncoder.encode
    monkeypatch.setattr(TextEncoder, "encode", lambda self, texts: seen.extend(texts) or encode(self, texts))
    return seen


@contextlib.contextmanager
def crash_at(change, only=""):
    """Crash just before the store's change of that number, among those to names that hold `only`."""
    left = iter(range(change - 1))

    def counted(method):
        def call(self, name, *data):
            if only in name and next(left, None) is None:
                raise Crash
            return method(self, name, *data)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("write", "delete"):
            patch.setattr(LocalStore, name, counted(getattr(LocalStore, name)))
        yield


def stop_after_tasks(count, run):
    with crash_at(count + 1, only="/tasks/"), pytest.raises(Crash):
        run()


@pytest.mark.parametrize("mode", ["new", "overwrite", "append"])
def test_a_crash_before_any_write_or_delete_is_resumed_to_the_same_bytes(tmp_path, build, mode):
    path = save(tmp_path / "a.jsonl", as_jsonl(TEXTS[:220]) + b"bad")
    old = TEXTS[800:]

    def run(place, inputs=path, **options):
        return build(
            inputs, place / "train", holdout=0.2, holdout_out=place / "valid", on_error="skip", **options
        )

    def attempt(place, change):
        if mode != "new":
            run(place, old)
        with crash_at(change):
            return texts_of(run(place, **options))

    options = {} if mode == "new" else {mode: True}
    new = attempt(tmp_path / "clean", 10**6)
    before = texts_of(run(tmp_path / "before", old))
    for change in range(1, 1000):
        place = tmp_path / str(change)
        with contextlib.suppress(Crash):
            attempt(place, change)
            break
        if mode != "new" or (place / "train/manifest.json").exists():
            assert texts_of(Corpus(place / "train")) in (before, new)
        run(place, **options)
        assert snapshot(place) == snapshot(tmp_path / "clean"), change
    assert 20 < change < 100


@pytest.mark.parametrize("kind", ["a.txt", "a.txt.gz", "a.csv", "iterable"])
def test_finished_work_in_the_middle_of_one_input_is_not_tokenized_again(tmp_path, build, encoded, kind):
    data = as_lines(["text"] * (kind == "a.csv") + TEXTS)
    path = save(tmp_path / kind, COMPRESSORS["gz"](data) if kind.endswith("gz") else data)

    def run(out="out"):
        return build(iter(TEXTS) if kind == "iterable" else path, tmp_path / out)

    stop_after_tasks(3, run)
    with pytest.raises(DataError, match="is not a corpus"):
        Corpus(tmp_path / "out")
    encoded.clear()
    run()
    assert 100 < len(encoded) < 700 and encoded == TEXTS[-len(encoded) :]
    run("clean")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")


def test_going_on_with_skip_or_a_higher_limit_keeps_the_work_and_fail_still_fails(tmp_path, build, encoded):
    path = save(tmp_path / "a.txt", as_lines([*TEXTS[:800], "x" * 500, *TEXTS[800:]]))
    for out, options in (("skip", {"on_error": "skip", "max_record_bytes": 400}), ("raised", {})):
        with pytest.raises(DataError, match="line 801"):
            build(path, tmp_path / out, max_record_bytes=400)
        encoded.clear()
        assert len(build(path, tmp_path / out, **options)) == 900 + (out == "raised")
        assert len(encoded) < 300

    with crash_at(1, only="manifest"), pytest.raises(Crash):
        build(path, tmp_path / "out", on_error="skip", max_record_bytes=400)
    with pytest.raises(DataError, match="line 801"):
        build(path, tmp_path / "out", max_record_bytes=400)
    assert len(build(path, tmp_path / "out", on_error="skip")) == 901


def test_a_changed_input_is_named_and_only_its_work_is_redone(tmp_path, build, encoded):
    paths = [save(tmp_path / "a.txt", as_lines(TEXTS[:400])), save(tmp_path / "b.txt", as_lines(TEXTS[400:]))]
    with crash_at(1, only="manifest"), pytest.raises(Crash):
        build(paths, tmp_path / "out")
    # The size and the modification time stay the same.
    status = paths[0].stat()
    save(paths[0], as_lines(TEXTS[:400][::-1]))
    os.utime(paths[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    encoded.clear()
    with pytest.warns(UserWarning, match=r"changed: a\.txt\)"):
        build(paths, tmp_path / "out")
    assert encoded == TEXTS[:400][::-1]
    build(paths, tmp_path / "clean")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (TEXTS, {"min_tokens": 30}, "`min_tokens` was 0 and is now 30"),
        (TEXTS, {"eos": False}, "eos=False was not given"),
        ([*TEXTS[:200], "other", *TEXTS[201:]], {}, "<iterable> has changed"),
        (TEXTS[:50], {}, "<iterable> has changed"),
    ],
)
def test_a_changed_option_or_stream_is_named_and_no_stale_work_is_used(
    tmp_path, build, inputs, options, message
):
    stop_after_tasks(4, lambda: build(TEXTS, tmp_path / "out"))
    with pytest.warns(UserWarning, match=message):
        build(inputs, tmp_path / "out", **options)
    build(inputs, tmp_path / "clean", **options)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")


def test_work_whose_files_are_lost_is_done_again(tmp_path, build):
    run = functools.partial(build, save(tmp_path / "a.txt", as_lines(TEXTS)), tmp_path / "out")
    with crash_at(1, only="manifest"), pytest.raises(Crash):
        run()
    min(tmp_path.glob("out/shards/*")).unlink()
    min(tmp_path.glob("out/unfinished/tasks/*")).write_bytes(b"{")
    assert texts_of(run()) == TEXTS


def test_a_file_that_grows_during_the_build_is_an_error(tmp_path, build, monkeypatch):
    path, encode = save(tmp_path / "a.txt", as_lines(TEXTS)), TextEncoder.encode
    longer = as_lines([*TEXTS, "more"])
    monkeypatch.setattr(TextEncoder, "encode", lambda self, texts: save(path, longer) and encode(self, texts))
    with pytest.raises(DataError, match=r"a\.txt changed during the build"):
        build(path, tmp_path / "out")


@pytest.mark.parametrize("locks", [True, False])
def test_of_two_builds_into_one_folder_one_fails_and_the_corpus_is_whole(tmp_path, build, monkeypatch, locks):
    if not locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(claims, "_HANDOVER_SECONDS", 0.1)
    errors = []

    def attempt(inputs):
        try:
            with warnings.catch_warnings(action="ignore"):
                build(inputs, tmp_path / "out")
        except DataError as error:
            errors.append(str(error))

    def interrupted():
        yield from TEXTS[:500]
        attempt(save(tmp_path / "other.txt", as_lines(TEXTS[:9])))
        yield from TEXTS[500:]

    attempt(interrupted())
    assert len(errors) == 1 and errors[0].startswith("Another build")
    Corpus(tmp_path / "out").verify()
    assert texts_of(Corpus(tmp_path / "out")) == (TEXTS if locks else TEXTS[:9])


@pytest.fixture
def real(tmp_path, build, tokenizer_file):
    """The words of a command with two workers and many tasks, and the bytes that it should give."""
    texts = make_texts(9000)
    save(tmp_path / "in/a.jsonl.gz", COMPRESSORS["gz"](as_jsonl(texts[:5000])))
    save(tmp_path / "in/b.jsonl", as_jsonl(texts[5000:]))
    build(tmp_path / "in", tmp_path / "clean")
    words = [
        "build",
        tmp_path / "in",
        "--out",
        tmp_path / "out",
        "--tokenizer",
        tokenizer_file,
        "--workers",
        2,
    ]
    return words, snapshot(tmp_path / "clean")


def start_and_wait_for_tasks(words, out, count):
    """Nothing is published until the process is sent a line, so that a signal always comes in time."""
    hold = "tokenfeed.tools.building.destination.Destination.confirm = lambda _: sys.stdin.readline()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    handle = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = psutil.Popen(command(*words, before=f"{hold}\n{handle}"), text=True, **pipes)
    while len(list(out.glob("unfinished/tasks/*.json"))) < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    return process


def test_real_kills_and_interrupts_at_random_points_change_no_byte(tmp_path, real):
    words, clean = real
    chance, out = random.Random(0), tmp_path / "out"
    points = sorted(chance.sample(range(1, 36), 4))
    for point, sent in zip(
        points, [signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGKILL], strict=True
    ):
        process = start_and_wait_for_tasks(words, out, point)
        time.sleep(chance.uniform(0, 0.01))
        process.send_signal(sent)
        # The workers hold stderr too, so its end shows that they have not outlived the build.
        told = process.stderr.read()
        process.communicate()
        assert (process.returncode, "Traceback" in told) == (130 if sent == signal.SIGINT else -9, False)
        assert not (out / "manifest.json").exists()
    summary = subprocess.run(command(*words), capture_output=True, text=True, check=True).stdout
    assert "tasks were finished already" in summary
    assert snapshot(out) == clean


def test_a_worker_that_dies_gives_an_error_and_the_build_can_go_on(tmp_path, tokenizer_file, build):
    words = ["build", "-", "--out", tmp_path / "out", "--tokenizer", tokenizer_file, "--workers", 2]
    texts = make_texts(6000)
    process = start_and_wait_for_tasks(words, tmp_path / "out", 0)
    process.stdin.write(as_lines(texts[:5000]).decode())
    process.stdin.flush()
    while not list(tmp_path.glob("out/unfinished/tasks/*.json")):
        time.sleep(0.01)
    for worker in process.children():
        worker.kill()
    _, told = process.communicate(as_lines(texts[5000:]).decode())
    assert (process.returncode, told.splitlines()[-1].partition(",")[0]) == (1, "A worker died (signal 9")
    subprocess.run(command(*words), input=as_lines(texts), capture_output=True, check=True)
    assert texts_of(Corpus(tmp_path / "out")) == texts


def test_a_disk_that_takes_no_more_gives_an_error_and_the_build_can_go_on(tmp_path, real, build):
    words, clean = real
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"
    failed = subprocess.run(command(*words, before=limit), capture_output=True, text=True)
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "cannot be written" in failed.stderr and "the same command again" in failed.stderr
    build(tmp_path / "in", tmp_path / "out")
    assert snapshot(tmp_path / "out") == clean
