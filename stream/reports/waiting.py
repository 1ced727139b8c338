"""Warnings for steps that are out of line with the runs of `balance`, so that ranks wait again."""

import warnings

from ...shards.advice import option
from ..planning.timeline import Timeline

_EFFECT = "A step then has batches of unequal cost, which loses most of the gain."


def warn_inside_run(timeline: Timeline, epoch: int, position: int) -> None:
    """For a loader that has just been moved to a position."""
    boundary, run = timeline.run_boundary(epoch, position), timeline.at(epoch, position).layout.run
    # An epoch's last two steps are uneven anyway.
    if position < boundary < len(timeline.sequence(epoch)) - run:
        warnings.warn(
            f"Position {position:,} lies inside a run of {option('balance', run)}. {_EFFECT} "
            f"stream.fork({position}, epoch={epoch}) counts runs from here and loses no data, and "
            f"loader.seek({boundary}) passes over the rest of this run.",
            stacklevel=3,
        )


def warn_of_split_runs(timeline: Timeline, epoch: int, start: int, ranks: int) -> None:
    """For so many ranks that begin to take the positions from `start` to the end of an epoch."""
    ahead = [own for own in timeline.since() if own.start.epoch == epoch and own.start.position > start]
    for own in [timeline.at(epoch, start), *ahead]:
        run, at = own.layout.run, own.start.position
        if run % ranks:
            warnings.warn(
                f"{option('balance', run)} is no multiple of the {ranks:,} ranks. {_EFFECT} Start with "
                f"{option('balance', run + -run % ranks)}, or fork a run that has begun.",
                stacklevel=2,
            )
        elif run and own in ahead and (at - start) % ranks:
            warnings.warn(
                f"The fork at position {at:,} lies inside a step of {ranks:,} ranks, and the runs of "
                f"{option('balance', run)} count from there. {_EFFECT} Fork at position "
                f"{at + (start - at) % ranks:,}.",
                stacklevel=2,
            )
