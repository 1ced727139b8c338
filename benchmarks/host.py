"""Each contender runs in a process of its own, which may belong to another Python environment.

A host imports one module once. For each job it forks, so that jobs start quickly and leave nothing behind.
A job is a generator function of that module, which the driver advances one JSON value at a time.
"""

import contextlib
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from . import ROOT

PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"
#: The modules and packages under `benchmarks` that need another environment.
_PYTHONS = {"peers": PEERS_PYTHON, "olmo_jobs": ROOT / "build" / "frameworks" / "olmo" / "bin" / "python"}
# Contenders read local files alone, and report to nobody.
_QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


class Host:
    """Of a module under `benchmarks`. Those in `benchmarks.peers` run in the peers' environment."""

    def __init__(self, module: str, python: str | Path | None = None) -> None:
        python = python or _PYTHONS.get(module.partition(".")[0], sys.executable)
        self._module = module
        self._process = subprocess.Popen(
            [python, "-m", __name__, f"{__package__}.{module}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=os.environ | _QUIET,
        )
        self.pid = self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.stdin.close()
        self._process.wait()

    @contextlib.contextmanager
    def job(self, function: str, **arguments: Any) -> Iterator[Callable[[], Any]]:
        """Yields a function that returns the job's next value. One job at a time."""
        self._ask([function, arguments])
        yield lambda: self._ask("next")
        self._ask("stop")

    def once(self, function: str, **arguments: Any) -> Any:
        """The first value of a job."""
        with self.job(function, **arguments) as advance:
            return advance()

    def _ask(self, request: Any) -> Any:
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        worked, value = json.loads(self._process.stdout.readline() or "[false, null]")
        if not worked:
            raise RuntimeError(f"benchmarks.{self._module} failed. Its own error is above.")
        return value


def _serve(name: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    # What a contender prints is progress, not a reply.
    os.dup2(2, 1)
    module = importlib.import_module(name)

    def reply(worked: bool, value: Any = None) -> None:
        print(json.dumps([worked, value]), file=replies, flush=True)

    while request := sys.stdin.readline():
        if child := os.fork():
            reply(os.waitpid(child, 0)[1] == 0)
            continue
        function, arguments = json.loads(request)
        with contextlib.closing(getattr(module, function)(**arguments)) as job:
            reply(True)
            while json.loads(sys.stdin.readline() or "null") == "next":
                reply(True, next(job))
        return


if __name__ == "__main__":
    _serve(sys.argv[1])
