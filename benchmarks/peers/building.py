"""The parts of `make bench-peers` that time commands."""

import functools
import sys
from collections.abc import Iterator

from ..building import TOKENFEED, Build
from ..data import Data
from ..host import Host
from ..measuring import CORES, PeakMemory, compare, run_command
from ..report import Table, Target
from ..tally import Tally, require

_SLICE = "code/80"
_BUILDERS = {
    f"datatrove, {CORES} tasks": ("datatrove", CORES),
    "datatrove, 1 task with threads": ("datatrove", 1),
    f"`datasets.map`, {CORES} processes": ("datasets", CORES),
    "`datasets.map`, 1 process with threads": ("datasets", 1),
}


def byte_level(data: Data, runs: int) -> Iterator[Table | Target]:
    text = "code/10" if data.quick else _SLICE
    build, files, expected = Build(data, "code"), data.parts(text, CORES), data.tally(text)
    inputs = {"inputs": files[0].parent, "tokenizer": data.flat(text) / "tokenizer.json"}
    megabytes = data.text(text).stat().st_size / 1e6
    if not runs:
        return
    with Host("peers.jobs.builders") as host:

        def rate(name: str) -> float:
            tool, processes = _BUILDERS[name]
            built = host.once("build", tool=tool, processes=processes, **inputs)
            require(f"The tokens from {name}", Tally(*built["tally"]), expected)
            return megabytes / built["seconds"]

        peaks = {"ours": build.memory()[1]}
        for name in _BUILDERS:
            with PeakMemory(host.pid) as memory:
                rate(name)
            peaks[name] = memory.total / 1e6
        rates = compare(
            {"ours": build.rate} | {name: functools.partial(rate, name) for name in _BUILDERS}, runs
        )
    ours = rates.pop("ours")
    yield Table(
        f"Building the code with GPT-2's tokenizer on {CORES} cores",
        ["tool", "input MB", "MB a second", "tokenfeed's ratio", "peak MB"],
        [
            [f"`tokenfeed build` ({build.engine})", build.megabytes, ours, "", peaks["ours"]],
            *([name, megabytes, rate, ours / rate, peaks[name]] for name, rate in rates.items()),
        ],
        "tokenfeed is timed as a whole command, with a tokenizer that it has used before. The peers build an "
        "even sample of the documents, with their imports and start-up taken out, and do not compress. Their "
        "ids are checked against tokenfeed's. Memory is that of all of a tool's processes, on its own input.",
    )
    fastest = max(rates, key=lambda name: rates[name].median)
    yield Target(f"build, code, to the fastest peer ({fastest})", ours / rates[fastest], "at least", 30)


def start_up(data: Data, runs: int) -> Iterator[Table | Target]:
    if not runs:
        return
    commands = {
        "`tokenfeed --help`": [TOKENFEED, "--help"],
        '`python -c "import numpy"`': [sys.executable, "-c", "import numpy"],
    }
    timers = {name: lambda words=words: 1000 * run_command(words)[0] for name, words in commands.items()}
    compare(timers, 1)
    times = compare(timers, 4 * runs)
    yield Table("Start-up", ["command", "milliseconds"], [*map(list, times.items())], f"Of {4 * runs} runs.")
    ours, theirs = times.values()
    yield Target(" to ".join(times), ours / theirs, "at most", 2)
