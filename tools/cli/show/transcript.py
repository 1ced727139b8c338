"""The lines that `show` prints for a batch or a document, made from the values that --json prints.

Every line of a corpus's text starts with a vertical bar, and brackets such as ⟦ are escaped inside it. So no
text can be mistaken for a heading, or for the start of tokens that are not labels.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ..printing import Line, counted

LEGEND = "⟦ ⟧ enclose tokens that are not labels."
MASK_LEGEND = " ⟪a⇐b⟫ is a, fed instead of b."
QA_LEGEND = " A label on a row's first token means no answer."
_ESCAPED = {ord(mark): ascii(mark)[1:-1] for mark in "⟦⟧⟪⇐⟫"}
_LABEL_KEYS = ("label", "tags")
_GUTTER = ("    │ ", "dim")


def batch_lines(
    batch: dict[str, Any], *, pads_left: bool, has_labels: bool, several_corpora: bool
) -> Iterator[str | Line]:
    title = f"position {batch['position']:,} of epoch {batch['epoch']:,}"
    if batch["dp_rank"] is not None:
        title = f"rank {batch['dp_rank']:,}, micro-step {batch['micro_step']:,}: {title}"
    height, width = batch["shape"]
    size = f"{height:,} × {width:,}, {counted(batch['num_labels'], 'label')}"
    filler = "" if batch["rows"][0]["pieces"] else ", a filler"
    yield from ("", [(f"{title.capitalize()} ({size}{filler})", "bold")])
    used = max((number + 1 for number, row in enumerate(batch["rows"]) if row["pieces"]), default=0)
    for number, row in enumerate(batch["rows"][:used]):
        padding = _padding_lines(row["padding"] - sum(piece["gap"] for piece in row["pieces"]))
        padding = padding if row["pieces"] else [[("    ░░░ only padding", "dim")]]
        yield [(f"  Row {number:,}", "bold")]
        yield from padding if pads_left else ()
        for piece in row["pieces"]:
            yield _heading(piece, piece["offset"], several_corpora)
            yield from _annotation_lines(piece["annotations"])
            yield from _annotation_lines({key: piece[key] for key in _LABEL_KEYS if key in piece})
            yield from _text_lines(piece["spans"], has_labels)
            yield from _padding_lines(piece["gap"])
        yield from () if pads_left else padding
        if target := row.get("target"):
            yield [
                ("    ┌ ", "dim"),
                ("target", "cyan"),
                (f"  {counted(target[0]['length'], 'token')}", "dim"),
            ]
            yield from _text_lines(target, has_labels)
    if used < height:
        rows = f"Rows {used:,} to {height - 1:,}" if used < height - 1 else f"Row {used:,}"
        yield from ([(f"  {rows}", "bold")], [("    ░░░ only padding", "dim")])


def document_lines(document: dict[str, Any]) -> Iterator[str | Line]:
    if not all(span["labelled"] for span in document["spans"]):
        yield LEGEND
    yield _heading(document, 0, with_corpus=False)
    yield from _annotation_lines(document["annotations"])
    yield from _annotation_lines(labels := {key: document[key] for key in _LABEL_KEYS if key in document})
    yield from _text_lines(document["spans"], has_labels=True)
    for name, value in document["columns"].items():
        if not isinstance(value, list) and not labels:
            yield f"    {name} = {value}"


def _padding_lines(cells: int) -> list[Line]:
    return [[(f"    ░░░ {cells:,} of padding", "dim")]] if cells else []


def _heading(piece: dict[str, Any], offset: int, with_corpus: bool) -> Line:
    facts = f"document {piece['document']}" + (f" of {piece['corpus']}" if with_corpus else "")
    facts += f", {counted(piece['length'], 'token')}" + (f" from token {offset:,}" if offset else "")
    if (repeated := sum(span["length"] for span in piece["spans"]) - piece["length"]) > 0:
        facts += f", with {repeated:,} that each piece repeats"
    return [("    ┌ ", "dim"), (f"{piece['input']}:{piece['line']}", "cyan"), (f"  {facts}", "dim")]


def _annotation_lines(values: dict[str, Any]) -> Iterator[Line]:
    """Values are printed as JSON, so that one with a line end or a comma does not look like several."""
    if values:
        shown = (f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items())
        yield [(f"    ├ {', '.join(shown)}", "dim")]


def _text_lines(spans: Sequence[dict[str, Any]], has_labels: bool) -> Iterator[Line]:
    line = [_GUTTER]
    for span in spans:
        text, style = span["text"].translate(_ESCAPED), ""
        if span["original"] is not None:
            text = f"⟪{text}⇐{span['original'].translate(_ESCAPED)}⟫"
        if has_labels and not span["labelled"]:
            text, style = f"⟦{text}⟧", "dim"
        first, *others = text.split("\n")
        line.append((first, style))
        for other in others:
            yield line
            line = [_GUTTER, (other, style)]
    yield line
