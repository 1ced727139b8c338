"""The parts of `make bench` that read whole epochs from local files."""

import itertools
from collections.abc import Iterator

from .data import TEXTS, Data
from .epochs import LINES_A_BATCH, MAX_LEN
from .host import Host
from .race import SLICE_NOTE, Entry, Track, marked, memmap_entry, our_entry
from .report import Table, Target
from .tally import Tally, require

ROBERTA = "FacebookAI/roberta-base"
LINES_SLICE = "lines/20"


def reading(data: Data, runs: int) -> Iterator[Table]:
    races = {
        (workers, text): {
            "tokenfeed": our_entry(data, "pack", text, workers=workers),
            "memmap": memmap_entry(data, text, workers),
        }
        for workers, text in itertools.product((0, 2), TEXTS)
    }
    if not runs:
        return
    rows = []
    with Track() as track:
        for (workers, text), entries in races.items():
            ours, memmap = (finish.rate for finish in track.race(entries, runs).values())
            rows.append([text, workers, ours, memmap, ours / memmap])
    yield Table(
        "`Pack(2048, batch_size=8)`, in millions of tokens a second",
        ["text", "workers", "tokenfeed", "memmap reader", "ratio"],
        rows,
        "tokenfeed gives ids, labels and positions from compressed shards. The memmap reader gives ids "
        "alone, from an uncompressed file. Through workers, its wait for each epoch's first batch is left "
        "out, and it reads an even sample of the documents.",
    )


def fill(data: Data, runs: int) -> Iterator[Table | Target]:
    packed = {text: our_entry(data, "pack", text) for text in TEXTS}
    bucketed = {multiple: our_entry(data, "bucket", "lines", multiple=multiple) for multiple in (1, 8)}
    if not runs:
        return
    rows = []
    with Host("ours") as host:
        for text, entry in packed.items():
            full = percent_full(host, entry)
            rows.append(["`Pack(2048, batch_size=8)`", text, f"{full:.2f}%"])
            if text != "lines":
                yield Target(f"`Pack` row fill, {text}", full, "at least", 99, "%", digits=4)
        for multiple, entry in bucketed.items():
            full = percent_full(host, entry)
            layout = f"`Bucket({MAX_LEN}, batch_size={LINES_A_BATCH}, pad_to_multiple_of={multiple})`"
            rows.append([layout, "lines", f"{full:.2f}%"])
            if multiple == 1:
                yield Target("`Bucket` padding, lines", 100 - full, "under", 5, "%")
    yield Table(
        "Cells that hold a token", ["layout", "text", "fill"], rows, "Counted over one epoch's batches."
    )


def percent_full(host: Host, entry: Entry) -> float:
    checked = host.once(entry.function, **entry.arguments)
    require("The tokens of an epoch", Tally(*checked["tally"]), entry.expected)
    return 100 * entry.expected.tokens / checked["cells"]


def masking(data: Data, runs: int) -> Iterator[Table | Target]:
    flat, tally = data.flat(LINES_SLICE, ROBERTA), data.tally(LINES_SLICE, ROBERTA)
    entries = {
        "`MaskedLM` with `Bucket`": our_entry(data, "bucket", "lines", ROBERTA, masked=True),
        "`datasets` + `DataCollatorForLanguageModeling`": Entry(
            "collators", "masked", {"source": flat}, tally, sliced=True, head_start=True
        ),
    }
    if runs:
        yield from short_lines("Masked LM on short lines", entries, runs, least=20)


def short_lines(title: str, entries: dict[str, Entry], runs: int, least: float) -> Iterator[Table | Target]:
    """Ours, then the one that it must beat."""
    with Track() as track:
        finishes = track.race(entries, runs)
    yield Table(
        title,
        ["loader", "M tokens a second", "padding", "peak MB"],
        [
            [marked(name, entries[name]), finish.rate, f"{1 - finish.fill:.1%}", finish.megabytes]
            for name, finish in finishes.items()
        ],
        f"Batches of {LINES_A_BATCH} lines, tokenized beforehand, in process. Padding is not counted as "
        f"tokens. {SLICE_NOTE}",
    )
    ours, theirs = (finish.rate for finish in finishes.values())
    yield Target(" to ".join(entries), ours / theirs, "at least", least)


def mixing(data: Data, runs: int) -> Iterator[Table | Target]:
    sources = [corpus.url for corpus in data.sources("code", 5 if data.quick else 100)]
    mixed = f"a `Mix` of {len(sources)} sources"
    entries = {
        mixed: Entry("ours", "mixture", {"sources": sources}, data.tally("code")),
        "one corpus": our_entry(data, "pack", "code"),
    }
    if not runs:
        return
    with Track() as track:
        finishes = track.race(entries, runs)
    yield Table(
        "A mixture",
        ["source", "M tokens a second", "peak MB"],
        [[name, finish.rate, finish.megabytes] for name, finish in finishes.items()],
        "Both hold the whole of the code, and are read with `Pack(2048, batch_size=8)` in process.",
    )
    ratio = finishes[mixed].rate / finishes["one corpus"].rate
    yield Target(f"{mixed} to one corpus", ratio, "at least", 0.8)
