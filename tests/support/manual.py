"""Running the examples of a docs page or a docstring. They need the fixture `example_folder`."""

import doctest
import re
import shlex
from pathlib import Path

from tokenfeed.tools.cli import main

DOCS = Path(__file__).parents[2] / "docs"
#: Marks a section whose examples need a package that `.venv` lacks, and names the tests that run them.
RUN_ELSEWHERE = re.compile(r"<!-- run by tests/frameworks/([\w.-]+) -->")
BLOCK = re.compile(r"^```(python|toml|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# An expected error is compared by its class's bare name.
_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE | doctest.IGNORE_EXCEPTION_DETAIL


def run_page(page, framework=None):
    """Run the blocks of a page in order: those of one framework's section, or else all the others.

    `python` blocks share a namespace, a `toml` block is the file config.toml, and of an `sh` block the
    `tokenfeed` commands are run.
    """
    text, namespace = (DOCS / page).read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        marked = RUN_ELSEWHERE.search(text[: block.start()].rpartition("\n## ")[2])
        if (marked and marked[1]) != framework:
            continue
        if block[1] == "toml":
            Path("config.toml").write_text(block[2])
        elif block[1] == "sh":
            for line in re.findall("^tokenfeed (.*)", block[2], re.MULTILINE):
                assert main(shlex.split(line, comments=True)) == 0, line
        else:
            # Blank lines in front make a traceback name the page's own line.
            source = "\n" * text.count("\n", 0, block.start(2)) + block[2]
            exec(compile(source, str(DOCS / page), "exec"), namespace)
    return namespace


def run_docstring(value):
    """A class's examples include those of its members. Each docstring starts with no names."""
    name = value.__name__
    docstrings = doctest.DocTestFinder().find(value, name, globs={})
    assert any(each.examples for each in docstrings if each.name == name), f"{name} has no example"
    report, runner = [], doctest.DocTestRunner(verbose=False, optionflags=_FLAGS)
    for docstring in docstrings:
        runner.run(docstring, out=report.append)
    assert not runner.failures, "".join(report)
