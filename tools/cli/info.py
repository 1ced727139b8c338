"""`tokenfeed info`: what a corpus holds, as JSON values and as text."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from ...shards import Corpus, UsageError
from ...shards.corpus import choice_of, query_of, reader_of, whole_of
from ...shards.format.columns import TWO_SIDED
from ...shards.format.labels import describe_labels
from ...shards.format.manifest import Labels
from ...shards.format.records import fim_span_of, needs_whole_rows
from ...shards.views.extras import arrow
from ...shards.views.table import as_json, can_show_annotations
from .lengths import MOST_SHARDS, Lengths, measure_lengths
from .printing import counted, percent, print_lines, size, table
from .states import describe_state, read_state_file, state_file, state_lines
from .view_flags import add_view_arguments, open_view

_PERCENTILES = (1, 10, 25, 50, 75, 90, 99)
_MOST_INPUTS = 20
_MOST_CLASSES = 100
_BAR_CELLS = 18
_COMMONEST = 4
_SHOWN_CHARACTERS = 30
_USUAL_ROWS = [1 << power for power in range(7, 18)]
# Every manifest lists these options, with these values if the build was not given them.
_DEFAULTS = {"field": "text", "unit": "line", "eos": True, "min_tokens": 0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", metavar="CORPUS", help="a folder or URL, or a loader state for its history")
    parser.add_argument("--json", action="store_true", help="print the facts as JSON")
    add_view_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if path := state_file(arguments.corpus):
        facts, lines = describe_state(read_state_file(path)), state_lines
    else:
        facts, lines = _describe_corpus(open_view(arguments.corpus, arguments)), _corpus_lines
    if arguments.json:
        print(json.dumps(facts))
    else:
        print_lines(lines(facts))


def _describe_corpus(corpus: Corpus) -> dict[str, Any]:
    if not len(corpus):
        raise UsageError(f"No document of {corpus.url} is chosen, so there is nothing to describe.")
    whole = whole_of(corpus)
    manifest, lengths = reader_of(corpus).manifest, measure_lengths(corpus)
    provenance = manifest.provenance
    return {
        "url": corpus.url,
        "fingerprint": corpus.fingerprint,
        "format_version": manifest.format_version,
        "documents": len(corpus),
        "tokens": corpus.num_tokens,
        "shards": len(manifest.shards),
        "blocks": sum(shard.blocks for shard in manifest.shards),
        "bytes": sum(shard.size for shard in manifest.shards),
        "dtype": manifest.dtype,
        "columns": [column.name for column in manifest.columns],
        "labels": msgspec.to_builtins(manifest.labels),
        "annotations": _describe_columns(corpus),
        "view_of": {"documents": len(whole), "tokens": whole.num_tokens} if choice_of(corpus) else None,
        "ancestors": msgspec.to_builtins(manifest.ancestors),
        "tokenizer": msgspec.to_builtins(manifest.tokenizer),
        "options": _in_effect(provenance.options),
        "inputs": [{"name": each.name, "size": each.size} for each in provenance.inputs],
        "records": msgspec.to_builtins(provenance.counts),
        "lengths": {
            "exact": lengths.exact,
            "shards_read": lengths.shards_read,
            "mean": corpus.num_tokens / len(corpus),
            "min": int(lengths.values[0]),
            "max": int(lengths.values[-1]),
            "percentiles": {str(number): lengths.percentile(number) for number in _PERCENTILES},
            "histogram": [each._asdict() for each in lengths.histogram()],
        },
        "overflow": _describe_overflow(corpus, lengths),
    }


def _describe_overflow(corpus: Corpus, lengths: Lengths) -> dict[str, Any] | None:
    """How long a row must be, for a corpus whose documents a stream does not split by default."""
    manifest = reader_of(corpus).manifest
    span = fim_span_of(manifest)
    if not span and not needs_whole_rows(manifest):
        return None
    if manifest.kind in TWO_SIDED:
        lengths = measure_lengths(corpus, two_sided=True)
    longest = int(lengths.values[-1])
    shorter = [row for row in _USUAL_ROWS if row < longest and (not span or row % span)]
    return {
        "row_length": longest,
        "fim_span": span or None,
        "documents": {str(row): round(lengths.documents[lengths.values > row].sum()) for row in shorter},
    }


def _in_effect(options: dict[str, Any]) -> dict[str, Any]:
    """A manifest's options, with the defaults of its own kind of record instead of plain text's."""
    if options.get("kind", "text") == "text":
        return options
    options = options | {name: None for name in ("field", "unit") if options.get(name) == _DEFAULTS[name]}
    options.pop("label_names", None)  # The classes are listed on their own.
    is_chat = options["kind"] == "chat"
    return options | {"loss_on": options.get("loss_on") or "assistant"} if is_chat else options


def _describe_columns(corpus: Corpus) -> list[dict[str, Any]]:
    """Each column's name and type. With pyarrow, also its nulls and its range or commonest values.

    In a large corpus, the values come from evenly spaced shards.
    """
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


def _corpus_lines(facts: dict[str, Any]) -> Iterator[str]:
    tokenizer, records, inputs = facts["tokenizer"], facts["records"], facts["inputs"]
    names = ("pad_id", "bos_id", "eos_id", "mask_id")
    ids = ", ".join(f"{name} {tokenizer[name]}" for name in names if tokenizer[name] is not None)
    options = {key: each for key, each in facts["options"].items() if each not in (None, _DEFAULTS.get(key))}
    stored, parents = facts["view_of"] or facts, (facts["ancestors"] or {}).get("parents", ())
    rows = [
        ("a view of", facts["view_of"] and "{documents:,} documents, {tokens:,} tokens".format(**stored)),
        ("documents", f"{facts['documents']:,}"),
        ("tokens", f"{facts['tokens']:,} ({facts['dtype']})"),
        ("size", f"{size(facts['bytes'])}, {facts['bytes'] / stored['tokens']:.2f} bytes a token"),
        ("shards", f"{facts['shards']:,}, with {counted(facts['blocks'], 'block')}"),
        ("tokenizer", f"{tokenizer['name']}, {tokenizer['size']:,} ids, {ids}"),
        ("columns", ", ".join(facts["columns"])),
        ("label", facts["labels"] and describe_labels(Labels(**facts["labels"]))),
        ("options", ", ".join(f"{name}={json.dumps(value)}" for name, value in options.items())),
        ("fingerprint", facts["fingerprint"]),
        ("copied from", ", ".join(parents)),
    ]
    yield facts["url"]
    yield from table([row for row in rows if row[1]], "<<")
    if facts["annotations"]:
        yield from ("", *_column_lines(facts["annotations"]))
    yield from _class_lines(facts["labels"]["names"] if facts["labels"] else [])
    yield from ("", *_length_lines(facts["lengths"], facts["shards"]))
    if facts["overflow"]:
        yield from _overflow_lines(facts["overflow"], facts["lengths"]["exact"])
    yield from ("", "Records")
    counts = [
        ("read", records["read"]),
        ("stored", records["stored"]),
        *((f"  {reason}", count) for reason, count in records["noted"].items()),
        ("skipped", sum(records["skipped"].values())),
        *((f"  {reason}", count) for reason, count in records["skipped"].items()),
    ]
    yield from table([(name, f"{count:,}") for name, count in counts], "<>")
    yield from ("", "Inputs")
    shown = inputs[:_MOST_INPUTS]
    sizes = [("-" if each["size"] is None else size(each["size"]), each["name"]) for each in shown]
    yield from table(sizes, "><")
    if len(inputs) > len(shown):
        yield f"  and {len(inputs) - len(shown):,} more, which --json lists"


def _class_lines(names: list[str]) -> Iterator[str]:
    if names:
        yield from ("", "Classes")
        yield from table([(str(number), name) for number, name in enumerate(names[:_MOST_CLASSES])], "><")
    if len(names) > _MOST_CLASSES:
        yield f"  and {len(names) - _MOST_CLASSES:,} more, which --json lists"


def _length_lines(lengths: dict[str, Any], shards: int) -> Iterator[str]:
    sample = "" if lengths["exact"] else f", estimated from {lengths['shards_read']:,} of {shards:,} shards"
    yield f"Tokens in a document{sample}"
    figures = {
        "mean": f"{lengths['mean']:,.1f}",
        "min": f"{lengths['min']:,}",
        **{f"{number}%": f"{length:,}" for number, length in lengths["percentiles"].items()},
        "max": f"{lengths['max']:,}",
    }
    yield from table([list(figures), list(figures.values())], ">" * len(figures))
    tallest = max(max(each["documents"], each["tokens"]) for each in lengths["histogram"])
    rows = [["up to", "", "of documents", "", "of tokens"]]
    for each in lengths["histogram"]:
        rows.append([f"{each['longest']:,}"])
        for fraction in (each["documents"], each["tokens"]):
            rows[-1] += [percent(fraction), _bar(fraction / tallest)]
    yield from ("", *table(rows, ">><><"))


def _overflow_lines(overflow: dict[str, Any], exact: bool) -> Iterator[str]:
    multiple = f", or of any multiple of {overflow['fim_span']:,}," if overflow["fim_span"] else ""
    yield from ("", "Overflow" + ", estimated from the same shards" * (not exact))
    longest = overflow["row_length"]
    yield f"  Rows of {longest:,} tokens{multiple} hold everything. For others, give the layout an overflow."
    if overflow["documents"]:
        rows = [(f"{int(row):,}", f"{count:,}") for row, count in overflow["documents"].items()]
        yield from table([("row", "documents that do not fit"), *rows], ">>")


def _bar(fraction: float) -> str:
    whole, eighths = divmod(max(round(fraction * _BAR_CELLS * 8), fraction > 0), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def _column_lines(columns: list[dict[str, Any]]) -> Iterator[str]:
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
