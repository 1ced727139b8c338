"""A remote file as a binary stream that goes on where a transfer broke."""

import contextlib
import io
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import fsspec.asyn
import xxhash

from .errors import DataError
from .listing import remote_stamp
from .storage.client import RemoteClient, wait_for
from .storage.urls import is_http

_READ_AHEAD_BYTES = 8 << 20


@contextlib.contextmanager
def open_remote(
    url: str, storage_options: Mapping[str, Any] | None = None, stamp: str | None = None
) -> Iterator[BinaryIO]:
    """Open a remote file for reading. The stream can seek, unless the file is on a web server.

    Args:
        url: Any fsspec URL.
        storage_options: Settings for the fsspec back end.
        stamp: The file's `remote_stamp` when it was listed. It makes sure that processes which each read
            one section of the file see the same version.

    Raises:
        DataError: The retries are used up, or the file changed. The message names the file and the cause.
    """
    server = RemoteClient(url, storage_options, reached=True)
    download = _WebDownload(server) if is_http(url) else _RangeDownload(server, stamp)
    with io.BufferedReader(download) as file:
        download.fetch(0)  # This connects, so that a file which cannot be opened fails before it is read.
        yield file
        download.finish()


class _Download(io.RawIOBase):
    """Reads through a connection, and makes a new one at the same byte when that fails."""

    def __init__(self, server: RemoteClient) -> None:
        self._server = server
        self._position = 0
        #: The file's size, or -1 while it is not known.
        self._size = -1
        #: The open file or HTTP reply, or None when there is none.
        self._connection: Any = None

    def finish(self) -> None:
        """Check, after the last read, that all bytes came from one version of the file."""

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self.fetch(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def fetch(self, size: int) -> bytes:
        """Up to `size` bytes from the present position, which does not move."""
        return self._server.request("read", lambda: self._attempt(size))

    def _attempt(self, size: int) -> bytes:
        try:
            if self._connection is None:
                self._connect()
            data = self._receive(size) if size else b""
            if size and not data and self._position < self._size:
                raise ConnectionError(f"the transfer ended at byte {self._position:,} of {self._size:,}")
            return data
        except BaseException:
            self._disconnect()
            raise

    def _changed(self) -> DataError:
        return DataError(f"{self._server.url} changed while it was read. Run again once it is complete.")

    @abstractmethod
    def _connect(self) -> None: ...

    @abstractmethod
    def _receive(self, size: int) -> bytes: ...

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            self._hang_up(connection)

    def _hang_up(self, connection: Any) -> None:
        connection.close()


class _RangeDownload(_Download):
    """A file in a bucket, or on other storage that serves any range of bytes."""

    def __init__(self, server: RemoteClient, stamp: str | None) -> None:
        super().__init__(server)
        self._stamp = stamp

    def finish(self) -> None:
        self._server.request("read", self._look_again)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def _connect(self) -> None:
        # An archive's file system closes when it is dropped, so this object holds on to it.
        self._fs, self._path = self._server.open()
        self._fs.invalidate_cache(self._path)
        self._connection = self._fs.open(self._path, "rb", block_size=_READ_AHEAD_BYTES)
        self._compare(getattr(self._connection, "details", None) or self._fs.info(self._path))

    def _look_again(self) -> None:
        self._fs = self._server.open()[0] if self._fs.cachable else self._fs
        self._fs.invalidate_cache(self._path)
        self._compare(self._fs.info(self._path))

    def _compare(self, info: Mapping[str, Any]) -> None:
        # Some servers quote an ETag in one kind of reply and not in another.
        stamps = {stamp.replace('"', "") for stamp in (self._stamp, remote_stamp(info)) if stamp}
        if len(stamps) > 1 or self._size not in (-1, info["size"]):
            raise self._changed()
        self._stamp, self._size = self._stamp or remote_stamp(info), info["size"]

    def _receive(self, size: int) -> bytes:
        if self._connection.tell() != self._position:
            self._connection.seek(self._position)
        try:
            data: bytes = self._connection.read(size)
        except OSError as error:
            if type(error).__name__ == "FileExpired":  # s3fs notices a change by itself.
                raise self._changed() from None
            raise
        return data


class _WebDownload(_Download):
    """A file on a web server, read as one long reply, since not every server serves ranges."""

    def __init__(self, server: RemoteClient) -> None:
        super().__init__(server)
        #: The first reply's ETag or date, if it had one.
        self._version: str | None = None
        #: Whether to ask for only the missing bytes after a break. That is safe if a change would show.
        self._by_range = False
        self._received = xxhash.xxh3_64()

    def _connect(self) -> None:
        wait_for(self._ask(*self._server.open()))

    async def _ask(self, fs: Any, url: str) -> None:
        rest = {"Range": f"bytes={self._position}-"} if self._position and self._by_range else {}
        options = fs.kwargs | {"headers": fs.kwargs["headers"] | rest}
        reply = self._connection = await (await fs.set_session()).get(fs.encode_url(url), **options)
        if reply.status != 416 or not rest:
            reply.raise_for_status()
        version = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
        if not self._position:
            # aiohttp undoes a Content-Encoding, and the reply's length then says nothing about the file.
            plain = reply.headers.get("Content-Encoding", "identity") == "identity"
            self._size = int(reply.headers.get("Content-Length", -1)) if plain else -1
            self._version, self._by_range = version, version is not None and self._size > 0
        elif reply.status == 200:
            if version != self._version or self._size not in (-1, reply.content_length or self._size):
                raise self._changed()
            await self._skip_received()
        else:
            expected = rf"bytes {self._position}-\d+/{self._size}"
            if version != self._version or not re.fullmatch(expected, reply.headers.get("Content-Range", "")):
                # The whole file will show whether it has changed, or the server only mishandles ranges.
                self._by_range = False
                raise ConnectionError("the server did not send the rest of the same file")

    async def _skip_received(self) -> None:
        """The reply starts at byte 0. Pass over the bytes that arrived before, which must be the same."""
        again, left = xxhash.xxh3_64(), self._position
        while left and (data := await self._connection.content.read(min(left, _READ_AHEAD_BYTES))):
            again.update(data)
            left -= len(data)
        if again.digest() != self._received.digest():
            raise self._changed()

    def _receive(self, size: int) -> bytes:
        data: bytes = wait_for(self._connection.content.read(size))
        self._received.update(data)
        return data

    def _hang_up(self, connection: Any) -> None:
        # Waiting for the event loop here could hang, as the garbage collector may close a file at any time.
        fsspec.asyn.get_loop().call_soon_threadsafe(connection.close)
