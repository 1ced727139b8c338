"""Random runs of a release, with forks, views, mixtures and skips, keep their states and their batches."""

import json

import pytest

from support.chains import describe_end, describe_rest, make_run
from support.released import FIXTURES

#: `make test` replays every tenth run, and `make test-heavy` the others.
RUNS = [
    pytest.param(json.loads(line), id=f"{path.parent.name}-{at}", marks=[pytest.mark.heavy] * bool(at % 10))
    for path in sorted(FIXTURES.glob("*/chains.jsonl"))
    for at, line in enumerate(path.read_text().splitlines())
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("run", RUNS)
def test_a_released_run_has_the_same_batches_under_its_plan_version(production, run):
    stream = make_run(production, run, **run["rank"])
    epoch, end = run["end"]
    assert describe_end(stream, epoch) == end
    assert [describe_rest(stream, state) for state, _ in run["states"]] == [rest for _, rest in run["states"]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("run", RUNS[::20])
def test_a_released_state_brings_its_plan_versions_to_a_stream_that_names_none(production, run):
    state, rest = run["states"][-1]
    start = {name: value for name, value in run["start"].items() if name != "plan_version"}
    assert describe_rest(make_run(production, run | {"start": start}, **run["rank"]), state) == rest
