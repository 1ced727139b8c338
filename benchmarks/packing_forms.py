"""The part of `make bench` that measures what a model's own keys and masks cost."""

import operator
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask

from tokenfeed.stream import Pack, TokenStream

from . import ROOT
from .data import Data
from .epochs import epochs
from .host import Host
from .measuring import Samples, seconds
from .ours import PACK, real_tokens
from .race import Track, our_entry
from .report import Table, Target
from .tally import require

sys.path.append(str(ROOT / "tests"))
from support.stand_ins import hybrid_kernels

_LONG = Pack(32_768, batch_size=1)


def hybrid(source: str) -> Iterator[dict[str, Any]]:
    config = transformers.Lfm2Config(
        num_hidden_layers=2, layer_types=["conv", "full_attention"], vocab_size=50_257
    )
    config.pad_token_id, _ = 50_256, transformers.Lfm2Model
    with hybrid_kernels():
        loader = TokenStream(source, PACK).for_model(config).loader()
    require("seq_idx in a batch", "seq_idx" in next(iter(loader)), True)
    return epochs(
        lambda number: loader.set_epoch(number) or loader, operator.itemgetter("input_ids"), real_tokens
    )


def masks(source: str) -> Iterator[list[float]]:
    """A job: the milliseconds of `block_mask`, and of the same mask made from the whole grid."""
    compiled = torch.compile(create_block_mask, dynamic=False)
    for batch in TokenStream(source, _LONG):
        numbers = batch.piece_ids

        def attends(row: Any, head: Any, query: Any, key: Any, numbers: Any = numbers) -> Any:
            return (numbers[row, query] == numbers[row, key]) & (key <= query)

        theirs = partial(compiled, attends, 1, None, _LONG.seq_len, _LONG.seq_len, "cpu")
        require("The masks' blocks are equal", theirs().to_dense().equal(batch.block_mask().to_dense()), True)
        yield [1000 * seconds(batch.block_mask), 1000 * seconds(theirs)]


def forms(data: Data, runs: int) -> Iterator[Table | Target]:
    plain = our_entry(data, "pack", "code")
    entries = {"plain": plain, "hybrid": plain._replace(module="packing_forms", function="hybrid")}
    if not runs:
        return
    with Track() as track:
        rates = {name: finish.rate for name, finish in track.race(entries, runs).items()}
    with Host("packing_forms") as host, host.job("masks", source=data.corpus("code").url) as advance:
        ours, theirs = map(Samples, zip(*(advance() for _ in range(runs)), strict=True))
    yield Table(
        "The keys and masks of a model",
        ["measure", "result"],
        [
            ["`Pack`, M tokens a second", rates["plain"]],
            ["the same with the flash keys and `seq_idx`", rates["hybrid"]],
            ["`batch.block_mask()` at 32K tokens, ms", ours],
            ["a compiled `create_block_mask`, ms", theirs],
        ],
        "On the code, and on the CPU.",
    )
    yield Target(
        "streaming with a hybrid's keys, to plain `Pack`", rates["hybrid"] / rates["plain"], "at least", 0.8
    )
    yield Target("`batch.block_mask()`, to a compiled `create_block_mask`", theirs / ours, "at least", 10)
