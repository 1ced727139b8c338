import olmo_core.train
import torch


def test_olmo_core_imports_beside_the_shared_torch():
    assert "frameworks/olmo" in olmo_core.train.__file__
    assert "frameworks/olmo" not in torch.__file__
