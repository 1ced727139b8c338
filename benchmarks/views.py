"""The part of `make bench` that keeps columns in a build, and streams views."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenfeed.shards import Corpus
from tokenfeed.shards.corpus import reader_of

from .building import TOKENFEED
from .data import GPT2, Data, made
from .measuring import CORES, compare, run_command
from .race import Entry, Track, our_entry
from .report import Table, Target
from .tally import Tally, require

_KEEP = ["id", "lang", "quality=meta.score"]
_HALF, _SHARDS = "half of the documents, at random", "every other shard"


def _scored(data: Data, text: str) -> Path:
    """The text, with an id, a language and a nested score in each record."""

    def write(path: Path) -> None:
        with data.text(text).open("rb") as lines, path.open("wb") as file:
            for number, line in enumerate(lines):
                facts = {"id": f"document-{number}", "lang": "en", "meta": {"score": number * 0.618 % 1}}
                file.write(json.dumps(facts).encode()[:-1] + b", " + line[1:])

    return made(data.folder / "text" / f"{text}-scored.jsonl", write)


def _build_rate(data: Data, text: str, keep: list[str]) -> float:
    path, expected = _scored(data, text), data.corpus(text)
    with tempfile.TemporaryDirectory(dir=data.folder) as folder:
        flags = ["--out", folder, "--tokenizer", GPT2, *(["--keep", *keep] if keep else [])]
        taken, _ = run_command([TOKENFEED, "build", path, *flags])
        corpus = Corpus(folder)
        require("The tokens of a build", corpus.num_tokens, expected.num_tokens)
        kept = corpus.table().drop_columns(["document", "tokens", "input", "line"]).columns
        require("The values kept", [len(each.drop_null()) for each in kept], [len(corpus)] * len(keep))
    return path.stat().st_size / 1e6 / taken


def _view_entry(corpus: Corpus, **choice: object) -> Entry:
    return Entry("ours", "view", {"source": corpus.url, "choice": choice}, Tally.of(corpus.select(**choice)))


def views(data: Data, runs: int) -> Iterator[Table | Target]:
    corpus = data.corpus("code")
    starts = reader_of(corpus).document_starts
    shards = np.concatenate([np.arange(*starts[at : at + 2]) for at in range(0, len(starts) - 1, 2)])
    entries = {
        "the whole corpus": our_entry(data, "pack", "code"),
        _HALF: _view_entry(corpus, fraction=0.5),
        _SHARDS: _view_entry(corpus, documents=shards.tolist()),
    }
    _scored(data, "code")
    if not runs:
        return
    _build_rate(data, "code", _KEEP)
    rates = compare(
        {"none": lambda: _build_rate(data, "code", []), "three": lambda: _build_rate(data, "code", _KEEP)},
        runs,
    )
    yield Table(
        f"Keeping columns in a build of the code, on {CORES} cores",
        ["kept columns", "MB a second", "ratio"],
        [[name, rate, rate / rates["none"]] for name, rate in rates.items()],
        "Both are the whole command on one JSONL file, with an id, a language and a score in each record.",
    )
    yield Target(
        "build with three kept columns, to one without", rates["three"] / rates["none"], "at least", 0.8
    )

    with Track() as track:
        rates = {name: finish.rate for name, finish in track.race(entries, runs).items()}
    ratios = {name: rate / rates["the whole corpus"] for name, rate in rates.items()}
    yield Table(
        "Streaming a view of the code with `Pack(2048, batch_size=8)`",
        ["documents", "M tokens delivered a second", "ratio"],
        [[name, rate, ratios[name]] for name, rate in rates.items()],
    )
    for name, least in ((_HALF, 0.6), (_SHARDS, 0.95)):
        yield Target(f"a view of {name}, to the whole corpus", ratios[name], "at least", least)
