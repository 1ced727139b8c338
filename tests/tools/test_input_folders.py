"""A folder is read as the tool that wrote it means it, and an argument as its author does."""

import json
import warnings

import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard, DatasetCardData

from support.building import as_jsonl, save, texts_of, values
from tokenfeed.shards import Corpus, DataError
from tokenfeed.tools.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def parquet(path, *texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"text": texts}), path)


def test_a_saved_dataset_gives_its_rows_once(tmp_path):
    texts = list("abcd")
    folder = tmp_path / "saved"
    datasets.Dataset.from_dict({"text": list("older")}).save_to_disk(folder, num_shards=3)
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(folder, num_shards=2)
    datasets.load_from_disk(folder).map(lambda row: {"text": row["text"].upper()}).shuffle(seed=0)
    assert len(list(folder.glob("cache-*.arrow"))) == 2
    assert values(folder) == texts

    fsspec.filesystem("memory").put(str(folder), f"/{tmp_path.name}/saved", recursive=True)
    assert values(f"memory://{tmp_path.name}/saved") == texts
    (folder / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(DataError, match=r"lacks data-00001-of-00002\.arrow, which state\.json lists"):
        values(folder)


def test_the_splits_of_a_dataset_are_not_mixed_silently(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    with pytest.warns(UserWarning, match="has the splits test, train"):
        assert values(tmp_path) == ["test", "train"]
    assert values(tmp_path / "train") == values(f"{tmp_path}/train/*") == ["train"]
    assert values(f"{tmp_path}/**") == ["test", "train"]
    with pytest.warns(UserWarning, match=r"notes of the tool.*state\.json"):
        assert values(sorted((tmp_path / "train").iterdir())) == ["train"]


def test_the_cache_of_load_dataset_gives_its_rows_once(tmp_path):
    path = save(tmp_path / "a.jsonl", as_jsonl(["a", "b"]))
    dataset = datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path / "cache"))
    dataset.map(lambda row: {"text": "mapped"})
    assert values(dataset.cache_files[0]["filename"].rpartition("/")[0]) == ["a", "b"]


@pytest.mark.parametrize("part", ["part-00000", "part-00000-c000.json", "lang=en/part-00000-c000.txt"])
def test_the_notes_of_spark_are_not_data(tmp_path, part):
    save(tmp_path / part, as_jsonl(["a"]) if part.endswith("json") else b"a")
    for note in (
        "_SUCCESS",
        "._SUCCESS.crc",
        "_committed_12",
        "_started_12",
        "_metadata",
        "_spark_metadata/0",
    ):
        save(tmp_path / note, b'{"added": []}')
    assert values(tmp_path) == values(f"{tmp_path}/**") == ["a"]
    assert len(values(tmp_path, format="text")) == 1
    save(tmp_path / "_temporary/0/attempt_1" / part, b"again")
    with pytest.warns(UserWarning, match="may not be done"):
        assert values(tmp_path) == ["a"]


@pytest.mark.parametrize(
    ("log", "kind"), [("_delta_log/00.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_a_table_with_a_log_is_explained(tmp_path, log, kind):
    parquet(tmp_path / "part-0.parquet", "a")
    save(tmp_path / log, b"{}")
    with pytest.raises(DataError, match=f"in the {kind} format.*name its files with a pattern"):
        values(tmp_path)
    assert values(f"{tmp_path}/*.parquet") == ["a"]


@pytest.mark.parametrize("declared", [False, True])
def test_a_dataset_from_the_hub_gives_what_its_card_names(tmp_path, declared):
    parquet(tmp_path / "data/train-00000-of-00002.parquet", "a")
    parquet(tmp_path / "data/train-00001-of-00002.parquet", "b")
    for name in (
        "LICENSE.txt",
        "requirements.txt",
        "notes.txt",
        "stats.json",
        "dataset_infos.json",
        "load.py",
    ):
        save(tmp_path / name, b"{}")
    card = {"license": "mit"}
    if declared:
        parquet(tmp_path / "sample/train-00000-of-00001.parquet", "a")
        card["configs"] = [
            {"config_name": name, "data_files": [{"split": "train", "path": f"{folder}/train-*"}]}
            for name, folder in (("sample", "sample"), ("default", "data"))
        ]
    DatasetCard(f"---\n{DatasetCardData(**card).to_yaml()}\n---\nAbout").save(tmp_path / "README.md")
    with pytest.warns(UserWarning, match=r"Left out of .*LICENSE\.txt"):
        assert values(tmp_path) == ["a", "b"]


def test_a_readme_beside_records_is_not_stored(tmp_path):
    paths = [save(tmp_path / "README.txt", b"About"), save(tmp_path / "a.jsonl", as_jsonl(["a"]))]
    for inputs in (tmp_path, f"{tmp_path}/*"):
        with pytest.warns(UserWarning, match=r"Left out of .*README\.txt"):
            assert values(inputs) == ["a"]
    with pytest.warns(UserWarning, match=r"README\.txt is stored as text"):
        assert values(paths) == ["About", "a"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.txt", {"field": "body"}),
        ("a.txt", {"quoting": "none"}),
        ("a.jsonl", {"delimiter": ";"}),
        ("a.jsonl", {"header_line": 2}),
        ("a.jsonl", {"separator": "--"}),
        ("a.parquet", {"encoding": "cp1252"}),
        ("list", {"field": "body"}),
        ("list", {"unit": "paragraph"}),
        ("list", {"format": "jsonl"}),
    ],
)
def test_an_option_with_no_effect_on_any_input_is_warned_of(tmp_path, name, options):
    save(tmp_path / "a.txt", b"a b")
    save(tmp_path / "a.jsonl", as_jsonl(["a b"]))
    parquet(tmp_path / "a.parquet", "a b")
    with pytest.warns(UserWarning, match=f"`{next(iter(options))}` is for .*, so it has no effect on"):
        assert values(["a b"] if name == "list" else tmp_path / name, **options) == ["a b"]


def test_an_option_that_one_input_uses_is_not_warned_of(tmp_path):
    paths = [save(tmp_path / "a.txt", b"a"), save(tmp_path / "b.txt", b"id\tbody\n1\tb\n")]
    assert values(paths, field="body", quoting="none") == ["a", "b"]


def test_an_argument_of_the_command_is_never_text(tmp_path, monkeypatch, tokenizer_file, capsys):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "My Data" / "a.txt", b"one\ntwo\n")
    rest = ["--out", "out", "--tokenizer", tokenizer_file, "--workers", "1"]
    assert main(["build", "no such", "thing here", *rest]) == 1
    assert "no such does not exist" in capsys.readouterr().err
    with warnings.catch_warnings(action="default"):
        assert main(["build", "My Data/*", *rest]) == 0
    assert texts_of(Corpus("out")) == ["one", "two"]


def test_a_python_string_that_could_be_a_path_is_text_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "My Data" / "a.txt", b"one")
    for text in ("My Data/*", "My Data/typo", "Other Data/*", "My D*", "s3://bucket/My Data"):
        with pytest.warns(UserWarning, match="could be a path"):
            assert values([text]) == [text]
        assert values(iter([text])) == [text]
    assert values(["Is it 1/2 and/or more?"]) == ["Is it 1/2 and/or more?"]


def test_a_wrong_field_is_not_advised_to_be_skipped(tmp_path, build):
    records = [{"body": "a", "id": 1}, {"body": "b", "id": 2, "text": "b"}]
    path = save(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)).encode())
    for field, skippable in (("bdy", False), ("id", False), ("text", True)):
        with pytest.raises(DataError, match="line 1") as caught:
            build(path, tmp_path / field, field=field)
        assert ("on_error" in str(caught.value)) == skippable
