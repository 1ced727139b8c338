"""What a run has had of each source before a position, and what it has not."""

from functools import partial

from ...shards import Corpus
from ...shards.arrays import Array
from ...shards.corpus import reader_of, view_of
from ..planning.seen import Seen
from ..reading.pipeline import Pipeline
from .summary import SourceSummary, summarize_sources


def find_consumed(pipeline: Pipeline, epoch: int, position: int) -> tuple[SourceSummary, ...]:
    history = pipeline.history(epoch, position, lasting=False)
    return summarize_sources(pipeline.sources.corpora, history.consumed(len(pipeline.corpora)))


def find_unseen(pipeline: Pipeline, epoch: int, position: int) -> tuple[Corpus, ...]:
    history = pipeline.history(epoch, position, lasting=False)
    return tuple(view_of(each, partial(_not_begun, history.seen(each), each)) for each in pipeline.corpora)


def _not_begun(seen: Seen, corpus: Corpus, shard: int) -> Array:
    return ~seen.runs(shard).touched(reader_of(corpus).manifest.shards[shard].documents)
