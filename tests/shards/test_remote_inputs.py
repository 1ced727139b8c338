"""A build's remote inputs survive a bad network, and are never put together from two versions of a file."""

import gzip
import io
import random
import zipfile
from types import SimpleNamespace

import aiohttp
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from werkzeug import Response

from support.proxy import Proxy
from support.servers import s3_endpoint, serve_app, serve_folder
from support.vocabularies import resolved
from tokenfeed.shards import DataError
from tokenfeed.shards.storage import client as server
from tokenfeed.shards.storage.opening import open_store
from tokenfeed.tools import build
from tokenfeed.tools.inputs import remote
from tokenfeed.tools.inputs.remote import list_remote, open_remote, remote_stamp

pytestmark = pytest.mark.usefixtures("quick_retries")

DATA = random.Random(0).randbytes(300_007)
TEXTS = [f"Line {number} of the input." for number in range(3000)]
LINES = "".join(f"{text}\n" for text in TEXTS).encode()


@pytest.fixture(params=["s3", "web"])
def site(request, tmp_path):
    """`write` stores a file, which is then below `url` through `proxy`."""
    if request.param == "s3":
        url = request.getfixturevalue("bucket")
        with Proxy(s3_endpoint()) as proxy:
            options = {"endpoint_url": proxy.url}
            yield SimpleNamespace(url=url, options=options, proxy=proxy, write=open_store(url).write)
    else:
        with serve_folder(tmp_path / "site") as upstream, Proxy(upstream) as proxy:
            yield SimpleNamespace(
                url=proxy.url, options={}, proxy=proxy, write=open_store(tmp_path / "site").write
            )


def fetch(url, options=None, stamp=None):
    with open_remote(url, options, stamp) as file:
        return b"".join(iter(lambda: file.read(70_001), b""))


def built_texts(url, options, out):
    corpus = build(url, out, tokenizer=resolved("trained"), storage_options=options, workers=1)
    return corpus.load_tokenizer().decode_batch([ids[:-1].tolist() for ids in corpus])


def as_parquet():
    pq.write_table(pa.table({"text": TEXTS}), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"), [("in.txt", LINES), ("in.parquet", as_parquet())], ids=["text", "parquet"]
)
def test_a_build_outlasts_faults_in_listing_and_in_reading(site, tmp_path, name, content):
    site.write(name, content)
    for fault in (503, 503, "reset", "reset"):
        site.proxy.inject(fault, on=f"/{name}")
    for fault in (429, 500, "cut", "reset", "cut"):
        site.proxy.inject(fault, on=f"/{name}", method="GET")
    assert built_texts(f"{site.url}/{name}", site.options, tmp_path / "out") == TEXTS
    assert not site.proxy.faults


@pytest.mark.parametrize("site", ["s3"], indirect=True)
@pytest.mark.parametrize("pattern", ["/*/*.txt", "/[ab]/i?.txt", "/**/*.txt", ""])
def test_a_listing_that_fails_leaves_no_file_out(site, tmp_path, pattern):
    site.write("a/in.txt", b"one")
    site.write("b/in.txt", b"two")
    deepest = "%2Fb%2F" if pattern in ("/*/*.txt", "/[ab]/i?.txt") else "list-type"
    site.proxy.inject(503, times=2, on=deepest)
    assert built_texts(site.url + pattern, site.options, tmp_path / "a") == ["one", "two"]
    site.proxy.inject(403, times=100, on=deepest)
    with pytest.raises(DataError, match="cannot be listed: the server answered 403"):
        built_texts(site.url + pattern, site.options, tmp_path / "b")


def test_a_build_that_gives_up_names_the_file_and_the_cause(site, tmp_path):
    site.write("in.txt", LINES)
    for method, action in [(None, "listed"), ("GET", "read")]:
        site.proxy.faults.clear()
        site.proxy.inject(503, times=100, on="/in.txt", method=method)
        with pytest.raises(
            DataError, match=rf"^\S+/in\.txt cannot be {action}: the server answered 503, after 6"
        ):
            built_texts(f"{site.url}/in.txt", site.options, tmp_path / "out")


@pytest.mark.parametrize("chain", ["{}/in.txt", "zip://in.txt::{}/in.zip"])
def test_a_download_may_take_longer_than_aiohttps_limit(tmp_path, monkeypatch, chain):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.01))
    (tmp_path / "in.txt").write_bytes(LINES)
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        archive.writestr("in.txt", LINES)
    fsspec.get_filesystem_class("http").clear_instance_cache()
    with serve_folder(tmp_path) as upstream, Proxy(upstream, delay=0.03) as proxy:
        assert built_texts(chain.format(proxy.url), None, tmp_path / "out") == TEXTS


@pytest.mark.parametrize("site", ["web"], indirect=True)
def test_each_break_costs_only_the_missing_bytes_and_progress_renews_the_tries(site, monkeypatch):
    monkeypatch.setattr(server, "SILENCE_SECONDS", 0.5)
    site.write("file", DATA)
    site.proxy.inject("stall", on="file")
    site.proxy.inject("short", times=12, on="file")
    assert fetch(f"{site.url}/file") == DATA
    starts = [int(wanted[6:-1]) for _, _, wanted in site.proxy.requests if wanted]
    assert len(starts) >= 12 and starts == sorted(set(starts))


@pytest.mark.parametrize("site", ["s3"], indirect=True)
def test_a_bucket_is_read_at_its_real_block_size_through_faults_and_can_seek(site):
    data = DATA * 60
    site.write("file", data)
    for fault in (None, "cut", "short", 503):
        site.proxy.inject(fault, on="file", method="GET")
    with open_remote(f"{site.url}/file", site.options) as file:
        assert b"".join(iter(lambda: file.read(1 << 20), b"")) == data
        assert (file.seek(-5, 2), file.read(9), file.seek(3), file.read(2)) == (
            len(data) - 5,
            data[-5:],
            3,
            data[3:5],
        )
    assert not site.proxy.faults


@pytest.mark.parametrize(
    "new", [DATA[::-1], DATA + b"more", DATA[:9]], ids=["same size", "longer", "shorter"]
)
def test_a_file_that_changes_while_it_is_read_is_refused(site, monkeypatch, new):
    monkeypatch.setattr(remote, "_READ_AHEAD_BYTES", 1000)
    site.write("file", DATA)
    if site.url.startswith("http"):
        site.proxy.inject("stall", on="file")
        monkeypatch.setattr(server, "SILENCE_SECONDS", 0.2)
    with (
        pytest.raises(DataError, match="file changed while it was read"),
        open_remote(f"{site.url}/file", site.options) as file,
    ):
        assert file.read(10) == DATA[:10]
        site.write("file", new)
        file.read()


@pytest.mark.parametrize("site", ["s3"], indirect=True)
def test_a_file_that_changed_since_it_was_listed_is_refused(site):
    site.write("file", DATA)
    (listed,) = list_remote(site.url, None).entries.values()
    assert fetch(f"{site.url}/file", site.options, remote_stamp(listed)) == DATA
    site.write("file", DATA[::-1])
    with pytest.raises(DataError, match="file changed while it was read"):
        fetch(f"{site.url}/file", site.options, remote_stamp(listed))


@pytest.mark.parametrize("headers", [{}, {"ETag": '"1"'}, {"ETag": '"1"', "Content-Encoding": "gzip"}])
@pytest.mark.parametrize("second", [DATA, DATA[::-1]], ids=["same", "changed"])
def test_without_ranges_a_download_starts_over_and_compares_what_it_had(monkeypatch, headers, second):
    monkeypatch.setattr(server, "SILENCE_SECONDS", 0.3)
    bodies = [gzip.compress(body) if "Content-Encoding" in headers else body for body in (DATA, second)]

    def answer(request):
        return Response(bodies.pop(0) if len(bodies) > 1 else bodies[0], headers=headers)

    with serve_app(answer) as upstream, Proxy(upstream) as proxy:
        proxy.inject("stall", on="file")
        if second is DATA:
            assert fetch(f"{proxy.url}/file") == DATA
        else:
            with pytest.raises(DataError, match="file changed while it was read"):
                fetch(f"{proxy.url}/file")
