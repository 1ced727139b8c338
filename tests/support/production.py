"""Corpora and streams at production block and buffer sizes, and the record of what a release makes of them.

The corpora are too large to keep, so they are made from arithmetic that is the same everywhere.
`PYTHONPATH=tests python -m support.production FOLDER NAME...` writes a release's pins of those streams.
They never change afterwards.
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import xxhash

from support.corpora import EOS, VOCABULARY, make_schema
from tokenfeed.shards import Corpus
from tokenfeed.shards.format.columns import ANSWER_START, ANSWER_STOP
from tokenfeed.shards.format.documents import Documents
from tokenfeed.shards.format.manifest import LOSS_MASK, Counts, Input, Provenance
from tokenfeed.shards.format.writer import ShardWriter, publish
from tokenfeed.shards.storage.opening import open_store
from tokenfeed.stream import Bucket, CausalLM, Concat, ExtractiveQA, MaskedLM, Mix, Pack, Pad, TokenStream

BLOCK = 32_768
MASK = VOCABULARY - 1


def noise(count, salt):
    """`count` scattered numbers below 2**31."""
    values = (np.arange(count, dtype=np.uint64) + np.uint64(salt << 40)) * np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(29)
    return (values * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(33)).astype(np.int64)


def spread_lengths(tokens, longest, salt):
    """Lengths from 1 to `longest` that add up to about `tokens`, with many more short ones than long."""
    count = tokens // 50
    limits = np.array([8, 64, 512, 512, 512, 2048, 2048, 8192])[noise(count, salt) % 8]
    limits[noise(count, salt + 1) % 300 == 0] = longest
    lengths = 1 + noise(count, salt + 2) % np.minimum(limits, longest)
    return lengths[: np.cumsum(lengths).searchsorted(tokens)]


def write_lengths(path, lengths, *, salt=0, shard_blocks=1024, kind="text"):
    """A corpus of production blocks with documents of these lengths. `kind` is "text", "chat" or "qa"."""
    lengths = np.asarray(lengths, np.int64)
    count, ends = len(lengths), np.cumsum(lengths)
    ids = (1 + noise(int(ends[-1]), salt) % (MASK - 1)).astype(np.uint16)
    ids[ends - 1] = EOS
    prefix, columns, per_token, per_document = (lengths > 1).astype(np.int64), [], {}, {}
    if kind == "chat":
        columns, per_token = (
            [LOSS_MASK],
            {LOSS_MASK.name: (np.arange(len(ids)) // 37 % 3 > 0).astype(np.uint8)},
        )
    if kind == "qa":
        prefix = 4 + noise(count, salt + 3) % 12
        start = prefix + noise(count, salt + 4) % (lengths - prefix - 4)
        columns = [ANSWER_START, ANSWER_STOP]
        per_document = {ANSWER_START.name: start, ANSWER_STOP.name: start + 3}
    store = open_store(path)
    schema = make_schema(columns, BLOCK, shard_blocks, mask_id=MASK, token_types=kind == "qa")
    writer = ShardWriter(store, schema)
    zeros = np.zeros(count, np.int64)
    facts = {"prefix": prefix, "suffix": zeros + 1, "inputs": zeros, "lines": np.arange(1, count + 1)}
    writer.add(
        Documents(ids=ids, lengths=lengths, token_columns=per_token, document_columns=per_document, **facts)
    )
    provenance = Provenance(inputs=[Input(name="ids")], options={}, counts=Counts(read=count, stored=count))
    publish(store, schema, b"{}", writer.close(), provenance)
    return Corpus(path)


def write_corpora(folder):
    edges = [1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 300_000]
    write_lengths(folder / "long", [*edges, *spread_lengths(20_000_000, 300_000, 10), *edges], salt=1)
    write_lengths(folder / "short", spread_lengths(6_000_000, BLOCK, 20), salt=2, shard_blocks=24)
    write_lengths(folder / "chat", spread_lengths(3_000_000, 70_000, 30), salt=3, kind="chat")
    write_lengths(folder / "qa", 24 + spread_lengths(5_000_000, 70_000, 40), salt=4, kind="qa")
    return folder


def _stages(at):
    return [
        Mix({at / "long": 0.6, at / "short": 0.4}, tokens=9_000_000),
        Mix({at / "long": 0.2, at / "short": 0.7, at / "chat": 0.1}, tokens=17_000_000),
    ]


_CAUSAL = {"objective": CausalLM()}
#: The streams with chats need this choice, which was the default when they were pinned.
_SPLIT = {"overflow": "split"}
#: Name -> (the source, or a function from the corpora's folder to it; the layout; other arguments).
STREAMS = {
    "pack": ("long", Pack(2048, batch_size=8), _CAUSAL),
    "pack-long-rows": ("long", Pack(40_000, batch_size=1), {**_CAUSAL, "lanes": 3}),
    "pack-truncated": ("long", Pack(1024, batch_size=7, overflow="truncate"), {**_CAUSAL, "drop_last": True}),
    "pack-shifted": ("long", Pack(4096, batch_size=4), {"objective": CausalLM(shift=True), "lanes": 4}),
    "pack-flash": ("short", Pack(2048, batch_size=8), {"objective": CausalLM(flash_keys=True), "lanes": 2}),
    "pack-masked": ("long", Pack(512, batch_size=32), {"objective": MaskedLM(), "lanes": 5}),
    "pack-chat": ("chat", Pack(4096, batch_size=3, **_SPLIT), {**_CAUSAL, "lanes": 2}),
    "concat": ("long", Concat(2048, batch_size=8), _CAUSAL),
    "concat-long-rows": ("long", Concat(131_072, batch_size=1), _CAUSAL),
    "concat-shifted": (
        "long",
        Concat(1024, batch_size=16, isolate=False),
        {"objective": CausalLM(shift=True), "lanes": 4},
    ),
    "concat-short": ("short", Concat(2048, batch_size=8), {**_CAUSAL, "lanes": 3}),
    "concat-unshuffled": ("long", Concat(8192, batch_size=2), {**_CAUSAL, "shuffle": False}),
    "bucket": ("long", Bucket(1024, batch_size=24), {**_CAUSAL, "lanes": 4}),
    "bucket-masked": ("long", Bucket(512, max_tokens=16_384, overlap=32), {"objective": MaskedLM(0.3)}),
    "bucket-qa": ("qa", Bucket(384, batch_size=48, overlap=64), {"objective": ExtractiveQA(), "lanes": 3}),
    "pad": ("long", Pad(512, batch_size=32, padding_side="left"), {**_CAUSAL, "lanes": 3}),
    "pad-no-labels": ("long", Pad(256, batch_size=64, overflow="truncate"), {"objective": None}),
    "union": (
        lambda at: [at / "short", at / "long", at / "chat"],
        Pack(2048, batch_size=8, **_SPLIT),
        _CAUSAL,
    ),
    "mixture": (
        lambda at: Mix({at / "long": 0.75, at / "short": 0.25}, tokens=16_000_000),
        Pack(2048, batch_size=8),
        {**_CAUSAL, "lanes": 3},
    ),
    "stages": (_stages, Pack(2048, batch_size=8, **_SPLIT), {**_CAUSAL, "lanes": 2}),
    "stages-concat": (_stages, Concat(4096, batch_size=4, **_SPLIT), {**_CAUSAL, "lanes": 3}),
    "stages-bucket": (
        _stages,
        Bucket(1024, max_tokens=16_384, **_SPLIT),
        {"objective": MaskedLM(), "lanes": 2},
    ),
}


#: The streams whose order plan version 2 corrects.
CORRECTED = ["concat", "concat-long-rows", "concat-shifted", "stages", "stages-concat", "stages-bucket"]


def _fork_chain(at, **options):
    long, short = Corpus(at / "long"), Corpus(at / "short")
    mix = Mix({long.select(fraction=0.3): 1, short: 1}, tokens=16_000_000)
    stream = TokenStream(mix, Concat(2048, batch_size=8), lanes=2, **options)
    stream = stream.fork(
        450, source=Mix({long: 2, short: 1}, tokens=9_000_000), layout=Pack(4096, batch_size=4)
    )
    return stream.fork(700, layout=Bucket(1024, max_tokens=16_384), objective=MaskedLM(), lanes=3)


#: Name -> a function of the corpora's folder and more arguments, for what the first release lacks.
LATER_STREAMS = {
    "view": lambda at, **options: TokenStream(
        Corpus(at / "long").select(fraction=0.4, seed=1), Pack(2048, batch_size=8), **options
    ),
    "fork": lambda at, **options: TokenStream(
        at / "short", Pack(1024, batch_size=8), lanes=3, **options
    ).fork(200, layout=Concat(8192, batch_size=2)),
    "forks": _fork_chain,
}


def make_stream(name, folder, **more):
    if name in LATER_STREAMS:
        return LATER_STREAMS[name](folder, seed=7, **_CAUSAL | more)
    source, layout, options = STREAMS[name]
    return TokenStream(
        source(folder) if callable(source) else folder / source, layout, seed=7, **options | more
    )


def checksum(batches):
    """The number of batches, and one hash of all their keys, values and attributes."""
    hasher, count = xxhash.xxh3_64(), 0
    with warnings.catch_warnings(action="ignore"):
        for batch in batches:
            for key, value in sorted(batch.items()):
                is_tensor = torch.is_tensor(value)
                hasher.update(
                    f"{key} {(tuple(value.shape), value.dtype) if is_tensor else int(value)}".encode()
                )
                hasher.update(value.numpy().tobytes() if is_tensor else b"")
            hasher.update(
                f"{batch.num_labels} {batch.epoch} {batch.position} {batch.pieces.tolist()}".encode()
            )
            count += 1
    return [count, hasher.hexdigest()]


def batches_from(name, folder, state, **more):
    """The checksum of the rest of a state's epoch."""
    loader = make_stream(name, folder, **more).loader()
    loader.load_state_dict(state)
    return checksum(loader)


#: A saved state is resumed on another cluster size than it was saved on.
LAST_OF_THREE = {"dp_rank": 2, "dp_world_size": 3}


def pin(name, folder):
    loader = make_stream(name, folder).loader()
    start, whole = loader.state_dict(), checksum(loader)
    loader.set_epoch(0 if start["corpus"] == "mixture" or "fork" in name else 3)
    loader.seek(len(loader) * 4 // 7)
    middle = loader.state_dict()
    rest = batches_from(name, folder, middle, **LAST_OF_THREE)
    return {"start": start, "whole": whole, "middle": middle, "rest": rest}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        corpora = write_corpora(Path(scratch))
        lines = [f'"{name}": {json.dumps(pin(name, corpora))}' for name in sys.argv[2:]]
    Path(sys.argv[1], "production.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
