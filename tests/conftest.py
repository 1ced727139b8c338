import contextlib
import gc
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

# Tests run in parallel processes and fork workers, so thread pools only get in the way.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# These need environments of their own, which `make test-trainers` makes, or the GPU of `make test-gpu`.
collect_ignore = ["frameworks", "gpu"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Loading a tokenizer or an S3 client makes so many objects that the default would collect again and again.
gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    """Start with tests that stream nothing, while the next test process compiles the kernels for all."""
    items.sort(key=lambda item: not item.nodeid.startswith("tests/tools/"))


@pytest.fixture(autouse=True, scope="module")
def cheap_collections():
    """A full collection takes a second once torch and transformers are loaded, unless it skips them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def tokenizers_load_once():
    """Many tests build with a tokenizer's hub name, and `AutoTokenizer` takes a second for each call."""
    from tokenfeed.tools.tokenizing import auto, guard

    load, described = auto.load, {}

    def load_once(source, options):
        if options or os.path.exists(source):
            return load(source, options)
        if source not in described or "error" in described[source]:
            described[source] = load(source, options)
        return dict(described[source])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(auto, "load", load_once)
        # An engine takes as long to make, and the tests switch between more tokenizers than any build does.
        patch.setattr(guard, "_KEPT", 12)
        yield


@pytest.fixture(autouse=True, scope="session")
def private_plan_cache(tmp_path_factory):
    os.environ["TOKENFEED_CACHE"] = str(tmp_path_factory.mktemp("plans"))


@pytest.fixture(scope="session")
def forkserver(private_plan_cache):
    """A multiprocessing context whose processes get their work by pickle, as spawned ones do, but sooner."""
    from support.processes import start_forkserver

    return start_forkserver()


@pytest.fixture(scope="session")
def production(tmp_path_factory):
    """The folder of the corpora with production blocks: long, short, chat and qa."""
    from support.production import write_corpora

    return write_corpora(tmp_path_factory.mktemp("production"))


@pytest.fixture(scope="session")
def example_files(tmp_path_factory):
    from support.examples import write_example_files

    folder = tmp_path_factory.mktemp("examples")
    with contextlib.chdir(folder):
        write_example_files()
    return folder


@pytest.fixture
def example_folder(example_files, tmp_path, monkeypatch):
    """Run the test in a new folder with the files that examples read."""
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path, dirs_exist_ok=True))
