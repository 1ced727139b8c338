"""Whether a model keeps the documents of a packed row apart, found by running a miniature of it.

The answer differs between architectures and between versions of transformers, so no list would stay true.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
import transformers

from ..objectives.finishing import flash_keys
from .facts import ModelFacts, base_model_class, build_model, read_tables, takes
from .miniature import miniatures

#: The two documents of a trial row. The first ends inside a chunk, whatever a layer's chunk size.
_FIRST, _SECOND = 7, 9
#: transformers takes its flash attention paths for any implementation with "flash" in its name.
_FLASH_STAND_IN = "tokenfeed_flash_stand_in"


class Trial:
    """Runs batches of so many packed rows through a miniature of one model, with a choice of keys."""

    def __init__(self, facts: ModelFacts, rows: int, width: int = 0) -> None:
        self._facts, self._rows, self._width = facts, min(rows, 2), width

    def isolates(self, keys: Collection[str], flash: bool) -> bool | None:
        """Whether a document's output ignores the document before it. None if that cannot be told."""
        if self._facts.whole_config.is_encoder_decoder:
            # The decoder attends to the encoder's whole row.
            return False
        model, plain = self.miniature
        if model is None:
            return plain
        found = _try(model, keys, self._rows, flash)
        # Without GPU kernels a hybrid raises on flash keys. With them, its convolutions ignore the keys.
        return False if found is None and plain is False else found

    def offers_flash(self) -> bool:
        """Whether transformers can load this model with flash attention."""
        has_decoder = self._facts.whole_config.is_encoder_decoder
        return not has_decoder and getattr(self.miniature[0], "_supports_flash_attn", False)

    @functools.cached_property
    def miniature(self) -> tuple[Any, bool | None]:
        """The first miniature that runs, or None, and the verdict with plain attention and no cache."""
        facts = self._facts
        # A head or a vision-language wrapper can drop keys, so the whole model is tried first.
        text = base_model_class(facts.config), facts.config
        candidates = [(facts.kind or base_model_class(facts.whole_config), facts.whole_config), text]
        for kind, config in candidates[candidates[0][0] is text[0] :]:
            for model in miniatures(kind, config, self._width):
                if (found := _try(model, ["use_cache"], 1, flash=False)) is not None:
                    return model, found
        # A convolution along the row reads across documents, and each state-space layer has one.
        empty = build_model(*text, "meta")
        layers = empty.modules() if empty is not None else ()
        convolves = any(isinstance(each, torch.nn.Conv1d) and each.kernel_size != (1,) for each in layers)
        return None, False if convolves else None


@torch.no_grad()
def _try(model: Any, keys: Collection[str], rows: int, flash: bool) -> bool | None:
    if flash:
        transformers.AttentionInterface.register(_FLASH_STAND_IN, _attend_like_flash)
    model.config._attn_implementation = _FLASH_STAND_IN if flash else "eager"
    first = read_tables(model).get("first_position", 0)
    positions = first + torch.tensor([[*range(_FIRST), *range(_SECOND)]] * rows, device="cpu")
    inputs: dict[str, Any] = {"position_ids": positions}
    # The encoders of transformers 4 have no cache, and raise on the key.
    inputs |= {"use_cache": False} if "use_cache" in keys and takes(model, "use_cache") else {}
    if "cu_seq_lens_q" in keys:
        inputs |= flash_keys(positions.numpy())
    if "attention_mask" in keys:
        is_second = torch.arange(_FIRST + _SECOND, device="cpu") >= _FIRST
        apart = is_second[:, None] != is_second
        inputs["attention_mask"] = (apart * torch.finfo(torch.float32).min).expand(rows, 1, -1, -1)

    def second_document(lowest_id: int) -> Any:
        ids = [*range(lowest_id, lowest_id + _FIRST), *range(3, 3 + _SECOND)]
        # The guard runs this inside the user's forward pass, which may be in lower precision.
        with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            output = model(input_ids=torch.tensor([ids] * rows, device="cpu"), **inputs)[0]
        return output[:, -_SECOND:] if output.shape[:2] == positions.shape else None

    try:
        output = second_document(12)
        # An output that is random, NaN or all zeros shows nothing.
        if not (torch.equal(output, second_document(12)) and output.any()):
            return None
        return bool((second_document(20) - output).abs().max() < 1e-4 * output.abs().max())
    except Exception as error:  # Settings that no longer fit each other fail in any way, as do GPU kernels.
        return False if isinstance(error, TypeError) and "position_ids" in str(error) else None


def _attend_like_flash(module: Any, query: Any, key: Any, value: Any, *_: Any, **given: Any) -> Any:
    """Attention on a CPU that finds a row's documents only where transformers' flash attention does.

    That is in `cu_seq_lens_q`, or else in `position_ids` if the batch has one row. It gets no mask.
    """
    rows, heads, width, _size = query.shape
    starts = torch.zeros(rows * width, dtype=torch.bool, device=query.device)
    if given.get("cu_seq_lens_q") is not None:
        starts[given["cu_seq_lens_q"][:-1]] = True
    elif rows == 1 and (positions := given.get("position_ids")) is not None:
        starts = positions == positions.min()
    documents = starts.view(rows, 1, width).cumsum(-1)
    key, value = (each.repeat_interleave(heads // each.shape[1], 1) for each in (key, value))
    together = documents[..., None] == documents[..., None, :]
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, together)
    return output.transpose(1, 2).contiguous(), None
