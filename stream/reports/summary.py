"""What an epoch delivers, leaves out and repeats."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...shards import Corpus
from ...shards.advice import option
from ...shards.arrays import Ints, join_fields, owner_of
from ...shards.corpus import choice_of
from ...shards.format.manifest import LOSS_MASK
from ..core.sides import SideWidths
from ..layouts.base import PaddedLayout
from ..planning.forks.progress import Progress
from ..planning.plan import CUT, EXTRA, PIECES, TOKENS, consumed_tokens, stored_tokens
from ..planning.sequence import GlobalSequence, Span
from ..planning.stage import Order, Stage
from ..reading.batches import read_positions, read_short_batches
from ..reading.fetching import read_buffer

log = logging.getLogger("tokenfeed")

_LEAST_FILL = 0.9
_MOST_PASSES = 4
_MOST_READS = 4
_MOST_BYTES_READ = 8
_LARGE_CORPUS_BUFFERS = 1000
_BUFFERS_SAMPLED = 16


@dataclass(frozen=True, kw_only=True)
class SourceSummary:
    url: str
    #: The tokens in its pieces, their share of all tokens, and how many times the epoch goes through it.
    #: Documents that are dropped for their length are no part of a pass.
    tokens: int
    share: float
    passes: float


@dataclass(frozen=True, kw_only=True)
class Summary:
    """One epoch over all ranks. `tokens` is what the sources give, less `tokens_truncated` and
    `tokens_dropped`, plus `tokens_repeated`."""

    batches: int
    steps: int
    #: The tokens in the batches, without padding.
    tokens: int
    #: The documents that are split or truncated. `Concat` cuts wherever a row ends, and counts none.
    documents_cut: int
    #: Left out by `overflow="truncate"`.
    tokens_truncated: int
    #: Left out by `drop_last` in the stream's current epoch, and in the `documents_dropped`.
    tokens_dropped: int
    #: Overlap, and special tokens or questions on later pieces.
    tokens_repeated: int
    #: The share of cells that are not padding. For `Bucket` and `Pad`, it is measured on up to 16 buffers.
    fill: float
    #: For each stage.
    lanes: tuple[int, ...]
    sources: tuple[SourceSummary, ...]
    #: The bytes of blocks read for each byte that is used. Above 1 where a view chooses only some of a block.
    bytes_read_per_byte: float = 1.0
    #: Left out for their length, by `overflow="drop"` or `Preference`. A mixture counts each one once.
    documents_dropped: int = 0


def summarize(sequence: GlobalSequence, epoch: int, world_size: int) -> Summary:
    steps = sequence.steps(0, world_size)
    end = steps.position(steps.count)
    dropped = sum(len(rows.ids) for rows in read_positions(sequence, epoch, range(end, len(sequence))))
    if sequence.drop_last:
        dropped += sum(len(rows.ids) for rows in read_short_batches(sequence, epoch))
    by_span = [_span_totals(sequence, span, epoch) for span in sequence.spans]
    tokens, _, cut, extra = np.array([totals.sum(axis=0) for totals in by_span]).T
    truncates = np.array([stage.recipe.cutting.truncate for stage in sequence.stages])
    too_long = sequence.recipe.dropping.left_out() if sequence.recipe.dropping else (0, 0)
    return Summary(
        batches=end,
        steps=steps.count,
        tokens=int(tokens.sum()) - dropped,
        documents_cut=int(cut.sum()),
        tokens_truncated=int(extra[truncates].sum()),
        tokens_dropped=dropped + too_long[1],
        tokens_repeated=int(extra[~truncates].sum()),
        fill=_fill(sequence.stages, tokens.tolist(), epoch),
        lanes=tuple(stage.lanes.number for stage in sequence.stages),
        sources=_sources(sequence, by_span),
        bytes_read_per_byte=_bytes_read_per_byte(sequence),
        documents_dropped=too_long[0],
    )


def _span_totals(sequence: GlobalSequence, span: Span, epoch: int) -> Ints:
    """The plan's totals, for only a span's positions and any short batch that `drop_last` cuts off them."""
    stage, _, own = span
    if not sequence.is_cut(span):
        return stage.plan.totals
    order = Order(stage, epoch)
    stop = stage.batches if sequence.drop_last and own.stop == stage.lanes.full else own.stop
    return Progress(order, stop).totals() - Progress(order, own.start).totals()


def _sources(sequence: GlobalSequence, by_span: Sequence[Ints]) -> tuple[SourceSummary, ...]:
    corpora = sequence.recipe.sources.corpora
    consumed = np.zeros((len(corpora), 2), np.int64)
    for stage, totals in zip(sequence.stages, by_span, strict=True):
        consumed[: len(totals)] += consumed_tokens(totals, stage.recipe.cutting)
    return summarize_sources(corpora, consumed)


def summarize_sources(corpora: Sequence[Corpus], consumed: Ints) -> tuple[SourceSummary, ...]:
    """`consumed` has two counts for each source: its tokens in batches, and its stored tokens used up."""
    total = max(int(consumed[:, 0].sum()), 1)
    return tuple(
        SourceSummary(
            url=each.url, tokens=tokens, share=tokens / total, passes=stored / (each.num_tokens or 1)
        )
        for each, (tokens, stored) in zip(corpora, consumed.tolist(), strict=True)
    )


def _bytes_read_per_byte(sequence: GlobalSequence) -> float:
    """From the blocks that some of the buffers have, each taken to be of its corpus's average size."""
    read = used = 0.0
    for stage in sequence.stages:
        sources = stage.recipe.sources
        own = float(stored_tokens(stage.plan.totals, stage.recipe.cutting).sum())
        stored = np.array([sum(shard.tokens for shard in each.manifest.shards) for each in sources.readers])
        block_tokens = stored / np.diff(sources.first_blocks)
        buffers = np.unique(np.linspace(0, len(stage.plan.counts) - 1, _BUFFERS_SAMPLED, dtype=int))
        if stage.recipe.filters:
            blocks = np.concatenate([stage.buffers.select(buffer).distinct for buffer in buffers.tolist()])
            sampled = block_tokens[owner_of(sources.first_blocks, blocks)].sum()
            read += max(own, sampled * len(stage.plan.counts) / len(buffers))
        else:
            read += own
        used += own
    return float(read / used)


def _fill(stages: Sequence[Stage], tokens: Sequence[int], epoch: int) -> float:
    """`tokens` has what the epoch takes of each stage. Empty rows of a short batch are not counted."""
    cells = 0.0
    for stage, own in zip(stages, tokens, strict=True):
        width = stage.recipe.layout.width
        if stage.recipe.layout.packed:
            whole = float(width * (-(-stage.items // width) if stage.recipe.fuses else stage.items))
        else:
            whole = _padded_cells(stage, epoch)
        cells += whole * (own / int(stage.plan.totals[:, TOKENS].sum()))
    return sum(tokens) / cells


def _padded_cells(stage: Stage, epoch: int) -> float:
    order, layout = Order(stage, epoch), stage.recipe.layout
    ordinals = [ordinal for ordinal in range(len(stage.plan.counts)) if order.items(ordinal)]
    sampled = min(len(ordinals), _BUFFERS_SAMPLED)
    buffers = (read_buffer(order, ordinals[len(ordinals) * number // sampled]) for number in range(sampled))
    batch, size, prefix = join_fields(
        (each.placed.batch, each.placed.size, each.placed.start) for each in buffers
    )
    cutting, bounds = stage.recipe.cutting, np.flatnonzero(np.diff(batch)) + 1
    if cutting.second and isinstance(layout, PaddedLayout):
        first, second, limit = cutting.side_widths(size, np.minimum(prefix, cutting.width))
        sides = zip(np.split(first, bounds), np.split(second, bounds), strict=True)
        shapes = [layout.shape_of_sides(SideWidths(one, two, limit)) for one, two in sides]
        cells: int = sum(rows * (one + two) for rows, one, two in shapes)
    else:
        cells = sum(rows * width for rows, width in map(layout.shape, np.split(size, bounds)))
    return cells * int(stage.plan.totals[:, TOKENS].sum()) / int(size.sum())


def report_plan(sequence: GlobalSequence, world_size: int) -> None:
    """Tell the user, from the plan alone, of all that is left out, repeated or wasted by whole stages."""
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
        fill = _fill(sequence.stages, [int(each[:, TOKENS].sum()) for each in by_stage], 0)
        if fill < _LEAST_FILL and not recipe.fuses:
            warnings.warn(
                f"Pack fills rows to only {fill:.0%}, since these documents do not fit well in "
                f"{recipe.layout.width:,} tokens. Concat has no padding, and longer rows have less.",
                stacklevel=2,
            )
    named = recipe.dropping.views if recipe.dropping else recipe.sources.corpora
    if any(map(choice_of, named)) and (ratio := _bytes_read_per_byte(sequence)) > _MOST_BYTES_READ:
        warnings.warn(
            f"The chosen documents are so scattered that about {ratio:.0f} bytes are read for each one used. "
            "To read less, store the view with build(view, folder), and stream that.",
            stacklevel=2,
        )
    for number, source in enumerate(_sources(sequence, by_stage)) if sequence.mixed else ():
        passes = f"{source.url} gives {source.share:.2%} of the tokens, in {source.passes:,.2f} passes."
        if source.passes > _MOST_PASSES:
            advice = f"Past {_MOST_PASSES}, repeats teach little. Lower its weight."
            warnings.warn(f"{passes} {advice}", stacklevel=2)
        elif not source.tokens and any(number in shares for shares, _ in sequence.blends):
            advice = "Its share is less than one piece. Raise its weight, or tokens."
            warnings.warn(f"{passes} {advice}", stacklevel=2)
        else:
            log.info(passes)


def _reads_a_block(stage: Stage, readers: int) -> float:
    """How many times so many readers in all read each block of a stage, on average."""
    buffers, lanes = len(stage.plan.counts), stage.lanes
    # A batch that straddles two buffers reads both.
    batches_touching = stage.buffer_batches + (stage.recipe.layout.batch_items > 1)
    return min(lanes.followers(readers) * (1 + (lanes.number - 1) / buffers), max(batches_touching, 1))


def warn_of_rereading(sequence: GlobalSequence, readers: int, start: int = 0) -> None:
    """Only the stages from position `start` on count, since a fork may have changed the lanes."""
    for stage, _, _ in sequence.by_stage(range(start, len(sequence))):
        reads = _reads_a_block(stage, readers)
        if len(stage.plan.counts) >= _LARGE_CORPUS_BUFFERS and reads > _MOST_READS + 0.5:
            warnings.warn(
                f"With {readers:,} readers (ranks times workers) and {stage.lanes.number} lanes, each block "
                f"is read {reads:.0f} times. Start with {option('lanes', readers)} to read it once, "
                "or fork a run that has begun.",
                stacklevel=2,
            )
            return
