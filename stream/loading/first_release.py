"""Converts a `TokenStream` that the first release pickled.

The classes of its inner objects are gone. Each such object loads as a stand-in that has its attributes, and
holds in `arguments` what its class was called with.
"""

from typing import Any

from ..reading.pipeline import Pipeline
from .feed import Feed
from .ranks import Ranks


def first_release_feed(state: dict[str, Any]) -> Feed:
    """A feed with the settings in `state`, the attributes of the pickled stream."""
    sequence, context, given = state["_sequence"], state["_context"], state["_ranks"].given
    # Only the lanes that were used are known. Where stages differ in them, they were the default.
    lanes = {stage.lanes.arguments[0] for stage in sequence.stages}
    pipeline = Pipeline(
        corpora=context.sources.corpora,
        members=() if sequence.blends else tuple(range(len(context.sources.corpora))),
        blends=tuple(sequence.blends),
        layout=context.layout,
        objective=state["_objective"],
        seed=context.seed,
        shuffle=state["_shuffle"],
        drop_last=sequence.drop_last,
        lanes=lanes.pop() if len(lanes) == 1 else None,
        plan_version=1,
    )
    return Feed(pipeline, Ranks(*given.arguments if given else (None, None)), state["_epoch"].arguments[0])
