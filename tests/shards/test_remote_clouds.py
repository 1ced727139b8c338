"""The failures that are particular to S3, Google Cloud Storage and the Hugging Face Hub.

The clients are the real ones. Google's and the Hub's servers are small imitations on loopback.
"""

import json
import os
import time
import uuid
from types import SimpleNamespace

import fsspec
import pytest
from werkzeug import Response

from support.corpora import make_documents, write_corpus
from support.proxy import Proxy
from support.servers import KEY, SECRET, s3_endpoint, serve_app, serve_folder
from tokenfeed.shards import Corpus, DataError
from tokenfeed.shards.storage import client as server
from tokenfeed.shards.storage.opening import open_store
from tokenfeed.shards.storage.store import DeniedError, MissingFileError, Range
from tokenfeed.stream import Pack, TokenStream
from tokenfeed.tools.inputs.remote import list_remote, open_remote, remote_stamp

pytestmark = pytest.mark.usefixtures("quick_retries")

DATA = bytes(number * 7 % 251 for number in range(5003))
WANTED = [Range("shard.tar", 100, 1000)]
DOCUMENTS = make_documents([5, 70, 9])


def s3_error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()


@pytest.fixture
def s3(bucket, monkeypatch):
    monkeypatch.setattr(server, "RENEWAL_SECONDS", 0)
    open_store(bucket).write("shard.tar", DATA)
    with Proxy(s3_endpoint()) as proxy:
        options = {"endpoint_url": proxy.url}
        yield SimpleNamespace(store=open_store(bucket, options), proxy=proxy, options=options)


def test_s3_throttling_is_retried_whatever_its_status(s3):
    for status, code in [
        (400, "Throttling"),
        (400, "SlowDown"),
        (403, "RequestThrottled"),
        (503, "SlowDown"),
    ]:
        s3.proxy.inject(s3_error(status, code), times=2)
        assert s3.store.read_ranges(WANTED) == [DATA[100:1100]], code
        assert not s3.proxy.faults


@pytest.mark.parametrize("reader", ["corpus", "input"])
def test_an_expired_token_is_replaced_by_the_one_that_is_on_disk_by_then(s3, tmp_path, monkeypatch, reader):
    def store_key(key):
        (tmp_path / "keys").write_text(
            f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n"
        )

    def read():
        if reader == "corpus":
            return s3.store.read_ranges([Range("shard.tar", 0, len(DATA))])[0]
        with open_remote(s3.store.path("shard.tar"), s3.options) as file:
            return file.read()

    def refuse_the_old_key(headers):
        if "old-key" in headers["Authorization"]:
            store_key(KEY)
            return s3_error(400, "ExpiredToken")

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    store_key("old-key")
    s3.proxy.judge = refuse_the_old_key
    assert read() == DATA
    assert KEY in (tmp_path / "keys").read_text()


def test_a_token_that_stays_expired_is_named_and_costs_few_new_clients(s3, monkeypatch):
    import s3fs

    made, real = [], s3fs.S3FileSystem.__init__
    monkeypatch.setattr(s3fs.S3FileSystem, "__init__", lambda fs, **given: made.append(real(fs, **given)))
    monkeypatch.setattr(server, "RENEWAL_SECONDS", 3600)
    monkeypatch.setattr(server, "_processes", dict(server._processes) | {os.getpid(): server._Process()})
    s3.proxy.inject(s3_error(400, "ExpiredToken"), times=100)
    with pytest.raises(DataError, match=r"400 ExpiredToken, after 6 tries\. Renew the credentials"):
        s3.store.read_ranges([Range("shard.tar", 100 * number, 9) for number in range(8)])
    assert len(made) == 2


@pytest.fixture
def role(s3, monkeypatch):
    """Credentials come from a stand-in for a machine's role. Its next `slow` lookups find nothing."""
    import s3fs
    from aiobotocore.credentials import AioCredentialResolver, AioCredentials

    async def look_up(_):
        role.slow -= 1
        return None if role.slow >= 0 else AioCredentials(KEY, SECRET)

    role = SimpleNamespace(slow=0, new_process=s3fs.S3FileSystem.clear_instance_cache)
    monkeypatch.setattr(AioCredentialResolver, "load_credentials", look_up)
    role.new_process()
    return role


def test_a_slow_lookup_of_the_role_is_repeated_once_the_store_has_been_reached(s3, role):
    assert s3.store.read("shard.tar") == DATA
    role.new_process()
    role.slow = 3
    assert s3.store.read_ranges(WANTED) == [DATA[100:1100]]
    assert role.slow < 0


def test_missing_credentials_are_named_at_once_and_looked_up_again_by_the_next_call(s3, role):
    role.slow = 100
    with pytest.raises(DeniedError, match=r"Unable to locate credentials\. Check the credentials"):
        s3.store.read("shard.tar")
    assert role.slow == 99
    role.slow = 0
    assert s3.store.read("shard.tar") == DATA


@pytest.mark.parametrize(("given", "seconds"), [({}, 60), ({"read_timeout": 300}, 300)])
def test_s3_waits_as_long_as_documented(s3, bucket, given, seconds):
    fs, _ = server.RemoteClient(bucket, s3.options | {"config_kwargs": given}).open()
    assert fs.s3.meta.config.read_timeout == seconds


def send(folder, name, request):
    if not (folder / name).is_file():
        return Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
    data = (folder / name).read_bytes()
    return Response(data).make_conditional(request, accept_ranges=True, complete_length=len(data))


@pytest.fixture
def folder(tmp_path):
    write_corpus(tmp_path, DOCUMENTS)
    (tmp_path / "shard.tar").write_bytes(DATA)
    return tmp_path


@pytest.fixture
def google(folder, monkeypatch):
    # Without this, gcsfs may ask the machine's metadata service.
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    monkeypatch.delenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", raising=False)
    import gcsfs

    def refuse(*_, **__):
        raise AssertionError("gcsfs's default class was opened. It uses gRPC, which aborts forked workers.")

    # The class that users get stays the default. Opening it fails the test, before it can call Google.
    assert fsspec.get_filesystem_class("gs") is gcsfs.GCSFileSystem is not gcsfs.core.GCSFileSystem
    monkeypatch.setattr(gcsfs.GCSFileSystem, "__init__", refuse)

    def answer(request):
        return send(folder, request.path.partition("/o/corpus/")[2], request)

    with serve_app(answer) as upstream, Proxy(upstream) as proxy:
        options = {"token": "anon", "endpoint_url": proxy.url, "project": "none"}
        yield SimpleNamespace(store=open_store("gs://bucket/corpus", options), proxy=proxy, options=options)


def test_a_corpus_is_read_from_google(google):
    corpus = Corpus("gs://bucket/corpus", storage_options=google.options)
    corpus.verify()
    assert [ids.tolist() for ids in corpus] == DOCUMENTS


def test_forked_workers_read_from_google_after_their_parent_has(google):
    stream = TokenStream("gs://bucket/corpus", Pack(32, batch_size=1), storage_options=google.options)
    expected = [batch["input_ids"].tolist() for batch in stream]
    assert len(expected) == len(stream) > 2
    stream.set_epoch(0)
    loader = stream.loader(num_workers=2, multiprocessing_context="fork", timeout=60)
    assert [batch["input_ids"].tolist() for batch in loader] == expected


def test_google_is_read_without_grpc_inside_a_chain_too(google):
    fs, path = server.RemoteClient("dir://corpus::gcs://bucket", {"gcs": google.options}).open()
    assert fs.cat_file(f"{path}/shard.tar", 100, 1100) == DATA[100:1100]


def test_googles_refusals_fail_at_once(google):
    for status, kind in [(403, DeniedError), (401, DeniedError), (404, MissingFileError)]:
        google.proxy.requests.clear()
        google.proxy.inject(
            (status, {}, json.dumps({"error": {"code": status, "message": "No."}}).encode()), 9
        )
        with pytest.raises(kind, match=r"shard\.tar"):
            google.store.read_ranges(WANTED)
        assert google.proxy.count() == 1
        google.proxy.faults.clear()


def test_a_silent_google_is_asked_again(google, monkeypatch):
    import aiohttp
    import gcsfs

    # Before 2026, gcsfs had no time-out of its own.
    monkeypatch.setattr(gcsfs.core, "DEFAULT_REQUESTS_TIMEOUT", aiohttp.ClientTimeout(), raising=False)
    monkeypatch.setattr(server, "SILENCE_SECONDS", 0.3)
    google.proxy.inject("silence")
    assert google.store.read_ranges(WANTED) == [DATA[100:1100]]
    assert not google.proxy.faults


@pytest.fixture
def hub(folder, pauses, monkeypatch):
    # huggingface_hub waits by itself for some kinds of request.
    clock = SimpleNamespace(sleep=pauses.append, time=time.time, monotonic=time.monotonic)
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)

    def entry(name):
        return {"type": "file", "path": name, "oid": "0", "size": (folder / name).stat().st_size}

    def answer(request):
        if "/resolve/main/" in request.path:
            return send(folder, request.path.partition("/resolve/main/")[2], request)
        if "/paths-info/" in request.path:
            found = [entry(name) for name in request.form.getlist("paths") if (folder / name).is_file()]
        elif "/tree/" in request.path:
            below = folder / request.path.partition("/tree/main")[2].strip("/")
            found = [entry(str(path.relative_to(folder))) for path in below.iterdir() if path.is_file()]
        else:
            found = {"id": "some/corpus"}
        return Response(json.dumps(found), mimetype="application/json")

    with serve_app(answer) as upstream, Proxy(upstream) as proxy:
        url = f"hf://datasets/some/{uuid.uuid4().hex}"
        yield SimpleNamespace(url=url, proxy=proxy, options={"endpoint": proxy.url, "token": False})


@pytest.mark.parametrize("header", [{"Retry-After": "200"}, {"RateLimit": '"api";r=0;t=200'}])
@pytest.mark.parametrize("path", ["/api/", "/resolve/"])
def test_the_hubs_rate_limit_is_waited_out(hub, pauses, header, path):
    hub.proxy.inject((429, header, b""), times=2, on=path)
    assert [ids.tolist() for ids in Corpus(hub.url, storage_options=hub.options)] == DOCUMENTS
    assert [200 <= pause <= 201 for pause in pauses] == [True, True]


def test_inputs_on_the_hub_are_listed_and_read_through_its_rate_limit(hub, pauses):
    hub.proxy.inject((429, {"Retry-After": "200"}, b""), on="/tree/")
    ((name, info),) = list_remote(f"{hub.url}/*.tar", hub.options).entries.items()
    with open_remote(f"hf://{name}", hub.options, remote_stamp(info)) as file:
        assert file.read() == DATA
    assert [200 <= pause <= 201 for pause in pauses] == [True]


def test_a_web_servers_wait_is_respected_up_to_ten_minutes_and_its_limit_is_named(folder, pauses):
    with serve_folder(folder) as upstream, Proxy(upstream) as proxy:
        for wait in ("30", "86400", "soon"):
            proxy.inject((429, {"Retry-After": wait}, b""))
        proxy.inject((503, {"RateLimit": '"resolvers";r=17;t=200'}, b""))
        proxy.inject(429, times=2)
        with pytest.raises(DataError, match=r"answered 429, after 6 tries\. The server limits its rate"):
            open_store(proxy.url).read_ranges(WANTED)
    assert [round(pause) for pause in pauses[:4]] == [30, 600, 0, 0]
