import functools

import pytest

from support.building import SMALL_TASKS
from support.vocabularies import train_byte_level
from tokenfeed import tools


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    train_byte_level().save(str(path))
    return str(path)


@pytest.fixture
def build(tokenizer, monkeypatch):
    """`build` in this process, with tasks so small that a test's records make several shards."""
    for name, value in SMALL_TASKS.items():
        monkeypatch.setattr(name, value)
    return functools.partial(tools.build, tokenizer=tokenizer, workers=1)
