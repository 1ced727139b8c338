"""Every store keeps the same contract, and a corpus reads the same from each."""

import multiprocessing
import pickle
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zipfile import ZipFile

import pytest

from support.corpora import make_documents, varied_lengths, write_corpus
from support.servers import KEY, SECRET, s3_endpoint, serve_folder
from tokenfeed.shards import Corpus, DataError, UsageError
from tokenfeed.shards.format.reader import ShardReader
from tokenfeed.shards.storage.opening import open_store
from tokenfeed.shards.storage.store import MissingFileError, Range

DATA = bytes(number * 7 % 251 for number in range(5003))
DOCUMENTS = make_documents([*varied_lengths(23, 90), 200])


@pytest.fixture(params=["folder", "s3", "memory"])
def location(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return str(tmp_path / "store") if request.param == "folder" else f"memory://{uuid.uuid4().hex}/store"


def as_lists(corpus):
    return [ids.tolist() for ids in corpus]


def test_files_are_written_replaced_listed_and_deleted(location):
    store = open_store(location)
    assert (store.names(""), store.names("a"), store.exists("a/b")) == ([], [], False)
    for name in ("a/b", "a/deep/c d", "ab/e", "top"):
        store.write(name, DATA)
    store.write("a/b", b"new")
    store.write("empty", b"")
    open_store(f"{location}-beside").write("other", b"x")

    assert [store.read(name) for name in ("a/b", "a/deep/c d", "empty")] == [b"new", DATA, b""]
    assert [store.exists(name) for name in ("a/b", "empty", "a", "to")] == [True, True, False, False]
    assert store.names("a") == ["a/b", "a/deep/c d"]
    assert store.names("top") == []
    store.delete("a/b")
    store.delete("a/b")
    assert store.names("") == ["a/deep/c d", "ab/e", "empty", "top"]
    with pytest.raises(MissingFileError, match="a/b is missing"):
        store.read("a/b")


def test_ranges_come_back_in_the_order_asked(location):
    store = open_store(location + "/")
    files = {"one": DATA, "two": DATA[::-1]}
    for name, data in files.items():
        store.write(name, data)
    spans = [(5002, 1), (0, 1), (1, 10), (11, 0), (11, 500), (0, 5003), (0, 1), (77, 0)]
    ranges = [Range(name, *span) for name in files for span in spans] + [Range("one", 77, 3)]
    assert store.read_ranges(ranges) == [files[name][start : start + size] for name, start, size in ranges]
    assert store.read_ranges([]) == []


@pytest.mark.parametrize("start", [5000, 5003, 9000])
def test_a_range_past_the_end_says_that_the_file_is_cut(location, start):
    store = open_store(location)
    store.write("file", DATA)
    with pytest.raises(DataError, match=f"file is damaged: it ends before byte {start + 4:,}"):
        store.read_ranges([Range("file", 0, 4), Range("file", start, 4)])


def test_threads_share_a_store(location):
    store = open_store(location)
    store.write("file", DATA)

    def read(start):
        return store.read_ranges([Range("file", start + step, 9) for step in (0, 100, 200)])

    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(read, range(16)))
    assert found == [[DATA[start + step :][:9] for step in (0, 100, 200)] for start in range(16)]


def test_a_corpus_is_the_same_in_every_store(location, tmp_path):
    local = write_corpus(tmp_path / "local", DOCUMENTS)
    corpus = pickle.loads(pickle.dumps(write_corpus(location, DOCUMENTS)))
    corpus.verify()
    assert as_lists(corpus) == DOCUMENTS
    assert corpus[-1].tolist() == DOCUMENTS[-1]
    assert open_store(location).read("manifest.json") == Path(local.url, "manifest.json").read_bytes()


def test_a_place_without_a_manifest_is_not_a_corpus(location):
    with pytest.raises(DataError, match="is not a corpus"):
        Corpus(location)


def test_storage_options_take_the_place_of_the_environment(bucket, monkeypatch):
    write_corpus(bucket, DOCUMENTS)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    options = {"endpoint_url": s3_endpoint(), "config_kwargs": {"read_timeout": 61}}
    with pytest.raises(DataError, match=r"Unable to locate credentials.*`anon`"):
        Corpus(bucket, storage_options=options)
    assert as_lists(Corpus(bucket, storage_options=options | {"key": KEY, "secret": SECRET})) == DOCUMENTS


def test_children_forked_while_the_parent_reads_disturb_nobody(bucket):
    corpus = write_corpus(bucket, DOCUMENTS)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    children = [context.Process(target=lambda: results.put(as_lists(corpus))) for _ in range(2)]
    assert as_lists(corpus) == DOCUMENTS
    with ThreadPoolExecutor(1) as pool:
        meanwhile = pool.map(as_lists, [corpus] * 4)
        for child in children:
            child.start()
        try:
            assert [results.get(timeout=120) for _ in children] == [DOCUMENTS] * 2
        finally:
            for child in children:
                child.kill()
        assert list(meanwhile) == [DOCUMENTS] * 4
    assert as_lists(corpus) == DOCUMENTS


def test_a_child_that_is_forked_while_a_thread_waits_for_an_index_reads_on(tmp_path, monkeypatch):
    corpus, context = write_corpus(tmp_path, DOCUMENTS), multiprocessing.get_context("fork")
    waits, may_go_on, index = threading.Event(), threading.Event(), ShardReader.index

    def held_up(*given):
        if not waits.is_set():
            waits.set()
            may_go_on.wait()
        return index(*given)

    monkeypatch.setattr(ShardReader, "index", held_up)
    child = context.Process(target=lambda: sys.exit(as_lists(corpus) != DOCUMENTS))
    with ThreadPoolExecutor(1) as pool:
        meanwhile = pool.submit(as_lists, corpus)
        waits.wait()
        child.start()
        may_go_on.set()
    child.join(30)
    child.kill()
    assert (child.exitcode, meanwhile.result()) == (0, DOCUMENTS)


def test_a_web_server_is_read_only(tmp_path, quick_retries):
    write_corpus(tmp_path / "a corpus", DOCUMENTS)
    with serve_folder(tmp_path) as url:
        corpus, store = Corpus(f"{url}/a corpus/"), open_store(f"{url}/a%20corpus")
        corpus.verify()
        assert as_lists(corpus) == DOCUMENTS
        assert (store.exists("manifest.json"), store.exists("plans/none")) == (True, False)
        for change in (lambda: store.write("file", b""), lambda: store.delete("manifest.json")):
            with pytest.raises(UsageError, match="can only be read"):
                change()


def test_a_chained_url_reads_a_corpus_inside_an_archive(tmp_path):
    write_corpus(tmp_path / "corpus", DOCUMENTS)
    with ZipFile(tmp_path / "corpus.zip", "w") as archive:
        for name in open_store(tmp_path).names("corpus"):
            archive.write(tmp_path / name, name)
    assert as_lists(Corpus(f"zip://corpus::file://{tmp_path}/corpus.zip")) == DOCUMENTS


def test_a_file_url_is_a_folder(tmp_path):
    store = open_store(f"file://{tmp_path}")
    assert (store.url, store.remote) == (str(tmp_path), False)


@pytest.mark.parametrize(
    ("location", "options", "message"),
    [
        (Path("s3://bucket/corpus"), None, "Pass the URL as a string"),
        ("nonesuch://bucket/corpus", None, "Protocol not known: nonesuch"),
        ("s3://key:secret@bucket/corpus", None, "an S3 URL cannot carry"),
        ("s3://bucket/corpus", {"endpoint": "x"}, "'endpoint'.*Check the URL and storage_options"),
    ],
)
def test_a_bad_location_or_option_is_a_usage_error(bucket, location, options, message):
    with pytest.raises(UsageError, match=message):
        Corpus(location, storage_options=options)


def test_a_missing_extra_is_named(bucket):
    code = "import sys; sys.modules['s3fs'] = None; import tokenfeed.shards as s; s.Corpus(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", code, bucket], capture_output=True, text=True)
    assert "pip install 'tokenfeed[s3]'" in result.stderr.splitlines()[-1]
