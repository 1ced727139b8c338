"""Megatron-LM's indexed dataset: ids end to end in a .bin file, and their boundaries in an .idx file.

The index is little-endian. After the header come an int32 length for each sequence, an int64 byte offset for
each, and the boundaries: for each document the number of its first sequence, then the number of sequences.
A multimodal index ends with one more byte for each sequence.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ...shards import DataError
from ...shards.arrays import Array, Ints, owner_of, starts_of
from ..tokenizing.tokens import Tokens
from .token_file import STEP, TokenFile, broken

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
# Magic, version, the code of the id type, the number of sequences, the number of boundaries.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_ENTRIES_AT_ONCE = 1 << 18


def id_type(vocabulary: int) -> np.dtype[Any]:
    """The type that Megatron itself picks. Its tools merge only files that have the same."""
    return np.dtype("<u2" if vocabulary < 65_500 else "<i4")


class MegatronFile(TokenFile):
    """A .bin file with its .idx, which the constructor checks. A document's sequences are joined."""

    def __init__(self, path: Path, index: Path) -> None:
        self._index = index
        dtype, self._sequences, self._boundaries = _read_header(index)
        super().__init__(path, dtype, 0, self._check_sequences(dtype.itemsize), promised_by=index.name)
        ends = [self._entries("boundary", at, at + 1)[0] for at in (0, self._boundaries - 1)]
        if ends != [0, self._sequences] or any((np.diff(each) < 0).any() for each in self._boundary_runs()):
            finding = f"its documents do not run in order through its {self._sequences:,} sequences"
            raise broken(index, finding)

    def _entries(self, kind: str, first: int, stop: int) -> Array:
        at = _offset(kind, self._sequences, first)
        return np.fromfile(self._index, "<i4" if kind == "length" else "<i8", stop - first, offset=at)

    def _check_sequences(self, id_bytes: int) -> int:
        """Check that the sequences lie end to end, and return their number of tokens."""
        tokens = 0
        for first in range(0, self._sequences, _ENTRIES_AT_ONCE):
            stop = min(first + _ENTRIES_AT_ONCE, self._sequences)
            lengths = self._entries("length", first, stop)
            starts = tokens + starts_of(lengths)
            wrong = (lengths < 0) | (self._entries("pointer", first, stop) != starts[:-1] * id_bytes)
            if wrong.any():
                sequence = f"sequence {first + int(wrong.argmax()):,}"
                raise broken(self._index, f"the length or offset of {sequence} does not fit the rest")
            tokens = int(starts[-1])
        return tokens

    def _boundary_runs(self) -> Iterator[Ints]:
        """The documents' boundaries, some at a time. Each array's last value is the next one's first."""
        for first in range(0, self._boundaries - 1, _ENTRIES_AT_ONCE):
            yield self._entries("boundary", first, min(first + _ENTRIES_AT_ONCE + 1, self._boundaries))

    def documents(self) -> Iterator[Tokens]:
        tokens = 0
        for boundaries in self._boundary_runs():
            self.noted["joined from several sequences"] += int((np.diff(boundaries) > 1).sum())
            lengths = self._entries("length", int(boundaries[0]), int(boundaries[-1]))
            starts = tokens + starts_of(lengths)[boundaries - boundaries[0]]
            first = 0
            while first < len(starts) - 1:
                stop = max(first + 1, int(owner_of(starts, starts[first] + STEP)))
                ids = self.ids(int(starts[first]), int(starts[stop]))
                yield Tokens(ids, np.diff(starts[first : stop + 1]))
                first = stop
            tokens = int(starts[-1])


def _offset(kind: str, sequences: int, entry: int) -> int:
    before, width = {"length": (0, 4), "pointer": (4, 8), "boundary": (12, 8)}[kind]
    return _HEADER.size + before * sequences + width * entry


def _read_header(index: Path) -> tuple[np.dtype[Any], int, int]:
    with index.open("rb") as file:
        header = file.read(_HEADER.size)
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise DataError(f"{index} is not a Megatron index: it does not start with MMIDIDX. Check the path.")
    if len(header) < _HEADER.size:
        raise broken(index, "it ends inside its header")
    _, version, code, sequences, boundaries = _HEADER.unpack(header)
    if version != _VERSION or code not in _TYPES:
        raise DataError(
            f"{index} has version {version} and type code {code}. Only version {_VERSION} with integer ids "
            f"(codes {', '.join(map(str, _TYPES))}) can be imported. Write it again with Megatron-LM."
        )
    size, expected = index.stat().st_size, _offset("boundary", sequences, boundaries)
    if sequences and size == expected + sequences:
        raise DataError(f"{index} is multimodal, and a corpus holds only text. Import a text-only dataset.")
    if size != expected:
        raise broken(index, f"it has {size:,} bytes, and its header says {expected:,}")
    if not boundaries:
        raise broken(index, "it has no document boundaries")
    return np.dtype(_TYPES[code]), sequences, boundaries


class IndexWriter:
    """Writes an index with one sequence for each document. It holds nothing in memory."""

    def __init__(self, file: BinaryIO, dtype: np.dtype[Any], documents: int) -> None:
        self._file, self._id_bytes, self._total = file, dtype.itemsize, documents
        self._documents = self._tokens = 0
        code = next(code for code, name in _TYPES.items() if np.dtype(name) == dtype)
        file.write(_HEADER.pack(_MAGIC, _VERSION, code, documents, documents + 1))

    def add(self, starts: Ints) -> None:
        """The next `n` documents, as their `n + 1` starts from 0."""
        lengths = np.diff(starts)
        if lengths.max() >= 2**31:
            raise DataError(
                f"Document {self._documents + int(lengths.argmax()):,} has {lengths.max():,} tokens, more "
                "than Megatron's index can hold. Build the corpus from smaller records."
            )
        arrays = {
            "length": lengths.astype("<i4"),
            "pointer": ((self._tokens + starts[:-1]) * self._id_bytes).astype("<i8"),
            "boundary": np.arange(self._documents, self._documents + len(starts), dtype="<i8"),
        }
        for kind, values in arrays.items():
            self._file.seek(_offset(kind, self._total, self._documents))
            self._file.write(values.tobytes())
        self._documents += len(lengths)
        self._tokens += int(starts[-1])
