import pytest
from tokenizers import Tokenizer, models

from tokenfeed.tools.editing import flat, megatron


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """A tokenizer.json of 1,000 ids, whose EOS is 0 as in the test corpora."""
    words = Tokenizer(models.WordLevel({"<|endoftext|>": 0} | {f"w{n}": n for n in range(1, 1000)}, "w1"))
    words.add_special_tokens(["<|endoftext|>"])
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    words.save(str(path))
    return str(path)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """Small files then take many reads, and documents run across them."""
    monkeypatch.setattr(flat, "STEP", 16)
    monkeypatch.setattr(megatron, "STEP", 16)
    monkeypatch.setattr(megatron, "_ENTRIES_AT_ONCE", 5)
