"""A corpus or view as JSON values, and back. A loader state records its sources in this way."""

from collections.abc import Sequence
from typing import Any, cast

import msgspec
import numpy as np

from ..corpus import Corpus, query_of, view_from_query
from ..format.reader import ShardReader
from ..format.tokenizer import Hash
from .bitmaps import Bitmaps
from .choice import choice_key, find_choice
from .query import Query
from .resampling import Resample
from .steps import MOST_COPIES, Among, AnyStep, Recordable, Sample
from .table import require_columns
from .weights import Counted, Repeat
from .where import Where


class ViewRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    #: Where the stored corpus was last seen, without credentials, and its fingerprint.
    url: str
    stored: Hash
    #: For a view: the steps that chose its documents, its own fingerprint, and its `choice_key`.
    steps: list[list[Any]] = []
    fingerprint: Hash | None = None
    key: Hash | None = None
    name: str | None = None


def record_of(corpus: Corpus) -> ViewRecord:
    query, name = query_of(corpus), query_of(corpus).name
    stored = query.reader.manifest.fingerprint
    if not query.steps:
        return ViewRecord(corpus.url, stored, name=name)
    steps = [cast(Recordable, step).record() for step in query.steps]
    key = (query.choice and query.choice.key) or choice_key(query.reader, query.steps)
    return ViewRecord(corpus.url, stored, steps, corpus.fingerprint, key, name)


def restore(reader: ShardReader, record: ViewRecord) -> Corpus:
    """The view that a record's steps make of a stored corpus. The caller must compare the fingerprints."""
    steps: list[AnyStep] = []
    for kind, *values in record.steps:
        steps.append(_step(reader, steps, kind, values))
    known = find_choice(reader, steps, record.key) if steps else None
    query = Query(reader, tuple(steps), known) if known else Query(reader).then(*steps)
    query.name = record.name
    return view_from_query(query)


def _step(reader: ShardReader, before: Sequence[AnyStep], kind: str, values: list[Any]) -> AnyStep:
    totals = np.diff(reader.document_starts)
    if kind == "among":
        inside, texts = msgspec.convert(values, tuple[bool, dict[str, str]])
        return Among(Bitmaps.from_texts(totals, texts), inside)
    if kind == "sample":
        return Sample(*msgspec.convert(values, tuple[str, int, str | None, int, float, bool]))
    if kind == "where":
        return Where(*msgspec.convert(values, tuple[str]))
    if kind == "repeat":
        return Repeat(*msgspec.convert(values, tuple[float | str, str]))
    if kind == "counted":
        shards, texts = msgspec.convert(values, tuple[int, dict[str, str]])
        return Counted(Bitmaps.from_texts(np.resize(totals, min(shards, MOST_COPIES * len(totals))), texts))
    if kind == "resample":
        kinds = tuple[tuple[str, ...], dict[str, float] | None, float, int | None, float | None, str]
        step = Resample(Query(reader, tuple(before)), *msgspec.convert(values, kinds))
        require_columns(reader, step.by)
        return step
    raise ValueError(f"a view has the unknown step {kind!r}")
