"""A CSV or TSV file gives the cells that its writer wrote, or an error that names the option to pass."""

import csv
import io
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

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


@pytest.mark.filterwarnings("ignore:line 1. it is read as the header")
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
    with pytest.raises(DataError, match=r'no "text" column .*Pass field="body"'):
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
    with pytest.raises(DataError, match="If line 2 is the header, pass header_line=2"):
        read(path)
    assert values(path, header_line=2) == ["<above the header>", "one"]
    assert values(save(path, b"text\nred,green\nup,down\n"), header_line=1) == ["red,green", "up,down"]
    with pytest.raises(DataError, match="no line 9"):
        read(path, header_line=9)

    with pytest.raises(DataError, match="name what parts them with `delimiter`"):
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
    flags = ["--delimiter", r"\t", "--quoting", "none", "--header-line", "2", "--workers", "1"]
    assert (
        main(["build", str(path), "--out", str(tmp_path / "out"), "--tokenizer", tokenizer_file, *flags]) == 0
    )
    assert texts_of(Corpus(tmp_path / "out")) == ['"one"']


def test_tsv_from_the_csv_module_keeps_a_cell_that_looks_like_two_rows(tmp_path):
    cells = ["first line\nsecond\tline", "after"]
    path = save(tmp_path / "a.tsv", written([["id", "text"], *enumerate(cells)], delimiter="\t"))
    assert read(path) == [(2, cells[0]), (4, "after")]

    save(path, written([["id", "text"], *zip("ab", cells, strict=True)], delimiter="\t"))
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
    for more in (['"Hello," she said.', '"Go"'], ['a 5" nail']):
        assert values(save(path, as_lines(["text", *lines, *more]))) == lines + more
    cells = ["two\nlines", 'a "quote"']
    assert values(save(path, written([["text"], *zip(cells)], delimiter="\t"))) == cells


@pytest.mark.filterwarnings("ignore:line 2. the quotes around")
def test_quotes_around_a_cell_are_text_where_no_writer_would_put_them(tmp_path):
    path = tmp_path / "a.tsv"
    assert values(save(path, b'id\ttext\n1\t"Go"\n2\tHe went\n')) == ['"Go"', "He went"]
    assert values(save(path, b'id\ttext\n1\t"Go"\n2\t"He went"\n')) == ["Go", "He went"]
    assert values(save(path, b'id\ttext\n1\t"Go, now"\n2\tHe went\n')) == ["Go, now", "He went"]


def test_a_first_value_that_spells_the_field_is_kept(tmp_path):
    for gap in ("", "\n"):
        assert values(save(tmp_path / "a.csv", f"id,text\n{gap}1,text\n2,b\n".encode())) == ["text", "b"]


def test_quoting_that_shows_late_in_a_large_tsv_is_never_guessed_wrong(tmp_path):
    filler = ["x" * 999] * 1200
    path = save(
        tmp_path / "a.tsv", as_lines(["id\ttext", *(f"a\t{each}" for each in [*filler, '"Hi," he said'])])
    )
    assert values(path) == [*filler, '"Hi," he said']
    texts = ['"Go, now"', *filler, *filler, '"It began', 'and ended"', 'a 5" nail']
    save(path, as_lines(["id\ttext", *(f"a\t{text}" for text in texts)]))
    with pytest.raises(DataError, match='quoting="none"'):
        read(path)
    assert values(path, quoting="none") == texts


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_txt_that_excel_saves_is_a_table(tmp_path, encoding):
    for field in ("body", "text"):
        table = written([["id", field], [1, "two\nlines"], [2, 'a "q"']], delimiter="\t")
        path = save(tmp_path / "a.txt", table.decode().encode(encoding))
        assert values(path, field=field) == ["two\nlines", 'a "q"']
    assert values(path, format="text")[0] == "id\ttext"
    with pytest.raises(DataError, match='no "bdy" column'):
        read(path, field="bdy")


@pytest.mark.filterwarnings("ignore:`field` is for")
def test_prose_that_mentions_the_field_stays_text(tmp_path):
    for lines in (["mind, body, soul", "a, b, c"], ["A title", "body", "more"], ["\tbody", "An indent."]):
        assert values(save(tmp_path / "a.txt", as_lines(lines)), field="body") == lines


def test_a_code_fence_is_counted_and_not_stored(tmp_path):
    path = save(tmp_path / "a.csv", b"```csv\ntext\none\n```\n")
    assert values(path) == ["<above the header>", "one", "<code fence>"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "data", "texts", "warning", "settled"),
    [
        (
            "a.csv",
            b"name,text\n\npos,hello\nneg,world\n",
            ["hello", "world"],
            "line 1: .*header_line=1",
            {"header_line": 1},
        ),
        (
            "a.csv",
            b"Details,Values\ntext,n\na,1.5\nb,2\n",
            ["<above the header>", "a", "b"],
            "line 2: .*header_line=2",
            {"header_line": 2},
        ),
        ("a.csv", b"text\nx|y\nu|v\n", ["x|y", "u|v"], "line 1: .*header_line=1", {"header_line": 1}),
        ("a.tsv", b'id\ttext\n1\t"Go"\n', ["Go"], 'line 2: .*quoting="none"', {"quoting": "csv"}),
        (
            "a.tsv",
            b'id\ttext\n1\tGo\n2\t"He went"\n',
            ["Go", "He went"],
            "line 3: .*quoting=",
            {"quoting": "csv"},
        ),
        (
            "a.csv",
            b"text,n\nTotal,1\nb,2\nTotal,3\n",
            ["Total", "b", "Total"],
            "line 4: .*row of totals",
            None,
        ),
    ],
)
def test_a_table_that_may_mean_something_else_is_read_as_usual_with_a_warning(
    tmp_path, name, data, texts, warning, settled
):
    with pytest.warns(UserWarning, match=warning):
        assert values(save(tmp_path / name, data)) == texts
    assert not settled or values(tmp_path / name, **settled) == texts


def test_the_doubts_of_workers_reach_the_caller(tmp_path, build):
    paths = [save(tmp_path / f"{at}.tsv", f'id\ttext\n1\t"Go{at}"\n'.encode()) for at in range(7)]
    warns = pytest.warns(UserWarning, match=r"(?s)0\.tsv line 2: .*quoting=.*4\.tsv.*2 more are not shown")
    with ProcessPoolExecutor(1, get_context("spawn")) as executor, warns:
        corpus = build(paths, tmp_path / "out", executor=executor, workers=None)
    assert texts_of(corpus) == [f"Go{at}" for at in range(7)]


@pytest.mark.filterwarnings("error")
def test_line_ends_show_that_a_tsv_of_one_column_is_quoted(tmp_path):
    cells = ["one", "two\nlines", "three"]
    assert values(save(tmp_path / "a.tsv", written([["text"], *zip(cells)], delimiter="\t"))) == cells


@pytest.mark.filterwarnings("error")
def test_an_empty_line_after_every_row_sets_no_title_apart(tmp_path):
    rows = [["Price ($)", "text"], ["low", "one"], ["high", "two"]]
    assert values(save(tmp_path / "a.csv", written(rows, lineterminator="\r\r\n"))) == ["one", "two"]


def test_text_whose_first_line_has_a_tab_and_the_word_text_stays_text(tmp_path):
    for lines in (["see\ttext"], ["see\ttext", "A line.", "One\tmore.", "The end."]):
        assert values(save(tmp_path / "a.txt", as_lines(lines))) == lines


@pytest.mark.parametrize("after", [b"", b'9,"quoted"\n'])
@pytest.mark.parametrize("limit", [12 << 20, 256 << 20])
def test_an_unclosed_quote_is_refused_in_little_more_memory_than_the_lines_take(tmp_path, limit, after):
    from tokenfeed.tools.inputs import Reading, RejectedError, find_sources

    size = 16 << 20
    path = save(tmp_path / "a.csv", b'id,text\n1,"open\n' + b"2,short text\n" * (size // 13) + after)
    reading = Reading(max_record_bytes=limit, step=1 << 16)
    (file,) = find_sources(path, reading, None, [])
    tracemalloc.start()
    try:
        line, problem = next(file.chunks(reading)).parse(reading).rejected[0]
    except RejectedError as error:
        line, problem = error.rejected
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (line, "quote" in problem.message) == (2, True)
    assert peak < 2 * size
