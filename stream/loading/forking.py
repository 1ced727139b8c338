"""From the arguments of `TokenStream.fork` to the pipeline of the forked stream."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ...shards import UsageError
from ...shards.corpus import reader_of
from ..core.settings import whole_number
from ..planning.opening import Source, open_sources
from ..reading.pipeline import Fork, Pipeline

#: Planning follows the chain of forks by recursion, which Python limits.
MOST_FORKS = 128
#: What a run has seen is counted for each token, and the counts have a fixed number of bits.
_LAST_EPOCH = 1_000_000
#: A loader state, or a position.
At = Mapping[str, Any] | int


def locate(pipeline: Pipeline, at: At, epoch: int | None) -> tuple[Pipeline, int, int]:
    """The pipeline, in the plan version that a state names, and the epoch and position of `at`."""
    pipeline, epoch, position = _locate(pipeline, at, epoch)
    if epoch > _LAST_EPOCH:
        raise UsageError(
            f"What a run has seen is followed only up to epoch {_LAST_EPOCH:,}, and this is epoch {epoch:,}. "
            "Give an earlier epoch, or start a new stream."
        )
    return pipeline, epoch, position


def _locate(pipeline: Pipeline, at: At, epoch: int | None) -> tuple[Pipeline, int, int]:
    if isinstance(at, Mapping):
        pipeline, own_epoch, position = pipeline.read_state(at)
        if epoch not in (None, own_epoch):
            raise UsageError(f"The state is in epoch {own_epoch}, not {epoch}. Leave out epoch.")
        return pipeline, own_epoch, position
    epoch, position = pipeline.check_epoch(0 if epoch is None else epoch), whole_number("at", at, least=0)
    if position > (end := len(pipeline.sequence(epoch))):
        raise UsageError(
            f"Position {position:,} is past the end of epoch {epoch}, which has {end:,} batches. A position "
            "counts the batches of all ranks. For a later epoch, give epoch too."
        )
    return pipeline, epoch, position


def fork_pipeline(
    parent: Pipeline, epoch: int, position: int, source: Source | None, changes: dict[str, Any]
) -> Pipeline:
    """`parent` is in force at the position. `changes` has the fields of `Pipeline` but its sources."""
    if len(parent.earlier) >= MOST_FORKS:
        raise UsageError(f"A stream can have at most {MOST_FORKS} forks. Make fewer, larger changes.")
    if source is not None:
        corpora, members, blends = open_sources(source, parent.storage_options, parent.corpora, parent.cache)
        stored = {corpus.url: reader_of(corpus).manifest.fingerprint for corpus in parent.corpora}
        for corpus in corpora:
            if stored.setdefault(corpus.url, own := reader_of(corpus).manifest.fingerprint) != own:
                raise UsageError(
                    f"{corpus.url} was rebuilt or appended to since the run began, so what the run has seen "
                    "of it is unknown. Restore the earlier corpus there, and give the new one a path of its "
                    "own."
                )
        if (members, blends) != (parent.members, parent.blends) or blends:
            changes = changes | {"corpora": corpora, "members": members, "blends": blends}
    fork = Fork(parent, epoch, position, keeps_source="corpora" not in changes)
    return dataclasses.replace(parent, **changes, fork=fork, loaded_version=None)
