"""A build accounts for every record, and protects what is already there."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer

from support.building import COMPRESSORS, as_jsonl, as_lines, make_texts, save, snapshot, texts_of
from support.vocabularies import CODE, loaded, resolved
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.format.manifest import Counts
from tokenfeed.tools.building.options import OPTIONS
from tokenfeed.tools.tokenizing import guard
from tokenfeed.tools.tokenizing.reference import Reference

TEXTS = make_texts(900)


def counts_of(corpus):
    return reader_of(corpus).manifest.provenance.counts


def listed(folder):
    lines = [line for path in sorted(folder.glob("skipped/*")) for line in path.read_bytes().splitlines()]
    return [(each["input"], each["line"], each["reason"]) for each in map(json.loads, lines)]


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_stored_ids_are_the_tokenizers_with_one_terminator(tmp_path, build, family):
    texts, tokenizer = [*TEXTS[:300], CODE, "spells <|endoftext|> and [SEP]"], loaded(family)
    corpus = build(save(tmp_path / "a.jsonl", as_jsonl(texts)), tmp_path / "out", tokenizer=resolved(family))
    end = [tokenizer.eos_token_id] if family == "gpt2" else []
    expected = [ids + end for ids in tokenizer(texts, split_special_tokens=True).input_ids]
    assert [ids.tolist() for ids in corpus] == expected
    noted = {"spells a special token": 1, "special tokens left as text": 1}
    if family == "bert":
        noted["unknown tokens"] = sum(ids.count(tokenizer.unk_token_id) for ids in expected)
    assert counts_of(corpus).noted == noted


def test_each_document_knows_its_input_and_line_across_sections_streams_and_runs(tmp_path, build):
    files = {
        "0.txt": as_lines(TEXTS[:3]),
        "1.txt": as_lines(TEXTS[3:5]),
        "2.jsonl": as_jsonl(TEXTS[5:500]),
        "3.jsonl.gz": COMPRESSORS["gz"](as_jsonl(TEXTS[500:898]).replace(b"\n", b"\n\n")),
        "4.txt": as_lines(TEXTS[898:]).replace(b"\n", b"\r\n\r\n"),
    }
    corpus = build([save(tmp_path / name, data) for name, data in files.items()], tmp_path / "out")
    lines = [range(1, 4), range(1, 3), range(1, 496), range(1, 796, 2), (1, 3)]
    assert texts_of(corpus) == TEXTS
    origins = [(name, line) for name, each in zip(files, lines, strict=True) for line in each]
    assert list(map(corpus.origin, range(900))) == origins
    assert counts_of(corpus) == Counts(read=902, stored=900, skipped={"empty": 2})
    assert len(reader_of(corpus).manifest.shards) > 6
    corpus.verify()


def test_the_bytes_do_not_depend_on_where_the_files_are(tmp_path, build):
    for place in ("here", "and/there"):
        build(save(tmp_path / place / "in/a.txt", as_lines(TEXTS)).parent, tmp_path / place / "out")
    assert snapshot(tmp_path / "here/out") == snapshot(tmp_path / "and/there/out")
    assert sorted(path.name for path in (tmp_path / "here/out").iterdir()) == [
        *("hashes", "index", "manifest.json", "shards", "tables", "tokenizer")
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst"])
def test_a_bad_record_is_named_and_skipping_lists_every_one(tmp_path, build, name):
    bad = {500: b'{"text": null}', 501: b"{oops", 700: b'{"text": "\xff"}', 850: b'{"text": [1, 700]}'}
    lines = as_jsonl(TEXTS).splitlines()
    data = b"\n".join([b'{"text": ""}', *(bad.get(at, line) for at, line in enumerate(lines[1:], 2))])
    path = save(tmp_path / name, COMPRESSORS["zst"](data) if name.endswith("zst") else data)
    with pytest.raises(DataError, match=rf'{name} line 500: "text" is null\..*on_error=.skip..*is kept'):
        build(path, tmp_path / "out")
    with pytest.raises(DataError, match="is not a corpus"):
        Corpus(tmp_path / "out")

    with pytest.warns(UserWarning, match="skipped/0-0000.jsonl"):
        corpus = build(path, tmp_path / "out", on_error="skip")
    assert texts_of(corpus) == [text for at, text in enumerate(TEXTS, 1) if at > 1 and at not in bad]
    reasons = ["null field", "broken JSON", "invalid bytes", "id out of range"]
    assert listed(tmp_path / "out") == [(name, at, reason) for at, reason in zip(bad, reasons, strict=True)]
    assert counts_of(corpus) == Counts(read=900, stored=895, skipped=dict.fromkeys([*reasons, "empty"], 1))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", as_lines(["a", "x" * 9000, "b"])),
        ("a.jsonl", as_jsonl(["a", "x" * 200, "b"])),
        ("a.json", json.dumps(["a", "x" * 9000, "b"], indent=1).replace("\n", "", 1).encode()),
        ("a.csv", b'text\n"' + b"x\n" * 9000 + b'"\na\nb\n'),
    ],
    ids=["text", "jsonl", "json", "csv"],
)
@pytest.mark.filterwarnings("ignore:Some records")
def test_a_record_that_is_too_large_is_refused_or_skipped(tmp_path, build, name, data):
    path = save(tmp_path / name, data)
    with pytest.raises(DataError, match=r"line 2: the record has more than 100 bytes.*on_error=.skip."):
        build(path, tmp_path / "out", max_record_bytes=100)
    assert texts_of(build(path, tmp_path / "out", max_record_bytes=100, on_error="skip")) == ["a", "b"]
    assert listed(tmp_path / "out") == [(name, 2, "too large")]


def test_ready_ids_are_stored_as_they_are(tmp_path, build):
    records = [{"ids": [5, 699, 0]}, {"ids": np.array([7, 8], np.int16)}, {"ids": []}]
    corpus = build(records, tmp_path / "out", field="ids")
    assert [ids.tolist() for ids in corpus] == [[5, 699, 0], [7, 8]]
    with pytest.raises(DataError, match="<iterable> record 2: the id -1 is not in"):
        build([{"ids": [1]}, {"ids": [-1]}], tmp_path / "other", field="ids")


def test_min_tokens_and_no_eos(tmp_path, build, tokenizer_file):
    rows = [each.ids for each in Tokenizer.from_file(tokenizer_file).encode_batch(TEXTS)]
    long = [ids for ids in rows if len(ids) >= 40]
    assert 40 in map(len, rows) and 39 in map(len, rows)
    corpus = build(TEXTS, tmp_path / "out", min_tokens=40, eos=False)
    assert [ids.tolist() for ids in corpus] == long
    assert counts_of(corpus).skipped == {"too short": 900 - len(long)}


def test_templated_text_stops_the_build_until_the_user_chooses(tmp_path, build):
    texts = [f"{text}<|endoftext|>" for text in TEXTS[:9]]
    with pytest.raises(UsageError, match="special_tokens="):
        build(texts, tmp_path / "out")
    assert texts_of(build(texts, tmp_path / "out", special_tokens="parse")) == TEXTS[:9]
    assert texts_of(build(texts, tmp_path / "out", special_tokens="text", overwrite=True)) == texts


def test_records_of_other_kinds_reach_their_encoder_whole(tmp_path, build):
    questions = [{"id": f"q{at}", "question": "Why?", "answers": []} for at in range(3)]
    nested = {"version": "1", "data": [{"paragraphs": [{"context": "Just so.", "qas": questions}]}]}
    for indent in (None, 2):
        path = save(tmp_path / "squad.json", json.dumps(nested, indent=indent).encode())
        corpus = build(path, tmp_path / "qa", kind="qa", tokenizer=resolved("bert"), overwrite=True)
        assert (len(corpus), counts_of(corpus).read) == (3, 3)
    with pytest.raises(DataError, match='Pass kind="qa"'):
        build(path, tmp_path / "text")
    table = save(tmp_path / "a.csv", b"Prompt;Completion;n\nSay a.;a;1\n")
    corpus = build(table, tmp_path / "chat", kind="chat", tokenizer=resolved("llama"))
    assert (texts_of(corpus), corpus.columns(0)["loss_mask"][0]) == (["Say a.a"], 0)
    with pytest.raises(DataError, match="is plain text"):
        build(save(tmp_path / "a.txt", b"a"), tmp_path / "text", kind="qa", tokenizer=resolved("bert"))


def test_an_answer_start_may_be_saved_as_a_float_or_as_text(tmp_path, build):
    records = [
        {
            "question": "Where?",
            "context": "It is in Paris.",
            "answers": [{"text": "Paris", "answer_start": at}],
        }
        for at in (9, 9.0, "9")
    ]
    corpus = build(records, tmp_path / "qa", kind="qa", tokenizer=resolved("bert"))
    assert [corpus.columns(at)["answer_start"] for at in range(3)] == [7, 7, 7]


def test_a_holdout_takes_its_share_and_duplicates_never_straddle(tmp_path, build):
    paths = [save(tmp_path / "a.txt", as_lines(TEXTS)), save(tmp_path / "b.jsonl", as_jsonl(TEXTS[::-1]))]
    train = build(paths, tmp_path / "train", holdout=0.1, holdout_out=tmp_path / "valid")
    valid = Corpus(tmp_path / "valid")
    held = set(texts_of(valid))
    assert 60 < len(held) < 120
    assert texts_of(train) == [text for text in TEXTS + TEXTS[::-1] if text not in held]
    assert texts_of(valid) == [text for text in TEXTS + TEXTS[::-1] if text in held]
    assert counts_of(train) == Counts(read=1800, stored=len(train), skipped={"held out": len(valid)})
    assert valid.origin(-1) == ("b.jsonl", 900 - TEXTS.index(texts_of(valid)[-1]))
    with pytest.raises(UsageError, match="valid already holds a corpus"):
        build(paths, tmp_path / "other", holdout=0.1, holdout_out=tmp_path / "valid")
    with pytest.raises(DataError, match="chose none of the 1,800 documents"):
        build(paths, tmp_path / "other", holdout=1e-9, holdout_out=tmp_path / "none")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", r"no records in .*a\.jsonl"),
        (b'{"text": ""}', r"was skipped \(1 empty\)"),
        (b'{"body": "a"}', r"1 missing field.*a\.jsonl line 1.*field=.body"),
    ],
)
def test_an_empty_corpus_is_an_error(tmp_path, build, data, message):
    with pytest.raises(DataError, match=message):
        build(save(tmp_path / "a.jsonl", data), tmp_path / "out", on_error="skip")
    assert not (tmp_path / "out/manifest.json").exists()


def test_a_corpus_is_replaced_only_on_request_and_survives_a_failed_rebuild(tmp_path, build):
    out = tmp_path / "out"
    build(TEXTS[:400], out)
    with pytest.raises(UsageError, match="overwrite=True"):
        build(TEXTS[400:], out)
    with pytest.raises(DataError, match="record 501"):
        build([*TEXTS[400:], None], out, overwrite=True)
    Corpus(out).verify()
    assert texts_of(Corpus(out)) == TEXTS[:400]

    own = ["notes.txt", "shards/mine.tar", "tokenizer/tokenizer.json", "plans/ideas.md"]
    for name in own:
        save(out / name, b"mine")
        save(tmp_path / "clean" / name, b"mine")
    with pytest.warns(UserWarning, match="has changed"):
        build(TEXTS[800:], out, overwrite=True)
    build(TEXTS[800:], tmp_path / "clean")
    assert snapshot(out) == snapshot(tmp_path / "clean")
    assert [(out / name).read_bytes() for name in own] == [b"mine"] * 4


@pytest.mark.filterwarnings("ignore:Some records")
def test_append_adds_shards_and_leaves_an_open_reader_alone(tmp_path, build):
    out = tmp_path / "out"
    first = save(tmp_path / "a.jsonl", b"null\n" + as_jsonl(TEXTS[:400]))
    reader = build(first, out, on_error="skip")
    before = {path: path.stat().st_mtime_ns for path in out.glob("shards/*")}
    second = save(tmp_path / "b.txt", as_lines(TEXTS[400:]) + b"\xff")
    corpus = build(second, out, append=True, on_error="skip")
    assert texts_of(reader) == TEXTS[:400]
    assert texts_of(corpus) == TEXTS
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert (corpus.origin(399), corpus.origin(899)) == (("a.jsonl", 401), ("b.txt", 500))
    assert listed(out) == [("a.jsonl", 1, "null field"), ("b.txt", 501, "invalid bytes")]
    assert (counts_of(corpus).read, counts_of(corpus).stored) == (902, 900)
    corpus.verify()

    whole = snapshot(out)
    for inputs, options, message in [
        (TEXTS, {"tokenizer": resolved("llama")}, "was built with the tokenizer"),
        (TEXTS, {"eos": False}, "eos=False was not given"),
    ]:
        with pytest.raises(UsageError, match=message):
            build(inputs, out, append=True, **options)
    assert snapshot(out) == whole


def test_append_takes_the_tokenizer_under_another_name(tmp_path, build, tokenizer_file):
    build(TEXTS[:5], tmp_path / "out")
    copy = shutil.copy(tokenizer_file, tmp_path / "other.json")
    assert texts_of(build(TEXTS[5:9], tmp_path / "out", append=True, tokenizer=copy)) == TEXTS[:9]


def test_an_engine_that_goes_wrong_late_has_all_its_work_redone(tmp_path, build, monkeypatch):
    texts = [*TEXTS, *(f"zebra {at}" for at in range(3000))]
    build(texts, tmp_path / "clean")

    def wrong_engine(json):
        # The first change is too rare for a sample to find.
        right = Reference(json).one_by_one
        return lambda some: right([each.replace("zebra", "horse").replace(TEXTS[7], "x") for each in some])

    monkeypatch.setattr(guard, "FAST_ENGINES", {"wrong": wrong_engine})
    monkeypatch.setattr(guard, "_loaded", {})
    with pytest.warns(UserWarning, match="wrong gave other ids"):
        build(texts, tmp_path / "list")
    with pytest.raises(DataError, match="Run the same build again"):
        build(iter(texts), tmp_path / "once")
    build(iter(texts), tmp_path / "once")
    assert snapshot(tmp_path / "list") == snapshot(tmp_path / "once") == snapshot(tmp_path / "clean")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feild": "a"}, "Did you mean field"),
        ({"unit": "word"}, "line, paragraph, file"),
        ({"unit": "file", "separator": "-"}, "Give one"),
        ({"separator": ""}, "is empty"),
        ({"encoding": "zip"}, "not a known text encoding"),
        ({"on_error": "ignore"}, "fail, skip"),
        ({"holdout": 0.1}, "go together"),
        ({"holdout": 10, "holdout_out": "v"}, "between 0 and 1"),
        ({"holdout": 0.1, "holdout_out": "out/"}, "same folder"),
        ({"overwrite": True, "append": True}, "Give one"),
        ({"workers": 0}, "at least 1"),
        ({"min_tokens": "3"}, "whole number"),
        ({"scheduler": "tcp://127.0.0.1:1"}, "Give one"),
        ({"part": "3/2"}, "I/N"),
        ({"part": (1, 2)}, "cannot divide <iterable>"),
    ],
)
def test_a_call_that_cannot_work_is_refused_before_anything_is_written(
    tmp_path, build, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        build(TEXTS, "out", **options)
    assert snapshot(tmp_path) == {}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_of_the_wrong_type_is_refused_before_any_harm(tmp_path, build, name):
    is_switch = isinstance(OPTIONS[name].default, bool)
    for value in ("false", 0, None) if is_switch else (object(), b"1", 1j):
        with pytest.raises(UsageError):
            build(TEXTS, tmp_path / "out", **{name: value})
    assert snapshot(tmp_path) == {}
