"""`show --summary`: the totals of many batches, their sources, and the documents with the most tokens."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ....shards.arrays import owner_of, starts_of
from ....stream.core.rows import Rows
from ....stream.planning.timeline import Timeline
from ....stream.reports.explain import find_origins
from ..printing import counted, percent, table

_SOURCES_SHOWN = 5
_DOCUMENTS_SHOWN = 8
_TOKENS_QUOTED = 12
_CHARACTERS_QUOTED = 40


def describe_overview(timeline: Timeline, batches: Sequence[Rows]) -> dict[str, Any]:
    sources, cells, labels = timeline.last.sources, 0, 0
    # Both are keyed by a document's number, which here runs on through all sources.
    tokens: Counter[int] = Counter()
    openings: dict[int, list[int]] = {}
    for rows in batches:
        batch = timeline.collate(rows)
        cells, labels = cells + batch["input_ids"].numel(), labels + batch.num_labels
        numbers, sizes = rows.pieces["document"].tolist(), rows.pieces["size"].tolist()
        for number, size, first in zip(numbers, sizes, starts_of(rows.pieces["size"]).tolist(), strict=False):
            tokens[number] += size
            openings.setdefault(number, rows.ids[first : first + min(size, _TOKENS_QUOTED)].tolist())
    owners = owner_of(sources.first_documents, np.array(list(tokens), np.int64)).tolist()
    source_of, by_source = dict(zip(tokens, owners, strict=True)), Counter[int]()
    for number, count in tokens.items():
        by_source[source_of[number]] += count
    origins, tokenizer = find_origins(batches, sources), sources.widest.load_tokenizer()
    return {
        "batches": len(batches),
        "epoch": batches[0].epoch,
        "positions": [batches[0].position, batches[-1].position],
        "tokens": tokens.total(),
        "labels": labels,
        "padding": cells - tokens.total(),
        "documents": len(tokens),
        "sources": [
            {
                "name": sources.corpora[source].name,
                "url": sources.corpora[source].url,
                "tokens": count,
                "documents": owners.count(source),
            }
            for source, count in by_source.most_common()
        ],
        "largest": [
            {
                "corpus": sources.corpora[source_of[number]].url,
                "document": int(sources.numbers.split(number)[1]),
                "tokens": count,
                "input": origins[number].origin.input,
                "line": origins[number].origin.line,
                "text": tokenizer.decode(openings[number], skip_special_tokens=False),
            }
            for number, count in tokens.most_common(_DOCUMENTS_SHOWN)
        ],
    }


def overview_lines(report: dict[str, Any]) -> Iterator[str]:
    (first, last), total, sources = report["positions"], report["tokens"], report["sources"]
    where = f"position {first:,}" if first == last else f"positions {first:,} to {last:,}"
    yield f"{counted(report['batches'], 'batch', 'batches')}, at {where} of epoch {report['epoch']:,}"
    yield (
        f"{counted(total, 'token')} of {counted(report['documents'], 'document')}, with "
        f"{counted(report['labels'], 'label')} and {report['padding']:,} of padding"
    )
    rows = [
        [percent(each["tokens"] / total), f"{each['tokens']:,}", f"{each['documents']:,}", each["name"]]
        for each in sources[:_SOURCES_SHOWN]
    ]
    if others := sources[_SOURCES_SHOWN:]:
        tokens, documents = (sum(each[key] for each in others) for key in ("tokens", "documents"))
        rows.append([percent(tokens / total), f"{tokens:,}", f"{documents:,}", counted(len(others), "other")])
    yield from ("", *table([["share", "tokens", "documents", "source"], *rows], ">>><"))
    rows = [
        [
            percent(each["tokens"] / total),
            f"{each['tokens']:,}",
            str(each["document"]),
            f"{each['input']}:{each['line']}",
            repr(each["text"][:_CHARACTERS_QUOTED]),
        ]
        for each in report["largest"]
    ]
    yield from ("", *table([["share", "tokens", "document", "input", "text"], *rows], ">>><<"))
