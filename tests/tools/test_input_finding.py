"""What a path, folder, pattern, URL or Python object stands for."""

import glob
import os
import threading
import zipfile

import fsspec
import numpy as np
import pandas as pd
import pytest

from support.building import COMPRESSORS, as_jsonl, as_lines, make_texts, save, snapshot, texts_of, values
from support.servers import new_bucket, s3_endpoint, s3_environment, serve_app, serve_folder
from tokenfeed.shards import DataError, UsageError


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("b.txt", "a/2.txt", "a/10.txt", "Z.txt", "[x].txt", ".hidden.txt", ".git/c.txt"):
        save(tmp_path / "data" / name, name.encode())
    return tmp_path / "data"


def test_arguments_keep_their_order_and_what_each_stands_for_is_sorted(data):
    everything = ["Z.txt", "[x].txt", "a/10.txt", "a/2.txt", "b.txt"]
    assert (
        values(data)
        == values("data/**")
        == values(["data/**/*.txt"])
        == values(f"file://{data}")
        == everything
    )
    assert values(["data/b.txt", "data/a", "data/[x].txt"]) == ["b.txt", "a/10.txt", "a/2.txt", "[x].txt"]
    assert values((data / "a").glob("*")) == ["a/10.txt", "a/2.txt"]


def test_a_file_named_twice_is_read_once_with_a_warning(data):
    os.symlink(data / "b.txt", "link.txt")
    os.symlink(data, data / "a" / "loop")
    with pytest.warns(UserWarning, match=r"read once: link\.txt, \./data/b\.txt"):
        found = values(["data/b.txt", "link.txt", "./data"])
    assert found == ["b.txt", "Z.txt", "[x].txt", "a/10.txt", "a/2.txt"]


def test_a_corpus_inside_the_input_folder_is_not_an_input(data, build):
    first = texts_of(build("data", "data/corpus"))
    assert texts_of(build(["data/**/*"], "data/corpus", overwrite=True)) == first
    with pytest.warns(UserWarning, match="data/corpus is a corpus"):
        assert texts_of(build("data", "other")) == first
    with pytest.raises(UsageError, match="both an input and the place of the corpus"):
        build("data", "data")


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ("nothing.txt", DataError, r"nothing\.txt does not exist"),
        (["nothing"], UsageError, "'nothing' does not exist"),
        (["data/b.txt", "my file.jsonl"], UsageError, r"'my file\.jsonl' does not exist"),
        ("data/*.csv", DataError, "matches no file"),
        ("nosuchprotocol://a/b.txt", UsageError, "cannot be opened"),
        ([], UsageError, "no inputs"),
        (["data/b.txt", "some text", "more text"], UsageError, r"'data/b.txt' is a path, but 'some text'"),
        ({"train": ["a b"]}, UsageError, "Pass one entry"),
        ({"a b", "c d"}, UsageError, "sorted"),
        (None, UsageError, "Pass paths"),
    ],
)
def test_inputs_that_cannot_be_meant_are_refused(data, inputs, error, message):
    with pytest.raises(error, match=message):
        values(inputs)


def test_datasets_in_memory_streamed_and_saved(tmp_path, build):
    import datasets

    texts = make_texts(600)
    dataset = datasets.Dataset.from_dict({"id": range(600), "meta": [{"body": text} for text in texts]})
    dataset.save_to_disk(tmp_path / "saved")
    for inputs in (dataset, dataset.with_format("numpy"), dataset.to_iterable_dataset(3)):
        assert texts_of(build(inputs, tmp_path / "out", field="meta.body", overwrite=True)) == texts
    assert values(dataset.select([5, 2]), field="meta.body") == [texts[5], texts[2]]
    assert values(dataset.with_transform(lambda rows: {"text": list(map(str, rows["id"]))}))[7] == "7"
    assert values(tmp_path / "saved", field="meta.body") == texts
    with pytest.raises(DataError, match='<dataset> has no "text" column'):
        values(dataset)
    with pytest.raises(UsageError, match="Pass one entry"):
        values(datasets.DatasetDict(train=dataset))
    assert values(dataset.to_pandas(), field="meta.body") == texts


def test_a_named_pipe_is_read_once(tmp_path, build):
    texts = make_texts(500)
    os.mkfifo(tmp_path / "pipe.jsonl.gz")
    data = COMPRESSORS["gz"](as_jsonl(texts))
    threading.Thread(target=(tmp_path / "pipe.jsonl.gz").write_bytes, args=(data,), daemon=True).start()
    assert texts_of(build(tmp_path / "pipe.jsonl.gz", tmp_path / "out")) == texts


def test_a_bucket_gives_the_shards_of_the_same_files_on_disk(tmp_path, build, monkeypatch):
    for name, value in s3_environment(s3_endpoint()).items():
        monkeypatch.setenv(name, value)
    files = {
        "a.jsonl": as_jsonl(make_texts(400)),
        "sub/b.jsonl.zst": COMPRESSORS["zst"](as_jsonl(["one", "two"])),
    }
    bucket = new_bucket()
    for name, content in files.items():
        save(tmp_path / "data" / name, content)
        with fsspec.open(f"{bucket}/{name}", "wb", skip_instance_cache=True) as file:
            file.write(content)
    local = build(tmp_path / "data", tmp_path / "local")
    for inputs in (bucket, f"{bucket}/**", [f"{bucket}/*.jsonl", f"{bucket}/sub/b.jsonl.zst"]):
        corpus = build(inputs, tmp_path / "out", overwrite=True)
        assert snapshot(tmp_path / "out" / "shards") == snapshot(tmp_path / "local" / "shards")
        assert (corpus.fingerprint, corpus.origin(-1)) == (
            local.fingerprint,
            (f"{bucket}/sub/b.jsonl.zst", 2),
        )
    with pytest.raises(DataError, match="does not exist"):
        values(f"{bucket}/nothing.txt")


def test_a_download_keeps_its_signature_out_of_the_corpus_and_of_errors(tmp_path, build, monkeypatch):
    import pyarrow as pa
    import pyarrow.parquet as pq

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    texts = make_texts(400)
    save(tmp_path / "web" / "a.txt", as_lines(texts))
    pq.write_table(pa.table({"text": texts}), tmp_path / "web" / "b.parquet")
    with serve_folder(tmp_path / "web", lambda request: request.args.get("sig") == "hush-hush") as url:
        corpus = build([f"{url}/{name}?sig=hush-hush" for name in ("a.txt", "b.parquet")], tmp_path / "out")
        with pytest.raises(DataError, match=r"a\.txt.*403") as caught:
            values(f"{url}/a.txt?sig=hush-wrong")
    assert (texts_of(corpus), corpus.origin(0)) == (texts * 2, (f"{url}/a.txt", 1))
    assert "hush" not in str(caught.value) + (tmp_path / "out" / "manifest.json").read_text()


@pytest.mark.parametrize(("status", "cause"), [(401, "401"), (404, "404|does not exist"), (410, "410")])
def test_a_download_that_fails_names_the_cause(monkeypatch, status, cause):
    from werkzeug import Response

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with (
        serve_app(lambda request: Response(status=status)) as url,
        pytest.raises(DataError, match=rf"a\.txt .*({cause})"),
    ):
        values(f"{url}/a.txt")


def test_chained_urls_and_memory(tmp_path, build):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("x/b.txt", "two")
        archive.writestr("x/a.txt", "one")
    assert values(f"zip://x/*.txt::{tmp_path}/a.zip") == ["one", "two"]
    root, texts = f"memory://{tmp_path.name}", make_texts(400)
    fsspec.filesystem("memory").pipe(f"{root}/in/a.txt", as_lines(texts))
    assert texts_of(build(f"{root}/in", f"{root}/out", workers=2)) == texts


@pytest.mark.parametrize("container", [list, iter, np.array, pd.Series])
def test_the_first_strings_decide_between_paths_and_texts(data, container):
    assert values(container(["data/Z.txt", "data/a", "data/b*"])) == ["Z.txt", "a/10.txt", "a/2.txt", "b.txt"]
    texts = [*make_texts(97), "word", "see a.txt", "https://example.org is a site", "data"]
    assert values(container(texts)) == texts
    for doubtful in (texts[1:], ["hello", "world"], ["My Data/typo"], ["My Data/"], ["my file.jsonl"]):
        with pytest.raises(UsageError, match=r'pass each as \{"text"'):
            values(container(doubtful))
        assert values([{"text": each} for each in doubtful]) == doubtful
    assert values(container(["Is it 1/2 and/or more?"])) == ["Is it 1/2 and/or more?"]


def test_the_names_from_iglob_are_paths_in_sorted_order(data):
    assert (
        values(glob.iglob("data/a/*"))
        == values(iter(["data/a/2.txt", "data/a/10.txt"]))
        == ["a/10.txt", "a/2.txt"]
    )
