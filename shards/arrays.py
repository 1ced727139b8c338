"""Helpers for numpy arrays, and a checksummed file of named integer arrays: safetensors in a zstd frame."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
import zstandard
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]

#: What decompressing a damaged zstd frame can raise. A flipped bit in its stated size can ask for more memory
#: than there is.
FRAME_ERRORS = (zstandard.ZstdError, MemoryError, OverflowError)


def compressor() -> zstandard.ZstdCompressor:
    return zstandard.ZstdCompressor(level=3, write_checksum=True)


def dump_arrays(arrays: Mapping[str, Array]) -> bytes:
    """Store arrays of non-negative integers, each in the narrowest unsigned type that holds it."""
    narrow = {name: narrowed(each) for name, each in arrays.items()}
    return compressor().compress(safetensors.numpy.save(narrow))


def narrowed(values: Array) -> Array:
    """Non-negative integers in the narrowest unsigned type that holds them."""
    return np.ascontiguousarray(values, np.min_scalar_type(int(values.max(initial=0))))


def load_arrays(data: bytes) -> dict[str, Array]:
    """The arrays in their stored types: cast them before arithmetic. Raises `ValueError` on damage."""
    try:
        return safetensors.numpy.load(zstandard.ZstdDecompressor().decompress(data))
    except (*FRAME_ERRORS, safetensors.SafetensorError) as error:
        raise ValueError(str(error)) from None


def starts_of(counts: Any) -> Ints:
    """Prefix sums in 64 bits: `n + 1` values, from 0 to the total."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, dtype=np.int64, out=starts[1:])
    return starts


def join_fields(groups: Iterable[Iterable[Any]]) -> Iterator[Any]:
    """For tuples of arrays: all their first arrays end to end, then all their second ones, and so on."""
    return map(np.concatenate, zip(*groups, strict=True))


def owner_of(starts: Ints, values: Any) -> Any:
    """For each value, the `i` with `starts[i] <= value < starts[i + 1]`."""
    return starts.searchsorted(values, side="right") - 1


def common_length(sequences: Sequence[Sequence[Any]]) -> int:
    """How many items all of these texts or lists begin with."""
    low, high = min(sequences, default=(), key=list), max(sequences, default=(), key=list)
    return next(
        (at for at, (one, other) in enumerate(zip(low, high, strict=False)) if one != other), len(low)
    )
