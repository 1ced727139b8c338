"""From the arguments of `TokenStream.fork` to the timeline of the forked stream."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ...shards import UsageError
from ...shards.corpus import reader_of
from ..core.settings import whole_number
from ..planning.opening import Opener, Source
from ..planning.period import Point
from ..planning.state import read_state
from ..planning.timeline import Timeline

#: What a run has seen is worked out through each earlier fork by recursion, which Python limits.
MOST_FORKS = 128
#: What a run has seen is counted for each token, and the counts have a fixed number of bits.
_LAST_EPOCH = 1_000_000
#: A loader state, or a position.
At = Mapping[str, Any] | int


def locate(timeline: Timeline, at: At, epoch: int | None) -> tuple[Timeline, int, int]:
    """The epoch and position of `at`, and the timeline with the seed and plan versions that a state names."""
    if isinstance(at, Mapping):
        timeline, saved_epoch, position = read_state(timeline, at)
        if epoch not in (None, saved_epoch):
            raise UsageError(f"The state is in epoch {saved_epoch}, not {epoch}. Leave out epoch.")
        epoch = saved_epoch
    else:
        epoch = timeline.check_epoch(0 if epoch is None else epoch)
        position = whole_number("at", at, least=0)
    if position > (end := len(timeline.sequence(epoch))):
        raise UsageError(
            f"Position {position:,} is past the end of epoch {epoch}, which has {end:,} batches. A position "
            "counts the batches of all ranks. For a later epoch, give epoch too."
        )
    if epoch > _LAST_EPOCH:
        raise UsageError(
            f"What a run has seen is followed only up to epoch {_LAST_EPOCH:,}, and this is epoch {epoch:,}. "
            "Give an earlier epoch, or start a new stream."
        )
    return timeline, epoch, position


def fork_timeline(
    timeline: Timeline,
    at: At,
    epoch: int | None,
    source: Source | None,
    changes: dict[str, Any],
    opener: Opener,
) -> Timeline:
    """`timeline` up to `at`, and then a period with the given `source` and `changes` to its other fields."""
    timeline, epoch, position = locate(timeline, at, epoch)
    if isinstance(at, Mapping) and position == len(timeline.sequence(epoch)) and not timeline.is_last(epoch):
        # An unshuffled loader stays at the end of its epoch, where a shuffled one stands in the next.
        epoch, position = epoch + 1, 0
    periods = timeline.periods[: timeline.number_at(epoch, position) + 1]
    if len(periods) > MOST_FORKS:
        raise UsageError(f"A stream can have at most {MOST_FORKS} forks. Make fewer, larger changes.")
    if isinstance(at, Mapping):
        # The state has settled the seed, so no trainer may bring another.
        periods = tuple(
            each if each.has_own_seed else dataclasses.replace(each, has_own_seed=True) for each in periods
        )
    before = periods[-1]
    if source is not None:
        corpora, members, blends = opener.open(source, before.corpora)
        stored = {corpus.url: reader_of(corpus).manifest.fingerprint for corpus in before.corpora}
        for corpus in corpora:
            if stored.setdefault(corpus.url, now := reader_of(corpus).manifest.fingerprint) != now:
                raise UsageError(
                    f"{corpus.url} was rebuilt or appended to since the run began, so what the run has seen "
                    "of it is unknown. Restore the earlier corpus there, and give the new one a path of its "
                    "own."
                )
        if (members, blends) != (before.members, before.blends) or blends:
            changes = changes | {"corpora": corpora, "members": members, "blends": blends}
    fork = dataclasses.replace(
        before,
        **changes,
        start=Point(epoch, position),
        keeps_source="corpora" not in changes,
        has_own_seed=before.has_own_seed or "seed" in changes,
        version=timeline.version_after(before),
    )
    return timeline.with_periods([*periods, fork])
