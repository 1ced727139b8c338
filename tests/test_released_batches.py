"""A release's batches at production block and buffer sizes, from the start and from a saved state."""

import json

import pytest

from support.production import LAST_OF_THREE, LATER_STREAMS, STREAMS, batches_from
from support.released import FIXTURES

PINS = {path.parent.name: json.loads(path.read_text()) for path in FIXTURES.glob("*/production.json")}


@pytest.mark.parametrize(
    ("name", "release"), [(name, release) for release in sorted(PINS) for name in PINS[release]]
)
def test_a_released_run_has_the_same_batches(production, release, name):
    """A fork that a state has not reached yet takes the stream's plan version, so that is given."""
    pinned = PINS[release][name]
    assert batches_from(name, production, pinned["start"], plan_version=2) == pinned["whole"]
    assert batches_from(name, production, pinned["middle"], plan_version=2, **LAST_OF_THREE) == pinned["rest"]


def test_every_stream_is_pinned():
    assert {name for pins in PINS.values() for name in pins} == {*STREAMS, *LATER_STREAMS}
