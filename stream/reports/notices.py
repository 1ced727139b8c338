"""What a stream logs, and warns of, when a loop starts."""

import logging
import warnings

import numpy as np

from ...shards.advice import option
from ...shards.corpus import choice_of
from ...shards.format.manifest import LOSS_MASK
from ..planning.lanes import MOST_READS
from ..planning.plan import CUT, EXTRA, PIECES, TOKENS
from ..planning.sequence import GlobalSequence
from ..planning.timeline import Timeline
from .summary import bytes_read_per_byte, measure_fill, sources_of_spans

log = logging.getLogger("tokenfeed")

_LEAST_FILL = 0.9
_MOST_PASSES = 4
_MOST_BYTES_READ = 8
_LARGE_CORPUS_BUFFERS = 1000
_EFFECT = "A step then has batches of unequal cost, which loses most of the gain."


def report_plan(sequence: GlobalSequence, world_size: int) -> None:
    """Log an epoch's size, and warn of all that its plan leaves out, repeats or wastes."""
    recipe, steps = sequence.recipe, sequence.steps(0, world_size)
    by_stage = [stage.plan.totals for stage in sequence.stages]
    totals = np.concatenate(by_stage).sum(axis=0).tolist()
    amount = f"{totals[TOKENS]:,} tokens in {totals[PIECES]:,} pieces"
    log.info(f"An epoch has {steps.count:,} steps, with {amount}.")
    row = f"a row of {recipe.layout.width:,} tokens"
    row += f", or have a target of more than {recipe.cutting.second:,}" * (recipe.cutting.sides == "target")
    longer = f"{totals[CUT]:,} documents are longer than {row}"
    if recipe.dropping and (lost := recipe.dropping._replace(seen=None).left_out())[0]:
        log.warning(
            f"{lost[0]:,} documents are longer than {row}. They are dropped, with {lost[1]:,} tokens."
        )
    if totals[CUT] and recipe.cutting.truncate:
        log.warning(f"{longer}. Truncation leaves out {totals[EXTRA]:,} of their tokens.")
    elif totals[CUT]:
        # Plain text is expected to be cut. A reply that is cut off from its prompt is not.
        tell = log.warning if totals[EXTRA] or LOSS_MASK in recipe.columns else log.info
        tell(f"{longer}, and are split into pieces that repeat {totals[EXTRA]:,} tokens.")
    if dropped := sum(stage.batches for stage in sequence.stages) - steps.position(steps.count):
        advice = "stream.summary() counts their tokens."
        log.warning(f"drop_last leaves out {dropped:,} batches of each epoch. {advice}")
    if recipe.layout.packed and len(sequence) > 1 and sequence.stages[0].items > 10:
        fill = measure_fill(sequence.stages, [int(each[:, TOKENS].sum()) for each in by_stage], 0)
        if fill < _LEAST_FILL and not recipe.fuses:
            warnings.warn(
                f"Pack fills rows to only {fill:.0%}, since these documents do not fit well in "
                f"{recipe.layout.width:,} tokens. Concat has no padding, and longer rows have less.",
                stacklevel=2,
            )
    named = recipe.dropping.views if recipe.dropping else recipe.sources.corpora
    if any(map(choice_of, named)) and (ratio := bytes_read_per_byte(sequence)) > _MOST_BYTES_READ:
        warnings.warn(
            f"The chosen documents are so scattered that about {ratio:.0f} bytes are read for each one used. "
            "To read less, store the view with build(view, folder), and stream or repeat that.",
            stacklevel=2,
        )
    for number, source in enumerate(sources_of_spans(sequence, by_stage)) if sequence.mixed else ():
        passes = f"{source.name} gives {source.share:.2%} of the tokens, in {source.passes:,.2f} passes."
        if source.passes > _MOST_PASSES:
            advice = f"Past {_MOST_PASSES}, repeats teach little. Lower its weight."
            warnings.warn(f"{passes} {advice}", stacklevel=2)
        elif not source.tokens and any(number in shares for shares, *_ in sequence.blends):
            advice = "Its share is less than one piece. Raise its weight, or tokens."
            warnings.warn(f"{passes} {advice}", stacklevel=2)
        else:
            log.info(passes)


def warn_of_rereading(sequence: GlobalSequence, readers: int, start: int = 0) -> None:
    """Warn if so many readers would each read the same blocks, because there are too few lanes.

    Only the stages from position `start` on count, since a fork may have changed the lanes.
    """
    for stage, _, _ in sequence.by_stage(range(start, len(sequence))):
        reads = stage.reads_a_block(readers)
        if len(stage.plan.counts) >= _LARGE_CORPUS_BUFFERS and reads > MOST_READS + 0.5:
            warnings.warn(
                f"With {readers:,} readers (ranks, or all workers of plain DataLoaders) and "
                f"{stage.lanes.number} lanes, each block is read {reads:.0f} times. Start with "
                f"{option('lanes', readers)} to read it once, or fork a run that has begun.",
                stacklevel=2,
            )
            return


def warn_inside_run(timeline: Timeline, epoch: int, position: int) -> None:
    """Warn if a loader has been moved into the middle of a run of `balance`, so that ranks wait again."""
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
    """Warn if the steps that so many ranks take from `start` on do not line up with runs of `balance`."""
    ahead = [
        period for period in timeline.since() if period.start.epoch == epoch and period.start.position > start
    ]
    for period in [timeline.at(epoch, start), *ahead]:
        run, at = period.layout.run, period.start.position
        if run % ranks:
            warnings.warn(
                f"{option('balance', run)} is no multiple of the {ranks:,} ranks. {_EFFECT} Start with "
                f"{option('balance', run + -run % ranks)}, or fork a run that has begun.",
                stacklevel=2,
            )
        elif run and period in ahead and (at - start) % ranks:
            warnings.warn(
                f"The fork at position {at:,} lies inside a step of {ranks:,} ranks, and the runs of "
                f"{option('balance', run)} count from there. {_EFFECT} Fork at position "
                f"{at + (start - at) % ranks:,}.",
                stacklevel=2,
            )
