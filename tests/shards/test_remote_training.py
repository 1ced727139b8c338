"""Building into a bucket and training from one, end to end."""

import json
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.batches import plains, rejoin
from support.corpora import make_documents, varied_lengths, write_corpus
from support.proxy import Proxy
from support.servers import KEY, SECRET, copy_corpus, s3_endpoint, serve_folder
from tokenfeed.shards import Corpus, DataError
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.storage.opening import open_store
from tokenfeed.stream import Pack, TokenStream
from tokenfeed.tools import build
from tokenfeed.tools.cli import main

pytestmark = pytest.mark.usefixtures("quick_retries")

DOCUMENTS = make_documents(varied_lengths(240, 70))
LAYOUT = Pack(16, batch_size=4)
GPT2 = "openai-community/gpt2"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"), DOCUMENTS, shard_blocks=32).url


@pytest.fixture(scope="module")
def expected(local):
    batches = list(TokenStream(local, LAYOUT, lanes=2).loader())
    assert rejoin(batches) == DOCUMENTS
    return plains(batches)


@pytest.fixture
def proxied(local, bucket):
    """A stream of the corpus on S3, and the proxy that its requests pass."""
    copy_corpus(local, bucket)
    with Proxy(s3_endpoint()) as proxy:
        options = {"endpoint_url": proxy.url, "key": KEY, "secret": SECRET}
        yield TokenStream(bucket, LAYOUT, lanes=2, storage_options=options), proxy


@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_read_from_s3_after_the_parent_has(proxied, expected, start, workers):
    stream, _ = proxied
    assert len(stream) == len(expected)
    # The parent is in the middle of a loop of its own, with requests in flight.
    own = iter(stream.loader())
    first = next(own)
    assert plains(stream.loader(workers, multiprocessing_context=start, timeout=200)) == expected
    assert plains([first, *own]) == expected


def test_cut_replies_are_retried_and_the_batches_are_right(local, bucket, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENFEED_CACHE", str(tmp_path))
    copy_corpus(local, bucket)
    with Proxy(s3_endpoint()) as proxy:
        for name in ("manifest.json", "index/", "tables/", "shards/"):
            for fault in ("cut", "short"):
                proxy.inject(fault, on=name)
        stream = TokenStream(bucket, LAYOUT, lanes=2, storage_options={"endpoint_url": proxy.url})
        assert plains(stream.loader()) == expected
        assert not proxy.faults


@pytest.mark.parametrize(("fault", "workers"), [(503, 0), (403, 2), (404, 0)])
def test_a_shard_that_stays_out_of_reach_ends_the_epoch_by_name(proxied, local, expected, fault, workers):
    stream, proxy = proxied
    shard = reader_of(Corpus(local)).manifest.shards[2].file
    proxy.inject(fault, times=10_000, on=shard)
    loader, received = stream.loader(workers), []
    with pytest.raises(DataError, match=shard) as caught:
        received.extend(loader)
    shown = str(caught.value) + json.dumps(loader.state_dict()) + repr(stream)
    assert KEY not in shown and SECRET not in shown

    # The state fits any copy of the corpus.
    resumed = TokenStream(local, LAYOUT, lanes=2).loader()
    resumed.load_state_dict(loader.state_dict())
    assert plains([*received, *resumed]) == expected


def test_reads_from_the_web_run_ahead_of_the_consumer_but_not_to_the_end(tmp_path):
    documents = make_documents([8] * 32 * 60)
    write_corpus(tmp_path, documents, block_tokens=8, shard_blocks=2000)
    with serve_folder(tmp_path) as upstream, Proxy(upstream) as proxy:
        # In corpus order, each of the 60 buffers is one request. None is answered until three have arrived.
        asked_ahead = threading.Barrier(3, timeout=60)
        proxy.inject(asked_ahead.wait, times=3)
        batches = iter(TokenStream(proxy.url, Pack(2, batch_size=4), shuffle=False).loader())
        assert next(batches)["input_ids"].flatten().tolist() == documents[0]
        # Time for a reader with no limit to show itself.
        time.sleep(0.5)
        assert not asked_ahead.broken
        assert 3 <= proxy.count() <= 30


def test_training_reads_from_a_web_server(local, expected):
    with serve_folder(local) as url:
        stream = pickle.loads(pickle.dumps(TokenStream(url, LAYOUT, lanes=2)))
        assert len(stream) == len(expected)
        assert plains(stream.loader(2, timeout=200)) == expected


def files_of(location):
    store = open_store(location)
    return {name: store.read(name) for name in store.names("")}


def test_a_build_into_a_bucket_gives_the_bytes_of_a_local_one(bucket, tmp_path, capsys):
    lines = tmp_path / "lines.txt"
    lines.write_text("".join(f"Line {number} of some text.\n" for number in range(500)))
    build(lines, tmp_path / "local", tokenizer=GPT2, workers=1)
    words = ["build", str(lines), "--out", bucket, "--tokenizer", GPT2, "--workers", "2"]
    assert main(words) == 0
    assert files_of(bucket) == files_of(tmp_path / "local")
    assert main(words) == 0
    assert files_of(bucket) == files_of(tmp_path / "local")
    assert main([*words, "--no-eos"]) == 2
    assert "already holds a corpus" in capsys.readouterr().err

    assert main(["verify", bucket]) == 0
    store, [shard] = open_store(bucket), reader_of(Corpus(bucket)).manifest.shards
    store.write(shard.file, store.read(shard.file)[:-1] + b"x")
    assert main(["verify", bucket]) == 1
    assert f"{bucket}/{shard.file} is damaged" in capsys.readouterr().err


def test_ranks_build_and_append_in_a_bucket_together(bucket):
    start = threading.Barrier(3, timeout=60)

    def script(_):
        start.wait()
        build([{"text": "The first text."}], bucket, tokenizer=GPT2, workers=1)
        start.wait()
        return len(build([{"text": "Another text."}], bucket, tokenizer=GPT2, workers=1, append=True))

    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(script, range(3))) == [2, 2, 2]
    Corpus(bucket).verify()


def test_a_rebuild_through_faults_leaves_only_the_new_corpus_and_no_credentials(bucket, tmp_path):
    write_corpus(bucket, DOCUMENTS[:5])
    (tmp_path / "new.txt").write_text("One.\nTwo.\n")
    with Proxy(s3_endpoint()) as proxy, serve_folder(tmp_path) as site:
        for fault in (503, "reset"):
            proxy.inject(fault)
            proxy.inject(fault, on="manifest.json")
        options = {"endpoint_url": proxy.url, "key": KEY, "secret": SECRET}
        build(["Old text."], bucket, tokenizer=GPT2, overwrite=True, storage_options=options)
        assert not proxy.faults
        signed = site.replace("://", "://me:pass-word@") + "/new.txt?sig=signature"
        corpus = build(signed, bucket, tokenizer=GPT2, append=True, workers=1)
    assert corpus.load_tokenizer().decode_batch([ids.tolist() for ids in corpus]) == [
        "Old text.",
        "One.",
        "Two.",
    ]
    assert corpus.origin(2) == (f"{site}/new.txt", 2)
    files = files_of(bucket)
    assert [name for name in files.keys() - reader_of(corpus).manifest.files() if "tables/" not in name] == []
    secrets = [secret.encode() for secret in (KEY, SECRET, "pass-word", "sig=")]
    assert [secret for secret in secrets if secret in files["manifest.json"]] == []
