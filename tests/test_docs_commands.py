"""The `tokenfeed` commands in the `sh` blocks of the README and docs/ run."""

import glob
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import zstandard

from support.building import as_jsonl, as_lines, make_texts, save
from tokenfeed.tools import build, export_megatron
from tokenfeed.tools.cli import main

ROOT = Path(__file__).parents[1]
LINES = [
    line
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    for line in block.replace("\\\n", " ").splitlines()
    # A command with a URL needs a server, and one with a pipe or a variable needs a shell.
    if line.startswith("tokenfeed ") and not re.search(r"://|[|$]", line)
]
STREAM = 'source = "corpus"\n[layout]\ntype = "Pack"\nseq_len = 64\nbatch_size = 2\n'


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """A folder with every file that the commands name."""
    from transformers import GPT2Config

    folder, texts = tmp_path_factory.mktemp("examples"), make_texts(300)
    corpus = build(texts, folder / "corpus", tokenizer="openai-community/gpt2", workers=1)
    export_megatron(corpus, folder / "data/web_text_document")
    np.concatenate(list(corpus)).astype(np.uint16).tofile(folder / "train.bin")
    GPT2Config().save_pretrained(folder / "path/to/model")
    for name, data in {
        "data/part-0.jsonl": as_jsonl(texts),
        "scores.csv": as_lines(["document,score", *(f"{at},0.{at}" for at in range(300))]),
        "lines.txt": as_lines(texts),
        "web/2024/a.jsonl.zst": zstandard.compress(
            as_lines(json.dumps({"meta": {"body": t}}) for t in texts)
        ),
        "config.toml": STREAM.encode(),
        "stream.toml": STREAM.encode(),
    }.items():
        save(folder / name, data)
    return folder


def test_the_pages_have_a_command_of_each_kind():
    assert {line.split()[1] for line in LINES} >= {
        "annotate",
        "build",
        "check",
        "export",
        "import",
        "info",
        "plan",
        "select",
        "show",
        "when",
    }


# `check` loads a model's code and `--html` draws plots, which take seconds.
@pytest.mark.parametrize(
    "line",
    [
        pytest.param(line, marks=[pytest.mark.heavy] * bool(re.search(" check |--html", line)))
        for line in LINES
    ],
)
def test_a_command_runs(line, examples, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(examples, tmp_path / "copy"))
    words = shlex.split(line, comments=True)[1:]
    if words[0] in ("build", "import") and "--append" not in words:
        shutil.rmtree("corpus")
    unquoted = line.split()
    words = [
        each for word in words for each in (glob.glob(word) if "*" in word and word in unquoted else [word])
    ]
    status, (out, err) = main(words), capsys.readouterr()
    # An example may show `check` finding a problem.
    assert status == 0 or (status == 1 and words[0] == "check" and "does not fit" in err), err
    assert out
