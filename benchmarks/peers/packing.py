"""The parts of `make bench-peers` that compare packing: its speed, and how full the rows are."""

import math
from collections.abc import Iterator

from ..data import TEXTS, Data
from ..epochs import BATCH_SIZE, BATCH_TOKENS
from ..host import Host
from ..race import SLICE_NOTE, Entry, Track, marked, our_entry, slice_of
from ..reading import LINES_SLICE, percent_full
from ..report import Table, Target
from ..tally import Tally, require

_RIVAL = "TRL `bfd_split`"
#: The strategy, and the documents packed together. `SFTTrainer` packs 1,000 together.
_WAYS = {
    _RIVAL: ("bfd_split", 1000),
    "TRL `bfd_split`, the whole text at once": ("bfd_split", None),
    "TRL `bfd`, its default": ("bfd", 1000),
}


def fill(data: Data, runs: int) -> Iterator[Table | Target]:
    entries = {text: our_entry(data, "pack", text) for text in TEXTS}
    if not runs:
        return
    rows = []
    with Host("ours") as our_host, Host("peers.jobs.best_fit") as host:
        for text, entry in entries.items():
            ours = percent_full(our_host, entry)
            rows.append([text, "tokenfeed `Pack`", f"{ours:.3f}%", 0])
            for name, (strategy, at_once) in _WAYS.items():
                packed = host.once("pack", source=data.flat(text), strategy=strategy, at_once=at_once)
                tally = Tally(*packed["tally"])
                if strategy == "bfd_split":
                    require(f"The tokens from {name}", tally, entry.expected)
                full = 100 * tally.tokens / (math.ceil(packed["rows"] / BATCH_SIZE) * BATCH_TOKENS)
                rows.append([text, name, f"{full:.3f}%", entry.expected.tokens - tally.tokens])
                if name == _RIVAL:
                    yield Target(f"`Pack` row fill, {text}, to {name}", ours, "at least", full, "%", digits=5)
    yield Table(
        "Cells that hold a token, in batches of 8 × 2048",
        ["text", "packer", "fill", "tokens lost"],
        rows,
        "Counted over the whole of each text. TRL packs 1,000 documents together unless it says otherwise.",
    )


_PACKERS = {"Zephon": "zephon_packing", "Grain": "grain_packing", "`datasets` with TRL": "trl_packing"}


def same_work(data: Data, runs: int) -> Iterator[Table]:
    races = {}
    for text in TEXTS:
        part = LINES_SLICE if text == "lines" else slice_of(data, text)
        arguments, expected = {"source": data.flat(part)}, data.tally(part)
        races[text] = {"tokenfeed `Pack`": our_entry(data, "pack", text)} | {
            name: Entry(f"peers.jobs.{module}", "read", arguments, expected, sliced=True)
            for name, module in _PACKERS.items()
        }
    if not runs:
        return
    rows = []
    with Track() as track:
        for text, entries in races.items():
            finishes = track.race(entries, runs)
            ours = next(iter(finishes.values())).rate
            rows += [
                [text, marked(name, entries[name]), each.rate, ours / each.rate]
                for name, each in finishes.items()
            ]
    yield Table(
        "Shuffling and packing documents, with labels and positions, in process",
        ["text", "loader", "M tokens a second", "tokenfeed's ratio"],
        rows,
        "Zephon reads Parquet and Grain reads from memory. Both pack by first fit into 128 open rows, from "
        f"documents that were cut to a row beforehand. TRL's rows are packed beforehand. {SLICE_NOTE}",
    )
