"""A build keeps each record's values beside its own document."""

import datetime
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import datasets
import pandas as pd
import pyarrow as pa
import pytest

from support.building import as_lines, command, save, snapshot, texts_of
from support.scored import FILES, KEEP, columns_of, jsonl, make_records
from support.vocabularies import make_llama
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.tools import annotate

RECORDS = make_records(400)
OBJECTS = {
    "dicts": iter,
    "frame": pd.DataFrame,
    "table": pa.Table.from_pylist,
    "hf": datasets.Dataset.from_list,
}


def kept(corpus):
    return corpus.table([each.name for each in reader_of(corpus).manifest.annotations]).to_pydict()


@pytest.mark.parametrize("name", [*FILES, *OBJECTS])
def test_every_format_keeps_the_same_columns(build, tmp_path, name):
    inputs = save(tmp_path / name, FILES[name](RECORDS)) if name in FILES else OBJECTS[name](RECORDS)
    corpus = build(inputs, tmp_path / "out", keep=KEEP)
    assert len(reader_of(corpus).manifest.shards) > 1
    assert texts_of(corpus) == [each["text"] for each in RECORDS]
    assert kept(corpus) == columns_of(RECORDS)
    assert corpus.table(["quality"]).schema.types == [pa.float64()]


def test_values_stay_with_their_documents_past_skips_and_a_holdout(build, tmp_path):
    lines = [json.dumps(each) if at % 11 else "{broken" * (at % 2) for at, each in enumerate(RECORDS)]
    inputs = [save(tmp_path / "a.jsonl", as_lines(lines)), save(tmp_path / "b.txt", b"plain text " * 9)]
    options = {"on_error": "skip", "min_tokens": 20, "holdout": 0.2}
    with pytest.warns(UserWarning, match="skipped"):
        corpus = build(inputs, tmp_path / "out", keep=KEEP, holdout_out=tmp_path / "held", **options)
        plain = build(inputs, tmp_path / "plain", holdout_out=tmp_path / "plain-held", **options)
    assert corpus.fingerprint == plain.fingerprint
    ids = {each["text"]: each["id"] for each in RECORDS}
    for each in (corpus, Corpus(tmp_path / "held")):
        assert kept(each)["id"] == list(map(ids.get, texts_of(each)))


def test_workers_parts_and_a_resume_give_the_same_bytes(build, tokenizer, tmp_path):
    path = save(tmp_path / "a.jsonl", jsonl(RECORDS))
    build(path, tmp_path / "one", keep=KEEP)
    flags = ["--keep", "id,lang", "--keep", "quality=meta.score", "--workers", 2, "--tokenizer", tokenizer]
    subprocess.run(command("build", path, "--out", tmp_path / "two", *flags), check=True, capture_output=True)
    for part in ("1/2", "2/2"):
        build(path, tmp_path / "parts", keep=KEEP, part=part)
    build(path, tmp_path / "parts", keep=KEEP)
    build(path, tmp_path / "resumed", keep=KEEP, part="1/1")
    (tmp_path / "resumed/unfinished/parts.json").unlink()
    min((tmp_path / "resumed/columns").iterdir()).unlink()
    with ThreadPoolExecutor(2) as executor:
        build(path, tmp_path / "resumed", keep=KEEP, workers=None, executor=executor)
    for other in ("two", "parts", "resumed"):
        assert snapshot(tmp_path / other) == snapshot(tmp_path / "one")


def test_a_build_is_recognised_only_if_its_values_are_the_same(build, tmp_path):
    build(RECORDS, tmp_path, keep=KEEP)
    assert kept(build(RECORDS, tmp_path, keep=KEEP)) == columns_of(RECORDS)
    rescored = [*RECORDS[:-1], RECORDS[-1] | {"meta": {"score": -1}}]
    with pytest.raises(UsageError, match="other values for `keep`"):
        build(rescored, tmp_path, keep=KEEP)
    build(RECORDS[:5], tmp_path, overwrite=True)
    assert not (tmp_path / "columns").exists()


def test_an_append_widens_types_and_leaves_other_columns_null_if_allowed(build, tmp_path):
    old, new = RECORDS[:50], make_records(30, first=200)
    corpus = build(old, tmp_path, keep=KEEP[1:])
    annotate(corpus, {"lang": ["xx"] * 50, "loss": range(50)}, overwrite=True)
    with pytest.raises(UsageError, match=r"has no column id.*annotate first"):
        build(new, tmp_path, keep=KEEP, append=True)
    annotate(corpus, {"id": [None] * 50})
    corpus = build(new, tmp_path, keep=KEEP, append=True, allow_missing_columns=True)
    assert kept(corpus) == {
        "quality": columns_of(old + new)["quality"],
        "lang": ["xx"] * 50 + columns_of(new)["lang"],
        "loss": [*range(50), *[None] * 30],
        "id": [None] * 50 + columns_of(new)["id"],
    }
    with pytest.raises(DataError, match=r'line 1: "loss" is text, and earlier it is a number'):
        build([new[0] | {"text": "new one", "loss": "high"}], tmp_path, keep=["loss", *KEEP], append=True)


@pytest.mark.parametrize("annotated", ["train", "valid"])
def test_an_append_that_a_filter_would_drop_is_refused_and_the_advice_works(build, tmp_path, annotated):
    train, place = tmp_path / "train", tmp_path / annotated
    new = [each | {"toxic": False} for each in make_records(30, first=200)]
    build(RECORDS[:50], train, holdout=0.4, holdout_out=tmp_path / "valid")
    old = len(Corpus(place))
    annotate(place, {"toxic": [False] * old})
    before = snapshot(train), snapshot(tmp_path / "valid")
    with pytest.raises(UsageError, match=f"{annotated} would have no value for toxic.*allow_missing_columns"):
        build(new, train, append=True)
    assert (snapshot(train), snapshot(tmp_path / "valid")) == before

    build(new, train, append=True, allow_missing_columns=True)
    corpus = annotate(place, {"toxic": [False] * len(Corpus(place))}, overwrite=True)
    assert len(corpus.select("NOT toxic")) == len(corpus) > old


def test_an_append_can_fill_an_annotated_column_from_its_records(build, tmp_path):
    annotate(build(RECORDS[:50], tmp_path), {"toxic": [False] * 50})
    new = [each | {"toxic": False} for each in make_records(30, first=200)]
    assert len(build(new, tmp_path, append=True, keep=["toxic"]).select("NOT toxic")) == 80


@pytest.mark.parametrize("line", [102, 391])
def test_a_type_that_changes_names_its_line_and_the_advice_works(build, tmp_path, line):
    records = [
        each | {"meta": {"score": "high"}} if at + 1 >= line else each for at, each in enumerate(RECORDS)
    ]
    path = save(tmp_path / "a.jsonl", jsonl(records))
    with pytest.raises(
        DataError, match=rf'a.jsonl line {line}: "meta.score" is text.*quality=meta.score::text'
    ):
        build(path, tmp_path / "out", keep=KEEP)
    with pytest.warns(UserWarning, match="unfinished build"):
        corpus = build(path, tmp_path / "out", keep=["quality=meta.score::text"])
    assert kept(corpus)["quality"][line - 2 : line] == [str(RECORDS[line - 2]["meta"]["score"]), "high"]


def test_a_type_that_changes_between_files_names_its_line(build, tmp_path):
    first = save(tmp_path / "a.jsonl", jsonl(RECORDS))
    second = save(tmp_path / "b.jsonl", jsonl([{"text": "a"}, {"text": "b", "id": 7}]))
    with pytest.raises(DataError, match=r'b.jsonl line 2: "id" is a number, and earlier it is text'):
        build([first, second], tmp_path / "out", keep="id")


def test_cells_get_the_type_that_fits_their_whole_column(build, tmp_path):
    rows = [f"text number {at:040},{at},{at},{at % 2 == 0},{at}" for at in range(700)]
    path = save(tmp_path / "a.csv", as_lines(["text,zip,score,good,n", *rows, "last,007,N/A,,1e-3"]))
    more = save(tmp_path / "b.jsonl", jsonl([{"text": "more", "zip": "x", "score": 5, "n": float("nan")}]))
    corpus = build([path, more], tmp_path / "out", keep="zip,score,good,n")
    assert {name: values[-3:] for name, values in kept(corpus).items()} == {
        "zip": ["699", "007", "x"],
        "score": [699, None, 5],
        "good": [False, None, None],
        "n": [699.0, 0.001, None],
    }


def test_lists_times_and_large_numbers_can_be_filtered(build, tmp_path):
    zone = datetime.timezone(datetime.timedelta(hours=9))
    records = [
        {"text": "a", "tags": [], "at": datetime.datetime(2024, 1, 1, 3, tzinfo=zone), "hash": 2**64 - 1},
        {"text": "b", "tags": ["x", "y"], "at": datetime.datetime(2024, 1, 1, 3), "hash": 1},
    ]
    corpus = build(records, tmp_path, keep=["tags", "seen=at", "hash", "first=tags.0"])
    for where, chosen in [("'y' IN tags", 1), ("year(seen) = 2023", 0), ("hash > 5", 0), ("first = 'x'", 1)]:
        assert corpus.select(where).documents.tolist() == [chosen]


def test_each_text_of_a_list_gets_its_own_values_and_a_chat_keeps_its_id(build, tmp_path):
    record = {"site": "s", "pages": [{"text": "a", "n": 1}, {"text": "b"}, {"text": "c", "n": 3}]}
    path = save(tmp_path / "a.jsonl", jsonl([record]))
    corpus = build(path, tmp_path / "pages", field="pages.text", keep=["site", "pages.n"])
    assert kept(corpus) == {"site": ["s"] * 3, "n": [1, None, 3]}
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    path = save(tmp_path / "b.jsonl", jsonl([{"messages": turns, "id": 4}, {"messages": turns}]))
    corpus = build(path, tmp_path / "chat", tokenizer=make_llama(), kind="chat", keep="id")
    assert kept(corpus) == {"id": [4, None]}


@pytest.mark.parametrize(
    ("keep", "error", "message"),
    [
        (["meta"], DataError, r'record 1: "meta" is an object.*meta\.KEY'),
        (["meta.tokens"], UsageError, "Every corpus has a column tokens.*NAME=PATH"),
        (["id", "meta.ID"], UsageError, "Two columns are id"),
        (["=id"], UsageError, "PATH or NAME=PATH"),
        (5, UsageError, "Give a list"),
    ],
)
def test_what_cannot_be_kept_is_refused(build, tmp_path, keep, error, message):
    with pytest.raises(error, match=message):
        build(RECORDS[:3], tmp_path, keep=keep)


def test_a_path_that_no_record_has_is_refused(build, tmp_path):
    with pytest.raises(DataError, match=r'No stored record has a value at "meta\.scor"'):
        build(RECORDS[:3], tmp_path, keep="meta.scor")
    assert not (tmp_path / "manifest.json").exists()


@pytest.mark.parametrize("depth", [32, 33, 50])
def test_a_list_is_kept_as_deep_as_it_can_be_read(build, tmp_path, depth):
    value = json.loads("[" * depth + "1" + "]" * depth)
    records = [{"text": "a text", "deep": value}]
    if depth > 32:
        with pytest.raises(DataError, match=r"nested more than 32 deep.*deep::text"):
            build(records, tmp_path / "refused", keep="deep")
    corpus = build(records, tmp_path / "out", keep="deep::text" if depth > 32 else "deep")
    stored = corpus.select("deep IS NOT NULL").table()["deep"].to_pylist()
    assert stored == [json.dumps(value) if depth > 32 else value]
