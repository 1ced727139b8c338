"""The shape of the package: what is installed, what is public, and which way imports run."""

import ast
import collections
import functools
import graphlib
import importlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import tokenfeed

ROOT = Path(__file__).parents[1]
#: Each may import those before it.
PARTS = ["shards", "stream", "tools"]
SOURCES = sorted(path for part in PARTS for path in (ROOT / part).rglob("*.py"))
#: Names with an underscore that Python documents as public.
DOCUMENTED = {"_replace", "_asdict", "_make", "_fields", "_exit", "_getframe"}
#: Private names of torch and transformers, for jobs that have no public way.
UNAVOIDABLE = {"_C", "_attn_implementation", "_experts_implementation", "_supports_sdpa"}


@functools.cache
def tree_of(path):
    return ast.parse(path.read_text())


def imports_of(path):
    """The full name of all that a source file imports, also in functions and under `TYPE_CHECKING`."""
    package = ["tokenfeed", *path.relative_to(ROOT).parts[:-1]]
    for node in ast.walk(tree_of(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def files_imported_by(path):
    for name in imports_of(path):
        package, *steps = name.split(".")
        if package == "tokenfeed":
            # The last step is a module, or else a name inside one.
            stems = ROOT.joinpath(*steps), ROOT.joinpath(*steps[:-1])
            files = (file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")))
            yield next(file for file in files if file in SOURCES)


def short(path):
    return path.relative_to(ROOT).as_posix()


def assert_no_circle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(f"{' imports '.join(error.args[1][::-1])}. Move what they share to a place of its own.")


def test_the_folders_of_stream_import_one_way():
    folders = {
        path: f"stream/{path.relative_to(ROOT).parts[1]}/"
        for path in SOURCES
        if ROOT / "stream" in path.parent.parents
    }
    graph = collections.defaultdict(set)
    for path, folder in folders.items():
        graph[folder] |= {folders[other] for other in files_imported_by(path) if other in folders} - {folder}
    assert any(graph.values())
    assert_no_circle(graph)


def test_no_files_import_each_other_in_a_circle():
    assert_no_circle({short(path): set(map(short, files_imported_by(path))) for path in SOURCES})


def private_names_reached(path):
    """A plain function may reach into a class of its own module, and so may an accessor such as `feed_of`."""
    attributes = [node for node in ast.walk(tree_of(path)) if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    for top in tree_of(path).body:
        for node in ast.walk(top):
            if isinstance(node, ast.Attribute) and re.match("_(?!.*__$)", node.attr):
                is_own = ast.unparse(node.value) in ("self", "cls", "super()")
                accessor = isinstance(top, ast.FunctionDef) and (node.attr in own or top.name.endswith("_of"))
                if not (is_own or accessor or node.attr in DOCUMENTED | UNAVOIDABLE):
                    yield ast.unparse(node)
    yield from (name for name in imports_of(path) if re.match(r"tokenfeed.*\._(?!_)", name))


def test_only_adapters_touch_anothers_private_names():
    checked = [path for path in SOURCES if not short(path).startswith("stream/adapters/")]
    found = [f"{short(path)}: {name}" for path in checked for name in private_names_reached(path)]
    assert found == [], "Drop the underscore, or add an accessor function such as `reader_of`."


def test_no_class_name_occurs_twice():
    files = collections.defaultdict(list)
    for path in SOURCES:
        for node in ast.walk(tree_of(path)):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(short(path))
    assert {name: found for name, found in files.items() if len(found) > 1} == {}, "Rename one of each."


@pytest.mark.parametrize(("part", "allowed"), [(part, PARTS[: i + 1]) for i, part in enumerate(PARTS)])
def test_imports_run_one_way(part, allowed):
    names = {name for path in (ROOT / part).rglob("*.py") for name in imports_of(path)}
    assert {name.split(".")[1] for name in names if name.startswith("tokenfeed.")} == set(allowed)


def test_the_format_needs_no_torch():
    names = {name.split(".")[0] for path in (ROOT / "shards").rglob("*.py") for name in imports_of(path)}
    assert "numpy" in names
    assert not names & {"torch", "transformers", "numba"}


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("shards", "Corpus DataError TokenfeedError UsageError decode_block"),
        (
            "stream",
            "Batch Bucket CausalLM Classification Concat ExtractiveQA Loader MaskedLM Mix Pack Pad "
            "Preference Seq2Seq SpanCorruption TokenClassification TokenStream "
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


def test_the_top_package_has_the_public_names_and_loads_them_on_first_use():
    parts = [importlib.import_module(f"tokenfeed.{part}") for part in PARTS]
    names = {name: getattr(part, name) for part in parts for name in part.__all__ if name != "decode_block"}
    assert {name: getattr(tokenfeed, name) for name in tokenfeed.__all__} == names
    assert tokenfeed.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    script = "import sys; from tokenfeed import Corpus, build; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
