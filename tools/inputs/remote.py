"""Inputs that lie behind a URL. fsspec lists and reads them.

This file adds the three things that fsspec leaves out: a transfer that breaks is taken up where it broke, one
that ends early never passes for a whole file, and a file is never put together from two of its versions.
Every request goes through `RemoteClient`, which retries it and keeps credentials out of its errors.
"""

import contextlib
import fnmatch
import glob
import io
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import xxhash

from ...shards import DataError
from ...shards.storage.client import RemoteClient
from ...shards.storage.retry import is_retryable
from ...shards.storage.urls import is_http

#: What fsspec knows about one file.
Info = Mapping[str, Any]

_VERSION_KEYS = ("ETag", "etag", "generation", "sha256", "blob_id", "LastModified", "last_modified", "mtime")
_READ_AHEAD_BYTES = 8 << 20


class Listing(NamedTuple):
    """What a URL names: one file, or else the entries below a folder or matched by a pattern."""

    #: The URL's path as its file system spells it, which is without the protocol and the host.
    path: str
    file: Info | None
    entries: Mapping[str, Info]


def remote_stamp(info: Info) -> str | None:
    """A string that changes with a file's content. It is None if the storage offers nothing of the kind."""
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), None)
    return None if version is None or info.get("size") is None else f"{info['size']} {version}"


def list_remote(url: str, storage_options: Mapping[str, Any] | None) -> Listing:
    """Look up a file, folder or pattern. Raises a `DataError` if it is missing or cannot be listed."""
    client = RemoteClient(url, storage_options)

    def attempt() -> Listing:
        fs, path = client.open()
        fs.invalidate_cache()
        try:
            info = fs.info(path)
        except Exception as error:
            # A name may hold `[` or `*`, so it is tried as a name first. A bucket may refuse that with a 403.
            if is_http(url) or not glob.has_magic(path) or is_retryable(error):
                raise
        else:
            if info["type"] != "directory":
                return Listing(path, info, {})
            if not glob.has_magic(path):
                return Listing(path, None, fs.find(path, detail=True))
        return Listing(path, None, _matches(fs, path))

    return client.request("listed", attempt)


def _matches(fs: Any, pattern: str) -> Mapping[str, Info]:
    """As fsspec's `glob`, which would take a folder that it failed to list for an empty one."""
    if "**" in pattern:
        found: dict[str, Info] = fs.glob(pattern, detail=True)  # In a bucket this is one flat listing.
        return found
    top = posixpath.dirname(re.split(r"[*?\[]", pattern)[0])
    found = {top: {"type": "directory"}}
    for level in pattern[len(top) :].strip("/").split("/"):
        folders = [name for name, info in found.items() if info["type"] == "directory"]
        found = {
            info["name"]: info
            for folder in folders
            for info in fs.ls(folder, detail=True)
            if info["name"].rstrip("/") != folder.rstrip("/")
            and fnmatch.fnmatchcase(posixpath.basename(info["name"].rstrip("/")), level)
        }
    return found


@contextlib.contextmanager
def open_remote(
    url: str, storage_options: Mapping[str, Any] | None = None, stamp: str | None = None
) -> Iterator[BinaryIO]:
    """Open a remote file for reading. It can seek, unless it is on a web server.

    `stamp` is the file's `remote_stamp` when it was listed, so that processes which each read one section of
    it see the same version. Raises a `DataError` if the retries are used up, or the file changes.
    """
    client = RemoteClient(url, storage_options, reached=True)
    raw = _WebFile(client) if is_http(url) else _RemoteFile(client, stamp)
    with io.BufferedReader(raw) as file:
        raw.fetch(0)  # This connects, so that a file which cannot be opened fails before it is read.
        yield file
        if raw.seekable():
            client.request("read", raw.check_unchanged)


class _RemoteFile(io.RawIOBase):
    """Reads a file that fsspec has opened, and opens it again at the same byte when a read fails."""

    def __init__(self, client: RemoteClient, stamp: str | None = None) -> None:
        self._client, self._stamp, self._position = client, stamp, 0
        #: The file's size, or -1 while it is not known.
        self._size = -1
        self._file: Any = None
        self._fs: Any = None
        self._path = ""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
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

        def attempt() -> bytes:
            try:
                if self._file is None:
                    self._connect()
                data = self._read(size) if size else b""
                if size and not data and self._position < self._size:
                    raise ConnectionError(f"the transfer ended at byte {self._position:,} of {self._size:,}")
                return data
            except BaseException as error:
                self._disconnect()
                if type(error).__name__ == "FileExpired":  # s3fs notices a change by itself.
                    raise self._changed() from None
                raise

        return self._client.request("read", attempt)

    def check_unchanged(self) -> None:
        """Call it after the last read, to learn whether all bytes came from one version of the file."""
        self._fs = self._client.open()[0] if self._fs.cachable else self._fs
        self._fs.invalidate_cache(self._path)
        self._compare(self._fs.info(self._path))

    def _connect(self) -> None:
        # An archive's file system closes when it is dropped, so this object holds on to it.
        self._fs, self._path = self._client.open()
        self._fs.invalidate_cache(self._path)
        self._file = self._fs.open(self._path, "rb", block_size=_READ_AHEAD_BYTES)
        self._compare(getattr(self._file, "details", None) or self._fs.info(self._path))

    def _compare(self, info: Info) -> None:
        # Some servers quote an ETag in one kind of reply and not in another.
        stamps = {stamp.replace('"', "") for stamp in (self._stamp, remote_stamp(info)) if stamp}
        if len(stamps) > 1 or self._size not in (-1, info["size"]):
            raise self._changed()
        self._stamp, self._size = self._stamp or remote_stamp(info), info["size"]

    def _read(self, size: int) -> bytes:
        if self._file.tell() != self._position:
            self._file.seek(self._position)
        return bytes(self._file.read(size))

    def _disconnect(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _changed(self) -> DataError:
        return DataError(f"{self._client.url} changed while it was read. Run again once it is complete.")


class _WebFile(_RemoteFile):
    """A file on a web server. It is read as one long reply, since not every server serves ranges."""

    def __init__(self, client: RemoteClient) -> None:
        super().__init__(client)
        #: Whether to ask for only the missing bytes after a break. That is safe if a change would show.
        self._by_range = False
        self._received = xxhash.xxh3_64()

    def seekable(self) -> bool:
        return False

    def _connect(self) -> None:
        fs, url = self._client.open()
        rest = {"Range": f"bytes={self._position}-"} if self._position and self._by_range else {}
        try:
            # With no blocks fsspec streams the reply, and with any size it does not ask for the real one.
            self._file = fs.open(url, block_size=0, size=-1, headers=fs.kwargs["headers"] | rest)
        except Exception as error:
            if not rest or getattr(error, "status", None) != 416:
                raise
        if self._file is None:
            raise self._range_failed()
        reply = self._file.r
        stamp = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
        if not self._position:
            # aiohttp undoes a Content-Encoding, and the reply's length then says nothing about the file.
            plain = reply.headers.get("Content-Encoding", "identity") == "identity"
            self._size = int(reply.headers.get("Content-Length", -1)) if plain else -1
            self._stamp, self._by_range = stamp, stamp is not None and self._size > 0
        elif reply.status == 200:
            # The reply starts at byte 0 again. The bytes that arrived before must be the same.
            again, left = xxhash.xxh3_64(), self._position
            if stamp != self._stamp or self._size not in (-1, reply.content_length or self._size):
                raise self._changed()
            while left and (data := self._file.read(min(left, _READ_AHEAD_BYTES))):
                again.update(data)
                left -= len(data)
            if again.digest() != self._received.digest():
                raise self._changed()
        elif stamp != self._stamp or not re.fullmatch(
            rf"bytes {self._position}-\d+/{self._size}", reply.headers.get("Content-Range", "")
        ):
            raise self._range_failed()

    def _range_failed(self) -> Exception:
        """The next try gets the whole file, which shows if it has changed or the server mishandles ranges."""
        self._by_range = False
        return ConnectionError("the server did not send the rest of the same file")

    def _read(self, size: int) -> bytes:
        data: bytes = self._file.read(size)
        self._received.update(data)
        return data
