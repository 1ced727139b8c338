"""What a remote store does when the network or the server fails."""

import random
import socket
import threading
import traceback
from types import SimpleNamespace
from unittest.mock import Mock

import aiohttp
import pytest

from support.corpora import make_documents, write_corpus
from support.proxy import Proxy
from support.servers import KEY, SECRET, s3_endpoint, serve_folder
from tokenfeed.shards import Corpus, DataError, TokenfeedError
from tokenfeed.shards.storage import retry
from tokenfeed.shards.storage.client import RemoteClient
from tokenfeed.shards.storage.opening import open_store
from tokenfeed.shards.storage.store import DeniedError, MissingFileError, Range
from tokenfeed.shards.storage.urls import scrub, without_credentials

pytestmark = pytest.mark.usefixtures("quick_retries")

DATA = bytes(number * 7 % 251 for number in range(5003))
WANTED = [Range("shard.tar", 100, 1000)]
TRIES = 6
REAL_TRIES, REAL_BACKOFF = retry.TRIES, retry.BACKOFF


@pytest.fixture(params=["s3", "s3 signed", "web"])
def remote(request, tmp_path):
    """A store that holds `shard.tar`, behind a proxy. `impatient` is the same with a short time-out.

    With "s3 signed", both have read from the file already, and so have a signed request to use again.
    """
    if request.param != "web":
        url = request.getfixturevalue("bucket")
        open_store(url).write("shard.tar", DATA)
        with Proxy(s3_endpoint()) as proxy:
            options = {"endpoint_url": proxy.url, "key": KEY, "secret": SECRET}
            impatient = open_store(url, options | {"config_kwargs": {"read_timeout": 1}})
            store = open_store(url, options)
            for each in (store, impatient) if request.param == "s3 signed" else ():
                each.read_ranges(WANTED)
                proxy.requests.clear()
            yield SimpleNamespace(store=store, impatient=impatient, proxy=proxy)
    else:
        (tmp_path / "shard.tar").write_bytes(DATA)
        with serve_folder(tmp_path) as upstream, Proxy(upstream) as proxy:
            options = {"client_kwargs": {"timeout": aiohttp.ClientTimeout(sock_read=1)}}
            impatient = open_store(proxy.url, options)
            yield SimpleNamespace(store=open_store(proxy.url), impatient=impatient, proxy=proxy)


def test_each_passing_fault_is_retried(remote):
    for fault in ("reset", "cut", "short", 408, 429, 500, 502, 503, 504):
        remote.proxy.inject(fault, times=2)
        assert remote.store.read_ranges(WANTED) == [DATA[100:1100]], fault
        assert not remote.proxy.faults


def test_a_silent_server_times_out_and_is_asked_again(remote):
    assert remote.store.read("shard.tar") == DATA
    remote.proxy.inject("silence")
    remote.proxy.inject("stall")
    assert remote.impatient.read_ranges(WANTED) == [DATA[100:1100]]
    assert not remote.proxy.faults


def test_whole_reads_and_probes_are_retried_too(remote):
    remote.proxy.inject("cut")
    assert remote.store.read("shard.tar") == DATA
    remote.proxy.inject(503, times=2)
    assert remote.store.exists("shard.tar")
    assert remote.proxy.count() == 5


@pytest.mark.parametrize("remote", ["s3"], indirect=True)
def test_writes_listings_and_deletions_are_retried(remote):
    store, proxy = remote.store, remote.proxy
    proxy.inject(503, on="new.tar")
    proxy.inject("reset", on="new.tar")
    store.write("new.tar", DATA)
    proxy.inject(500, on="list-type")
    assert store.names("") == ["new.tar", "shard.tar"]
    proxy.inject(429)
    store.delete("shard.tar")
    assert (store.names(""), store.read("new.tar"), proxy.faults) == (["new.tar"], DATA, [])


def test_a_lasting_fault_ends_in_an_error_that_names_the_shard(remote):
    remote.proxy.inject(503, times=100)
    with pytest.raises(DataError, match=f"shard.tar cannot be read: the server answered 503, after {TRIES}"):
        remote.store.read_ranges(WANTED)
    assert remote.proxy.count() == TRIES


def test_replies_that_stay_short_are_never_passed_on(remote):
    assert remote.store.exists("shard.tar")
    remote.proxy.inject("short", times=100)
    with pytest.raises(DataError, match=r"shard\.tar cannot be read: the reply held 500 of 1,000 bytes"):
        remote.store.read_ranges(WANTED)


@pytest.mark.parametrize("remote", ["s3", "web"], indirect=True)
def test_a_refusal_fails_at_once(remote):
    for status, kind in [(403, DeniedError), (401, DeniedError), (404, MissingFileError), (400, DataError)]:
        remote.proxy.requests.clear()
        remote.proxy.inject(status)
        with pytest.raises(kind, match=r"shard\.tar"):
            remote.store.read_ranges(WANTED)
        assert remote.proxy.count() == 1


def test_a_refusal_is_not_taken_for_a_missing_file(remote):
    remote.proxy.inject(403)
    with pytest.raises(DeniedError):
        remote.store.exists("shard.tar")


@pytest.mark.parametrize("remote", ["s3"], indirect=True)
def test_a_write_to_a_missing_bucket_says_so(remote):
    remote.proxy.inject(404)
    with pytest.raises(DataError, match=r"new\.tar cannot be written: .* Check that the bucket exists"):
        remote.store.write("new.tar", DATA)


def test_a_server_that_ignores_ranges_is_named_as_the_cause(remote):
    remote.proxy.inject("no-range")
    with pytest.raises(DataError, match=r"shard\.tar cannot be read: the server ignores Range headers"):
        remote.store.read_ranges(WANTED)


def test_a_short_reply_for_any_whole_file_is_not_taken_for_damage(bucket):
    documents = make_documents([5, 70, 9])
    write_corpus(bucket, documents)
    with Proxy(s3_endpoint()) as proxy:
        for name in ("manifest.json", "tokenizer/", "tables/", "index/", "shards/"):
            proxy.inject("short", on=name)
        Corpus(bucket, storage_options={"endpoint_url": proxy.url}).verify()
        assert not proxy.faults


def test_the_ranges_of_one_call_are_in_flight_together(remote):
    # No request is answered until all have arrived.
    all_arrived = threading.Barrier(32, timeout=60)
    remote.proxy.inject(all_arrived.wait, times=32)
    found = remote.store.read_ranges([Range("shard.tar", 100 * number, 50) for number in range(32)])
    assert found == [DATA[100 * number :][:50] for number in range(32)]
    assert not all_arrived.broken


def test_neighbouring_ranges_take_one_request(remote):
    remote.store.read_ranges([Range("shard.tar", 10 * number, 10) for number in range(32)])
    assert [wanted for _, _, wanted in remote.proxy.requests] == ["bytes=0-319"]


def test_a_web_address_that_never_answered_fails_sooner():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(DataError, match=r"manifest\.json cannot be read: .* after 4 tries"):
            Corpus(f"http://127.0.0.1:{deaf.getsockname()[1]}/corpus")


def test_pauses_grow_and_leave_the_seeded_generator_alone(monkeypatch, pauses):
    monkeypatch.setattr(retry, "TRIES", REAL_TRIES)
    monkeypatch.setattr(retry, "BACKOFF", REAL_BACKOFF)
    before = random.getstate()
    with pytest.raises(DataError, match="reset by peer, after 11 tries"):
        RemoteClient("memory://a", None, reached=True).request(
            "read", Mock(side_effect=OSError("reset by peer"))
        )
    assert pauses[0] <= 0.1 < 1 <= pauses[5] <= pauses[9]
    assert 40 < sum(pauses[:10]) < 90
    assert random.getstate() == before


def shown_by(action):
    """All that a failure could put in a log."""
    with pytest.raises(TokenfeedError) as caught:
        action()
    assert caught.value.__context__ is None or caught.value.__suppress_context__
    return "".join(traceback.format_exception(caught.value.with_traceback(None)))


def test_credentials_in_a_web_address_are_sent_and_never_shown(tmp_path):
    def allow(request):
        login = request.authorization
        return login and login.password == "pass-word" and request.args.get("sig") == "sig+nature"

    documents = make_documents([5, 70, 9])
    write_corpus(tmp_path, documents)
    with serve_folder(tmp_path, allow) as upstream, Proxy(upstream) as proxy:
        url = proxy.url.replace("://", "://reader:pass-word@") + "/?v=1&sig=sig%2Bnature"
        corpus = Corpus(url)
        assert [ids.tolist() for ids in corpus] == documents
        shown = [repr(corpus), corpus.url, shown_by(lambda: Corpus(url.replace("word", "wrong")))]
        for fault in (403, 404, 503, "reset", "cut"):
            proxy.faults.clear()
            proxy.inject(fault, times=100)
            shown.append(shown_by(corpus.verify))
    assert corpus.url == proxy.url
    assert [text for text in shown if proxy.url not in text or "pass-w" in text or "nature" in text] == []


@pytest.mark.parametrize("remote", ["s3", "s3 signed"], indirect=True)
@pytest.mark.parametrize("fault", [403, "reset", "cut"])
def test_s3_keys_are_never_shown(remote, fault):
    remote.proxy.inject(fault, times=100)
    shown = shown_by(lambda: remote.store.read_ranges(WANTED))
    shown += shown_by(lambda: remote.store.read("shard.tar")) + repr(remote.store)
    assert "shard.tar" in shown
    assert KEY not in shown and SECRET not in shown


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://me:pw@host.test:8443/a/b.jsonl?X-Amz-Signature=1#x", "https://host.test:8443/a/b.jsonl"),
        ("https://token@host.test/a?token", "https://host.test/a"),
        ("sftp://me:p@ss@host.test/a", "sftp://host.test/a"),
        ("s3://KEY:se/cr+et@bucket/a", "s3://bucket/a"),
        ("az://container/a?sv=1&sig=2", "az://container/a"),
        ("zip://a::simplecache::ftp://me:pw@host.test/a.zip", "zip://a::simplecache::ftp://host.test/a.zip"),
        ("http://me:pw@[::1]:80/a", "http://[::1]:80/a"),
        *(
            (harmless, harmless)
            for harmless in [
                "s3://bucket/part-?.jsonl",
                "http://host.test:9000/a@b",
                "hf://datasets/org/name@main/a",
                "abfs://container@account.test/a",
                "data/me:pw@what?a=b",
            ]
        ),
    ],
)
def test_without_credentials(given, shown):
    assert without_credentials(given) == shown


def test_another_librarys_message_loses_the_secrets_that_it_quotes():
    options = {"headers": {"Authorization": "Bearer abc\n"}, "client_kwargs": {"region_name": "north"}}
    text = "north: bad header 'Bearer abc\\n', login open/sesame, at https://host.test/a?sig=other"
    assert (
        scrub(text, "ftp://me:open%2Fsesame@host.test/", options)
        == "north: bad header '***', login ***, at https://host.test/a"
    )
