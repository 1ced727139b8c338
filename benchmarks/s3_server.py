"""Just enough of S3 to read one corpus: `python -m benchmarks.s3_server FOLDER DELAY`.

It prints its address, and serves until its standard input closes. Each reply leaves DELAY seconds after its
request came. A real server on the reader's own cores takes more CPU for a request than the reader does, which
a bucket in a cloud does not. This one holds the files in memory and checks no signature.
"""

import asyncio
import re
import sys
from pathlib import Path

#: The corpus is at `s3://bench/corpus`. The path `/count` gives the number of requests for shards so far.
URL = "s3://bench/corpus"
_RANGE = re.compile(rb"\r\nrange: bytes=(\d+)-(\d+)", re.IGNORECASE)


async def serve(folder: Path, delay: float) -> None:
    paths = (path for path in folder.rglob("*") if path.is_file())
    files = {f"/bench/corpus/{path.relative_to(folder)}".encode(): path.read_bytes() for path in paths}
    loop, count = asyncio.get_running_loop(), 0

    def reply_to(request: bytes) -> bytes:
        nonlocal count
        path = request.split(b" ", 2)[1]
        count += path.endswith(b".tar")
        status, body = b"200 OK", b"%d" % count if path == b"/count" else files.get(path)
        if body is None:
            status, body = b"404 Not Found", b"<Error><Code>NoSuchKey</Code></Error>"
        elif wanted := _RANGE.search(request):
            first, last = map(int, wanted.groups())
            status = b"206 Partial Content\r\nContent-Range: bytes %d-%d/%d" % (first, last, len(body))
            body = body[first : last + 1]
        return b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)

    class Connection(asyncio.Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:
            self.transport, self.unread = transport, b""

        def data_received(self, data: bytes) -> None:
            *requests, self.unread = (self.unread + data).split(b"\r\n\r\n")
            for request in requests:
                loop.call_later(delay, self.transport.write, reply_to(request))

    server = await loop.create_server(Connection, "127.0.0.1", 0, backlog=1024)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), float(sys.argv[2])))
