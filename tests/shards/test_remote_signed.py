"""A shard's blocks share one signed S3 request, which is the one that s3fs would send for each."""

import json
import re
import shlex
import sys
from types import SimpleNamespace

import pytest
from aiobotocore.httpsession import AIOHTTPSession
from botocore.auth import SigV4Auth
from werkzeug import Response

from support.proxy import Proxy
from support.servers import KEY, SECRET, s3_endpoint, serve_app
from tokenfeed.shards import DataError
from tokenfeed.shards.storage import signed
from tokenfeed.shards.storage.opening import open_store
from tokenfeed.shards.storage.store import DeniedError, MissingFileError, Range

pytestmark = pytest.mark.usefixtures("quick_retries")

DATA = bytes(number * 7 % 251 for number in range(5003))
ROLE = """<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>role-key</AccessKeyId>
<SecretAccessKey>secret</SecretAccessKey><SessionToken>role-token</SessionToken>
<Expiration>2099-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"""


@pytest.fixture
def s3(bucket, monkeypatch):
    """`open` gives a store behind the proxy. `signings` has the URL of each request that botocore signs."""
    open_store(bucket).write("shard.tar", DATA)
    signings, real = [], SigV4Auth.add_auth
    monkeypatch.setattr(SigV4Auth, "add_auth", lambda *given: signings.append(given[1].url) or real(*given))
    with Proxy(s3_endpoint()) as proxy:

        def open_(**options):
            return open_store(bucket, {"endpoint_url": proxy.url} | options)

        yield SimpleNamespace(open=open_, proxy=proxy, signings=signings)


def read(store, start=100):
    assert store.read_ranges([Range("shard.tar", start, 50)]) == [DATA[start : start + 50]]


def answer(headers):
    """A reply from the proxy itself, for credentials that the server does not know."""
    first, last = map(int, re.findall(r"\d+", headers["Range"]))
    return 206, {}, DATA[first : last + 1]


def test_a_file_is_signed_for_once_until_the_signature_is_old(s3, monkeypatch):
    store, starts = s3.open(), range(0, 4000, 100)
    found = store.read_ranges([Range("shard.tar", start, 50) for start in starts])
    assert found == [DATA[start : start + 50] for start in starts]
    s3.signings.clear()
    for start in (7, 4953):
        read(store, start)
    assert (s3.signings, s3.proxy.count()) == ([], 42)

    later = signed.time.monotonic() + signed.REUSE_SECONDS
    monkeypatch.setattr(signed, "time", SimpleNamespace(monotonic=lambda: later))
    for start in (8, 9):
        read(store, start)
    assert len(s3.signings) == 1


@pytest.mark.parametrize(
    ("options", "mark"),
    [
        ({"key": "given-key", "secret": "secret", "token": "given-token"}, "given-token"),
        ({"profile": "keys"}, "Credential=profile-key/"),
        ({"profile": "process"}, "Credential=process-key/"),
        ({"profile": "role"}, "role-token"),
        ({"anon": True}, "bytes=7-56"),
        ({"requester_pays": True}, "requester"),
        ({"client_kwargs": {"region_name": "eu-north-1"}}, "/eu-north-1/s3/"),
        ({"s3_additional_kwargs": {"ExpectedBucketOwner": "123456789012"}}, "123456789012"),
    ],
    ids=["keys", "profile", "process", "role", "anonymous", "requester pays", "region", "other arguments"],
)
def test_every_request_says_what_s3fs_alone_would(s3, tmp_path, monkeypatch, options, mark):
    printed = json.dumps({"Version": 1, "AccessKeyId": "process-key", "SecretAccessKey": "secret"})
    (tmp_path / "config").write_text(
        "[profile keys]\naws_access_key_id=profile-key\naws_secret_access_key=secret\n"
        f"[profile process]\ncredential_process={shlex.join([sys.executable, '-c', f'print({printed!r})'])}\n"
        "[profile role]\nrole_arn=arn:aws:iam::123456789012:role/reader\nsource_profile=keys\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    sent = []

    def note(headers):
        # What is left is the same in any two requests: the key, the region and the other headers' values.
        varying = ("x-amz-date", "amz-sdk-invocation-id", "user-agent")
        own = {name.lower(): value for name, value in headers.items() if name.lower() not in varying}
        own["authorization"] = re.sub(r"range;|/\d{8}|Signature=\w+", "", own.get("authorization", ""))
        sent.append(own)
        return answer(headers)

    s3.proxy.judge = note
    with serve_app(lambda request: Response(ROLE)) as sts:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts)
        store, plain = (
            s3.open(**options),
            s3.open(**options, config_kwargs={"http_session_cls": AIOHTTPSession}),
        )
        for each in (store, store, plain):
            read(each, 7)
    assert sent == [sent[2]] * 3
    assert mark in str(sent[1])
    assert sum("shard.tar" in url for url in s3.signings) == (0 if "anon" in options else 2)


def test_a_bucket_in_another_region_is_followed_there_once(s3):
    def judge(headers):
        moved = 301, {"x-amz-bucket-region": "eu-north-1"}, b"<Error><Code>PermanentRedirect</Code></Error>"
        return answer(headers) if "/eu-north-1/" in headers["Authorization"] else moved

    s3.proxy.judge, store = judge, s3.open()
    for start in (1, 2, 3):
        read(store, start)
    assert s3.proxy.count() == 4


def test_a_refused_signature_is_made_anew_before_the_refusal_counts(s3):
    store = s3.open()
    for status, kind in [(403, DeniedError), (401, DeniedError), (400, DataError)]:
        read(store)
        s3.proxy.inject(status)
        read(store)
        s3.proxy.requests.clear()
        s3.proxy.inject(status, times=2)
        with pytest.raises(kind, match=f"shard.tar cannot be read: the server answered {status}"):
            read(store)
        assert s3.proxy.count() == 2
    read(store)
    s3.proxy.inject(404)
    with pytest.raises(MissingFileError, match=r"shard\.tar is missing"):
        read(store)


def test_a_wait_that_the_server_asks_for_is_kept(s3, pauses):
    read(store := s3.open())
    s3.proxy.inject((503, {"Retry-After": "30"}, b"<Error><Code>SlowDown</Code></Error>"))
    read(store)
    assert ([int(pause) for pause in pauses], s3.proxy.count()) == ([30], 3)


def test_a_token_that_expires_between_two_blocks_is_replaced(s3, tmp_path, monkeypatch):
    def store_key(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}")

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setattr("tokenfeed.shards.storage.client.RENEWAL_SECONDS", 0)
    store_key("old-key")
    s3.proxy.judge = answer
    read(store := s3.open())
    store_key(KEY)
    expired = 400, {}, b"<Error><Code>ExpiredToken</Code></Error>"
    s3.proxy.judge = lambda headers: expired if "old-key" in headers["Authorization"] else None
    read(store)


def test_concurrent_whole_reads_in_the_options_leave_ranges_to_s3fs(s3):
    store = s3.open(max_concurrency=4)
    for start in (1, 2):
        read(store, start)
    assert [wanted for _, _, wanted in s3.proxy.requests] == ["bytes=1-50", "bytes=2-51"]
