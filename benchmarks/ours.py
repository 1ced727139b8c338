"""tokenfeed's readers, and decompression alone as their limit."""

import operator
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from tokenfeed import stream as feed
from tokenfeed.shards import Corpus, decode_block

from .epochs import BATCH_SIZE, LINES_A_BATCH, MAX_LEN, SEQ_LEN, epochs, unmasked, worker_options
from .tally import Tally, require

PACK = feed.Pack(SEQ_LEN, batch_size=BATCH_SIZE)


def pack(source: str, workers: int = 0) -> Iterator[dict[str, Any]]:
    return _epochs(feed.TokenStream(source, PACK), workers, "position_ids")


def view(source: str, choice: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`choice` has the arguments of `select`."""
    return _epochs(feed.TokenStream(Corpus(source).select(**choice), PACK), 0, "position_ids")


def mixture(sources: list[str]) -> Iterator[dict[str, Any]]:
    """Each source is weighted by its size, so that the mixture holds the tokens of all, once."""
    sizes = {source: Corpus(source).num_tokens for source in sources}
    stream = feed.TokenStream(feed.Mix(sizes, tokens=sum(sizes.values())), PACK)
    return _epochs(stream, 0, "position_ids", one_epoch=True)


def bucket(source: str, masked: bool = False, multiple: int = 8) -> Iterator[dict[str, Any]]:
    layout = feed.Bucket(MAX_LEN, batch_size=LINES_A_BATCH, pad_to_multiple_of=multiple)
    objective = feed.MaskedLM() if masked else feed.CausalLM()
    return _epochs(feed.TokenStream(source, layout, objective=objective), 0, "attention_mask")


def real_tokens(batch: feed.Batch) -> np.ndarray:
    """The documents' tokens in a batch, read from the cells that its pieces name."""
    ids, pieces = unmasked(batch), batch.pieces
    length = pieces["length"].astype(np.int64)
    first = pieces["row"] * ids.shape[1] + pieces["column"]
    return ids.ravel()[np.repeat(first - (length.cumsum() - length), length) + np.arange(length.sum())]


def _epochs(
    stream: feed.TokenStream, workers: int, key: str, one_epoch: bool = False
) -> Iterator[dict[str, Any]]:
    require(f"{key} in a batch", key in stream.batch_at(0), True)
    loader = stream.loader(**worker_options(workers))

    def epoch(number: int) -> feed.Loader:
        loader.set_epoch(0 if one_epoch else number)
        return loader

    return epochs(epoch, operator.itemgetter("input_ids"), real_tokens)


def zstd_alone(source: str) -> Iterator[dict[str, Any]]:
    """Decompress a corpus's blocks, which are already in memory, and do nothing with them."""
    frames = []
    for shard in sorted(Path(source).rglob("*.tar")):
        with tarfile.open(shard) as tar:
            frames += [tar.extractfile(member).read() for member in tar]
    parts = ([part["ids"] for part in decode_block("block", frame)] for frame in frames)
    yield {"tally": Tally.of(map(np.concatenate, parts))}
    decompress = zstandard.ZstdDecompressor().decompress
    while True:
        start = time.perf_counter()
        for frame in frames:
            decompress(frame)
        yield {"whole": time.perf_counter() - start}
