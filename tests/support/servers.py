"""An S3 server and a web server on loopback.

S3 is moto's, unless TOKENFEED_TEST_S3 holds the address of another server that is already running.
"""

import atexit
import contextlib
import functools
import logging
import os
import subprocess
import sys
import threading
import uuid
from pathlib import Path
from urllib.parse import urlsplit

KEY, SECRET = "dummy-key-id", "dummy/secret+value"

_MOTO = """
import logging, sys
from moto.server import create_backend_app
from werkzeug.serving import make_server
from threading import Thread

logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
Thread(target=server.serve_forever, daemon=True).start()
print(f"http://127.0.0.1:{server.port}", flush=True)
sys.stdin.read()
"""


def s3_environment(endpoint):
    """Variables with which an S3 client can reach nothing but `endpoint`, and finds no real credentials."""
    if urlsplit(endpoint).hostname != "127.0.0.1":
        raise ValueError(f"{endpoint} is not on loopback")
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


@functools.cache
def s3_endpoint():
    """The S3 server's address. The first call starts moto, which ends with this process."""
    if given := os.environ.get("TOKENFEED_TEST_S3"):
        return given
    server = subprocess.Popen(
        [sys.executable, "-c", _MOTO],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | s3_environment("http://127.0.0.1"),
    )
    atexit.register(lambda: (server.kill(), server.communicate()))
    return server.stdout.readline().strip()


def new_bucket():
    """The URL of an empty prefix. Set `s3_environment(s3_endpoint())` first."""
    return f"s3://{_bucket_name()}/{uuid.uuid4().hex}"


@functools.cache
def _bucket_name():
    import s3fs

    name = f"tokenfeed-{uuid.uuid4().hex[:12]}"
    s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=s3_endpoint()).mkdir(name)
    return name


def copy_corpus(source, target):
    """Copy every file of one folder or URL to another."""
    from tokenfeed.shards.storage.opening import open_store

    source, target = open_store(source), open_store(target)
    for name in source.names(""):
        target.write(name, source.read(name))


def serve_folder(folder, allow=lambda request: True):
    """`serve_app` for the files of a folder. It answers 403 unless `allow` accepts the request."""
    from werkzeug import Response
    from werkzeug.utils import send_from_directory

    def answer(request):
        if not allow(request):
            return Response(status=403)
        return send_from_directory(Path(folder), request.path.lstrip("/"), request.environ)

    return serve_app(answer)


@contextlib.contextmanager
def serve_app(answer):
    """Yield the address of a web server, where `answer` turns each werkzeug request into a response."""
    from werkzeug import Request
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, Request.application(answer), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
