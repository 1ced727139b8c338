"""The layouts in which data sets are published give their records, and never their markup."""

import gzip

import pytest

from support.building import as_lines, read, save, texts_of, values
from support.labelled import stored_labels
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.tools.cli import main

TAGGED = ("text", "label")
PAGES = ["Oak\nAn oak is a tree.\n", "Elm\r\n\r\nWARC/1.0 is not the end of this page.\n"]


def warc(kind, text):
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: https://example.org/{len(text)}\r\n"
    return f"{head}Content-Length: {len(text.encode())}\r\n\r\n{text}\r\n\r\n".encode()


WET = [warc("warcinfo", "robots: classic\r\n"), *(warc("conversion", page) for page in PAGES)]


def test_a_wet_file_gives_the_text_of_each_page(tmp_path, build):
    path = save(tmp_path / "crawl.warc.wet.gz", b"".join(map(gzip.compress, WET)))
    assert texts_of(build(path, tmp_path / "out")) == PAGES
    assert values(path, field="url")[0] == "https://example.org/22"
    assert values(path, max_record_bytes=30) == [PAGES[0], "<too large>"]


def test_a_wet_file_that_is_cut_inside_a_record_or_holds_html_is_refused(tmp_path):
    whole = b"".join(WET)
    for cut in range(len(whole) - len(WET[-1]) + 1, len(whole) - 4):
        with pytest.raises(DataError, match="cut short or corrupt"):
            read(save(tmp_path / "a.wet", whole[:cut]), strict=False)
    with pytest.raises(DataError, match="Use the WET file"):
        read(save(tmp_path / "a.warc", warc("response", "<html>")), format="wet")


def test_wikiextractor_output_is_refused_as_text_and_read_without_its_tags(tmp_path, build):
    articles = ['<doc id="4" url="u" title="The "Oak"">\nOak\n\nTall &amp; old.\n\n</doc>\n']
    articles += ['<doc id="5" url="v" title="Elm">\nElm\n\nAlso a tree.\n\n</doc>\n']
    path = save(tmp_path / "wiki_00", "".join(articles).encode())
    with pytest.raises(DataError, match='Pass format="wiki"'):
        build(path, tmp_path / "out")
    corpus = build(path, tmp_path / "out", format="wiki")
    assert (texts_of(corpus), corpus.origin(1)) == (
        ["Oak\n\nTall & old.", "Elm\n\nAlso a tree."],
        ("wiki_00", 7),
    )
    assert values(path, format="wiki", field="title", step=5) == ['The "Oak"', "Elm"]
    assert values(save(path, path.read_bytes()[:-9]), format="wiki")[1] == "<broken article>"


def test_conll_gives_the_first_column_tagged_by_the_last(tmp_path, build):
    lines = [
        "-DOCSTART- -X- -X- O",
        "",
        "Kari NNP B-NP B-PER",
        "left VBD B-VP O",
        "",
        '" " O O',
        "# SYM O B-X",
    ]
    path = save(tmp_path / "entities.txt", as_lines(lines))
    mark, *sentences = values(path, format="conll", keys=TAGGED)
    assert mark == "<no sentence>"
    assert [(each["text"], each["label"], each["2"]) for each in sentences] == [
        (["Kari", "left"], ["B-PER", "O"], ["NNP", "VBD"]),
        (['"', "#"], ["O", "B-X"], ['"', "SYM"]),
    ]
    with pytest.warns(UserWarning, match="skipped"):
        corpus = build(path, tmp_path / "out", kind="tag", format="conll", label_names=["O", "B-PER", "B-X"])
    assert (len(corpus), corpus.origin(1)) == (2, ("entities.txt", 6))
    with pytest.raises(DataError, match='Pass format="conll"'):
        build(path, tmp_path / "other", kind="tag")
    assert values(save(tmp_path / "a.conll", b"New York\tB-LOC\n\na O\nb\n"), keys=TAGGED) == [
        {"text": ["New York"], "label": ["B-LOC"], "1": ["New York"], "2": ["B-LOC"]},
        "<broken CoNLL>",
    ]


def test_conllu_gives_the_words_and_not_the_ranges_above_them(tmp_path, build):
    rows = ["1 We we PRON _ _ 2 nsubj _ _", "2-3 can't _ _ _ _ _ _ _ _", "2 ca can AUX _ _ 0 root _ _"]
    rows += ["3 n't not PART _ _ 2 advmod _ _", "3.1 go go VERB _ _ _ _ 2:conj _"]
    lines = ["# sent_id = 7", "# text = We can't", *(row.replace(" ", "\t") for row in rows), ""]
    path = save(tmp_path / "words.conllu", as_lines(lines))
    (sentence,) = values(path, keys=TAGGED)
    assert (sentence["text"], sentence["label"]) == (["We", "ca", "n't"], ["PRON", "AUX", "PART"])
    assert build(path, tmp_path / "upos", kind="tag").label_names == ["AUX", "PART", "PRON"]
    assert build(path, tmp_path / "deprel", kind="tag", label="deprel").label_names == [
        "advmod",
        "nsubj",
        "root",
    ]
    assert values(save(path, b"1\tWe\twe\n"), keys=TAGGED) == ["<broken CoNLL>"]


def test_fasttext_lines_give_a_text_and_its_labels(tmp_path, build):
    lines = ["__label__tree __label__tall An old oak", "__label__bush A rose"]
    path = save(tmp_path / "lines.txt", as_lines(lines))
    assert values(path, format="fasttext", keys=TAGGED) == [
        {"text": "An old oak", "label": ["tree", "tall"]},
        {"text": "A rose", "label": ["bush"]},
    ]
    options = {"kind": "classify", "format": "fasttext"}
    assert build(path, tmp_path / "all", **options).label_names == ["bush", "tall", "tree"]
    assert stored_labels(build(path, tmp_path / "first", label="label.0", **options)) == ["tree", "bush"]
    with pytest.raises(DataError, match='Pass format="fasttext"'):
        read(path)


def test_a_folder_for_each_class(tmp_path, build):
    save(tmp_path / "reviews/neg/0_1.txt", b"Too long.")
    save(tmp_path / "reviews/pos/0_8.txt", b"Very\ngood.")
    options = {"kind": "classify", "unit": "file", "label": "folder"}
    corpus = build(tmp_path / "reviews", tmp_path / "out", **options)
    assert (texts_of(corpus), stored_labels(corpus)) == (["Too long.", "Very\ngood."], ["neg", "pos"])
    record = values(tmp_path / "reviews", unit="file", keys=("text", "folder"))[0]
    assert record == {"text": "Too long.", "path": "neg/0_1.txt", "folder": "neg"}

    save(tmp_path / "reviews/urls_pos.txt", b"https://example.org")
    with pytest.raises(DataError, match=r"urls_pos\.txt lies beside the folders"):
        build(tmp_path / "reviews", tmp_path / "again", **options)
    assert (
        build(f"{tmp_path}/reviews/*/*.txt", tmp_path / "again", **options).fingerprint == corpus.fingerprint
    )


def test_aligned_files_give_pairs_that_an_empty_line_does_not_shift(tmp_path, build):
    source = save(tmp_path / "a.en", b"Good day.\n\nThank\ryou.\n")
    target = save(tmp_path / "a.de.gz", gzip.compress(b"Guten Tag.\r\nNichts.\r\nDanke.\r\n"))
    pairs = [{"text": "Good day.", "target": "Guten Tag."}, {"text": "Thank\ryou.", "target": "Danke."}]
    corpus = build(source, tmp_path / "out", kind="seq2seq", target_file=target)
    assert corpus.fingerprint == build(pairs, tmp_path / "pairs", kind="seq2seq").fingerprint
    assert corpus.origin(1) == ("a.en", 3)

    save(target, gzip.compress(b"Guten Tag.\nNichts.\nVielen Dank.\n"))
    with pytest.raises(UsageError, match="already holds a corpus from another build"):
        build(source, tmp_path / "out", kind="seq2seq", target_file=target)
    for lines in (["a", "b"], ["a", "b", "c", "d"]):
        with pytest.raises(DataError, match=r"has ended, and the other file goes on"):
            build(
                source,
                tmp_path / "uneven",
                kind="seq2seq",
                target_file=save(tmp_path / "b.de", as_lines(lines)),
            )
    with pytest.raises(DataError, match='kind="seq2seq"'):
        build(source, tmp_path / "text", target_file=target)


def test_a_table_without_a_header_keeps_its_first_row(tmp_path, tokenizer_file, capsys):
    path = save(
        tmp_path / "news.csv",
        b'"3","Oil","Prices rise, again."\n"1","Vote","It is close."\n"2","Cup","A draw."\n',
    )
    words = [
        "build",
        str(path),
        "--out",
        str(tmp_path / "out"),
        "--tokenizer",
        tokenizer_file,
        "--kind",
        "classify",
    ]
    assert main([*words, "--workers", "1"]) == 1
    assert "If the file has no header, name its columns with --column-names" in capsys.readouterr().err
    assert main([*words, "--workers", "1", "--column-names", "label", "title", "text"]) == 0
    corpus = Corpus(tmp_path / "out")
    assert texts_of(corpus) == ["Prices rise, again.", "It is close.", "A draw."]
    assert stored_labels(corpus) == ["3", "1", "2"]
    with pytest.raises(DataError, match="does not have 2 cells"):
        read(path, column_names=["label", "text"])
    assert values(save(path, b'"1";"a, b, c";\n'), column_names=["label", "text", "none"]) == ["a, b, c"]


def test_a_size_has_the_units_of_every_other_option(tmp_path, tokenizer_file, capsys):
    path = save(tmp_path / "a.txt", b"x" * 1010)
    words = [
        "build",
        str(path),
        "--out",
        str(tmp_path / "out"),
        "--tokenizer",
        tokenizer_file,
        "--workers",
        "1",
    ]
    assert main([*words, "--max-record-bytes", "1KB"]) == 1
    assert "more than 1,000 bytes" in capsys.readouterr().err
    assert main([*words, "--max-record-bytes", "1KiB"]) == 0
