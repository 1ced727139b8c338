"""The keys that a `Trainer` adds to a batch that lacks them.

A stream that is checked has all but the decoder's inputs from `for_model`. The others serve one that is not.
"""

from typing import Any

import torch

from ..core.batch import Batch, Constant
from ..objectives.finishing import flash_keys
from .facts import inspect_model

#: Under `torch.compile`, flash keys are padded to a multiple of this many sequences, to limit recompiling.
_COMPILED_SEQUENCES = 256


class Supply:
    """Adds those keys for one model. It adds none that the model's `forward` would not take."""

    def __init__(self, model: Any, compiled: bool, gets_labels: bool) -> None:
        self.facts = facts = inspect_model(model)
        needed = {
            "cu_seq_lens_q": "flash" in facts.attention,
            "use_cache": getattr(facts.config, "use_cache", False),
        }
        #: `cu_seq_lens_q` stands for all four flash keys.
        self.keys = {key for key in needed if needed[key] and key in facts.keys}
        #: Whether the batch goes straight to a class of transformers' own.
        self.is_stock = facts.direct and not facts.own_code
        self._pad_to = _COMPILED_SEQUENCES if compiled else None
        # For label smoothing Trainer keeps the labels from the model, whose decoder then has no inputs.
        self._shift = None if gets_labels else getattr(model, "prepare_decoder_input_ids_from_labels", None)

    def add_to(self, batch: Batch) -> None:
        if self._shift and "labels" in batch and "decoder_input_ids" not in batch:
            batch["decoder_input_ids"] = self._shift(labels=batch["labels"].as_subclass(torch.Tensor))
        missing = self.keys - batch.keys()
        if not missing or "position_ids" not in batch or "attention_mask" in batch:
            return
        positions = batch["position_ids"].cpu().numpy()
        # A batch with one document a row needs nothing, and a hybrid model would raise on the flash keys.
        if (positions[:, 1:] == positions[0, 0]).any():
            if "use_cache" in missing:
                batch["use_cache"] = Constant(0)
            if "cu_seq_lens_q" in missing:
                batch.update(flash_keys(positions, self._pad_to))
