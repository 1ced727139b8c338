import contextlib
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

# Tests run in parallel processes and fork workers, so thread pools only get in the way.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# These need environments of their own, which `make test-trainers` makes.
collect_ignore = ["frameworks"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_plan_cache(tmp_path_factory):
    os.environ["TOKENFEED_CACHE"] = str(tmp_path_factory.mktemp("plans"))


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
