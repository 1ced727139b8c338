"""Any executor, and any division into parts, gives the bytes of a build in one process."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from support.building import COMPRESSORS, as_jsonl, as_lines, make_texts, save, snapshot, texts_of
from tokenfeed.shards import Corpus, DataError
from tokenfeed.tools.building import running, tasks, workers

TEXTS = make_texts(6000)


@pytest.fixture
def clean(tmp_path, build):
    """Sections, a long stream, short streams and a run of small files. Returns the bytes that they give."""
    save(tmp_path / "in/a.jsonl", as_jsonl(TEXTS[:1000]))
    save(tmp_path / "in/b.jsonl.zst", COMPRESSORS["zst"](as_jsonl(TEXTS[1000:5000])))
    for at in (5000, 5400):
        save(tmp_path / f"in/c{at}.jsonl.gz", COMPRESSORS["gz"](as_jsonl(TEXTS[at : at + 400])))
    for at in range(5800, 6000, 20):
        save(tmp_path / f"in/d{at}.jsonl", as_jsonl(TEXTS[at : at + 20]))
    assert texts_of(build(tmp_path / "in", tmp_path / "clean")) == TEXTS
    return snapshot(tmp_path / "clean")


@pytest.mark.parametrize("where", ["pool", "threads", "spawned"])
def test_every_executor_gives_the_same_bytes(tmp_path, build, clean, where):
    if where == "pool":
        build(tmp_path / "in", tmp_path / "out", workers=3)
    else:
        spawn = multiprocessing.get_context("spawn")
        with ThreadPoolExecutor(9) if where == "threads" else ProcessPoolExecutor(1, spawn) as executor:
            build(tmp_path / "in", tmp_path / "out", workers=None, executor=executor)
    assert snapshot(tmp_path / "out") == clean


def test_one_compressed_file_is_tokenized_by_all_workers_at_once(tmp_path, build, monkeypatch):
    together, encode = threading.Barrier(3, timeout=60), tasks.RecordFilter.filter
    met = []

    def sort(self, group):
        if not met:
            met.append(together.wait())
        return encode(self, group)

    monkeypatch.setattr(tasks.RecordFilter, "filter", sort)
    path = save(tmp_path / "a.gz", COMPRESSORS["gz"](as_lines(["all the same"] * 9000)))
    with ThreadPoolExecutor(3) as executor:
        assert len(build(path, tmp_path / "out", workers=None, executor=executor)) == 9000
    assert sorted(met) == [0, 1, 2]


def test_progress_moves_while_workers_are_each_inside_a_long_file(tmp_path, build, monkeypatch):
    paths = [save(tmp_path / f"{at}.gz", COMPRESSORS["gz"](as_lines(TEXTS[at::4]))) for at in range(4)]
    moved, steps, run_task = threading.Event(), [], tasks.run_task

    def end_after_progress(recipe, task):
        assert not task.last or moved.wait(60)
        return run_task(recipe, task)

    def advance(size, reused):
        steps.append(size)
        moved.set()

    monkeypatch.setattr(tasks, "run_task", end_after_progress)
    monkeypatch.setattr(running, "_LOOK_SECONDS", 0.01)
    monkeypatch.setattr(
        "tokenfeed.tools.building.builder.show_progress", lambda *_: contextlib.nullcontext(advance)
    )
    with ThreadPoolExecutor(2) as executor:
        build(paths, tmp_path / "out", workers=None, executor=executor)
    assert (sum(steps), min(steps) >= 0) == (sum(path.stat().st_size for path in paths), True)


def test_workers_report_the_first_bad_record_of_the_inputs(tmp_path, build):
    path = save(tmp_path / "a.txt", as_lines(TEXTS[:2345]) + b"\xff\n" * 40_000)
    with pytest.raises(DataError, match=r"a\.txt line 2,346: byte 0xff"):
        build(path, tmp_path / "out", workers=2)


def test_a_broken_process_pool_is_an_error(tmp_path, build, clean):
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os._exit, (1,)) as executor,
        pytest.raises(DataError, match="A worker died"),
    ):
        build(tmp_path / "in", tmp_path / "out", workers=None, executor=executor)


def test_workers_with_a_disk_of_their_own_publish_nothing(tmp_path, build, clean):
    class Elsewhere(ThreadPoolExecutor):
        def submit(self, function, recipe, *arguments):
            stores = (type(recipe.stores[0])(tmp_path / "elsewhere"),)
            return super().submit(function, type(recipe)(**vars(recipe) | {"stores": stores}), *arguments)

    with Elsewhere(1) as executor, pytest.raises(DataError, match="must see the same storage"):
        build(tmp_path / "in", tmp_path / "out", workers=None, executor=executor)
    assert not (tmp_path / "out/manifest.json").exists()


def test_parts_run_side_by_side_and_the_last_step_names_those_that_are_missing(tmp_path, build, clean):
    def run(part=None, **options):
        return build(tmp_path / "in", tmp_path / "out", part=part, **options)

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run, ["3/4", (1, 4)])) == [None, None]
    with pytest.raises(DataError, match=r"lacks the work of part 2/4, 4/4 \(also called 0\)\. "):
        run()
    run("0/4")
    with pytest.warns(UserWarning, match="min_tokens"):
        run("2/4", min_tokens=5)
    with pytest.warns(UserWarning, match="min_tokens"), pytest.raises(DataError, match=r"part 2/4\. "):
        run()
    with pytest.raises(DataError, match="is not a corpus"):
        Corpus(tmp_path / "out")
    run("2/4")
    run()
    assert snapshot(tmp_path / "out") == clean


def test_there_may_be_more_parts_than_work(tmp_path, build):
    path = save(tmp_path / "a.txt", b"only")
    for number in (3, 1, 2):
        build(path, tmp_path / "out", part=(number, 3))
    assert texts_of(build(path, tmp_path / "out")) == ["only"]


@contextlib.contextmanager
def dask_cluster(folder):
    """A real scheduler and two worker processes, all on loopback. Yields its address and the workers."""
    from distributed import Client

    file = folder / "scheduler.json"
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common += ["--scheduler-file", file]
    worker = ["--no-nanny", "--nthreads", "1", "--local-directory", folder]
    processes = [
        subprocess.Popen([sys.executable, "-m", f"distributed.cli.dask_{role}", *common, *more], cwd=folder)
        for role, more in [("scheduler", ["--port", "0"]), ("worker", worker), ("worker", worker)]
    ]
    try:
        with Client(scheduler_file=str(file), timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            address = client.scheduler.address
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_dask_gives_the_same_bytes_though_a_worker_is_killed(tmp_path, build, clean):
    out = tmp_path / "out"
    with dask_cluster(tmp_path) as (address, workers), ThreadPoolExecutor(1) as thread:
        running = thread.submit(build, tmp_path / "in", out, workers=None, scheduler=address)
        while not running.done() and not list(out.glob("unfinished/tasks/*.json")):
            time.sleep(0.002)
        workers[0].kill()
        assert not (out / "manifest.json").exists()
        running.result(timeout=300)
        with pytest.raises(DataError, match=r"bad\.txt line 6,001"):
            bad = save(tmp_path / "bad.txt", as_lines(TEXTS) + b"\xff")
            build(bad, tmp_path / "other", workers=None, scheduler=address)
    assert snapshot(out) == clean


def test_a_scheduler_that_is_not_there_is_an_error(tmp_path, build, monkeypatch):
    import socket

    monkeypatch.setattr(workers, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(DataError, match="No Dask scheduler answers"):
            build(
                TEXTS, tmp_path / "out", workers=None, scheduler=f"tcp://127.0.0.1:{unused.getsockname()[1]}"
            )
