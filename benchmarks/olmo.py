"""The part of `make bench` that feeds OLMo-core's trainer, in the environment of `make test-trainers`."""

import subprocess
from collections.abc import Iterator

from . import ROOT
from .data import Data
from .measuring import Samples
from .race import Entry, Track, marked
from .report import Table, Target

#: OLMo-core's loader is too slow for all of the code.
_TEXTS = ("code/10", "prose")
_THEIRS = {"in process": (0, 0), "4 threads, its default": (None, 0), "2 workers": (0, 2)}


def feeding(data: Data, runs: int) -> Iterator[Table | Target]:
    subprocess.run([ROOT / ".ci" / "test-trainers", "--install", "olmo"], check=True)
    races = {text: _entries(data, text) for text in _TEXTS}
    if not runs:
        return
    rows = []
    with Track() as track:
        for text, entries in races.items():
            finishes = track.race(entries, runs)
            ours, *theirs = (finish.rate for finish in finishes.values())
            rows += [
                [text, marked(name, entries[name]), finish.rate, f"{1 - finish.fill:.2%}"]
                for name, finish in finishes.items()
            ]
            ratio = ours / Samples(map(max, *theirs))
            yield Target(f"`OLMoDataLoader` to OLMo-core's packed loader, {text}", ratio, "at least", 8)
    yield Table(
        "The input of OLMo-core's trainer",
        ["text", "loader", "M tokens a second", "padding"],
        rows,
        "Batches of 8 x 2048, with labels and document lengths. OLMo-core reads one uncompressed file, which "
        "it has packed beforehand. The ratio is to its fastest setting in each run. With ‡, its wait for an "
        "epoch's first batch is left out.",
    )


def _entries(data: Data, text: str) -> dict[str, Entry]:
    tally = data.tally(text)
    entries = {"`OLMoDataLoader`": Entry("olmo_jobs", "ours", {"source": data.corpus(text).url}, tally)}
    for name, (threads, workers) in _THEIRS.items():
        arguments = {"source": data.flat(text), "threads": threads, "workers": workers}
        entries[f"OLMo-core, {name}"] = Entry("olmo_jobs", "theirs", arguments, tally, head_start=workers > 0)
    return entries
