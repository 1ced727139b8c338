"""The fast engines. Each is optional, takes only some tokenizers, and is trusted only behind the guard."""

import os
from collections.abc import Callable

import numpy as np

from .tokens import Engine, Tokens, from_arrays

# Up to this many texts are encoded one by one. gigatoken's batch call imports the slow `awkward` package.
_FEW = 512


def _gigatoken(json: str) -> Engine:
    import gigatoken

    tokenizer = gigatoken.Tokenizer.from_json(json)

    def encode(texts: list[str]) -> Tokens:
        if len(texts) <= _FEW:
            return from_arrays(list(map(tokenizer.encode, texts)))
        rows = tokenizer.encode_batch(texts, parallel=False).layout
        return Tokens(np.asarray(rows.content.data), np.diff(rows.offsets.data))

    return encode


def _fastokens(json: str) -> Engine:
    # The build has a process for each core, and a pool of threads would not survive a fork.
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    import fastokens  # type: ignore[import-untyped]

    tokenizer = fastokens.Tokenizer.from_json_str(json)

    def encode(texts: list[str]) -> Tokens:
        ids, starts = tokenizer.encode_batch_flat(texts)
        return Tokens(np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(starts, "<i8")))

    return encode


#: By module name, in order of preference. Each makes an engine from a tokenizer.json, or raises.
FAST_ENGINES: dict[str, Callable[[str], Engine]] = {"gigatoken": _gigatoken, "fastokens": _fastokens}
