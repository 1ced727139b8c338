"""The kernels of hybrid models without a GPU.

Each stand-in runs transformers' own plain version of the kernel on one document at a time. It finds the
documents only in the argument that the real kernel reads, so a model that drops that argument still leaks.
"""

import contextlib
import functools
import itertools
import sys

import pytest
import torch

#: For a function of a modelling module: the argument with the boundaries, the arguments that have a value
#: for each token, and the axis of the tokens.
_DELTA = "cu_seqlens", (0, 1, 2, 3, 4, "g", "beta"), 1
_KERNELS = {
    "causal_conv1d_fn": ("seq_idx", (0, "x", "hidden_states"), 2),
    "mamba2_chunk_scan": ("seq_idx", (0, 1, 3, 4), 1),
    "torch_chunk_gated_delta_rule": _DELTA,
    "chunk_kimi_delta_attention": _DELTA,
}


def _by_document(plain, key, by_token, axis, *args, **kwargs):
    numbers = kwargs.get(key)
    kwargs = {name: value for name, value in kwargs.items() if name not in ("seq_idx", "cu_seqlens")}
    if numbers is None:
        return plain(*args, **kwargs)
    assert numbers.dtype == torch.int32
    if key == "cu_seqlens":
        if len(args[0]) != 1:
            raise ValueError("With cu_seqlens, the kernel takes one row.")
        numbers = torch.arange(len(numbers) - 1).repeat_interleave(numbers.diff())[None]
    rows = []
    for row, of_row in enumerate(numbers):
        outputs = []
        for first, stop in itertools.pairwise(
            [0, *of_row.unique_consecutive(return_counts=True)[1].cumsum(0)]
        ):

            def part(name, value, row=row, first=first, stop=stop):
                return value[row : row + 1].narrow(axis, first, stop - first) if name in by_token else value

            found = plain(
                *itertools.starmap(part, enumerate(args)), **{k: part(k, v) for k, v in kwargs.items()}
            )
            outputs.append(found[0] if isinstance(found, tuple) else found)
        rows.append(torch.cat(outputs, axis))
    return (torch.cat(rows), None) if isinstance(found, tuple) else torch.cat(rows)


@contextlib.contextmanager
def hybrid_kernels():
    """Within this, the models that have been imported have kernels that keep packed documents apart."""
    modules = [each for name, each in sys.modules.items() if name.startswith("transformers.models.")]
    with pytest.MonkeyPatch.context() as patch:
        for module in modules:
            for name in _KERNELS.keys() & vars(module).keys():
                patch.setattr(
                    module, name, functools.partial(_by_document, getattr(module, name), *_KERNELS[name])
                )
            # Without its fused kernel for training, a Mamba layer calls the separate ones.
            if "mamba2_split_conv1d_scan_combined" in vars(module):
                patch.setattr(module, "mamba2_split_conv1d_scan_combined", lambda *args, **kwargs: None)
        yield
