"""The values in each of a corpus's annotations, from a bounded number of its shards."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...shards import Corpus
from ...shards.corpus import query_of, reader_of
from ...shards.views.extras import arrow
from ...shards.views.table import as_json, can_show_annotations
from .lengths import MOST_SHARDS
from .printing import percent, table

_COMMONEST = 4
_SHOWN_CHARACTERS = 30


def describe_columns(corpus: Corpus) -> list[dict[str, Any]]:
    """Each column's name and type. With pyarrow, also its nulls and its range or commonest values."""
    reader, query = reader_of(corpus), query_of(corpus)
    annotations = reader.manifest.annotations
    described: list[dict[str, Any]] = [{"name": each.name, "type": each.type} for each in annotations]
    if not can_show_annotations(reader.manifest):
        return described
    filled = np.array(query.shards())
    shards = filled[np.unique(np.linspace(0, len(filled) - 1, MOST_SHARDS).round().astype(np.int64))]
    for column in described:
        values = query.rows(shards.tolist(), [column["name"]]).column(0)
        column |= {"exact": len(shards) == len(filled), "null": values.null_count / len(values)}
        column |= _describe_values(values.drop_null(), column["type"])
    return described


def _describe_values(values: Any, kind: str) -> dict[str, Any]:
    pa = arrow()
    if not len(values) or kind.startswith("list<"):
        return {}
    if kind not in ("string", "binary", "bool"):
        ordered = values.sort()
        indexes = {"min": 0, "median": len(values) // 2, "max": len(values) - 1}
        return {name: as_json(ordered[at].as_py()) for name, at in indexes.items()}
    counts = pa.compute.value_counts(values)
    commonest = counts.take(np.argsort(-counts.field("counts").to_numpy(), kind="stable")[:_COMMONEST])
    shares = [[as_json(each["values"]), each["counts"] / len(values)] for each in commonest.to_pylist()]
    return {"distinct": len(counts), "commonest": shares}


def column_lines(columns: list[dict[str, Any]]) -> Iterator[str]:
    exact = all(column.get("exact", True) for column in columns)
    yield "Columns" if exact else f"Columns, from {MOST_SHARDS} shards"
    rows = []
    for column in columns:
        facts = [f"{name} {_brief(column[name])}" for name in ("min", "median", "max") if name in column]
        if "distinct" in column:
            shares = ", ".join(f"{_brief(value)} {percent(share)}" for value, share in column["commonest"])
            facts.append(f"{column['distinct']:,} distinct: {shares}")
        nulls = f"{percent(column['null'])} null" if column.get("null") else ""
        rows.append((column["name"], column["type"], nulls, ", ".join(facts)))
    yield from table(rows, "<<><")


def _brief(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 3]}..."
