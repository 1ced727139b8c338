"""The forms in which a packed batch can tell a model where its documents begin, and the trial of each.

No table of families would stay true, so a miniature of the user's model is run with its own attention and
kernels. A form holds if each document of a packed batch then has the output that it has alone.
"""

import copy
import enum
import itertools
import math
import re
from typing import Any

import numpy as np
import torch

from ...shards.arrays import Ints
from ..core.batch import Constant
from ..core.masks import boolean_mask, stretch_numbers
from ..objectives.finishing import flash_keys_of
from .facts import ModelFacts, read_tables, takes
from .isolation import Trial


class Form(enum.IntEnum):
    """In the order in which they are tried. Each of the second to the fifth adds to the one before."""

    POSITIONS = 1
    FLASH_KEYS = 2
    SEQ_IDX = 3
    FLAT_ROW = 4
    #: Some models hand their keys on to a kernel as they are, and it has its own name for the boundaries.
    CU_SEQLENS = 5
    MASK = 6

    @property
    def keys(self) -> tuple[str, ...]:
        """What a model's `forward` must take. `cu_seq_lens_q` stands for all four flash keys."""
        return ("attention_mask",) if self is Form.MASK else ("cu_seq_lens_q", "seq_idx")[: self - 1]


def add_keys(batch: dict[str, Any], form: Form, bounds: Ints, pad_to: int | None) -> None:
    """Put a batch on the CPU into any form but `MASK`. `bounds` are its `stretch_bounds`."""
    shape = batch["input_ids"].shape
    if Form.FLASH_KEYS <= form < Form.MASK:
        batch.update(flash_keys_of(bounds, shape[1], pad_to))
    if Form.FLAT_ROW <= form < Form.MASK:
        for key, value in batch.items():
            if torch.is_tensor(value) and value.shape[:2] == shape:
                batch[key] = value.flatten(0, 1)[None]
    if Form.SEQ_IDX <= form < Form.MASK:
        batch["seq_idx"] = torch.from_numpy(stretch_numbers(bounds, batch["input_ids"].shape))
    if form is Form.CU_SEQLENS:
        batch["cu_seqlens"] = batch["cu_seq_lens_q"]


def add_mask(batch: dict[str, Any], bounds: Ints, causal: bool, dtype: torch.dtype) -> None:
    """Put a batch on any device into the form `MASK`."""
    ids = batch["input_ids"]
    attends = boolean_mask(bounds, ids.shape, causal, ids.device)
    mask = torch.full(attends.shape, torch.finfo(dtype).min, dtype=dtype, device=ids.device)
    batch["attention_mask"] = mask.masked_fill_(attends, 0)


#: The lengths of the documents in two trial rows. They end inside a chunk, whatever a layer's chunk size.
_ROWS = ((11, 21), (7, 14, 11))
_WIDTH, _PAD_TO = 32, 8
#: transformers raises this for a layer that can keep documents apart only through a package of kernels.
_MISSING_KERNEL = re.compile(r"packed sequences apart without `([\w-]+)`")


class FormTrial:
    """Tries the forms on one model, for batches of so many `rows` of `width` tokens."""

    def __init__(self, facts: ModelFacts, rows: int, width: int, causal: bool) -> None:
        self._facts, self._causal, self._rows = facts, causal, _ROWS[: min(rows, 2)]
        fits = facts.config and not (facts.virtual_tokens or facts.whole_config.is_encoder_decoder)
        self._miniature: Any = Trial(facts, rows, width).miniature[0] if fits else None
        self.can_run = self._miniature is not None
        #: The packages of kernels that a form lacked, as far as the trials have shown.
        self.missing: set[str] = set()

    def first(self) -> Form | None:
        """The first form that holds, of those whose keys the model takes."""
        forms = [form for form in Form if self._facts.keys.issuperset(form.keys)]
        return self._first_of(forms)

    def holds(self, form: Form) -> bool:
        return self._first_of([form]) is not None

    def _first_of(self, forms: list[Form]) -> Form | None:
        if self._miniature is None:
            return None
        ran = False
        for device in _devices(self._facts):
            # Some kernels take only half precision. That hides more, so it is the second choice.
            for dtype in (torch.float32, torch.float16)[: 1 + (device.type != "cpu")]:
                if alone := self._prepare(device, dtype):
                    ran = True
                    if form := next((form for form in forms if self._holds(form, *alone)), None):
                        return form
                    break
        if not ran and "flash" in self._facts.attention:
            self.missing.add("flash-attn")
        return None

    def _prepare(self, device: torch.device, dtype: torch.dtype) -> tuple[Any, list[torch.Tensor]] | None:
        """The miniature as the user's model runs, and its output for each document alone, in each mode."""
        model, attention = copy.deepcopy(self._miniature).to(device, dtype), self._facts.attention
        # FlexAttention cannot train on a CPU, and gets the same masks as sdpa.
        if not attention or (attention == "flex_attention" and device.type == "cpu"):
            attention = "sdpa" if model._supports_sdpa else "eager"
        model.config._attn_implementation = attention
        documents = torch.split(self._ids(0).flatten(), list(itertools.chain(*self._rows)))
        found = [self._run(model, {"input_ids": each[None]}) for each in documents]
        outputs = [each for each in found if each is not None]
        return (model, outputs) if len(outputs) == len(found) else None

    def _holds(self, form: Form, model: Any, alone: list[torch.Tensor]) -> bool:
        output, other = (self._run(model, self._batch(form, model, change)) for change in (0, 1))
        if output is None or other is None:
            return False
        expected = torch.cat(alone, dim=1)
        # Each row's first document was changed, which must not move the others. Other shapes round in
        # other ways, so the comparison with the documents alone has to allow for more.
        later = torch.cat([torch.arange(_WIDTH) >= row[0] for row in self._rows])
        most_leak, most_error = (1e-4, 1e-2) if model.device.type == "cpu" else (1e-2, 4e-2)
        scale = expected.abs().max()
        leak, error = (output - other)[:, later].abs().max(), (output - expected).abs().max()
        return bool(leak < most_leak * scale and error < most_error * scale)

    def _ids(self, change: int) -> torch.Tensor:
        ids = 3 + torch.arange(len(self._rows) * _WIDTH, device="cpu").view(-1, _WIDTH) * 7 % 19
        for row, sizes in enumerate(self._rows):
            ids[row, : sizes[0]] += 8 * change
        return ids

    def _batch(self, form: Form, model: Any, change: int) -> dict[str, Any]:
        sizes, first = list(itertools.chain(*self._rows)), read_tables(model).get("first_position", 0)
        positions = np.concatenate([first + np.arange(size) for size in sizes]).reshape(-1, _WIDTH)
        batch, bounds = (
            {"input_ids": self._ids(change), "position_ids": torch.from_numpy(positions)},
            np.cumsum([0, *sizes]),
        )
        add_keys(batch, form, bounds, _PAD_TO)
        if form is Form.MASK:
            add_mask(batch, bounds, self._causal, model.dtype)
        return batch

    @torch.no_grad()
    def _run(self, model: Any, batch: dict[str, Any]) -> torch.Tensor | None:
        """(modes, cells, values) the model's output, or None if it fails.

        A layer with a convolution may call other kernels in training than in evaluation, so both are run.
        """
        batch = {key: value.to(model.device) for key, value in batch.items()}
        batch |= {"use_cache": Constant(0)} if takes(model, "use_cache") else {}
        mixers = [each for each in model.modules() if any(map(_is_convolution, each.children()))]
        outputs = []
        try:
            for training in (False, True)[: 1 + bool(mixers)]:
                for mixer in mixers:
                    mixer.training = training
                with torch.random.fork_rng(devices=[]), torch.autocast(model.device.type, enabled=False):
                    outputs.append(
                        model(**batch)[0].float().cpu().reshape(math.prod(batch["input_ids"].shape), -1)
                    )
        except Exception as error:  # A key that a model does not expect fails in any way, as do kernels.
            self.missing.update(_MISSING_KERNEL.findall(str(error)))
            return None
        output = torch.stack(outputs)
        return output if output.isfinite().all() else None

    def kernel_advice(self) -> str:
        """After no form has held: the cure, if that is a package of kernels."""
        if not self.missing:
            return ""
        packages = " ".join(sorted(name.replace("_", "-") for name in self.missing))
        return f"Its kernels keep documents apart on a GPU, so run `pip install {packages}` and train on one."


def _is_convolution(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Conv1d) and module.kernel_size != (1,)


def _devices(facts: ModelFacts) -> list[torch.device]:
    """The model's device. One that has yet to be moved is also tried on the GPU, where its kernels run."""
    if facts.device and facts.device.type not in ("cpu", "meta"):
        return [facts.device]
    return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]
