"""One rank reading from an S3 server on loopback that delays every request."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from functools import partial
from typing import Any

from . import ROOT, s3_server
from .data import Data
from .measuring import Samples, interleave
from .report import Table, Target
from .tally import Tally, require

_DELAY = 0.05
_WEED = ROOT / "build" / "seaweedfs" / "bin" / "weed"
_MOST_RUNS = 3
_S3FS, _OURS = "s3fs for each block", "tokenfeed"
_COLD, _WARM = "tokenfeed, filling `cache_dir`", "tokenfeed, the next epoch from `cache_dir`"
_FIGURES = {
    "started": "M tokens a second, once started",
    "whole": "over the whole epoch",
    "cpu": "M tokens a CPU second",
    "first": "seconds to the first batch",
    "live": "until all lanes are live",
}


def remote(data: Data, runs: int) -> Iterator[Table | Target]:
    def command(text: str) -> list[str]:
        return [sys.executable, "-m", __name__, data.corpus(text).url, json.dumps(data.tally(text))]

    whole, quarter = command("code"), command("code/4") if _WEED.exists() else None
    if not runs:
        return
    runs = min(runs, _MOST_RUNS)
    results = _run([*whole, "light", str(runs)])
    note = "Epochs of the code, with `Pack` and no workers. The server shares the reader's cores."
    yield _table("a server that takes little CPU", results, f"{note} The cached epochs asked for no shard.")
    if quarter:
        real = _run([sys.executable, "-m", "support.seaweed", _WEED, *quarter, "real", "1"])
        yield _table(
            "SeaweedFS behind a proxy", real, f"{note} So does the proxy. One run, on a quarter of the code."
        )
    gain = _samples(results[_OURS], "started") / _samples(results[_S3FS], "started")
    yield Target(f"S3 to one rank, once started, to {_S3FS}", gain, "at least", 5)


def _run(words: list[Any]) -> dict[str, list[dict[str, float]]]:
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "TOKENFEED_TEST_S3": ""}
    done = subprocess.run(words, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def _samples(epochs: list[dict[str, float]], key: str) -> Samples:
    return Samples(epoch[key] for epoch in epochs)


def _table(server: str, results: dict[str, list[dict[str, float]]], note: str) -> Table:
    rows = []
    for name, epochs in results.items():
        gain = _samples(epochs, "started") / _samples(results[_S3FS], "started")
        rows.append([name, gain, *(_samples(epochs, key) for key in _FIGURES)])
    title = f"S3 at {1000 * _DELAY:.0f} ms a request, from {server}"
    return Table(title, ["reader", "times s3fs, once started", *_FIGURES.values()], rows, note)


class _Epochs:
    """Times epochs of a corpus's remote copy, and holds each batch to the one that the local copy gives."""

    def __init__(self, source: str, expected: Tally) -> None:
        from tokenfeed.stream import TokenStream

        from .ours import PACK, real_tokens

        self._open = partial(TokenStream, layout=PACK)
        # This also caches the plan, as a job that stores it would, and compiles the kernels.
        local = self._open(source)
        (self._lanes,) = local.summary().lanes
        self._sums: list[list[int]] = [[], []]
        self._tokens: list[list[int]] = [[], []]

        def note(batch: Any) -> Any:
            tokens = real_tokens(batch)
            self._sums[batch.epoch].append(batch["input_ids"].numpy().sum())
            self._tokens[batch.epoch].append(len(tokens))
            return tokens

        for epoch in (0, 1):
            local.set_epoch(epoch)
            require("The local tokens", Tally.of(map(note, local.loader())), expected)

    def time(self, url: str, epoch: int = 0, **options: Any) -> dict[str, float]:
        """From opening the corpus to the last batch."""
        start, cpu = time.perf_counter(), time.process_time()
        loader = self._open(url, **options).loader()
        loader.set_epoch(epoch)
        arrivals = [(batch["input_ids"].numpy().sum(), time.perf_counter() - start) for batch in loader]
        cpu = time.process_time() - cpu
        require(
            "Each batch's sum is the local one", [each[0] for each in arrivals] == self._sums[epoch], True
        )
        # Batches come one from each lane in turn.
        live, end, tokens = arrivals[self._lanes - 1][1], arrivals[-1][1], self._tokens[epoch]
        return {
            "started": sum(tokens[self._lanes :]) / (end - live) / 1e6,
            "whole": sum(tokens) / end / 1e6,
            "cpu": sum(tokens) / cpu / 1e6,
            "first": arrivals[0][1],
            "live": live,
        }


@contextlib.contextmanager
def _serving(module: str, upstream: str) -> Iterator[str]:
    """Yield the address of a server in a process of its own. S3 clients can then reach nothing else."""
    from support import servers

    words = [sys.executable, "-m", module, upstream, str(_DELAY)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        endpoint = server.stdout.readline().strip()
        os.environ.update(servers.s3_environment(endpoint))
        yield endpoint


def _measure(source: str, expected: Tally, real: bool, runs: int) -> dict[str, list[dict[str, float]]]:
    from aiobotocore.httpsession import AIOHTTPSession

    from support import servers

    epochs, url, server = _Epochs(source, expected), s3_server.URL, (s3_server.__name__, source)
    if real:
        url, server = servers.new_bucket(), ("support.proxy", servers.s3_endpoint())
        servers.copy_corpus(source, url)
    with _serving(*server) as endpoint:
        ours = {"endpoint_url": endpoint}
        # With a session class of the caller's, s3fs builds and signs every request, 64 at a time.
        plain = ours | {"config_kwargs": {"http_session_cls": AIOHTTPSession}}

        def shard_requests() -> int:
            with urllib.request.urlopen(f"{endpoint}/count") as reply:
                return int(reply.read())

        def cached() -> list[dict[str, float]]:
            with tempfile.TemporaryDirectory() as folder:
                cold, before = epochs.time(url, storage_options=ours, cache_dir=folder), shard_requests()
                warm = epochs.time(url, 1, storage_options=ours, cache_dir=folder)
            require("Requests for shards in the cached epoch", shard_requests() - before, 0)
            return [cold, warm]

        contenders: dict[str, Any] = {
            _S3FS: partial(epochs.time, url, storage_options=plain),
            _OURS: partial(epochs.time, url, storage_options=ours),
        }
        results = interleave(contenders | ({} if real else {_COLD: cached}), runs)
    if not real:
        results[_COLD], results[_WARM] = map(list, zip(*results[_COLD], strict=True))
    return results


if __name__ == "__main__":
    source, tally, kind, runs = sys.argv[1:]
    print(json.dumps(_measure(source, Tally(*json.loads(tally)), kind == "real", int(runs))))
