"""A CSV or TSV file gives the cells that its writer wrote, or an error that names the option to pass."""

import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.building import as_lines, read, save, texts_of, values
from tokenfeed.shards import DataError, UsageError
from tokenfeed.tools.cli import main


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode()


@pytest.mark.parametrize(
    ("table", "bodies"),
    [
        ("kind,body\ntext,one\ncode,two\n", ["one", "two"]),
        ("kind,body\ncode,one\nText,two\ncode,three\n", ["one", "two", "three"]),
        ("kind;body\ncode;a,text,b\n", ["a,text,b"]),
        (",kind,body\n0,text,one\n1,code,two\n", ["one", "two"]),
        ("kind,body\n\ntext,one\n\ncode,two\n\n", ["one", "two"]),
        ("kind,body\n\ntext,It was late.\ncode,two\n", ["It was late.", "two"]),
        ('id,body\n1,"a\ntext\nb"\n', ["a\ntext\nb"]),
        ("body\none\ntext\ntwo\n", ["one", "text", "two"]),
        ("Text\nid,body\n1,one\n2,two\n", ["<above the header>", "one", "two"]),
        ("Text\nid,body\n1,one\n", ["<above the header>", "one"]),
        ("Text,\nid,body\n1,one\n", ["<above the header>", "one"]),
        ("Export,text,\nid,kind,body\n1,a,one\n", ["<above the header>", "one"]),
        ("Text, 2024\n\nid,body\n1,one\n2,two\n", ["<above the header>", "one", "two"]),
    ],
)
def test_a_value_or_title_that_spells_the_field_is_not_the_header(tmp_path, table, bodies):
    path = save(tmp_path / "a.csv", table.encode())
    with pytest.raises(DataError, match=r'would also do as the header. Pass header_line=|Pass field="body"'):
        read(path, strict=False)
    assert values(path, field="body") == bodies


@pytest.mark.parametrize(
    "top",
    [
        "Export,text,\nid,text,kind",
        "Report, text\n\nid,text,kind",
        "Text,,\n,,\nid,text,kind",
        'A 5" title, "open\nid,text,kind',
        "Made by,Sales,today\n\nid,text,kind",
        "# a,b,c\nid,text,kind",
        "Details,,Values\nid,text,kind",
        '"the\nid",text,kind',
        'id,text,"kind\nof text"',
    ],
)
def test_the_header_is_found_whatever_stands_above_it_or_in_it(tmp_path, top):
    found = read(save(tmp_path / "a.csv", f"{top}\n1,one,a\n2,two,b\n".encode()))
    above = top.count("\n") + 1
    assert [each for each in found if isinstance(each[1], str)] == [(above + 1, "one"), (above + 2, "two")]


def test_the_delimiter_is_the_one_that_shows_the_field(tmp_path):
    assert values(save(tmp_path / "a.csv", b"text;Preis, netto\na, b;1,50\n")) == ["a, b"]
    assert values(save(tmp_path / "a.csv", b"a,b,c\ttext\n1\tone\n")) == ["one"]


def test_options_settle_a_table_that_is_in_doubt(tmp_path):
    path = save(tmp_path / "a.csv", b"Details,Values\ntext,score\none,1\n")
    with pytest.raises(DataError, match=r"line 1 would also do as the header. Pass header_line=2"):
        read(path)
    assert values(path, header_line=2) == ["<above the header>", "one"]
    assert values(save(path, b"text\nred,green\nup,down\n"), header_line=1) == ["red,green", "up,down"]
    with pytest.raises(DataError, match="has no header where"):
        read(path, header_line=9)

    with pytest.raises(DataError, match="name the `delimiter`"):
        read(save(path, b"id^text\n1^a,b\n"))
    assert values(path, delimiter="^") == ["a,b"]
    with pytest.raises(UsageError, match="Give one character"):
        read(path, delimiter="^^")

    (_, problem), _ = read(save(path, b'text\n"Hello," she said.\nend\n'))
    assert 'pass quoting="none"' in problem.message
    assert values(path, quoting="none") == ['"Hello," she said.', "end"]


def test_the_command_takes_the_options_of_a_table(tmp_path, tokenizer_file):
    from tokenfeed.shards import Corpus

    path = save(tmp_path / "a.dat", b'x\ty\nid\ttext\n1\t"one"\n')
    flags = [
        "--format",
        "csv",
        "--delimiter",
        r"\t",
        "--quoting",
        "none",
        "--header-line",
        "2",
        "--workers",
        "1",
    ]
    assert (
        main(["build", str(path), "--out", str(tmp_path / "out"), "--tokenizer", tokenizer_file, *flags]) == 0
    )
    assert texts_of(Corpus(tmp_path / "out")) == ['"one"']


def test_tsv_from_the_csv_module_asks_about_a_cell_that_looks_like_two_rows(tmp_path):
    cells = ["first line\nsecond\tline", "after"]
    path = save(tmp_path / "a.tsv", written([["id", "text"], *enumerate(cells)], delimiter="\t"))
    with pytest.raises(DataError, match=r'line 2: .*quoting="csv".*quoting="none"'):
        read(path, strict=False)
    assert values(path, quoting="csv") == cells
    assert values(path, quoting="none") == ['"first line', 'line"', "after"]


def test_a_tsv_of_one_column_keeps_its_quotes_or_asks(tmp_path):
    lines = ['"It began', "in between", 'and ended."']
    path = save(tmp_path / "a.tsv", as_lines(["text", *lines]))
    with pytest.raises(DataError, match=r'line 2: .*quoting="none"'):
        read(path)
    assert values(path, quoting="none") == lines
    more = ['"Hello," she said.', '"Go"']
    assert values(save(path, as_lines(["text", *lines, *more]))) == lines + more
    cells = ["two\nlines", 'a "quote"']
    assert values(save(path, written([["text"], *zip(cells)], delimiter="\t"))) == cells


def test_a_first_value_that_spells_the_field_is_kept(tmp_path):
    for gap in ("", "\n"):
        assert values(save(tmp_path / "a.csv", f"id,text\n{gap}1,text\n2,b\n".encode())) == ["text", "b"]


CELLS = st.lists(st.sampled_from(["a", "b c", '"', "\t", "\n", ",", "é"]), max_size=6).map(
    lambda parts: "x" + "".join(parts)
)


@settings(max_examples=200)
@given(st.lists(st.tuples(CELLS, CELLS), max_size=5), st.booleans(), st.integers(1, 60))
def test_any_tsv_from_the_csv_module_is_read_rightly_or_asked_about(tmp_path_factory, rows, numbered, step):
    rows = [[at if numbered else other, text] for at, (other, text) in enumerate(rows)]
    path = save(tmp_path_factory.getbasetemp() / "any.tsv", written([["id", "text"], *rows], delimiter="\t"))
    texts = [text for _, text in rows]
    assert values(path, quoting="csv", step=step) == texts
    try:
        assert values(path, step=step) == texts
    except DataError as error:
        assert 'quoting="csv"' in str(error)


def test_a_code_fence_is_counted_and_not_stored(tmp_path):
    path = save(tmp_path / "a.csv", b"```csv\ntext\none\n```\n")
    assert values(path) == ["<above the header>", "one", "<below the table>"]


@pytest.mark.filterwarnings("error")
def test_an_empty_line_after_every_row_sets_no_title_apart(tmp_path):
    rows = [["Price ($)", "text"], ["low", "one"], ["high", "two"]]
    assert values(save(tmp_path / "a.csv", written(rows, lineterminator="\r\r\n"))) == ["one", "two"]


def test_needless_quotes_around_a_tsv_cell_are_asked_about(tmp_path):
    path = save(tmp_path / "a.tsv", b'id\ttext\n1\t"Go"\n2\tHe went\n')
    with pytest.raises(DataError, match=r'line 2: .*quoting="none"'):
        read(path)
    assert values(path, quoting="none") == ['"Go"', "He went"]
    assert values(save(path, b'id\ttext\n1\t"Go, now"\n2\tHe went\n')) == ["Go, now", "He went"]
    assert values(save(path, b'"id"\t"text"\n1\t"Go"\n')) == ["Go"]


@pytest.mark.parametrize("name", ["a.tsv", "a.tsv.gz"])
def test_a_tsv_that_fails_as_csv_only_near_its_end_is_read_without_quoting(tmp_path, name):
    texts = ['"Go, now"', *["x" * 999] * 2400, '"Hi," he said']
    data = as_lines(["id\ttext", *(f"a\t{text}" for text in texts)])
    assert values(save(tmp_path / name, gzip.compress(data) if name.endswith("gz") else data)) == texts


def test_a_last_row_of_totals_is_counted_and_not_stored(tmp_path):
    path = save(tmp_path / "a.csv", b"text,n\nTotal,1\nb,2\nTotal,3\n,\n")
    assert values(path) == ["Total", "b", "<below the table>"]


@pytest.mark.parametrize("header", ['"id","text"', "ID;Text"])
def test_exports_that_were_joined_lose_their_second_header(tmp_path, header):
    exports = [
        f"\ufeff{header}\n{row.replace(',', ';') if ';' in header else row}\n" for row in ("1,one", "2,two")
    ]
    assert values(save(tmp_path / "a.csv", "".join(exports).encode())) == ["one", "<repeated header>", "two"]


def test_empty_rows_change_no_record_of_any_kind(tmp_path):
    path = save(tmp_path / "a.csv", b",\ntext,label\n,\na,x\n\nb,y\n,\n")
    assert values(path, keys=("text", "label")) == [{"text": "a", "label": "x"}, {"text": "b", "label": "y"}]
