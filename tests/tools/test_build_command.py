"""`tokenfeed build` and `tokenfeed verify`, as a user meets them."""

import argparse
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zstandard

from support.building import as_jsonl, as_lines, command, make_texts, save, snapshot, texts_of
from support.vocabularies import HUB, loaded
from tokenfeed.shards import Corpus
from tokenfeed.tools import progress
from tokenfeed.tools.building.options import OPTIONS, Options
from tokenfeed.tools.cli import build as build_command
from tokenfeed.tools.cli import main
from tokenfeed.tools.tokenizing.fast import FAST_ENGINES

TEXTS = make_texts(900)
# A child's `ru_maxrss` starts from its parent's, so it is of no use under pytest.
PEAK = """
import atexit
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""


@pytest.fixture
def run(tmp_path, tokenizer_file, capsys, monkeypatch, small_tasks):
    monkeypatch.chdir(tmp_path)

    def call(*words):
        usual = ["--out", "out", "--tokenizer", tokenizer_file, "--workers", "1"] * (words[0] == "build")
        return main([words[0], *usual, *map(str, words[1:])]), *capsys.readouterr()

    return call


def test_each_flag_is_a_python_argument_of_the_same_name():
    parser = argparse.ArgumentParser()
    build_command.add_arguments(parser)
    flags = {action.dest for action in parser._actions} - {"help", "json", "inputs", "out", "tokenizer"}
    assert set(OPTIONS) == flags | {"executor", "storage_options"}


def test_options_at_their_defaults_are_recorded_as_the_release_recorded_them():
    released = json.loads((Path(__file__).parents[1] / "fixtures/version-1/chat/manifest.json").read_text())
    assert list(Options.of({"kind": "chat"}).content().items()) == list(
        released["provenance"]["options"].items()
    )


def test_the_summary_accounts_for_every_record(run, tmp_path):
    save(tmp_path / "a.jsonl", as_jsonl([*TEXTS, "", "a <|endoftext|> b"]) + b"oops")
    status, out, err = run("build", "a.jsonl", "--on-error", "skip")
    corpus = Corpus("out")
    size = sum(path.stat().st_size for path in tmp_path.glob("out/shards/*"))
    assert (status, err) == (0, "")
    assert [" ".join(line.split()) for line in out.splitlines()] == [
        f"Built {tmp_path}/out.",
        *("records read 903", "stored 901", "skipped 2", "broken JSON 1", "empty 1"),
        *("special tokens left as text 1", "spells a special token 1", f"tokens {corpus.num_tokens:,}"),
        *(f"bytes a token {size / corpus.num_tokens:.2f}", "engine gigatoken"),
        f"Skipped records are listed in {tmp_path}/out/skipped/0-0000.jsonl.",
    ]
    save(tmp_path / "b.txt", b"a\n--\nb\nc")
    summary = json.loads(run("build", "b.txt", "--append", "--json", "--separator", r"\n--\n")[1])
    assert [summary[key] for key in ("read", "stored", "skipped", "documents")] == [2, 2, {}, 903]


def test_errors_are_one_safe_line_and_an_exit_status(run, tmp_path):
    save(tmp_path / "a\x1b.jsonl", b'{"\\u001b[2J\xe2\x80\xae": 1, "content": "a"}')
    for words, status, message in [
        (["nothing.txt"], 1, "nothing.txt does not exist"),
        (["a\x1b.jsonl"], 1, 'a\\x1b.jsonl line 1: no "text" field'),
        (["a\x1b.jsonl", "--max-record-bytes", "0KB"], 2, "--max-record-bytes cannot be 0"),
        (["a\x1b.jsonl", "--out", "a\x1b.jsonl"], 2, "is a file, and a corpus is a folder"),
        (["a\x1b.jsonl", "--tokenizer", "./nothing"], 2, "./nothing"),
    ]:
        found, out, err = run("build", *words)
        assert (found, out, message in err, err[:-1].isprintable()) == (status, "", True, True), err


def test_stdin_has_the_format_that_is_named(run, monkeypatch):
    for data, words in [
        (as_jsonl(TEXTS), ["--format=jsonl"]),
        (as_lines(["text", *TEXTS]), ["--format=csv"]),
    ]:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        assert run("build", "-", "--overwrite", *words)[0] == 0
        assert (texts_of(Corpus("out")), Corpus("out").origin(0).input) == (TEXTS, "stdin")


def test_progress_is_a_bar_in_a_terminal_and_lines_in_a_log(run, tmp_path, monkeypatch):
    save(tmp_path / "a.txt", as_lines(TEXTS))
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    lines = run("build", "a.txt")[2].splitlines()
    assert (
        len(lines) > 3 and lines[-1].startswith("Tokenizing: ") and lines[-1].endswith("MB/s, 0:00:00 left")
    )
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "120")
    for words in (["build", "a.txt", "--overwrite"], ["verify", "out"]):
        shown = run(*words)[2]
        assert "100%" in shown and "MB/s" in shown


def test_fast_engines_that_do_not_load_cost_only_speed_and_a_large_build_says_so_at_once(
    run, tmp_path, tokenizer_file
):
    run("build", save(tmp_path / "a.txt", as_lines(TEXTS)))
    for name in FAST_ENGINES:
        save(tmp_path / f"{name}.py", b"raise ImportError('built for another machine')")
    words = ["build", tmp_path / "a.txt", "--out", "slow", "--tokenizer", tokenizer_file, "--workers", 2]
    large = "sys.modules['tokenfeed.tools.building.builder']._LARGE_BYTES = 1000"
    done = subprocess.run(command(*words, before=large), capture_output=True, text=True, check=True)
    advice = "Tokenizing is much slower without the fast engines: pip install 'tokenfeed[fast]'."
    assert (done.stderr, done.stdout.splitlines()[-1]) == (f"Warning: {advice}\n", advice)
    assert snapshot(tmp_path / "slow") == snapshot(tmp_path / "out")


def test_verify_names_every_damaged_shard(run, tmp_path):
    run("build", save(tmp_path / "a.txt", as_lines(TEXTS)))
    status, out, _ = run("verify", "out")
    assert (status, "is intact" in out, "900 documents" in out) == (0, True, True)
    flipped, cut, lost, *_ = tmp_path.glob("out/shards/*")
    data = flipped.read_bytes()
    save(flipped, data[:600] + bytes([data[600] ^ 1]) + data[601:])
    save(cut, cut.read_bytes()[:-1024])
    lost.unlink()
    status, out, err = run("verify", "out", "--json")
    assert (status, json.loads(out)) == (1, {"intact": False, "findings": err.splitlines()})
    assert sorted(line.split()[0] for line in err.splitlines()) == sorted(map(str, (flipped, cut, lost)))


def test_a_script_without_a_main_guard_builds_with_workers_and_without_torch(tmp_path):
    script = f"""
import sys
from tokenfeed.tools import build
print("once")
corpus = build((f"text {{at}} " * 99 for at in range(6000)), "out", tokenizer={HUB["gpt2"]!r}, workers=2)
print(len(corpus), corpus[-1][:3].tolist(), {{"torch", "transformers"}} & sys.modules.keys())
"""
    path = save(tmp_path / "script.py", script.encode())
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == f"once\n6000 {loaded('gpt2')('text 5999').input_ids} set()\n", done.stderr


def peak_megabytes(path, tokenizer_file, *words):
    """The result of a build in one process, and its peak memory."""
    words = ["build", path, "--out", f"{path}.out", "--tokenizer", tokenizer_file, "--workers", 1, *words]
    sizes = "tokenfeed.tools.building.options.STEP_BYTES = 1 << 20"
    done = subprocess.run(command(*words, before=sizes + PEAK), capture_output=True, text=True)
    return done, int(done.stdout.split()[-1]) >> 10


def test_memory_does_not_grow_with_a_file_nor_with_a_line_that_is_refused(tmp_path, tokenizer_file):
    megabyte = as_lines([" the text" * 1000] * 117)
    _, small = peak_megabytes(save(tmp_path / "small.txt", megabyte * 4), tokenizer_file)
    path = tmp_path / "large.txt"
    with path.open("wb") as file:
        file.writelines([megabyte] * 250)
    done, large = peak_megabytes(path, tokenizer_file)
    path.unlink()
    assert (done.returncode, len(Corpus(f"{path}.out"))) == (0, 117 * 250)
    assert large < min(small + 100, 250)

    # 64 GB without a line end, in two megabytes.
    path = save(tmp_path / "endless.zst", zstandard.compress(b"x" * (1 << 26)) * 1024)
    done, peak = peak_megabytes(path, tokenizer_file)
    assert (done.returncode, peak < 600) == (1, True)
    assert "endless.zst line 1: the record has more than 268,435,456 bytes" in done.stderr


def test_a_line_of_64_megabytes_works(tmp_path, tokenizer_file, build):
    repeats = (64 << 20) // 9 + 1
    path = save(tmp_path / "a.jsonl", as_jsonl(["a", " the text" * repeats, "b"]))
    done, peak = peak_megabytes(path, tokenizer_file)
    assert (done.returncode, peak < 1000) == (0, True), (done.stderr, peak)
    corpus, (once,) = Corpus(f"{path}.out"), build([" the text"], tmp_path / "once")
    assert np.array_equal(corpus[1], np.append(np.tile(once[:-1], repeats), once[-1]))
    assert (len(corpus), corpus.origin(2).line) == (3, 3)


def test_the_help_of_build_loads_no_library_that_only_a_build_needs():
    heavy = {"tokenizers", "transformers", "torch", "numba", "jinja2", "pyarrow", "fsspec", "multiprocessing"}
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr));"
        "from tokenfeed.tools.cli import main; main(['build', '--help'])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    loaded_modules = set(done.stderr.split())
    assert "--chat-template" in done.stdout and "argparse" in loaded_modules
    assert not loaded_modules & heavy
