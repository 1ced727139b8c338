"""Flat token files, whose documents end at each EOS: .npy, llm.c's .bin, and nanoGPT's bare ids."""

import struct
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.arrays import Array
from ..tokenizing.tokens import Tokens
from .token_file import STEP, TokenFile, broken

DTYPES = ("uint16", "uint32", "int16", "int32", "int64")
#: A document waits in memory until it ends, so a file with no EOS needs a limit.
LONGEST_DOCUMENT = 1 << 28

# llm.c's header is 256 int32 values: a magic number, a version, the number of ids, then zeros.
_LLM_C_TYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
_LLM_C_HEADER = 1024
_PROBED_IDS = 4096
_FEWEST_PROBED_IDS = 32


class FlatFile(TokenFile):
    """A file of ids end to end. Its first bytes tell its format, since some tools name bare ids .npy."""

    def __init__(
        self, path: Path, dtype: str | None, eos_id: int, vocabulary: int, allow_no_eos: bool
    ) -> None:
        self._eos_id, self._vocabulary, self._allow_no_eos = eos_id, vocabulary, allow_no_eos
        with path.open("rb") as file:
            head = file.read(12)
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            super().__init__(path, *_npy_header(path), promised_by="its header")
        elif head[:8] in _LLM_C_TYPES:
            count = int.from_bytes(head[8:], "little")
            super().__init__(path, np.dtype(_LLM_C_TYPES[head[:8]]), _LLM_C_HEADER, count, "its header")
        elif dtype is None:
            raise UsageError(
                f"{path} does not say what type its ids have. Pass {option('dtype')} (nanoGPT writes "
                f"uint16), or, if it is Megatron's, put {path.stem}.idx beside it."
            )
        else:
            stored = np.dtype(dtype).newbyteorder("<")
            count, rest = divmod(path.stat().st_size, stored.itemsize)
            if rest:
                advice = f"Check {option('dtype')}, or copy it again."
                raise DataError(f"{path} ends inside a {dtype} id. {advice}")
            super().__init__(path, stored, 0, count, option("dtype"))
            self._refuse_wider_ids(vocabulary)

    def _refuse_wider_ids(self, vocabulary: int) -> None:
        """Refuse a `dtype` that is too narrow.

        If uint32 ids are read as uint16, every second value is the upper half of an id, at or near zero.
        """
        ids = self.ids(0, min(self.count, _PROBED_IDS))
        largest_half = (vocabulary - 1) >> (8 * self.dtype.itemsize)
        if len(ids) >= _FEWEST_PROBED_IDS and ids[1::2].max() <= largest_half < ids[::2].max():
            raise DataError(
                f"{self.path} does not hold {self.dtype.name} ids: read as those, every second one is "
                f"{' or '.join(map(str, np.unique(ids[1::2])[:3]))}. Pass a wider {option('dtype')}."
            )

    def documents(self) -> Iterator[Tokens]:
        # `begun` has the ids of the document that has not ended yet, which starts at token `done`.
        begun: list[Array] = []
        done = 0
        for first in range(0, self.count, STEP):
            ids = self.ids(first, min(first + STEP, self.count))
            ends = first + 1 + np.flatnonzero(ids == self._eos_id)
            if len(ends):
                cut = int(ends[-1]) - first
                yield Tokens(np.concatenate([*begun, ids[:cut]]), np.diff(ends, prepend=done))
                begun, done = [ids[cut:]], int(ends[-1])
            elif first + len(ids) - done > LONGEST_DOCUMENT:
                raise DataError(
                    f"{self.path} has no EOS (id {self._eos_id}) in the {LONGEST_DOCUMENT:,} tokens from "
                    f"token {done:,}. Pass the id that ends its documents as {option('eos_id')}."
                )
            else:
                begun.append(ids)
        # Ids outside the vocabulary point to a wrong `dtype` or tokenizer, which has an error of its own.
        no_eos = self.count and not done and all(ids.max() < self._vocabulary for ids in begun)
        if no_eos and not self._allow_no_eos:
            raise DataError(
                f"{self.path} has no EOS (id {self._eos_id}) in its {self.count:,} tokens, so it would be "
                f"one document. Pass the id that ends its documents as {option('eos_id')} (its last id is "
                f"{begun[-1][-1]}), or {option('allow_no_eos', True)} if it really is one."
            )
        if done < self.count:
            self.noted["no EOS at the end of a file"] += 1
            yield Tokens(np.concatenate(begun), np.array([self.count - done]))


def _npy_header(path: Path) -> tuple[np.dtype[Any], int, int]:
    """The type of the ids, the byte where they start, and their number."""
    with path.open("rb") as file:
        try:
            old = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(file)
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
            raise broken(path, "its .npy header cannot be read") from None
        if len(shape) != 1 or dtype.kind not in "iu":
            raise DataError(
                f"{path} holds {dtype.name} values in the shape {shape}, not one run of token ids. "
                "Save the ids, without padding, as a flat array of whole numbers."
            )
        return dtype, file.tell(), shape[0]
