"""`batch.to` never rounds an id, a label or a position."""

import pytest
import torch

from support.corpora import make_documents, write_corpus
from tokenfeed.shards import UsageError
from tokenfeed.stream import CausalLM, Pack, TokenStream


@pytest.fixture
def batch(tmp_path):
    corpus = write_corpus(tmp_path, make_documents([300, 90]))
    batch = TokenStream(corpus, Pack(512, batch_size=1), objective=CausalLM(flash_keys=True)).batch_at(0)
    batch.update(weights=torch.ones(3), flags=torch.ones(3, dtype=torch.bool))
    return batch


def dtypes(batch):
    return {key: each.dtype for key, each in batch.items() if torch.is_tensor(each)}


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        (("cpu", torch.bfloat16), {}),
        ((torch.bfloat16, True), {}),
        ((), {"device": "cpu", "dtype": torch.bfloat16, "copy": True}),
        ((torch.ones(1, dtype=torch.bfloat16),), {"non_blocking": True}),
    ],
)
def test_a_float_dtype_applies_only_to_floats(batch, args, kwargs):
    moved = batch.to(*args, **kwargs)
    assert dtypes(moved) == dtypes(batch) | {"weights": torch.bfloat16}
    assert all(moved[key].tolist() == batch[key].tolist() for key in dtypes(batch))


def test_the_device_applies_to_all(batch):
    moved = batch.to("meta", torch.float16)
    assert all(moved[key].is_meta for key in dtypes(batch))


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint8, torch.bool])
def test_a_dtype_too_small_for_ids_is_refused_with_one_that_holds_them(batch, dtype):
    with pytest.raises(UsageError, match=r"Use torch\.int32"):
        batch.to(dtype)
    others = {"weights": torch.float32, "flags": torch.bool}
    assert dtypes(batch.to(torch.int32)) == dict.fromkeys(dtypes(batch), torch.int32) | others
