"""A loopback proxy that adds delay and faults to an HTTP or S3 server.

Benchmarks give it a process of its own: `python -m support.proxy UPSTREAM DELAY` prints its address, and
serves until its standard input closes.
"""

import contextlib
import http.client
import socket
import struct
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_NOT_PASSED_ON = {"connection", "content-length", "expect", "transfer-encoding"}


class Proxy(ThreadingHTTPServer):
    """Use it in a `with` block. `requests` lists the method, path and range of all that arrived."""

    request_queue_size = 256

    def __init__(self, upstream, delay=0.0):
        self.upstream = urlsplit(upstream)
        if self.upstream.hostname != "127.0.0.1":
            raise ValueError(f"{upstream} is not on loopback")
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.delay = delay
        self.requests = []
        self.faults = []
        #: Given the headers of each request that has no fault, it may return one.
        self.judge = lambda headers: None
        self.lock = threading.Lock()

    def inject(self, fault, times=1, on=".tar", method=None):
        """Spoil the next `times` requests whose path holds `on`, of one method or of any. A fault is one of:

        a number     answer with that status
        a tuple      answer with that status, dict of headers and body
        "reset"      reset the connection
        "silence"    send nothing until the client hangs up
        "cut"        promise the whole body, send half and hang up
        "stall"      promise the whole body, send half and wait until the client hangs up
        "short"      send half the body as if that were all of it
        "no-range"   ignore the Range header
        a function   call it, then answer properly
        None         answer properly, which lets a later fault hit a later request
        """
        with self.lock:
            self.faults += [(on, method, fault)] * times

    def count(self, on=".tar"):
        return sum(on in path for _, path, _ in self.requests)

    def arrive(self, method, path, wanted):
        with self.lock:
            self.requests.append((method, path, wanted))
            for number, (on, only, _) in enumerate(self.faults):
                if on in path and only in (None, method):
                    return self.faults.pop(number)[2]
        return None

    def handle_error(self, request, client_address):
        # Clients hang up at any moment: some tests kill them.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.arrive(self.command, self.path, self.headers.get("Range"))
        fault = fault or self.server.judge(self.headers)
        time.sleep(self.server.delay)
        if callable(fault):
            fault()
        if isinstance(fault, int):
            self.answer(fault, [], b"", 0)
        elif isinstance(fault, tuple):
            status, headers, content = fault
            self.answer(status, headers.items(), b"" if self.command == "HEAD" else content, len(content))
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            self.close_connection = True
        elif fault == "silence":
            self.rfile.read()
            self.close_connection = True
        else:
            self.forward(body, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def forward(self, body, fault):
        dropped = _NOT_PASSED_ON | ({"range"} if fault == "no-range" else set())
        headers = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream.netloc)) as upstream:
            upstream.request(self.command, self.path, body or None, headers)
            reply = upstream.getresponse()
            content = reply.read()
        promised = int(reply.headers.get("Content-Length", len(content)))
        if fault in ("cut", "stall", "short"):
            content = content[: len(content) // 2]
        if fault == "short":
            promised = len(content)
        self.close_connection |= fault in ("cut", "stall")
        self.answer(reply.status, reply.getheaders(), content, promised)
        if fault == "stall":
            self.rfile.read()

    def answer(self, status, headers, content, promised):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in _NOT_PASSED_ON:
                self.send_header(name, value)
        self.send_header("Content-Length", str(promised))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        """`Proxy.requests` is the log."""


if __name__ == "__main__":
    with Proxy(sys.argv[1], float(sys.argv[2])) as proxy:
        print(proxy.url, flush=True)
        sys.stdin.read()
