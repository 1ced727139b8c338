"""A corpus in a bucket, on a web server, or behind any other fsspec URL."""

import asyncio
import contextlib
import itertools
import posixpath
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import tenacity

from ..errors import DataError, UsageError
from . import retry
from .client import PastTheEndError, RemoteClient, signatures_of, wait_for
from .store import MissingFileError, Range, Store
from .urls import is_http

#: Neighbouring ranges are fetched with one request, up to about this size.
_JOINED_BYTES = 1 << 20
#: How often a file that fails its check is read before it is called damaged.
_WHOLE_READS = 4

_T = TypeVar("_T")


class RemoteStore(Store):
    """A `Store` behind a URL. It holds no connection: each process that uses it makes its own."""

    remote = True

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self._given = url
        self._client = RemoteClient(url, storage_options)
        self.url = self._client.url.rstrip("/")

    def read(self, name: str) -> bytes:
        data: bytes = self._request("read", name, lambda fs, path: self._call(fs, "cat_file", path))
        return data

    def read_intact(self, name: str, is_intact: Callable[[bytes], bool], finding: str) -> bytes:
        def give_up(_: tenacity.RetryCallState) -> None:
            raise self.damaged(name, finding)

        # A reply can be short and yet well formed, so a file that fails the check is read again.
        return tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda data: not is_intact(data)),
            stop=tenacity.stop_after_attempt(_WHOLE_READS),
            wait=retry.pause,
            retry_error_callback=give_up,
        )(self.read, name)

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        fs, root = self._open()

        async def read_run(run: list[Range]) -> list[bytes]:
            bounds = [0, *itertools.accumulate(wanted.size for wanted in run)]
            whole = run[0]._replace(size=bounds[-1])
            attempt = partial(self._read_range, path=self._full_path(root, whole.name), wanted=whole)
            try:
                data = await self._retried(fs, "read", whole.name, attempt) if whole.size else b""
            except PastTheEndError:
                raise self.cut_short(whole) from None
            return [data[start:stop] for start, stop in itertools.pairwise(bounds)]

        async def read_all() -> list[bytes]:
            tasks = [asyncio.ensure_future(read_run(run)) for run in _join_neighbours(ranges)]
            try:
                return [data for found in await asyncio.gather(*tasks) for data in found]
            finally:
                for task in tasks:
                    task.cancel()

        return wait_for(read_all())

    async def _read_range(self, fs: Any, path: str, wanted: Range) -> bytes:
        end = wanted.start + wanted.size
        if signatures := signatures_of(fs):
            data = await signatures.read(path, wanted.start, end, partial(self._call, fs, "cat_file", path))
        else:
            data = await self._call(fs, "cat_file", path, start=wanted.start, end=end)
        if len(data) > wanted.size:
            raise DataError(
                f"{self.path(wanted.name)} cannot be read: the server ignores Range headers and sends whole "
                "files. Use a server that honours them, or copy the corpus to a disk."
            )
        if len(data) < wanted.size:
            # Either the reply or the file is short. If it is the file, asking for the last byte gives a 416.
            if not await self._call(fs, "cat_file", path, start=end - 1, end=end) and not fs.async_impl:
                raise PastTheEndError
            raise ConnectionError(f"the reply held {len(data):,} of {wanted.size:,} bytes")
        return data

    def write(self, name: str, data: bytes) -> None:
        async def attempt(fs: Any, path: str) -> None:
            # The asynchronous back ends are object stores, where an upload appears whole or not at all.
            if fs.async_impl:
                await self._call(fs, "pipe_file", path, data)
            else:
                unfinished = f"{path}.{uuid.uuid4().hex}.partial"
                await self._call(fs, "makedirs", posixpath.dirname(path), exist_ok=True)
                await self._call(fs, "pipe_file", unfinished, data)
                await self._call(fs, "mv", unfinished, path)

        self._refuse_http()
        self._request("written", name, attempt)

    def exists(self, name: str) -> bool:
        # fsspec's own `exists` and `isfile` answer False when the request fails.
        try:
            self._request("read", name, lambda fs, path: self._call(fs, "cat_file", path, start=0, end=1))
        except MissingFileError:
            return False
        except PastTheEndError:
            pass
        return True

    def names(self, folder: str) -> list[str]:
        async def attempt(fs: Any, path: str) -> list[str]:
            fs.invalidate_cache()
            below = path.strip("/")
            found = [name.lstrip("/") for name in await self._call(fs, "find", path)]
            # A name that ends in a slash is the marker that some tools leave for a folder.
            inside = [name[len(below) :].lstrip("/") for name in found if not name.endswith("/")]
            return sorted(posixpath.join(folder, name) for name in inside if name)

        self._refuse_http()
        folder = "" if folder == "." else folder.strip("/")
        try:
            return self._request("listed", folder, attempt)
        except MissingFileError:
            return []

    def delete(self, name: str) -> None:
        self._refuse_http()
        with contextlib.suppress(MissingFileError):
            self._request("deleted", name, lambda fs, path: self._call(fs, "rm_file", path))

    def _refuse_http(self) -> None:
        if is_http(self._given):
            advice = "Write to a folder or a bucket."
            raise UsageError(f"{self.url} can only be read, as it is on a web server. {advice}")

    def _open(self) -> tuple[Any, str]:
        return self._client.request("opened", self._client.open)

    def _full_path(self, root: str, name: str) -> str:
        """A file's full path. The query of a web address, which may be a signature, stays at the end."""
        base, mark, query = root.partition("?") if is_http(root) else (root, "", "")
        return posixpath.join(base, name).rstrip("/") + mark + query

    async def _call(self, fs: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call a file system's method. fsspec names the asynchronous form of `cat_file` `_cat_file`."""
        if fs.async_impl:
            return await getattr(fs, f"_{method}")(*args, **kwargs)
        if "start" in kwargs:
            # A blocking back end opens a file object, which by default reads megabytes past the range.
            kwargs["cache_type"] = "none"
        return await self._client.in_thread(method, *args, **kwargs)

    def _request(self, action: str, name: str, attempt: Callable[[Any, str], Awaitable[_T]]) -> _T:
        fs, root = self._open()
        return wait_for(self._retried(fs, action, name, lambda fs: attempt(fs, self._full_path(root, name))))

    async def _retried(self, fs: Any, action: str, name: str, attempt: Callable[[Any], Awaitable[_T]]) -> _T:
        try:
            return await self._client.request_async(fs, self.path(name), action, attempt)
        except MissingFileError:
            raise self.missing(name) from None


def _join_neighbours(ranges: Sequence[Range]) -> list[list[Range]]:
    """Runs of ranges that follow each other in one file, so that each run takes one request."""
    runs: list[list[Range]] = []
    for wanted in ranges:
        if runs:
            first, last = runs[-1][0], runs[-1][-1]
            follows = wanted.name == last.name and wanted.start == last.start + last.size
            if follows and wanted.start - first.start < _JOINED_BYTES:
                runs[-1].append(wanted)
                continue
        runs.append([wanted])
    return runs
