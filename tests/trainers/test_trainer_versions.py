"""The adapter says so when transformers has changed a private method that it overrides."""

import pytest
from transformers import Trainer

from tokenfeed.stream.adapters.trainer.private import PrivateOverrides, check_trainer

OVERRIDDEN = [name for name in vars(PrivateOverrides) if name in vars(Trainer) and "__" not in name]


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_a_private_method_that_is_gone_is_named(name):
    with pytest.raises(ImportError, match=rf"Trainer\.{name}, which has changed in transformers"):
        check_trainer(type("Later", (Trainer,), {name: None}))


def test_a_renamed_argument_is_found():
    class Later(Trainer):
        def _run_epoch(self, model, epoch, steps): ...

    with pytest.raises(ImportError, match="_run_epoch"):
        check_trainer(Later)
