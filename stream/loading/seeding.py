"""The seed of a stream that was given none: it takes that of a trainer, or of a state."""

import dataclasses
from typing import Any

from ..core.settings import whole_number
from ..planning.state import point_of, versions_of
from ..reading.pipeline import Pipeline


def with_seed(pipeline: Pipeline, unseeded: int, seed: int) -> Pipeline:
    """`pipeline`, with this seed for its first `unseeded` settings: the stream's, and then its forks'."""
    parts = [*pipeline.earlier, pipeline]
    if not unseeded or parts[0].seed == seed:
        return pipeline
    for number, part in enumerate(parts):
        fork = part.fork and part.fork._replace(parent=pipeline)
        pipeline = dataclasses.replace(part, fork=fork, seed=seed if number < unseeded else part.seed)
    return pipeline


def with_seed_of(pipeline: Pipeline, unseeded: int, state: Any) -> Pipeline:
    """`pipeline` with the seed of a state, unless the state lies after a fork that has a seed of its own."""
    versions_of(state, 0)  # This raises for anything that is not a state.
    seeded = [*pipeline.earlier, pipeline][unseeded:]
    if not unseeded or (seeded and point_of(state) > seeded[0].start):
        return pipeline
    return with_seed(pipeline, unseeded, whole_number("The state's seed", state["seed"], least=0))
