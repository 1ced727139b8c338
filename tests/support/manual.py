"""Running the examples of a docs page or a docstring. They need the fixture `example_folder`."""

import doctest
import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
#: Marks a page whose examples need a package that `.venv` lacks, and names the tests that run them.
RUN_ELSEWHERE = re.compile(r"<!-- run by (tests/frameworks/[\w.-]+) -->")
_BLOCK = re.compile(r"^```(python|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# An expected error is compared by its class's bare name.
_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE | doctest.IGNORE_EXCEPTION_DETAIL


def run_page(page):
    """`python` blocks run in order, in one namespace. A `toml` block is the file config.toml."""
    text, namespace = (DOCS / page).read_text(), {"__name__": "__main__"}
    for block in _BLOCK.finditer(text):
        if block[1] == "toml":
            Path("config.toml").write_text(block[2])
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
