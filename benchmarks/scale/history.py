"""A run that was edited many times: the size of its state, and starting from that state alone."""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from tokenfeed import Mix, TokenStream
from tokenfeed.stream.loading.feed import timeline_of

from ..data import Data
from ..host import Host
from ..measuring import compare
from ..report import Table, Target
from ..tally import require
from .corpora import PACK, brief, repeated, sizes
from .planning import RANKS

_CHANGES = 20
_CLUSTER = {"dp_rank": 0, "dp_world_size": RANKS}


def edit(sources: list[str], tokens: int) -> Iterator[list[Any]]:
    """A job: resumes many times with other weights, and stores the plans. Gives the state and its steps."""
    state = None
    for number in range(_CHANGES + 1):
        weights = {source: 1 + (at + number) % 7 / 10 for at, source in enumerate(sources[1:])}
        mix = Mix({sources[0]: 40 + number} | weights, tokens=tokens)
        loader = TokenStream(mix, PACK, on_change="fork", **_CLUSTER).loader()
        if state:
            loader.load_state_dict(state)
        loader.skip(len(loader) // (2 * _CHANGES))
        next(iter(loader))
        state = loader.state_dict()
    timeline = timeline_of(TokenStream.from_state(state))
    require("The changes", len(timeline.periods) - 1, _CHANGES)
    timeline.save_plans()
    yield [state, len(loader)]


def start(state: dict[str, Any], steps: int) -> Iterator[float]:
    """A job: the seconds from a state to `len` and the first batch, with no plan but those stored."""
    with tempfile.TemporaryDirectory() as os.environ["TOKENFEED_CACHE"]:
        began = time.perf_counter()
        loader = TokenStream.from_state(state, **_CLUSTER).loader()
        require("The steps", len(loader), steps)
        require("The first position", next(iter(loader)).position, state["position"])
        taken = time.perf_counter() - began
    yield taken


def history(data: Data, runs: int) -> Iterator[Table | Target]:
    tokens = sizes(data)[-1]
    small = [repeated(data, tokens // 1000 * number) for number in range(1, 10)]
    sources = [each.url for each in (repeated(data, tokens), *small)]
    if not runs:
        return
    with Host("scale.history") as host:
        state, steps = host.once("edit", sources=sources, tokens=tokens // 100)
        (taken,) = compare({"": lambda: host.once("start", state=state, steps=steps)}, runs).values()
    targets = [
        Target(f"`len` and the first batch, from a state with {_CHANGES} changes", taken, "at most", 3, " s"),
        Target(
            f"that state, with {len(sources)} sources", len(json.dumps(state)) / 1000, "at most", 20, " KB"
        ),
    ]
    yield Table(
        f"An edited run on {brief(tokens)} tokens",
        ["measure", "result"],
        [[f"{each.measure},{each.unit}", each.value] for each in targets],
        "The mixture has the large corpus and small ones, and a budget of a hundredth of the large one. Each "
        "change gives every source a new weight. Plans are stored, and the start is timed after imports.",
    )
    yield from targets
