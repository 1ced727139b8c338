"""The parts of `make bench` that build, always as a whole command."""

import contextlib
import functools
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tokenfeed.shards import Corpus

from .data import GPT2, Data
from .measuring import CORES, command_memory, compare, run_command, seconds
from .report import Table, Target
from .tally import require

TOKENFEED = Path(sys.executable).with_name("tokenfeed")
BUILD_SLICE = "code/48"
_DOCUMENTS_A_CALL = 1000
#: Growth in peak memory that still counts as flat, from an input to ten times as much.
_FLAT = 1.25


class Build:
    """`tokenfeed build` of one text. Each run must give the tokens of the corpus that `Data` keeps."""

    def __init__(self, data: Data, text: str) -> None:
        self._data = data
        self._input, self._tokens = data.text(text), data.corpus(text).num_tokens
        self.megabytes = self._input.stat().st_size / 1e6
        #: Known after a timed run.
        self.engine = ""

    def seconds(self) -> float:
        with self._command() as words:
            taken, output = run_command(words)
        self.engine = json.loads(output)["engine"]
        return taken

    def rate(self) -> float:
        return self.megabytes / self.seconds()

    def memory(self) -> tuple[float, float]:
        """Peak MB: of the largest process, and of all together. This also warms every cache."""
        with self._command() as words:
            memory = command_memory(words)
        return memory.largest / 1e6, memory.total / 1e6

    @contextlib.contextmanager
    def _command(self) -> Iterator[list[object]]:
        with tempfile.TemporaryDirectory(dir=self._data.folder) as folder:
            out = Path(folder, "corpus")
            yield [TOKENFEED, "build", self._input, "--out", out, "--tokenizer", GPT2, "--json"]
            require("The tokens of a build", Corpus(out).num_tokens, self._tokens)


class Encode:
    """`tokenizers` alone, on all cores, with the texts in memory and nothing written."""

    def __init__(self, data: Data, text: str) -> None:
        corpus = data.corpus(text)
        self._texts, self._tokenizer = data.documents(text), corpus.load_tokenizer()
        self._tokenizer.encode_special_tokens = True
        adds_terminator = self._tokenizer.num_special_tokens_to_add(False) > 0
        self._tokens = corpus.num_tokens - (0 if adds_terminator else len(corpus))
        self.megabytes = data.text(text).stat().st_size / 1e6

    def rate(self, method: str = "encode_batch") -> float:
        encode, lengths = getattr(self._tokenizer, method), []

        def work() -> None:
            for first in range(0, len(self._texts), _DOCUMENTS_A_CALL):
                lengths.extend(map(len, encode(self._texts[first : first + _DOCUMENTS_A_CALL])))

        taken = seconds(work)
        require(f"The tokens from {method}", sum(lengths), self._tokens)
        return self.megabytes / taken


def building(data: Data, runs: int) -> Iterator[Table | Target]:
    build, encode = Build(data, "code"), Encode(data, BUILD_SLICE)
    if not runs:
        return
    build.memory()
    methods = ("encode_batch", "encode_batch_fast")
    references = {f"`tokenizers.{method}`": functools.partial(encode.rate, method) for method in methods}
    rates = compare({"ours": build.rate} | references, runs)
    ours = rates.pop("ours")
    yield Table(
        f"Building the code with GPT-2's tokenizer on {CORES} cores",
        ["tool", "input MB", "MB a second", "tokenfeed's ratio"],
        [
            [f"`tokenfeed build` ({build.engine})", build.megabytes, ours, ""],
            *([name, encode.megabytes, rate, ours / rate] for name, rate in rates.items()),
        ],
        "tokenfeed is timed as a whole command, from JSONL to shards, with a tokenizer that it has used "
        "before. `tokenizers` only encodes an even sample of the documents, which are already in memory.",
    )
    ratio = ours / rates["`tokenizers.encode_batch`"]
    yield Target("build, code, to `tokenizers.encode_batch`", ratio, "at least", 20)


def growth(data: Data, runs: int) -> Iterator[Table | Target]:
    texts = {"long documents": ("code/10", "code"), "short lines": ("lines", "lines*10")}
    builds = {kind: [Build(data, text) for text in pair] for kind, pair in texts.items()}
    if not runs:
        return
    rows = []
    for kind, (small, large) in builds.items():
        peaks = {build: build.memory()[0] for build in (small, large)}
        times = compare({build: build.seconds for build in (small, large)}, runs)
        rows += [[kind, build.megabytes, times[build], peaks[build]] for build in (small, large)]
        more = f"{large.megabytes / small.megabytes:.1f}× the {kind}"
        linear = large.megabytes / small.megabytes
        yield Target(f"build time, {more}", times[large] / times[small], "at most", round(linear, 1))
        yield Target(f"build peak memory, {more}", peaks[large] / peaks[small], "at most", _FLAT)
        yield Target(f"build peak memory of a process, {kind}", max(peaks.values()), "under", 1000, " MB")
    yield Table(
        "How a build grows",
        ["input", "MB", "seconds", "peak MB of the largest process"],
        rows,
        "The smaller input of long documents is every tenth file of the code. The larger input of short "
        "lines is the smaller, ten times over.",
    )
