"""Every public class and function has an example in its docstring, and all examples run."""

import importlib
import os
import sys

import pytest

from support.manual import run_docstring
from support.surface import MODULES

PUBLIC = [
    f"{module}.{name}"
    for module in MODULES
    for name in importlib.import_module(f"tokenfeed.{module}").__all__
]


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
    module, _, name = public.rpartition(".")
    run_docstring(getattr(importlib.import_module(f"tokenfeed.{module}"), name))
