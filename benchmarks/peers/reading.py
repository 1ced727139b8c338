"""The parts of `make bench-peers` that read."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..data import TEXTS, Data, made
from ..epochs import BATCH_TOKENS
from ..race import SLICE_NOTE, Entry, Track, marked, memmap_entry, our_entry, slice_of
from ..reading import LINES_SLICE, short_lines
from ..report import Table, Target

_OURS, _MEMMAP = "tokenfeed `Pack`", "the memmap reader"
_LACKS = "labels, positions, packing"
#: The least ratios, in process and through workers: to the memmap reader, and to the fastest compressed peer.
_TO_MEMMAP = {"code": (1.5, 6), "prose": (1.5, 6), "lines": (1, 4)}
_TO_PEER = {"code": (2.5, 3), "prose": (2.5, 3), "lines": (2, 2)}
_LONG = {"code": "code", "prose": "prose*5", "lines": "lines*5"}


class Peer(NamedTuple):
    module: str
    options: dict[str, str] = {}  # noqa: RUF012
    #: Whether it reads the whole of the code in process in a few seconds.
    fast: bool = False
    #: Whether it fills a shuffle buffer before its first batch. That is reading, so it stays on the clock.
    buffered: bool = False
    #: Whether its workers read thousands of rows as they start, off the clock. It then needs a long epoch.
    eager: bool = False
    #: Whether a target names it.
    rival: bool = True


PEERS = {
    "LitData, zstd chunks": Peer("lit", {"form": "chunks"}, fast=True),
    "LitData, zstd frames": Peer("lit", {"form": "frames"}, fast=True),
    "LitData, uncompressed": Peer("lit", {"form": "raw"}, fast=True, rival=False),
    "webdataset": Peer("wds", buffered=True),
    "HF datasets, streaming": Peer("hf", buffered=True),
    "Mosaic Streaming": Peer("mosaic"),
    "OLMo-core": Peer("olmo", rival=False),
    "Zephon": Peer("zephon_parquet", fast=True, eager=True),
}


def in_process(data: Data, runs: int) -> Iterator[Table | Target]:
    return _side_by_side(data, runs, workers=0)


def through_workers(data: Data, runs: int) -> Iterator[Table | Target]:
    return _side_by_side(data, runs, workers=2)


def _side_by_side(data: Data, runs: int, workers: int) -> Iterator[Table | Target]:
    with Track() as writers:
        races = {text: _entries(data, writers, text, workers) for text in TEXTS}
    if not runs:
        return
    where = f"through {workers} workers" if workers else "in process"
    with Track() as track:
        for text, entries in races.items():
            finishes = track.race(entries, runs)
            ours = finishes[_OURS].rate
            yield Table(
                f"Reading the {text} {where}, in batches of 8 × 2048",
                [
                    "reader",
                    "M tokens a second",
                    "tokenfeed's ratio",
                    "peak MB",
                    "bytes a token",
                    "its batches lack",
                ],
                [
                    [
                        marked(name, entry),
                        finishes[name].rate,
                        "" if name == _OURS else ours / finishes[name].rate,
                        finishes[name].megabytes,
                        _stored_bytes(entry) / entry.expected.tokens,
                        {"pack": "", "zstd_alone": "it makes none"}.get(entry.function, _LACKS),
                    ]
                    for name, entry in entries.items()
                ],
                _NOTE if text == TEXTS[-1] else "",
            )
            rivals = [name for name, peer in PEERS.items() if peer.rival]
            fastest = max(rivals, key=lambda name: finishes[name].rate.median)
            for name, least in ((_MEMMAP, _TO_MEMMAP[text]), (fastest, _TO_PEER[text])):
                ratio = ours / finishes[name].rate
                yield Target(f"`Pack` {where}, {text}, to {name}", ratio, "at least", least[workers > 0])


_NOTE = (
    "Every reader shuffles and gives int64 ids, and its first epoch is checked against the text's tokens. "
    "The peers read rows that were cut beforehand, across documents. Memory is the heap and shared memory of "
    "all of a reader's processes, imports included, without mapped files. LitData's zstd chunks and Mosaic's "
    "shards are unpacked to disk on first use: LitData is timed on that first pass, with its later ones "
    "shown as uncompressed, and Mosaic on later passes. Zephon's workers are its own, and the other peers' "
    "are a `DataLoader`'s. Each of Zephon's fetches 1,024 rows as it starts, so they read the prose and the "
    f"lines five times over in an epoch. {SLICE_NOTE}"
)


def _entries(data: Data, writers: Track, text: str, workers: int) -> dict[str, Entry]:
    entries = {
        _OURS: our_entry(data, "pack", text, workers=workers),
        _MEMMAP: memmap_entry(data, text, workers),
    }
    entries |= {name: _peer_entry(data, writers, peer, text, workers) for name, peer in PEERS.items()}
    if not workers:
        entries["limit: zstd decoding alone"] = our_entry(data, "zstd_alone", text)
        entries["limit: one gather from a memmap"] = Entry(
            "memmap", "gather", {"source": data.flat(text)}, entries[_MEMMAP].expected
        )
    return entries


def _peer_entry(data: Data, writers: Track, peer: Peer, text: str, workers: int) -> Entry:
    slow = workers > 0 or not peer.fast
    read = slice_of(data, text) if slow else text
    if workers and peer.eager and not data.quick:
        read = _LONG[text]
    flat, module = data.flat(read), f"peers.jobs.{peer.module}"

    def write(out: Path) -> None:
        writers.host(module).once("write", flat=flat, out=out, **peer.options)

    source = made(data.folder / "peers" / "-".join([peer.module, *peer.options.values()]) / flat.name, write)
    arguments = {"source": source, "workers": workers, **peer.options}
    expected = data.tally(read, row=BATCH_TOKENS)
    return Entry(module, "read", arguments, expected, "/" in read, head_start=slow and not peer.buffered)


def _stored_bytes(entry: Entry) -> int:
    source = Path(entry.arguments["source"])
    files = [source / "ids.npy"] if entry.module == "memmap" else source.rglob("*")
    return sum(file.stat().st_size for file in files if file.is_file() and file.parent.name != "tokenizer")


def bucketing(data: Data, runs: int) -> Iterator[Table | Target]:
    arguments, expected = {"source": data.flat(LINES_SLICE)}, data.tally(LINES_SLICE)
    entries = {
        "`Bucket`": our_entry(data, "bucket", "lines"),
        "`datasets` + `group_by_length` + `DataCollatorWithPadding` (no labels)": Entry(
            "peers.jobs.grouping", "read", arguments, expected, sliced=True, head_start=True
        ),
    }
    if runs:
        yield from short_lines("Short lines, grouped by length", entries, runs, least=40)
