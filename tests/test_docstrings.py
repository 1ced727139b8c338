"""Every public class and function has an example in its docstring, and all examples run."""

import doctest
import importlib
import os
import sys

import pytest

from support.surface import MODULES

PUBLIC = [
    f"{module}.{name}"
    for module in MODULES
    for name in importlib.import_module(f"tokenfeed.{module}").__all__
]
# An expected error is compared by its class's bare name.
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE | doctest.IGNORE_EXCEPTION_DETAIL


@pytest.fixture(autouse=True)
def forget_the_accelerator():
    """accelerate keeps its settings in globals and in the environment."""
    before = dict(os.environ)
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(True)
        state.GradientState._reset_state()
    for name in os.environ.keys() - before.keys():
        del os.environ[name]


@pytest.mark.parametrize("public", PUBLIC)
def test_a_public_names_examples_run(public, example_folder):
    """A class's examples include those of its members. Each docstring starts with no names."""
    module, _, name = public.rpartition(".")
    value = getattr(importlib.import_module(f"tokenfeed.{module}"), name)
    docstrings = doctest.DocTestFinder().find(value, name, globs={})
    assert any(each.examples for each in docstrings if each.name == name), f"{public} has no example"
    report, runner = [], doctest.DocTestRunner(verbose=False, optionflags=FLAGS)
    for docstring in docstrings:
        runner.run(docstring, out=report.append)
    assert not runner.failures, "".join(report)
