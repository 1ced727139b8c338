"""The parts of `make bench` for classification: short lines, each with one of four generated classes."""

import functools
import json
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenfeed.shards import Corpus

from .building import TOKENFEED
from .data import Data, made
from .measuring import CORES, compare, run_command, seconds
from .report import Table, Target
from .tally import require

BERT, ROBERTA = "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
MAX_LEN, BATCH_SIZE = 128, 32


def _records(data: Data, text: str) -> Path:
    def write(path: Path) -> None:
        # Some lines hold only characters that BERT drops, and would be stored by one tool and not the other.
        lines = (line for line in data.documents(text) if any(map(str.isalnum, line)))
        records = ({"text": line, "label": zlib.crc32(line.encode()) % 4} for line in lines)
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))

    return made(data.folder / "classify" / f"{text.replace('/', '-every-')}.jsonl", write)


def _dataset(records: Path) -> Any:
    import datasets

    datasets.disable_progress_bars()
    return datasets.Dataset.from_json(str(records), cache_dir=str(records.parent / "cache"))


def _totals(batches: Iterable[Any]) -> tuple[int, int, int]:
    """The rows, the sum of each row's ids times its label + 1, and the cells."""
    rows = weighted = cells = 0
    for batch in batches:
        rows, cells = rows + len(batch["labels"]), cells + batch["input_ids"].numel()
        weighted += int((batch["input_ids"] * batch["attention_mask"]).sum(1) @ (batch["labels"] + 1))
    return rows, weighted, cells


def streaming(data: Data, runs: int) -> Iterator[Table | Target]:
    from torch.utils.data import DataLoader
    from transformers import AutoTokenizer, DataCollatorWithPadding
    from transformers.trainer_pt_utils import LengthGroupedSampler

    from tokenfeed.stream import Bucket, TokenStream
    from tokenfeed.tools import build

    records, tokenizer = _records(data, "lines/8"), AutoTokenizer.from_pretrained(BERT)
    options = {"tokenizer": tokenizer, "kind": "classify", "special_tokens": "parse"}
    corpus = build(records, records.with_suffix(""), **options)
    if not runs:
        return
    dataset = _dataset(records).map(
        lambda batch: tokenizer(batch["text"], truncation=True, max_length=MAX_LEN),
        batched=True,
        remove_columns=["text"],
        keep_in_memory=True,
    )
    sampler = LengthGroupedSampler(BATCH_SIZE, lengths=[len(ids) for ids in dataset["input_ids"]])
    collate = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)
    loaders = {
        "tokenfeed's `Bucket` with `Classification`": TokenStream(
            corpus, Bucket(MAX_LEN, batch_size=BATCH_SIZE, overflow="truncate")
        ).loader(),
        "`datasets`, `group_by_length`, `DataCollatorWithPadding`": DataLoader(
            dataset, BATCH_SIZE, sampler=sampler, collate_fn=collate
        ),
    }
    totals = [_totals(loader) for loader in loaders.values()]
    require("The rows and their labels", totals[0][:2], totals[1][:2])

    def rate(loader: Any) -> float:
        return len(corpus) / 1e3 / seconds(lambda: sum(1 for _ in loader))

    rates = compare({name: functools.partial(rate, loader) for name, loader in loaders.items()}, runs)
    ours, theirs = rates.values()
    yield Table(
        f"Classifying {len(corpus):,} lines with BERT's tokenizer, {BATCH_SIZE} a batch, in one process",
        ["loader", "thousand rows a second", "cells a row", "tokenfeed's ratio"],
        [
            [name, own, cells / rows, "" if own is ours else ours / own]
            for (name, own), (rows, _, cells) in zip(rates.items(), totals, strict=True)
        ],
        "The dataset is tokenized beforehand and held in memory, and its sampler is given the lengths.",
    )
    yield Target(
        "`Bucket` with `Classification`, to `datasets` and its collator", ours / theirs, "at least", 20
    )


def building(data: Data, runs: int) -> Iterator[Table | Target]:
    from transformers import AutoTokenizer

    records = _records(data, "lines/2")
    if not runs:
        return
    dataset, rows = _dataset(records), []
    for name in (BERT, ROBERTA):
        tokenizer, tokens = AutoTokenizer.from_pretrained(name), set()
        with tempfile.TemporaryDirectory(dir=data.folder) as folder:
            ours = functools.partial(_build, records, name, Path(folder, "corpus"), tokens)
            ours()
            theirs = functools.partial(_map, dataset, tokenizer, Path(folder, "mapped.arrow"), tokens)
            times = compare({"ours": ours, "theirs": theirs}, runs)
        require("The distinct totals of tokens", len(tokens), 1)
        ratio, short = times["theirs"] / times["ours"], name.partition("/")[2]
        rows.append([short, times["ours"], times["theirs"], ratio])
        yield Target(f"a `classify` build with {short}, to `datasets.map`", ratio, "at least", 1)
    yield Table(
        f"Building {len(dataset):,} labelled lines ({records.stat().st_size / 1e6:.0f} MB) on {CORES} cores",
        ["tokenizer", "`tokenfeed build`, seconds", "`datasets.map`, seconds", "tokenfeed's ratio"],
        rows,
        "tokenfeed is timed as a whole command, from JSONL to shards. `map(batched=True)` starts from Arrow, "
        "with its imports done and its tokenizer loaded, and has a thread for each core.",
    )


def _build(records: Path, tokenizer: str, out: Path, tokens: set[int]) -> float:
    shutil.rmtree(out, ignore_errors=True)
    flags = ["--out", out, "--tokenizer", tokenizer, "--kind", "classify", "--special-tokens", "parse"]
    taken, _ = run_command([TOKENFEED, "build", records, *flags])
    tokens.add(Corpus(out).num_tokens)
    return taken


def _map(dataset: Any, tokenizer: Any, out: Path, tokens: set[int]) -> float:
    mapped = []
    options = {"remove_columns": ["text"], "load_from_cache_file": False, "new_fingerprint": "timed"}

    def work() -> None:
        mapped.append(
            dataset.map(
                lambda rows: tokenizer(rows["text"]), batched=True, cache_file_name=str(out), **options
            )
        )

    taken = seconds(work)
    tokens.add(sum(len(chunk.flatten()) for chunk in mapped[0].data["input_ids"].chunks))
    return taken
