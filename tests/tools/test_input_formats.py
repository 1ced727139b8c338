"""Each format gives its records, however the file was saved."""

import codecs
import csv
import io
import json
import re
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.building import COMPRESSORS, as_jsonl, as_lines, as_tar, read, save, values
from tokenfeed.shards import DataError, UsageError

TEXTS = [
    "Hello, world.",
    " café; “déjà” ",
    "a\u2028b\u2029c\x85d\x0ce\x00f",
    "007",
    "NA",
    "null",
    "None",
    'a "q"',
]
RECORDS = [{"text": text, "id": at} for at, text in enumerate(TEXTS)]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue().encode()


def as_arrow(table, kind, **options):
    sink = io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, sink, row_group_size=3, **options)
    else:
        with getattr(pa.ipc, kind)(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=3)
    return sink.getvalue()


ROWS = [["text", "id"], *([text, at] for at, text in enumerate(TEXTS))]
TEXT_FILES = {
    "a.txt": as_lines(TEXTS),
    "a.jsonl": as_jsonl(TEXTS),
    "lines.json": as_jsonl(TEXTS),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode() + b"\n",
    "one line.json": json.dumps(RECORDS).encode() + b"\n",
    "array.jsonl": json.dumps(RECORDS, indent=1).encode() + b"\n",
    "strings.json": json.dumps(TEXTS, indent=1).encode() + b"\n",
    "objects.json": as_lines(json.dumps(record, indent=2) for record in RECORDS),
    "a.csv": as_csv(ROWS),
    "semicolons.csv": as_csv(ROWS, delimiter=";"),
    "tabs.csv": as_csv(ROWS, delimiter="\t"),
    "a.tsv": as_csv(ROWS, delimiter="\t"),
    "one column.csv": as_csv(row[:1] for row in ROWS),
}
BINARY_FILES = {
    "a.parquet": as_arrow(pa.Table.from_pylist(RECORDS), "parquet"),
    "file.arrow": as_arrow(pa.Table.from_pylist(RECORDS), "new_file"),
    "stream.arrow": as_arrow(pa.Table.from_pylist(RECORDS), "new_stream"),
    "txt.tar": as_tar((f"{at}.txt", text.encode()) for at, text in enumerate(TEXTS)),
    "json.tar": as_tar((f"{at}.json", json.dumps(each).encode()) for at, each in enumerate(RECORDS)),
}
FILES = TEXT_FILES | BINARY_FILES
SAVED = {
    "UTF-8 mark": lambda data: codecs.BOM_UTF8 + data,
    **{
        name: lambda data, name=name: ("\ufeff" + data.decode()).encode(name)
        for name in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    },
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "CR": lambda data: data.replace(b"\n", b"\r"),
    "no final newline": lambda data: data[:-1],
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n\n  \n"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_format_reads_the_same_plain_compressed_and_under_other_names(tmp_path, name):
    data = FILES[name]
    for step in (5, 1 << 20):
        assert values(save(tmp_path / name, data), step=step) == TEXTS
    assert values(save(tmp_path / "données 1" / name.upper(), data)) == TEXTS
    for extension, compress in COMPRESSORS.items():
        assert values(save(tmp_path / f"{name}.{extension.upper()}", compress(data))) == TEXTS
        with pytest.raises(DataError, match=r"is compressed|corrupt tar"):
            read(save(tmp_path / name, compress(data)), strict=False)
    with pytest.raises(DataError, match="If it is not compressed, rename it"):
        read(save(tmp_path / f"{name}.gz", data))


@pytest.mark.parametrize("name", [*BINARY_FILES, "a.jsonl", "indented.json", "one line.json", "a.tsv"])
@pytest.mark.parametrize("renamed", ["data.txt", "part-00000"])
def test_a_file_that_plainly_is_not_text_is_refused_with_its_format(tmp_path, name, renamed):
    path = save(tmp_path / renamed, FILES[name])
    with pytest.raises(DataError, match="not plain text") as caught:
        read(path, strict=False)
    assert values(path, format=re.search(r'Pass format="(\w+)"', str(caught.value))[1]) == TEXTS
    if name in TEXT_FILES:
        assert values(path, format="text", unit="file") == [FILES[name].decode()]


def test_zero_bytes_are_text_only_when_the_format_says_so(tmp_path):
    path = save(tmp_path / "a.bin", b"a\0\0\0\0b\n")
    with pytest.raises(DataError, match=r'zero bytes.*format="text"'):
        read(path, strict=False)
    assert values(path, format="text") == ["a\0\0\0\0b"]


@pytest.mark.parametrize("saved", SAVED)
def test_a_file_saved_another_way_gives_the_same_records(tmp_path, saved):
    for name, data in TEXT_FILES.items():
        for step in (3, 1 << 20):
            assert values(save(tmp_path / name, SAVED[saved](data)), step=step) == TEXTS, name


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "indented.json", "a.csv"])
def test_another_encoding_is_named_and_never_garbled(tmp_path, name):
    data = TEXT_FILES[name].decode().replace("\u2028b\u2029c\x85", "")
    texts = [text.replace("\u2028b\u2029c\x85", "") for text in TEXTS]
    path = save(tmp_path / name, data.encode("cp1252"))
    if name.endswith(".json"):
        with pytest.raises(DataError, match=r"line 7: byte 0xe9 .*encoding="):
            read(path)
    else:
        (_, first), (_, problem), *_ = read(path)
        assert (first, problem.reason) == (texts[0], "invalid bytes")
        assert "0xe9" in problem.message and "encoding=" in problem.message
    assert values(path, encoding="cp1252") == texts

    save(path, data.encode("utf-16-be"))
    with pytest.raises(DataError, match=r"zero bytes.*`encoding`"):
        read(path)
    with pytest.raises(DataError, match=r'no byte order mark.*encoding="utf-16-be"'):
        read(path, encoding="UTF16")
    assert values(path, encoding="utf-16-be") == texts


def test_an_encoding_is_not_forced_on_a_file_that_is_utf8(tmp_path):
    with pytest.raises(DataError, match=r"is UTF-8, which encoding=.latin-1. would garble"):
        read(save(tmp_path / "a.txt", "déjà vu\n".encode() * 5), encoding="latin-1")
    assert values(save(tmp_path / "a.txt", "é\n".encode("utf-8-sig")), encoding="latin-1") == ["é"]


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (b"one\nt\x81\nthree\n", "cp1252"),
        (b"one\nt\x82\nthree\n", "shift_jis"),
        ("\ufeffone\nt\ud800\nthree\n".encode("utf-16-le", "surrogatepass"), None),
    ],
)
def test_invalid_bytes_spoil_only_their_own_line(tmp_path, data, encoding):
    assert values(save(tmp_path / "a.txt", data), encoding=encoding) == ["one", "<invalid bytes>", "three"]


def test_text_is_cut_by_unit_or_separator_with_the_line_where_a_document_starts(tmp_path):
    text = "\n  one\ntwo \n\n \t\nthree\n<|end|>\n\nfour<|end|><|end|>\n"
    for newline in ("\n", "\r\n", "\r"):
        path = save(tmp_path / "a.txt", text.replace("\n", newline).encode())
        assert read(path, unit="file") == [(1, text)]
        assert read(path, unit="paragraph") == [
            (2, "  one\ntwo "),
            (6, "three\n<|end|>"),
            (9, "four<|end|><|end|>"),
        ]
        assert read(path, separator="<|end|>") == [(2, "  one\ntwo \n\n \t\nthree"), (9, "four")]
        assert read(path, separator=newline * 2)[0] == (2, "  one\ntwo ")


def test_text_that_only_starts_like_json_stays_text(tmp_path):
    for lines in (["[Chapter 1]", "a"], ["{curly} text", "b"], ['{"a": open', "c"]):
        assert values(save(tmp_path / "book.md", as_lines(lines))) == lines


def test_a_named_field_is_never_ignored_in_a_file_that_may_have_it(tmp_path):
    records, prose = save(tmp_path / "a.jsonl", b'{"body": "a"}\n'), save(tmp_path / "b.txt", b"prose\n")
    assert values([records, prose], field="body") == ["a", "prose"]
    with pytest.raises(UsageError, match="name the files' `format`"):
        read(prose, field="body")
    with pytest.raises(DataError, match='Pass format="csv"'):
        read([records, save(prose, b"id;Body\n1;b\n")], field="body")


def test_a_key_with_a_dot_and_the_same_nested_path_must_agree(tmp_path):
    records = [{"m.b": "key", "m": {"b": "nested"}}, {"m.b": "same", "m": {"b": "same"}}]
    for inputs in (records, save(tmp_path / "a.jsonl", as_lines(map(json.dumps, records)))):
        assert values(inputs, field="m.b") == ["<ambiguous field>", "same"]
        assert values(inputs, field="m.b", keys=("m", "m.b")) == ["<ambiguous field>", records[1]]


def test_a_generator_may_reuse_its_list():
    def records():
        ids = [0]
        for ids[0] in range(3):
            yield ids

    assert values(records()) == [[0], [1], [2]]


def test_a_tar_member_that_is_too_large_is_a_bad_record(tmp_path):
    path = save(tmp_path / "a.tar", as_tar([("0.txt", b"x" * 101), ("1.txt", b"x" * 100)]))
    assert values(path, max_record_bytes=100, strict=False) == ["<too large>", "x" * 100]


def test_each_bad_json_record_has_its_line_and_reason(tmp_path):
    lines = {
        b'{"text": "fine"}': "fine",
        b'{"text": "cut': "<broken JSON>",
        b'{"text": null}': "<null field>",
        b'{"body": "x"}': "<missing field>",
        b'{"text": 12}': "<not text>",
        b'{"text": ["a"]}': "<not text>",
        b'{"text": [1, true]}': "<not text>",
        b'{"text": "\\ud83d alone"}': "<lone surrogate>",
        b'{"text": "\\ud83d\\ude42", "other": "\\ud83d"}': "🙂",
        b'{"text": "\xff"}': "<invalid bytes>",
        b'{"text": "a"} {"text": "b"}': "<broken JSON>",
        b'{"text": "kept", "score": NaN}': "kept",
        b'\xef\xbb\xbf{"text": "joined"}': "joined",
        b'{"text": "a", "deep": ' + b"[" * 200_000 + b"]" * 200_000 + b"}": "<broken JSON>",
        b'{"text": ' + b"1" * 5000 + b"}": "<broken JSON>",
        b'{"text": [1, 2]}': [1, 2],
    }
    for name in ("a.jsonl", "a.json"):
        path = save(tmp_path / name, b"\n".join(lines))
        assert values(path) == list(lines.values())
        assert [line for line, _ in read(path)] == list(range(1, len(lines) + 1))


def test_broken_json_is_shown_where_it_breaks(tmp_path):
    path = save(tmp_path / "a.jsonl", b'// An export, made on the first of May\n{"text": "a",5}\n{"text": ')
    assert [problem.message for _, problem in read(path)] == [
        "broken JSON (expecting value at column 1, before '// An export, made o')",
        "broken JSON (expecting property name enclosed in double quotes at column 14, before '5}')",
        "broken JSON (expecting value at column 10)",
    ]


def test_a_missing_field_lists_the_others_and_says_what_to_pass(tmp_path):
    def message(record):
        return read(save(tmp_path / "a.jsonl", json.dumps(record).encode()))[0][1].message

    assert (
        message({"url": "", "content": ""})
        == 'no "text" field (it has "url", "content"). Pass field="content"'
    )
    assert message({"meta": {"text": ""}}).endswith('Pass field="meta.text"')
    assert message({"messages": []}).endswith('Pass kind="chat"')
    assert message({"a; rm x": 1}).endswith("with `field`")


def test_a_field_may_be_nested_or_have_any_name(tmp_path):
    records = [{"meta": {"body": "one", "n": 1}, "list": [{"x": "two"}], "a.b": "three", 'q"': "four"}]
    table = pa.Table.from_pylist(records)
    for inputs in (
        save(tmp_path / "a.jsonl", json.dumps(records[0]).encode()),
        save(tmp_path / "a.parquet", as_arrow(table, "parquet")),
        save(tmp_path / "a.arrow", as_arrow(table, "new_stream")),
        records,
    ):
        found = [values(inputs, field=field)[0] for field in ("meta.body", "list.0.x", "a.b", 'q"', "meta")]
        assert found == ["one", "two", "three", "four", "<not text>"]


def test_json_arrays_give_lines_or_else_numbers_and_a_cut_one_is_an_error(tmp_path):
    text = '[\n {"text": "a,]\\\\"},\n\n {"text": NaN},\n {"text":\n  "b\\""},\n]\n[{"text": "c"}]'
    path = save(tmp_path / "a.json", text.encode())
    assert [line for line, _ in read(path)] == [2, 4, 5, 8]
    assert values(path) == ["a,]\\", "<not text>", 'b"', "c"]
    assert [line for line, _ in read(save(path, text.replace("\n", "").encode()), step=9)] == [1, 2, 3, 4]
    for broken in (text[:-1], text[:-4], text + "]", text.replace("NaN", "oops")):
        with pytest.raises(DataError, match=r"a\.json line \d: broken JSON"):
            read(save(path, broken.encode()), strict=False)


@pytest.mark.parametrize(
    "top",
    [
        "id,text",
        "ID, Text ",
        ' id , "TEXT"',
        "sep=,\nid,text",
        "My export, 2024\n\nid,text",
        "My export,\n,\nid,text",
        "Text\nid,text",
    ],
)
def test_the_csv_header_is_found_below_a_title_and_in_any_case(tmp_path, top):
    path = save(tmp_path / "a.csv", f'{top}\n1,"two\r\nlines, ""quoted"""\n2, x\n3,y\n'.encode())
    found = [each for each in read(path) if isinstance(each[1], str)]
    above = top.count("\n")
    assert found == [(above + 2, 'two\nlines, "quoted"'), (above + 4, " x"), (above + 5, "y")]
    assert values(path).count("<above the header>") == top.startswith(("My", "Text"))


def test_csv_dialects_and_large_cells(tmp_path):
    path = tmp_path / "a.csv"
    assert values(save(path, b"sep=^\nid^text\n1^a,b;c\n"), delimiter="^") == ["a,b;c"]
    assert values(save(path, b'id, text\n1, "a, b"\n2, c\n')) == ["a, b", "c"]
    assert values(save(path, b'id, text\n1,"a,b"\n2, c\n')) == ["a,b", "c"]
    assert values(save(path, b'text\na, b\n"c\nd"\n')) == ["a, b", "c\nd"]
    cell = 'long "cell"\n' * 400_000
    assert values(save(path, as_csv([["text", "id"], [cell, 1], ["after", 2]]))) == [cell, "after"]
    unquoted = b'id\ttext\n1\t"Hi," he said\n2\t"open\n3\t5" nails\tx\n4\tend\n'
    assert values(save(path, unquoted)) == ['"Hi," he said', '"open', "<broken CSV>", "end"]


def test_a_broken_csv_row_does_not_take_others_with_it(tmp_path):
    rows = ["id,text", "1,a,b", "2", '3,"x"y', "4,kept", "id,text", "5,kept,,"]
    path = save(tmp_path / "a.csv", as_lines(rows))
    broken = "<broken CSV>"
    assert values(path) == [broken, broken, broken, "kept", "<repeated header>", "kept"]
    assert [line for line, _ in read(path)] == list(range(2, 8))
    with pytest.raises(DataError, match="line 8: a quote is not closed"):
        read(save(path, as_lines([*rows, '6,"never closed', "7,swallowed"])), strict=False)


def test_half_a_row_is_never_taken_for_a_record(tmp_path):
    path = save(tmp_path / "a.csv", b"id,text,date,\n1,first half\nsecond half,2024\n2,kept,2025\n")
    assert values(path) == ["<broken CSV>", "<broken CSV>", "kept"]


def test_stray_quotes_in_tsv_do_not_join_rows(tmp_path):
    texts = ['"It began', "in between", 'and ended."', "after"]
    path = save(tmp_path / "a.tsv", as_lines(["id\ttext", *(f"7\t{text}" for text in texts)]))
    with pytest.raises(DataError, match=r'line 2: .*quoting="none"'):
        read(path)
    assert read(path, quoting="none") == list(enumerate(texts, 2))
    cells = ["two\nlines", "if a:\n\tb"]
    assert values(save(path, as_csv([["id", "text"], *enumerate(cells)], delimiter="\t"))) == cells


def test_a_table_without_the_column_is_refused_even_when_skipping(tmp_path):
    table = pa.table({"id": [1], "content": ["a"]})
    for name, data in {"a.csv": b"id,content\n1,a\n", "a.parquet": as_arrow(table, "parquet")}.items():
        with pytest.raises(
            DataError, match=r'no "text" column \(it has "id", "content"\). Pass field="content"\.'
        ):
            read(save(tmp_path / name, data), strict=False)
    with pytest.raises(DataError, match='2 columns named "text"'):
        read(save(tmp_path / "a.csv", b"text,text\na,b\n"))


def test_arrow_columns_of_other_types(tmp_path):
    def found(column):
        return values(save(tmp_path / "a.arrow", as_arrow(pa.table({"text": column}), "new_file")))

    assert found(pa.array(["a", None], pa.large_string())) == ["a", "<null field>"]
    assert found(pa.array(["a", "b", "a"]).dictionary_encode()) == ["a", "b", "a"]
    assert found(pa.array([b"a", b"\xff"])) == ["a", "<invalid bytes>"]
    assert found(pa.array([b"a", b"\xff"]).view(pa.string())) == ["a", "<invalid bytes>"]
    assert found(pa.array([[1, 2], [3, None]])) == [[1, 2], "<not text>"]
    assert found(pa.array([1.5])) == ["<not text>"]


def test_a_webdataset_sample_is_one_record(tmp_path):
    members = [
        ("__meta__/info.json", b"{}"),
        ("x/._0.txt", b"\0\5"),
        ("x/0.json", b'{"url": "u0"}'),
        ("x/0.jpg", b"\xff"),
        ("x/0.txt", b"zero"),
        ("x/1.jpg", b"\xff"),
        ("x/doc.2.TXT.gz", COMPRESSORS["gz"]("two\r\n".encode("utf-16"))),
        ("x/doc.3.json", b'{"text": "three", "url": "u3"}'),
        ("x/more.jsonl", b'{"text": "lost"}'),
    ]
    path = save(tmp_path / "a.tar", as_tar(members) + as_tar([("4.txt", b"four")]))
    none = "<no text member>"
    assert values(path) == ["zero", none, "two\n", "three", none, "four"]
    assert [value.bad for _, value in read(path) if not isinstance(value, str)] == [False, True]
    assert values(path, field="url")[:4] == ["u0", none, "<missing field>", "u3"]


def test_python_records_may_be_texts_dicts_or_ids():
    records = ["a b", {"text": "c"}, b"d", [1, 2], (np.int32(3),), None, 7, "\ud800", {"other": 1}]
    assert [each if isinstance(each, str) else list(each) for each in values(iter(records))] == [
        *("a b", "c", "d", [1, 2], [3]),
        *("<null field>", "<not text>", "<lone surrogate>", "<missing field>"),
    ]


@pytest.mark.parametrize(
    ("data", "finding"),
    [
        (b"PK\x03\x04....", "zip archive"),
        (b"%PDF-1.7\n", "PDF"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_not_data_is_named_for_what_it_is(tmp_path, data, finding):
    with pytest.raises(DataError, match=finding):
        read(save(tmp_path / "a.txt", data), strict=False)


def test_without_pyarrow_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match=r"tokenfeed\[arrow\]"):
        read(save(tmp_path / "a.parquet", FILES["a.parquet"]))


@pytest.mark.parametrize("name", BINARY_FILES)
def test_a_cut_binary_file_is_never_a_short_one(tmp_path, name):
    data = BINARY_FILES[name]
    if name.endswith(".tar"):
        cuts = range(256, len(data.rstrip(b"\0")) + 256, 256)
    else:
        cuts = range(len(data) - 8, 0, -8)
    for cut in cuts:
        with pytest.raises(DataError, match=name):
            read(save(tmp_path / name, data[:cut]), strict=False)


def test_a_broken_tar_header_is_not_taken_for_the_end(tmp_path):
    data = bytearray(BINARY_FILES["txt.tar"])
    data[2048 + 3] ^= 1
    with pytest.raises(DataError, match="cut or corrupt tar"):
        read(save(tmp_path / "a.tar", data))
