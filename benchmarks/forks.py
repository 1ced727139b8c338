"""The part of `make bench` that streams what a fork has left of an epoch."""

import operator
from collections.abc import Iterator
from typing import Any

from tokenfeed.stream import Loader, Pack, TokenStream

from .data import Data
from .epochs import BATCH_SIZE, SEQ_LEN, epochs
from .ours import PACK, real_tokens
from .race import Entry, Track, our_entry
from .report import Table, Target
from .tally import Tally

_BEFORE = Pack(SEQ_LEN // 2, batch_size=2 * BATCH_SIZE)
_UNFORKED = "no fork"
_SHARES = {"a fork at 10% of the epoch": 0.1, "a fork at half of the epoch": 0.5}


def after_fork(source: str, at: int) -> Iterator[dict[str, Any]]:
    """A job whose every epoch is the batches from the fork on."""
    loader = TokenStream(source, _BEFORE).fork(at, layout=PACK).loader()

    def rest(number: int) -> Loader:
        loader.set_epoch(0)
        loader.seek(at)
        return loader

    return epochs(rest, operator.itemgetter("input_ids"), real_tokens)


def _entry(data: Data, share: float) -> Entry:
    source = data.corpus("code").url
    loader = TokenStream(source, _BEFORE).loader()
    at = round(share * len(loader))
    left = map(operator.sub, data.tally("code"), Tally.of(map(real_tokens, loader.steps(at))))
    return Entry("forks", "after_fork", {"source": source, "at": at}, Tally(*left))


def forks(data: Data, runs: int) -> Iterator[Table | Target]:
    entries = {_UNFORKED: our_entry(data, "pack", "code")}
    if not runs:
        return
    entries |= {name: _entry(data, share) for name, share in _SHARES.items()}
    with Track() as track:
        rates = {name: finish.rate for name, finish in track.race(entries, runs).items()}
    ratios = {name: rate / rates[_UNFORKED] for name, rate in rates.items()}
    yield Table(
        f"Streaming the code with `{PACK.describe()}` after a fork",
        ["stream", "M tokens delivered a second", "ratio"],
        [[name, rate, ratios[name]] for name, rate in rates.items()],
        f"Before the fork the layout is `{_BEFORE.describe()}`. A fork is timed from its position to the end "
        "of the epoch, and must deliver just the tokens that its parent had not.",
    )
    for name in _SHARES:
        yield Target(f"streaming after {name}, to an unforked stream", ratios[name], "at least", 0.9)
