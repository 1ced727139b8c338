import os

import pytest
from filelock import FileLock

from support.training import write_corpora


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder of corpora that all test processes share, as they share the jobs that run in it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "training"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            write_corpora(folder)
    return folder


@pytest.fixture(autouse=True)
def forget_the_accelerator():
    """accelerate keeps its settings in globals and in the environment."""
    from accelerate.state import AcceleratorState, GradientState

    before = dict(os.environ)
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
