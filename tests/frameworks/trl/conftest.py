import gc
import os

import pytest
from huggingface_hub import constants

# Each TRL trainer would report itself to the Hub. The variable is for the ranks, and too late for pytest.
os.environ["HF_HUB_DISABLE_TELEMETRY"], constants.HF_HUB_DISABLE_TELEMETRY = "1", True


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    from support.trl_runs import write_corpora

    folder = tmp_path_factory.mktemp("trl")
    write_corpora(folder)
    # Trainer collects garbage before each run, and need not look at all that was imported.
    gc.freeze()
    return folder
