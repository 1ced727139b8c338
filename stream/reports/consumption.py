"""What a run has had of each source before a position, and what it has not."""

import dataclasses
from collections.abc import Callable
from functools import partial

from ...shards import Corpus
from ...shards.arrays import Array, Ints
from ...shards.corpus import reader_of, view_of
from ..planning.forks.history import History
from ..planning.forks.seen import Seen, times_in_epoch, times_in_run
from ..planning.timeline import Timeline
from .summary import SourceSummary, Summary, summarize, summarize_sources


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
    history = timeline.history(epoch, position, lasting=False)
    return tuple(
        view_of(each, partial(_not_begun, history.seen(each), each)) for each in timeline.last.corpora
    )


def _not_begun(seen: Seen, corpus: Corpus, shard: int) -> Array:
    return ~seen.runs(shard).touched(reader_of(corpus).manifest.shards[shard].documents)
