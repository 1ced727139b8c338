import functools

import pytest
import tenacity

from support.servers import new_bucket, s3_endpoint, s3_environment
from tokenfeed.shards.storage import retry


@pytest.fixture(autouse=True, scope="session")
def botocore_parses_its_models_once():
    """Each new S3 client would parse the same megabytes of JSON, which describe the AWS services."""
    from botocore.loaders import JSONFileLoader

    load_file = functools.cache(JSONFileLoader().load_file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JSONFileLoader, "load_file", staticmethod(load_file))
        yield


@pytest.fixture
def bucket(monkeypatch):
    """The URL of an empty prefix on the S3 server, which the environment then points to."""
    for name, value in s3_environment(s3_endpoint()).items():
        monkeypatch.setenv(name, value)
    return new_bucket()


@pytest.fixture
def quick_retries(monkeypatch):
    """Six tries, without the minute of waiting."""
    monkeypatch.setattr(retry, "TRIES", 6)
    monkeypatch.setattr(retry, "BACKOFF", tenacity.wait_fixed(0.001))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that each retry would have waited. None of them waits."""
    asked, real = [], retry.pause
    monkeypatch.setattr(retry, "pause", lambda state: asked.append(real(state)) or 0)
    return asked
