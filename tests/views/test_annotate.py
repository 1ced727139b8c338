"""`annotate` gives each document its own value, and changes nothing else."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.building import save, snapshot
from support.corpora import make_documents, varied_lengths, write_corpus
from support.released import FIXTURES, STREAMS, describe_corpus, describe_rest
from support.scored import jsonl
from support.servers import new_bucket, s3_endpoint, s3_environment
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.corpus import reader_of, save_view
from tokenfeed.shards.storage.store import LocalStore
from tokenfeed.shards.views import bitmaps
from tokenfeed.tools import annotate, build
from tokenfeed.tools.cli import main
from tokenfeed.tools.editing.repeats import longest_runs

COUNT = 60
IDS = [f"{at:03}" for at in range(COUNT)]
SCORES = [None if at == 5 else at / 4 for at in range(COUNT)]
FRAME = pd.DataFrame({"id": IDS, "score": SCORES}).sample(frac=1, random_state=0)
FILES = {
    "a.parquet": FRAME.to_parquet,
    "a.feather": FRAME.to_feather,
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "a.csv": FRAME.to_csv,
    "excel.csv": lambda path: FRAME.to_csv(
        path, sep=";", encoding="utf-16", index=False, lineterminator="\r\n"
    ),
    "a.tsv.gz": lambda path: FRAME.to_csv(path, sep="\t", na_rep="NA", index=False),
}
OBJECTS = {
    "frame": FRAME,
    "indexed": FRAME.set_index("id"),
    "table": pa.Table.from_pandas(FRAME),
    "dict": FRAME.to_dict("list"),
    "records": FRAME.to_dict("records"),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    corpus = write_corpus(tmp_path_factory.mktemp("stored"), make_documents(varied_lengths(COUNT, 60)))
    return annotate(corpus, {"id": IDS}).url


@pytest.fixture
def corpus(stored, tmp_path):
    return Corpus(shutil.copytree(stored, tmp_path / "corpus"))


def column(corpus, name):
    return corpus.table([name])[name].to_pylist()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", [*FILES, *OBJECTS])
def test_values_from_anywhere_are_matched_by_key(corpus, tmp_path, name):
    if name in FILES:
        FILES[name](tmp_path / name)
    annotated = annotate(corpus, OBJECTS.get(name, tmp_path / name), on="id")
    assert annotated.table().column_names == ["document", "tokens", "input", "line", "id", "score"]
    assert column(annotated, "score") == SCORES
    assert annotated.fingerprint == corpus.fingerprint


def test_arrays_go_by_position_and_nan_is_null(corpus):
    loss = np.where(np.arange(COUNT) == 1, np.nan, 0.7).astype(np.float32)
    values = {"loss": loss, "rank": torch.arange(COUNT), "pair": np.ones((COUNT, 2), int)}
    values |= {"lang": pd.Series(["en", "de"] * 30, dtype="category")}
    annotated = annotate(corpus.url, values)
    where = "loss >= 0.7 AND rank < 4 AND pair[2] = 1"
    assert annotated.select(where).table(["document", "lang"]).to_pydict() == {
        "document": [0, 2, 3],
        "lang": ["en", "en", "de"],
    }


def test_a_view_is_annotated_by_its_own_positions(corpus):
    view = corpus.split(0.3)[0]
    annotated = annotate(view, {"place": range(len(view))})
    assert annotated.fingerprint == view.fingerprint
    places = dict(zip(view.documents.tolist(), range(len(view)), strict=True))
    assert column(Corpus(corpus.url), "place") == [places.get(number) for number in range(COUNT)]
    assert annotated.split(0.3)[1].fingerprint == view.split(0.3)[1].fingerprint


def test_keys_can_be_renamed_nested_and_joined(corpus, tmp_path):
    records = [{"at": {"file": "test.txt", "line": at + 1}, "tags": {"q": at}} for at in range(COUNT)][::-1]
    path = save(tmp_path / "a.jsonl", jsonl(records))
    on = ["input=at.file", "at.line"]
    assert column(annotate(corpus, path, on=on, columns="tags.q"), "q") == list(range(COUNT))
    table = pa.Table.from_pylist(records)
    assert column(annotate(corpus, table, on=on, columns="r=tags.q"), "r") == list(range(COUNT))


def test_keys_that_match_nothing_or_several_documents_are_reported(corpus):
    corpus = annotate(corpus, {"site": [7, 7, 8, *[None] * (COUNT - 3)]})
    with pytest.warns(UserWarning) as caught:
        corpus = annotate(corpus, {"site": ["9", "7", "8", None], "rank": [1, 2, 3, 4]}, on="site")
    assert [str(each.message) for each in caught] == [
        "Keys that match no document: 2 (site '9', null).",
        "Keys that match several documents, which all get the values: 1 (site '7').",
        "Documents that no key matches, whose new columns are null: 57 (site null, null, null, ...).",
    ]
    assert column(corpus, "rank")[:4] == [2, 2, 3, None]


@pytest.mark.parametrize(
    ("values", "options", "error", "message"),
    [
        ({"id": ["001", "002", "001"], "x": [1, 2, 3]}, {"on": "id"}, DataError, "twice, in rows 1 and 3"),
        ({"id": [1], "x": [1]}, {"on": "id"}, DataError, "values have '1', and the corpus has '000'"),
        ({"key": [1], "x": [1]}, {"on": "id"}, UsageError, "no column 'id'. They have key, x"),
        ({"key": [1], "x": [1]}, {"on": "key"}, UsageError, "no column 'key'. Its columns are document"),
        ({"x": [1, 2]}, {}, UsageError, "x has 2 values, and the corpus has 60"),
        ({"x": 1}, {}, UsageError, "Give a list"),
        (np.zeros(COUNT), {}, UsageError, "Pass a dict"),
        ({"x": [1, "a", *range(58)]}, {}, DataError, 'Value 2: "x" is text'),
        ({"document": range(COUNT)}, {}, UsageError, 'pass on="document"'),
        ({"id": range(COUNT)}, {}, UsageError, "already has a column id.*overwrite=True"),
        ({"ID": range(COUNT)}, {}, UsageError, "Two columns are id"),
        ({"id": IDS}, {"on": "id"}, UsageError, "no column to add"),
        (None, {}, UsageError, "no values to add"),
        ("absent.csv", {}, DataError, "does not exist"),
    ],
)
def test_bad_values_are_refused_and_change_nothing(corpus, values, options, error, message):
    before = snapshot(corpus.url)
    with pytest.raises(error, match=message):
        annotate(corpus, values, **options)
    assert snapshot(corpus.url) == before


@pytest.mark.filterwarnings("ignore:Keys that", "ignore:Documents that")
def test_keys_that_match_only_by_chance_are_refused_unless_allowed(corpus):
    values = {"id": [*IDS[:2], *map(str, range(2, COUNT))], "x": range(COUNT)}
    with pytest.raises(DataError, match=r"58 of the values' 60 keys .*'2'.*'002'.*allow_unmatched=True"):
        annotate(corpus, values, on="id")
    assert "x" not in Corpus(corpus.url).table().column_names
    assert column(annotate(corpus, values, on="id", allow_unmatched=True), "x") == [0, 1, *[None] * 58]
    # Values for a few documents, and those of a larger corpus, need no option.
    assert column(annotate(corpus, {"id": IDS[:1], "few": [7]}, on="id"), "few") == [7, *[None] * 59]
    larger = {"id": [f"{at:03}" for at in range(999)], "many": range(999)}
    assert column(annotate(corpus, larger, on="id"), "many") == list(range(COUNT))


def test_the_encoding_that_an_error_advises_can_be_given(corpus, tmp_path, capsys):
    text = "id,city\n" + "".join(f"{id_},Köln\n" for id_ in IDS)
    words = ["annotate", corpus.url, str(save(tmp_path / "a.csv", text.encode("latin-1"))), "--on", "id"]
    assert main(words) == 1
    assert "--encoding" in capsys.readouterr().err
    assert main([*words, "--encoding", "latin-1"]) == 0
    assert column(Corpus(corpus.url), "city") == ["Köln"] * COUNT


def overtaken(corpus, name, first):
    """Records of the column `name`. While they are read, another call adds the columns `first`."""
    annotate(corpus.url, first)
    yield from ({name: at} for at in range(COUNT))


@pytest.mark.parametrize(("name", "message"), [("score", "already has a column"), ("Score", "Two columns")])
def test_of_two_calls_at_once_the_later_does_not_replace_the_earliers_column(corpus, name, message):
    with pytest.raises(UsageError, match=message):
        annotate(corpus, overtaken(corpus, name, {"score": SCORES}))
    table = Corpus(corpus.url).table()
    assert (table.column_names[4:], table["score"].to_pylist()) == (["id", "score"], SCORES)


@pytest.mark.parametrize("first", [{"score": SCORES}, {"rank": list(range(COUNT))}], ids=["other", "same"])
def test_two_calls_at_once_that_do_not_clash_both_succeed(corpus, first):
    table = annotate(corpus, overtaken(corpus, "rank", first)).table()
    assert table.select(table.column_names[5:]).to_pydict() == first | {"rank": list(range(COUNT))}


@pytest.mark.parametrize("in_bucket", [False, True])
def test_calls_from_several_threads_take_turns_and_lose_no_column(corpus, monkeypatch, in_bucket):
    if in_bucket:
        for name, value in s3_environment(s3_endpoint()).items():
            monkeypatch.setenv(name, value)
        corpus = build(corpus.select("document < 3"), new_bucket())
    columns = {f"c{at}": [at] * len(corpus) for at in range(3)}
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: annotate(corpus, {name: columns[name]}), columns))
    assert Corpus(corpus.url).table(list(columns)).to_pydict() == columns


def test_an_arrow_list_too_deep_to_read_back_is_refused_and_can_be_stored_as_text(corpus):
    text = "[" * 60 + "1" + "]" * 60
    values = pa.table({"deep": [json.loads(text)] * COUNT})
    with pytest.raises(DataError, match="deep::text"):
        annotate(corpus, values)
    assert column(annotate(corpus, values, columns="deep::text"), "deep") == [text] * COUNT


def test_a_bad_line_is_named(corpus, tmp_path):
    with pytest.raises(DataError, match=r"a\.jsonl line 2: broken JSON"):
        annotate(corpus, save(tmp_path / "a.jsonl", b'{"x": 1}\n{"x": \n{"x": 1}\n'))


def test_a_failure_midway_leaves_the_corpus_as_it_was(corpus, monkeypatch):
    manifest, write, written = reader_of(corpus).manifest, LocalStore.write, []

    def fail_later(store, name, data):
        written.append(name)
        if len(written) > 1:
            raise DataError("The disk is full.")
        write(store, name, data)

    monkeypatch.setattr(LocalStore, "write", fail_later)
    with pytest.raises(DataError, match="full"):
        annotate(corpus, {"x": range(COUNT)})
    assert reader_of(Corpus(corpus.url)).manifest == manifest


def test_a_replaced_column_disturbs_no_open_corpus_and_no_saved_view_outlives_it(corpus):
    old = annotate(corpus, {"x": range(COUNT)})
    assert column(annotate(corpus, {"x": range(COUNT)}), "x") == list(range(COUNT))
    save_view(old.select("x < 2"))
    new = annotate(corpus, {"x": range(COUNT, 0, -1)}, overwrite=True)
    assert new.select("x < 2").documents.tolist() == [COUNT - 1]
    assert (column(old, "x"), column(new, "id")) == (list(range(COUNT)), IDS)


@pytest.mark.parametrize("damage", ["changed", "missing"])
def test_a_damaged_column_file_is_found(corpus, damage):
    (name,) = reader_of(corpus).manifest.shards[1].side_files()
    path = io.FileIO(f"{corpus.url}/{name}", "r+")
    with path:
        path.write(b"X") if damage == "changed" else reader_of(corpus).store.delete(name)
    for use in (corpus.verify, corpus.table, lambda: len(corpus.select("id > '1'"))):
        with pytest.raises(DataError, match=name):
            use()


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=40), min_size=1, max_size=4))
def test_the_kernel_finds_the_runs_that_plain_python_finds(documents):
    def longest(ids):
        stretches = (ids[first:stop] for first in range(len(ids)) for stop in range(first, len(ids) + 1))
        repeated = (
            len(each)
            for each in stretches
            if any(each[size:] == each[:-size] for size in range(1, min(13, len(each) // 2) + 1))
        )
        return max(repeated, default=0)

    starts = np.cumsum([0, *map(len, documents)])
    ids = np.concatenate(documents).astype(np.uint16)
    assert longest_runs(ids, starts).tolist() == list(map(longest, documents))


def test_repeats_are_measured_across_blocks_and_within_documents(tmp_path):
    documents = [[1, 2, 3], [3, 4], [9, *[5] * 200, 8], list(range(1, 14)) * 10, list(range(1, 15)) * 10]
    corpus = annotate(write_corpus(tmp_path, documents), repeats=True)
    assert column(corpus, "repeats") == [0, 0, 200, 130, 0]


def test_a_released_corpus_is_filtered_and_annotated_and_its_states_still_load(tmp_path):
    folder = shutil.copytree(FIXTURES / "version-1", tmp_path / "released")
    expected = json.loads((folder / "expected.json").read_text())
    corpus = Corpus(folder / "many-buffers")
    long = [number for number, ids in enumerate(corpus) if len(ids) >= 30]
    assert corpus.select("tokens >= 30").documents.tolist() == long
    corpus = annotate(corpus, {"half": np.arange(len(corpus)) % 2})
    assert corpus.select("half = 1 AND tokens >= 30").documents.tolist() == [at for at in long if at % 2]
    assert json.loads(json.dumps(describe_corpus(corpus))) == expected["many-buffers"]
    for name in ("pack", "stages"):
        loader = STREAMS[name](folder).loader()
        loader.load_state_dict(expected["states"][name]["state"])
        assert json.loads(json.dumps(describe_rest(loader))) == expected["states"][name]["rest"]


def test_a_corpus_in_a_bucket_is_stored_annotated_and_filtered(corpus, monkeypatch):
    for name, value in s3_environment(s3_endpoint()).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(bitmaps, "_FETCHED_WHOLE_BYTES", 0)
    remote = annotate(build(corpus, new_bucket()), FRAME, on="id")
    remote.verify()
    save_view(remote.select("score * 4 % 2 = 0"))
    monkeypatch.setattr("tokenfeed.shards.views.where.Where.passes", None)
    assert Corpus(remote.url).select("score * 4 % 2 = 0").documents.tolist() == list(range(0, COUNT, 2))
