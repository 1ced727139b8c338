"""What a run has had of each source before a position, and what it has not."""

import dataclasses
from collections.abc import Callable
from functools import partial

from ...shards import Corpus
from ...shards.arrays import Array, Ints
from ...shards.corpus import reader_of, view_of
from ..planning.history import History
from ..planning.seen import Seen, times_in_epoch, times_in_run
from ..reading.pipeline import Pipeline
from .summary import SourceSummary, Summary, summarize, summarize_sources


def summarize_epoch(pipeline: Pipeline, epoch: int, world_size: int) -> Summary:
    sequence = pipeline.sequence(epoch)
    summary = summarize(sequence, epoch, world_size)
    history = pipeline.history(epoch, len(sequence), lasting=True)
    sources = _count_shared(pipeline, summary.sources, history, times_in_epoch)
    return dataclasses.replace(summary, sources=sources)


def find_consumed(pipeline: Pipeline, epoch: int, position: int) -> tuple[SourceSummary, ...]:
    history = pipeline.history(epoch, position, lasting=False)
    sources = summarize_sources(pipeline.sources.corpora, history.consumed(len(pipeline.corpora)))
    return _count_shared(pipeline, sources, history, times_in_run)


def _count_shared(
    pipeline: Pipeline, sources: tuple[SourceSummary, ...], history: History, times: Callable[[Ints], Ints]
) -> tuple[SourceSummary, ...]:
    """Where sources have documents in common, count each one's passes through all of them."""
    counted, numbers = list(sources), range(len(sources))
    for source in pipeline.overlaps.between(numbers, numbers):
        view = pipeline.sources.corpora[source]
        view = view if len(view) else pipeline.corpora[source]
        histogram = history.histogram(view)
        delivered = times(histogram["values"].astype(int)) @ histogram["tokens"].sum(axis=1, dtype=int)
        counted[source] = dataclasses.replace(sources[source], passes=int(delivered) / view.num_tokens)
    return tuple(counted)


def find_unseen(pipeline: Pipeline, epoch: int, position: int) -> tuple[Corpus, ...]:
    history = pipeline.history(epoch, position, lasting=False)
    return tuple(view_of(each, partial(_not_begun, history.seen(each), each)) for each in pipeline.corpora)


def _not_begun(seen: Seen, corpus: Corpus, shard: int) -> Array:
    return ~seen.runs(shard).touched(reader_of(corpus).manifest.shards[shard].documents)
