"""`plan --by`: how many tokens a run takes of each group of documents. It reads no token."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ....shards import Corpus
from ....shards.arrays import Ints, starts_of
from ....shards.corpus import reader_of
from ....shards.views.groups import Group, Groups, check_group_columns, each_shard, group_text
from ....shards.views.table import ShardTable
from ....stream.planning.forks.history import History
from ....stream.planning.forks.seen import Seen, times_in_run
from ....stream.planning.timeline import Timeline
from ..printing import percent


def describe_groups(timeline: Timeline, columns: Sequence[str]) -> list[dict[str, Any]]:
    """The groups of all sources, largest first, up to the end of the last fork's epoch."""
    epoch, corpora = timeline.last.start.epoch, timeline.last.corpora
    history = timeline.history(epoch, len(timeline.sequence(epoch)), lasting=False)
    # The views of a stored corpus are counted together. One that was appended to has several forms.
    forms: dict[tuple[str, str], list[int]] = {}
    for source, corpus in enumerate(corpora):
        check_group_columns(reader_of(corpus), columns)
        forms.setdefault((corpus.url, reader_of(corpus).manifest.fingerprint), []).append(source)
    tokens, latest = Counter[Group](), {}
    for (url, _), sources in forms.items():
        delivered = [link.delivered(corpora[sources[0]], sources) for link in _links(history)]
        taken, latest[url] = _count(corpora[sources[0]], delivered, columns)
        tokens.update(taken)
    stored, total = sum(latest.values(), Counter[Group]()), max(tokens.total(), 1)
    return [
        {"group": group_text(group), "tokens": count, "share": count / total}
        | {"stored_tokens": stored[group], "repeats": count / (stored[group] or count or 1)}
        for group, count in tokens.most_common()
    ]


def _links(history: History | None) -> Iterator[History]:
    while history:
        yield history
        history = history.before


def _count(
    corpus: Corpus, delivered: list[Seen], columns: Sequence[str]
) -> tuple[Counter[Group], Counter[Group]]:
    """Each group's tokens in the run, and in the stored corpus."""
    reader, groups, taken, stored = reader_of(corpus), Groups(columns), Counter[Group](), Counter[Group]()

    def count(shard: int) -> tuple[list[Group], Ints]:
        table = ShardTable(reader, shard)
        lengths, (found, codes) = table.index.length.astype(np.int64), groups.of_shard(table)
        of_documents = np.zeros(len(lengths))
        for runs in (each.runs(shard) for each in delivered):
            # The running sum of deliveries is a straight line within a run. It is read where documents begin.
            sizes = runs.sizes(lengths)
            sums = starts_of(sizes * times_in_run(runs.values))
            of_documents += np.diff(np.interp(starts_of(lengths), starts_of(sizes), sums))
        return found, np.array([np.bincount(codes, each) for each in (of_documents, lengths)]).round().astype(
            int
        )

    for found, sums in each_shard(reader, count, range(len(reader.manifest.shards))):
        groups.numbered(found, np.zeros(0, np.int64))
        for counter, values in zip((taken, stored), sums.tolist(), strict=True):
            counter.update(dict(zip(found, values, strict=True)))
    return taken, stored


def group_rows(report: dict[str, Any]) -> list[list[str]]:
    return [
        [percent(each["share"]), f"{each['tokens']:,}", f"{each['repeats']:,.2f}", each["group"]]
        for each in report.get("groups", ())
    ]
