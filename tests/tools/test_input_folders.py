"""A folder is read as the tool that wrote it means it, and an argument as its author does."""

import json
import re
import warnings
import zipfile

import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard, DatasetCardData

from support.building import COMPRESSORS, as_jsonl, as_tar, save, texts_of, values
from tokenfeed.shards import Corpus, DataError, UsageError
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
    for inputs in (tmp_path, f"{tmp_path}/**"):
        with pytest.raises(DataError, match="has not finished"):
            values(inputs)


@pytest.mark.parametrize(
    ("log", "kind"), [("_delta_log/00.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_a_table_with_a_log_is_explained(tmp_path, log, kind):
    parquet(tmp_path / "part-0.parquet", "a")
    save(tmp_path / log, b"{}")
    with pytest.raises(DataError, match=f"{kind}.*name its files with a pattern"):
        values(tmp_path)
    assert values(f"{tmp_path}/*.parquet") == ["a"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.txt", {"field": "body"}),
        ("a.txt", {"quoting": "none"}),
        ("a.jsonl", {"delimiter": ";"}),
        ("a.jsonl", {"header_line": 2}),
        ("a.jsonl", {"separator": "--"}),
        ("a.parquet", {"column_names": ["text"]}),
        ("list", {"unit": "paragraph"}),
        ("list", {"format": "jsonl"}),
    ],
)
def test_an_option_with_no_effect_on_any_input_is_refused(tmp_path, name, options):
    save(tmp_path / "a.txt", b"a b")
    save(tmp_path / "a.jsonl", as_jsonl(["a b"]))
    parquet(tmp_path / "a.parquet", "a b")
    with pytest.raises(UsageError, match=f"`{next(iter(options))}` has no effect on"):
        values(["a b"] if name == "list" else tmp_path / name, **options)


def test_an_argument_of_the_command_is_never_text(tmp_path, monkeypatch, tokenizer_file, capsys):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "My Data" / "a.txt", b"one\ntwo\n")
    rest = ["--out", "out", "--tokenizer", tokenizer_file, "--workers", "1"]
    assert main(["build", "no such", "thing here", *rest]) == 1
    assert "no such does not exist" in capsys.readouterr().err
    with warnings.catch_warnings(action="default"):
        assert main(["build", "My Data/*", *rest]) == 0
    assert texts_of(Corpus("out")) == ["one", "two"]


def test_a_wrong_field_is_not_advised_to_be_skipped(tmp_path, build):
    records = [{"body": "a", "id": 1}, {"body": "b", "id": 2, "text": "b"}]
    path = save(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)).encode())
    for field, skippable in (("bdy", False), ("id", False), ("text", True)):
        with pytest.raises(DataError, match="line 1") as caught:
            build(path, tmp_path / field, field=field)
        assert ("on_error" in str(caught.value)) == skippable


def fill(folder, *names):
    """Files that each hold their own name as a text."""
    return [save(folder / name, as_jsonl([name]) if ".json" in name else name.encode()) for name in names]


def test_a_folder_gives_all_its_files_but_hidden_ones_and_notes(tmp_path):
    fill(tmp_path, "a.md", "b.md", "c.txt", "d", ".hidden", "README.md", "LICENSE", "_SUCCESS")
    assert values(tmp_path) == ["a.md", "b.md", "c.txt", "d"]
    assert values(tmp_path, unit="file") == ["LICENSE", "README.md", "a.md", "b.md", "c.txt", "d"]


def test_a_readme_beside_records_is_not_stored(tmp_path):
    paths = fill(tmp_path, "README.txt", "a.jsonl")
    assert values(tmp_path) == values(f"{tmp_path}/*") == ["a.jsonl"]
    with pytest.raises(UsageError, match=r"README\.txt is about the data"):
        values(paths)


@pytest.mark.parametrize("other", ["a.jsonl.1", "metadata.json", "load.py", "more.zip"])
def test_files_of_another_format_are_refused_with_a_pattern_that_leaves_them_out(tmp_path, other):
    fill(tmp_path, "a.jsonl", other)
    for inputs in (f"{tmp_path}/*", tmp_path):
        with pytest.raises(UsageError, match=f"has jsonl files, and others: .*{other}") as caught:
            values(inputs)
    assert values(re.search("such as '(.*)'", str(caught.value))[1]) == ["a.jsonl"]


@pytest.mark.parametrize(
    ("training", "held_out", "split"),
    [
        ("train.jsonl", "test.jsonl", "test"),
        ("TRAIN/a.jsonl", "Valid/a.jsonl", "validation"),
        ("c4-train.00000.jsonl", "c4-validation.00000.jsonl", "val"),
        ("myTrainingSet.jsonl", "myDevSet.jsonl", "dev"),
        ("eng.train", "eng.testa", "test"),
        ("trainset1.txt", "held_out.txt", "holdout"),
    ],
)
def test_training_and_held_out_files_are_not_stored_together_unasked(tmp_path, training, held_out, split):
    paths = fill(tmp_path, training, held_out)
    for inputs in (tmp_path, f"{tmp_path}/**/*.*", paths):
        with pytest.raises(UsageError, match=r'split="train".*split="all"'):
            values(inputs)
        assert values(inputs, split="train") == [training]
        assert values(inputs, split=split) == [held_out]
        assert sorted(values(inputs, split="all")) == sorted([training, held_out])
    assert values(paths[0], split="train") == [training]
    with pytest.raises(UsageError, match="is named for"):
        values(paths, split="trian")


@pytest.mark.parametrize(
    "names",
    [
        ("latest.txt", "train.txt"),
        ("src/a.py", "test/test_a.py"),
        ("dev/train-0.txt", "dev/train-1.txt"),
        ("constraint.txt", "test.txt"),
    ],
)
def test_names_that_are_not_two_splits_are_stored(tmp_path, names):
    assert values(fill(tmp_path, *names)) == values(tmp_path) == list(names)


def test_the_splits_of_a_saved_dataset_and_of_a_tar_are_kept_apart(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert (
        values(tmp_path / "saved", split="train") == values(sorted(tmp_path.glob("*/train/*"))) == ["train"]
    )
    archive = save(tmp_path / "a.tar", as_tar([("x/train/0.txt", b"a"), ("x/test/0.txt", b"b")]))
    with pytest.raises(DataError, match='split="all"'):
        values(archive)
    assert values(archive, split="all") == ["a", "b"]


def test_a_file_beside_its_compressed_copy_is_refused_and_equal_files_are_stored(tmp_path):
    paths = [save(tmp_path / name, as_jsonl(["a"])) for name in ("a.jsonl", "b.jsonl")]
    assert values(tmp_path) == ["a", "a"]
    paths.append(save(tmp_path / "a.jsonl.gz", COMPRESSORS["gz"](as_jsonl(["a"]))))
    for inputs in (tmp_path, paths):
        with pytest.raises(DataError, match=r"a\.jsonl and .*a\.jsonl\.gz hold the same data"):
            values(inputs)


def test_an_empty_shard_is_refused_and_an_empty_text_file_is_counted(tmp_path, build):
    fill(tmp_path, "shards/0.jsonl", "texts/0.txt")
    save(tmp_path / "shards/1.jsonl", b"")
    save(tmp_path / "texts/1.txt", b"")
    with pytest.raises(DataError, match=r"Empty.*1\.jsonl"):
        build(tmp_path / "shards", tmp_path / "out", on_error="skip")
    assert texts_of(build(tmp_path / "texts", tmp_path / "out")) == ["texts/0.txt"]
    assert json.loads((tmp_path / "out/manifest.json").read_text())["provenance"]["counts"]["skipped"] == {
        "empty": 1
    }


def test_a_hub_folder_is_read_with_one_configuration_and_refused_with_several(tmp_path):
    def declare(**folders):
        configs = [
            {"config_name": name, "data_files": [{"split": "train", "path": f"{folder}/train-*"}]}
            for name, folder in folders.items()
        ]
        DatasetCard(f"---\n{DatasetCardData(configs=configs).to_yaml()}\n---\nAbout").save(
            tmp_path / "README.md"
        )

    parquet(tmp_path / "data/train-00000-of-00001.parquet", "a", "b")
    declare(default="data")
    assert values(tmp_path) == ["a", "b"]
    parquet(tmp_path / "sample/train-00000-of-00001.parquet", "a")
    with pytest.raises(UsageError, match="does not list"):
        values(tmp_path)
    declare(default="data", sample="sample")
    with pytest.raises(UsageError, match="has the configurations default, sample") as caught:
        values(tmp_path)
    assert values(re.search("as in '(.*)'", str(caught.value))[1]) == ["a", "b"]


def test_a_zip_archive_is_read_like_a_folder(tmp_path, build):
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x/train-2.jsonl.gz", COMPRESSORS["gz"](as_jsonl(["two"])))
        for name in (
            "x/train-1.jsonl",
            "x/test.jsonl",
            "x/README.md",
            "__MACOSX/x/._test.jsonl",
            "x/.hidden",
        ):
            archive.writestr(name, as_jsonl([name]))
    with pytest.raises(UsageError, match="held-out files"):
        values(path)
    corpus = build(path, tmp_path / "out", split="train")
    assert (texts_of(corpus), corpus.origin(1)) == (
        ["x/train-1.jsonl", "two"],
        ("a.zip/x/train-2.jsonl.gz", 1),
    )

    data = path.read_bytes()
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/a.zip", data)
    assert values(f"memory://{tmp_path.name}/a.zip", split="test") == ["x/test.jsonl"]
    for number, damaged in enumerate((data[:-30], data[:60] + bytes(8) + data[68:])):
        with pytest.raises(DataError, match="cannot be read"):
            values(save(tmp_path / f"{number}.zip", damaged), split="all", strict=False)


def test_the_pattern_that_is_advised_for_a_zip_of_two_formats_works(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("x/a.jsonl.gz", COMPRESSORS["gz"](as_jsonl(["a"])))
        archive.writestr("x/notes.txt", "Notes")
    with pytest.raises(UsageError, match="has jsonl files") as caught:
        values(tmp_path / "a.zip")
    assert values(re.search("such as '(.*)'", str(caught.value))[1]) == ["a"]


def test_several_workers_read_one_zip_archive(tmp_path, build):
    texts = [f"Review number {at}." for at in range(60)]
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for at, text in enumerate(texts):
            archive.writestr(f"{'neg' if at < 30 else 'pos'}/{at:02}.txt", text)
    corpus = build(
        tmp_path / "a.zip", tmp_path / "out", kind="classify", unit="file", label="folder", workers=2
    )
    assert (texts_of(corpus), corpus.label_names) == (texts, ["neg", "pos"])
