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
