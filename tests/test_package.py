"""The shape of the package: what is installed, what is public, and which way imports run."""

import ast
import importlib
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
#: Each may import those before it.
PARTS = ["shards", "stream", "tools"]


def imports_of(path):
    """The full name of each module that a source file imports, at any depth."""
    package = ["tokenfeed", *path.relative_to(ROOT).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


@pytest.mark.parametrize(("part", "allowed"), [(part, PARTS[: i + 1]) for i, part in enumerate(PARTS)])
def test_imports_run_one_way(part, allowed):
    names = {name for path in (ROOT / part).rglob("*.py") for name in imports_of(path)}
    assert {name.split(".")[1] for name in names if name.startswith("tokenfeed.")} == set(allowed)


def test_the_format_needs_no_torch():
    names = {name.split(".")[0] for path in (ROOT / "shards").rglob("*.py") for name in imports_of(path)}
    assert "numpy" in names
    assert not names & {"torch", "transformers", "numba"}


def test_every_folder_of_source_is_installed():
    folders = {path.parent.relative_to(ROOT) for part in PARTS for path in (ROOT / part).rglob("*.py")}
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert sorted(listed) == sorted(".".join(["tokenfeed", *folder.parts]) for folder in folders)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("shards", "Corpus DataError TokenfeedError UsageError decode_block"),
        (
            "stream",
            "Batch Bucket CausalLM Concat ExtractiveQA Loader MaskedLM Mix Pack Pad TokenStream "
            "batch_size_ramp best_answers in_input_order length_curriculum",
        ),
        ("stream.adapters", "TokenStreamDataModule TokenStreamMixin TokenStreamTrainer prepare"),
        ("tools", "annotate build export_megatron import_tokens"),
    ],
)
def test_the_public_names_are_these(module, names):
    """A released name may never go, so each new one is a decision."""
    package = importlib.import_module(f"tokenfeed.{module}")
    assert sorted(package.__all__) == names.split()
    assert all(callable(getattr(package, name)) for name in package.__all__)
