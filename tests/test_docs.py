"""The examples in the README and docs/ run on the files that the tutorial makes. `make docs` checks links."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.manual import BLOCK, DOCS, RUN_ELSEWHERE, run_page
from tokenfeed import TokenStream
from tokenfeed.tools.cli import main

ROOT, TUTORIAL = DOCS.parent, DOCS / "tutorial.md"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]


@pytest.fixture(scope="module")
def tutorial_files(tmp_path_factory):
    folder, (script, commands, *_) = tmp_path_factory.mktemp("tutorial"), BLOCK.findall(TUTORIAL.read_text())
    with contextlib.chdir(folder):
        exec(script[1], {})
        for line in re.findall("^tokenfeed (.*)", commands[1], re.MULTILINE):
            assert main(line.split()) == 0
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text()) and page != TUTORIAL],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run(page, tutorial_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tutorial_files, tmp_path / "copy"))
    run_page(page)


def run_line(line):
    """What a command prints. One whose comment says so is killed after two lines."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    options = {"stdout": subprocess.PIPE, "text": True, "env": environment}
    with subprocess.Popen(shlex.split(line, comments=True), **options) as process:
        if "Ctrl-C" not in line:
            output = process.communicate()[0]
            assert process.returncode == 0, line
            return output
        output = process.stdout.readline() + process.stdout.readline()
        process.kill()
        return output + process.stdout.read()


@pytest.mark.heavy
def test_the_tutorial_works_as_written_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, trained = TUTORIAL.read_text(), []
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            Path(re.findall(r"this as `(.*?)`", text[: block.start()])[-1]).write_text(block[2])
        else:
            outputs = {line: run_line(line) for line in block[2].splitlines()}
            trained += [
                re.findall(r"position (\d+), (\d+) steps", outputs[line])
                for line in outputs
                if "train.py" in line
            ]
    first, second, third = ([tuple(map(int, each)) for each in job] for job in trained)
    assert first[-1][1] > 0 == second[-1][1] == third[-1][1]
    assert first[-1][0] < second[0][0] <= first[-1][0] + 20
    assert "on 2 ranks" in outputs["tokenfeed show state.json --step 60 --summary"]
    state = json.loads(Path("state.json").read_text())
    tokens = [each.tokens for each in TokenStream.from_state(state).consumed(state)]
    assert tokens == pytest.approx([32_000 + 8_000, 8_000 + 12_000], abs=150)


def test_a_section_that_needs_another_environment_is_run_there():
    marked = [(page.name, name) for page in PAGES for name in RUN_ELSEWHERE.findall(page.read_text())]
    assert marked
    for page, name in marked:
        tests = (ROOT / "tests/frameworks" / name).glob("*.py")
        assert any(f'run_page("{page}", "{name}")' in test.read_text() for test in tests)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []
