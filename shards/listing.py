"""Finding the remote files that a URL names."""

import fnmatch
import glob
import posixpath
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .storage.client import RemoteClient
from .storage.retry import is_retryable
from .storage.urls import is_http

Info = Mapping[str, Any]

_VERSION_KEYS = ("ETag", "etag", "generation", "sha256", "blob_id", "LastModified", "last_modified", "mtime")


class Listing(NamedTuple):
    """What a URL names: one file, or else the entries below a folder or matched by a pattern."""

    #: The URL's path as its file system spells it, which is without the protocol and the host.
    path: str
    #: fsspec's `info`, if the URL names one file.
    file: Info | None
    #: fsspec's `info` by path.
    entries: Mapping[str, Info]


def remote_stamp(info: Info) -> str | None:
    """A string that changes with a file's content, from fsspec's `info`. None if the storage offers none."""
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), None)
    return None if version is None or info.get("size") is None else f"{info['size']} {version}"


def list_remote(url: str, storage_options: Mapping[str, Any] | None) -> Listing:
    """Look up a file, folder or pattern, with retries.

    Raises:
        DataError: The file or folder does not exist, or the retries are used up.
        UsageError: The URL or the options cannot work.
    """
    server = RemoteClient(url, storage_options)

    def attempt() -> Listing:
        fs, path = server.open()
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

    return server.request("listed", attempt)


def _matches(fs: Any, pattern: str) -> Mapping[str, Info]:
    """fsspec's `glob` goes folder by folder and takes a failed listing for an empty one. This raises."""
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
