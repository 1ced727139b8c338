"""What an epoch delivers, leaves out and repeats, and what a run has consumed before a position."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...shards import Corpus
from ...shards.arrays import Array, Ints, join_fields, owner_of
from ...shards.corpus import reader_of, view_of
from ..core.sides import SideWidths
from ..layouts.base import PaddedLayout
from ..planning.forks.history import History
from ..planning.forks.progress import Progress
from ..planning.forks.seen import Seen, times_in_epoch, times_in_run
from ..planning.plan import TOKENS, consumed_tokens, stored_tokens
from ..planning.sequence import GlobalSequence, Span
from ..planning.stage import Order, Stage
from ..planning.timeline import Timeline
from ..reading.buffer import read_buffer
from ..reading.reader import read_positions, read_short_batches

_BUFFERS_SAMPLED = 16


@dataclass(frozen=True, kw_only=True)
class SourceSummary:
    name: str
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
        fill=measure_fill(sequence.stages, tokens.tolist(), epoch),
        lanes=tuple(stage.lanes.number for stage in sequence.stages),
        sources=sources_of_spans(sequence, by_span),
        bytes_read_per_byte=bytes_read_per_byte(sequence),
        documents_dropped=too_long[0],
    )


def _span_totals(sequence: GlobalSequence, span: Span, epoch: int) -> Ints:
    """`Plan.totals` for only a span's positions, and for the short batch after them under `drop_last`."""
    stage, _, positions = span
    if not sequence.is_cut(span):
        return stage.plan.totals
    order = Order(stage, epoch)
    stop = stage.batches if sequence.drop_last and positions.stop == stage.lanes.full else positions.stop
    return Progress(order, stop).totals() - Progress(order, positions.start).totals()


def sources_of_spans(sequence: GlobalSequence, by_span: Sequence[Ints]) -> tuple[SourceSummary, ...]:
    """Each source's summary, from the `Plan.totals` of each span of the sequence."""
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
            name=each.name,
            url=each.url,
            tokens=tokens,
            share=tokens / total,
            passes=stored / (each.num_tokens or 1),
        )
        for each, (tokens, stored) in zip(corpora, consumed.tolist(), strict=True)
    )


def bytes_read_per_byte(sequence: GlobalSequence) -> float:
    """An estimate from a sample of buffers. Each block is taken to have its corpus's average size."""
    read = used = 0.0
    for stage in sequence.stages:
        sources = stage.recipe.sources
        stage_tokens = float(stored_tokens(stage.plan.totals, stage.recipe.cutting).sum())
        stored = np.array([sum(shard.tokens for shard in each.manifest.shards) for each in sources.readers])
        block_tokens = stored * sources.layers / np.diff(sources.first_blocks)
        buffers = np.unique(np.linspace(0, len(stage.plan.counts) - 1, _BUFFERS_SAMPLED, dtype=int))
        if stage.recipe.filters:
            blocks = np.concatenate([stage.buffers.select(buffer).distinct for buffer in buffers.tolist()])
            sampled = block_tokens[owner_of(sources.first_blocks, blocks)].sum()
            read += max(stage_tokens, sampled * len(stage.plan.counts) / len(buffers))
        else:
            read += stage_tokens
        used += stage_tokens
    return float(read / used)


def measure_fill(stages: Sequence[Stage], tokens: Sequence[int], epoch: int) -> float:
    """The share of cells that are not padding, if the epoch takes so many `tokens` of each stage.

    The empty rows of a short batch are not counted.
    """
    cells = 0.0
    for stage, stage_tokens in zip(stages, tokens, strict=True):
        width = stage.recipe.layout.width
        if stage.recipe.layout.packed:
            whole = float(width * (-(-stage.items // width) if stage.recipe.fuses else stage.items))
        else:
            whole = _padded_cells(stage, epoch)
        cells += whole * (stage_tokens / int(stage.plan.totals[:, TOKENS].sum()))
    return sum(tokens) / cells


def _padded_cells(stage: Stage, epoch: int) -> float:
    """The cells in all batches of a stage with a padded layout, estimated from a sample of its buffers."""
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


def summarize_epoch(timeline: Timeline, epoch: int, world_size: int) -> Summary:
    sequence = timeline.sequence(epoch)
    summary = summarize(sequence, epoch, world_size)
    history = timeline.history(epoch, len(sequence), lasting=True)
    sources = _count_shared(timeline, summary.sources, history, times_in_epoch)
    return dataclasses.replace(summary, sources=sources)


def find_consumed(timeline: Timeline, epoch: int, position: int) -> tuple[SourceSummary, ...]:
    history = timeline.history(epoch, position, lasting=False)
    sources = summarize_sources(timeline.last.sources.corpora, history.consumed(len(timeline.last.corpora)))
    return _count_shared(timeline, sources, history, times_in_run)


def _count_shared(
    timeline: Timeline, sources: tuple[SourceSummary, ...], history: History, times: Callable[[Ints], Ints]
) -> tuple[SourceSummary, ...]:
    """Where sources have documents in common, count each one's passes through all of them."""
    counted, numbers = list(sources), range(len(sources))
    for source in timeline.last.overlaps.between(numbers, numbers):
        view = timeline.last.sources.corpora[source]
        view = view if len(view) else timeline.last.corpora[source]
        histogram = history.histogram(view)
        delivered = times(histogram["values"].astype(int)) @ histogram["tokens"].sum(axis=1, dtype=int)
        counted[source] = dataclasses.replace(sources[source], passes=int(delivered) / view.num_tokens)
    return tuple(counted)


def find_unseen(timeline: Timeline, epoch: int, position: int) -> tuple[Corpus, ...]:
    """For each source, a view of the documents of which the run has had no token before a position."""
    history = timeline.history(epoch, position, lasting=False)
    return tuple(
        view_of(each, partial(_not_begun, history.seen(each), each)) for each in timeline.last.corpora
    )


def _not_begun(seen: Seen, corpus: Corpus, shard: int) -> Array:
    return ~seen.runs(shard).touched(reader_of(corpus).manifest.shards[shard].documents)
