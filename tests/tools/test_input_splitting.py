"""However an input is divided, into sections or into reads, it gives the records of one plain pass."""

import csv
import io
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.building import read, save
from tokenfeed.tools.inputs import Reading, find_sources

STEPS = st.integers(1, 24)
MARKS = st.sampled_from(["", "\ufeff"])


def text_of(*atoms):
    return st.lists(st.sampled_from(atoms), max_size=40).map("".join)


TEXT = text_of("a", "bc", "é", "🙂", " ", "\t", "\n", "\n", "\r", "\r\n", "\u2028", "\x0c", "--")
CELL = text_of("a", "é", '"', "\\", ",", ";", "[", "]", "{", "}", "\n", " ").map(lambda text: f"x{text}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("splitting")


def with_newlines(text):
    return re.sub("\r\n?", "\n", text)


def read_in_sections(path, size, **options):
    """Lines are put together as the last step of a build does it, and checked against those for errors."""
    reading = Reading(**options)
    (file,) = find_sources(path, reading, None, [])
    found, base = [], 0
    for section in file.sections(size, reading):
        chunks = list(section.chunks(reading))
        assert not chunks or section.lines_before() == base
        for chunk in chunks:
            records = chunk.parse(reading)
            numbered = [*zip(records.lines, records.values, strict=True), *records.rejected]
            found += [(base + line, value) for line, value in sorted(numbered)]
        base += chunks[-1].lines.stop - 1 if chunks else 0
    return found


@settings(max_examples=300)
@given(TEXT, MARKS, STEPS, STEPS)
def test_lines_of_text(folder, text, mark, size, step):
    path = save(folder / "a.txt", (mark + text).encode())
    expected = [(at, line) for at, line in enumerate(with_newlines(text).split("\n"), 1) if line.strip(" \t")]
    assert read(path, step=step) == read_in_sections(path, size, step=step) == expected


@given(st.lists(st.tuples(CELL, st.sampled_from(["\n", "\r\n", "\r", "\n \n"]))), MARKS, STEPS, STEPS)
def test_json_lines(folder, rows, mark, size, step):
    text = "".join(json.dumps({"text": cell}, ensure_ascii=False) + end for cell, end in rows)
    path = save(folder / "a.jsonl", (mark + (text or "\n")).encode())
    lines = enumerate(with_newlines(text).split("\n"), 1)
    expected = [(at, json.loads(line)["text"]) for at, line in lines if line.strip()]
    assert read(path, step=step) == read_in_sections(path, 4 * size, step=step) == expected


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([1, 999, 1000, 1001, 5200, 12_000]), max_size=8), st.integers(300, 9000), STEPS
)
def test_lines_that_are_too_large_are_each_skipped_once(folder, sizes, size, step):
    path = save(folder / "a.txt", b"\r\n".join(b"x" * each for each in sizes))
    options = {"max_record_bytes": 1000, "strict": False, "step": 100 * step}
    expected = [(at, "too large" if each > 1000 else "x" * each) for at, each in enumerate(sizes, 1)]
    for found in (read(path, **options), read_in_sections(path, size, **options)):
        assert [(at, getattr(value, "reason", value)) for at, value in found] == expected


@settings(max_examples=200)
@given(TEXT, STEPS, st.sampled_from(["utf-8", "utf-16"]))
def test_paragraphs(folder, text, step, encoding):
    expected, after_blank = [], True
    for at, line in enumerate(with_newlines(text).split("\n"), 1):
        if line.strip(" \t"):
            start, before = (at, []) if after_blank else expected.pop()
            expected.append((start, [*before, line]))
        after_blank = not line.strip(" \t")
    found = read(save(folder / "a.txt", text.encode(encoding)), unit="paragraph", step=step)
    assert found == [(at, "\n".join(lines)) for at, lines in expected]


@settings(max_examples=200)
@given(TEXT, STEPS, st.sampled_from(["---", "-", "\n\n", "\n--\n", "aa", "🙂"]))
def test_separators(folder, text, step, separator):
    expected, line = [], 1
    for piece in with_newlines(text).split(separator):
        if piece.strip(" \t\n"):
            expected.append((line + len(piece) - len(piece.lstrip("\n")), piece.strip("\n")))
        line += (piece + separator).count("\n")
    assert read(save(folder / "a.txt", text.encode()), separator=separator, step=step) == expected


@given(st.lists(CELL, max_size=6), STEPS, st.sampled_from([None, 1]), st.booleans())
def test_json_arrays_and_indented_objects(folder, cells, step, indent, as_array):
    records = [{"other": [{"a": cell}, []], "text": cell} for cell in cells]
    text = (
        json.dumps(records, indent=indent) if as_array else "".join(json.dumps(r, indent=1) for r in records)
    )
    path = save(folder / "a.json", f"{text}\n".encode())
    found = read(path, step=step)
    assert found == read(path)
    assert [value for _, value in found] == cells


@given(
    st.lists(CELL, max_size=30), st.integers(1, 400), st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n"])
)
def test_csv(folder, cells, step, delimiter, newline):
    text = io.StringIO()
    rows = [["id", "text", "last"], *([cell, cell, cell] for cell in cells)]
    csv.writer(text, delimiter=delimiter, lineterminator=newline).writerows(rows)
    lines = [2 + at + 3 * "".join(cells[:at]).count("\n") for at in range(len(cells))]
    found = read(save(folder / "a.csv", text.getvalue().encode()), step=step)
    assert found == list(zip(lines, cells, strict=True))
