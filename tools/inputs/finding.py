"""From what the user named to a list of sources, in an order that is the same on every machine."""

import dataclasses
import glob
import os
import re
import stat
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.format.manifest import MANIFEST
from ...shards.storage.urls import is_url, without_credentials
from .choosing import Group, choose, refuse_unused_options, some_of
from .files import STDIN, File, version_of
from .formats import format_of
from .formats.arrow import whole_table
from .objects import Objects, locations_or_objects
from .reading import Reading
from .records import Records

Source = File | Objects
_Options = Mapping[str, Any] | None


def find_sources(
    inputs: Any, reading: Reading, storage_options: _Options, outputs: Sequence[str]
) -> list[Source]:
    """Arguments keep their order, and what each stands for is sorted. `outputs` are never inputs."""
    locations = locations_or_objects(inputs)
    if isinstance(locations, Objects):
        refuse_unused_options(
            reading, {"field", "split"} if reading.split == "all" else {"field"}, locations.label
        )
        return [locations]
    if not locations:
        raise UsageError("There are no inputs. Name at least one file, folder, pattern or URL.")
    groups = [_find(each, storage_options, outputs) for each in locations]
    if reading.target_file:
        targets = [
            file for each in reading.target_file for file in _find(each, storage_options, outputs).files
        ]
        sources = [file for group in groups for file in group.files]
        if len(sources) != len(targets):
            finding = f"There are {len(sources):,} inputs, and {option('target_file')} names {len(targets):,}"
            raise UsageError(f"{finding}. Give each input its own, in the same order.")
        for source, target in zip(sources, targets, strict=True):
            source.target = target
    files: dict[str, File] = {}
    repeated = []
    for file in choose(groups, reading):
        identity = os.path.realpath(file.location) if os.path.isabs(file.location) else file.location
        if files.setdefault(identity, file) is not file:
            repeated.append(file.label)
    if repeated:
        warnings.warn(f"Named more than once, and read once: {some_of(repeated)}.", stacklevel=2)
    # Absolute paths lose their common folder, so that the manifest is the same on every machine.
    folders = [
        os.path.dirname((file.archive or file).name) for file in files.values() if os.path.isabs(file.name)
    ]
    root = os.path.commonpath(folders) if folders else ""
    parents = {os.path.dirname(os.path.dirname(file.location)) for file in files.values()}
    for file in files.values():
        name = file.name[len(root) :].lstrip("/") if os.path.isabs(file.name) else file.name
        file.name = os.fsencode(name).decode(errors="backslashreplace")
        file.beside_folders = os.path.dirname(file.location) in parents
    return list(files.values())


def read_records(source: Source, reading: Reading) -> Iterator[Records]:
    """All the records of one input, parsed in this process. Raises a `DataError` if it cannot be read."""
    return (chunk.parse(reading) for chunk in source.chunks(reading))


def read_table(source: Source, reading: Reading) -> Any:
    """A Parquet or Arrow file as a pyarrow table with all its columns. None for any other input."""
    found = format_of(source.label, reading)
    if not isinstance(source, File) or found not in ("parquet", "arrow"):
        return None
    with source.seekable() as file:
        return whole_table(file, found)


def _find(location: str, options: _Options, outputs: Sequence[str]) -> Group:
    if location == STDIN:
        return Group(
            "stdin", "file", [File(location=STDIN, label="stdin", name="stdin", size=None, version=None)]
        )
    if location.lower().startswith("file://"):
        location = os.path.abspath(os.path.expanduser(location[len("file://") :]))
    if is_url(location):
        # The options are for the corpus first, and one kind of storage refuses those of another.
        foreign = any(is_url(each) and each.split(":")[0] != location.split(":")[0] for each in outputs)
        group = _remote(location, None if foreign else options, outputs)
    else:
        try:
            group = _local(os.path.expanduser(location), outputs)
        except OSError as error:
            raise DataError(f"{error.filename} cannot be read: {error.strerror}. Check the path.") from None
    if group.files and all(file.label.partition("::")[0].lower().endswith(".zip") for file in group.files):
        members = [
            member
            for archive in group.files
            for member in archive.members()
            if not re.search(r"/(\.[^/]|__MACOSX/)", member.label[len(archive.label) :])
        ]
        group = dataclasses.replace(group, kind="folder", files=members)
    if not group.files:
        finding = (
            "matches no file. Check the pattern"
            if group.kind == "pattern"
            else "holds no files. Check the path"
        )
        raise DataError(f"{group.label} {finding}.")
    return group


def _local(path: str, outputs: Sequence[str]) -> Group:
    if os.path.lexists(path):
        matches, kind = [path], "folder" if os.path.isdir(path) else "file"
    elif glob.has_magic(path):
        matches, kind = sorted(glob.glob(path, recursive=True)), "pattern"
        matches = [match for match in matches if not _inside(os.path.abspath(match), outputs)]
        if "**" in path:  # The pattern itself goes down into folders.
            matches = [match for match in matches if not os.path.isdir(match)] or matches
    else:
        raise DataError(f"{path} does not exist. Check the path.")
    paths = (sorted(_walk(each, outputs, set())) if os.path.isdir(each) else [each] for each in matches)
    return Group(path, kind, [_local_file(each) for found in paths for each in found])


def _inside(location: str, outputs: Sequence[str]) -> bool:
    return any(f"{location}/".startswith(f"{output}/") for output in outputs)


def _walk(folder: str, outputs: Sequence[str], above: set[str]) -> Iterator[str]:
    """The files below a folder. `os.walk` would go round a link that leads to a folder above."""
    real = os.path.realpath(folder)
    if real in above or (above and _inside(os.path.abspath(folder), outputs)):
        return
    if os.path.abspath(folder) in outputs:
        advice = f"Give {option('out')} a new folder"
        raise UsageError(f"{folder} is both an input and the place of the corpus. {advice}.")
    if os.path.isfile(os.path.join(folder, MANIFEST)) and os.path.isdir(os.path.join(folder, "shards")):
        warnings.warn(f"{folder} is a corpus, not text, and is left out.", stacklevel=2)
        return
    for entry in [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]:
        if entry.is_dir():
            yield from _walk(entry.path, outputs, above | {real})
        elif entry.is_file() or entry.is_symlink():
            yield entry.path


def _local_file(path: str) -> File:
    status = os.stat(path)
    size, version = (status.st_size, version_of(status)) if stat.S_ISREG(status.st_mode) else (None, None)
    return File(
        location=os.path.abspath(path), label=path, name=os.path.normpath(path), size=size, version=version
    )


def _remote(url: str, options: _Options, outputs: Sequence[str]) -> Group:
    from .remote import list_remote, remote_stamp

    def file(url: str, info: Mapping[str, Any]) -> File:
        # Without a version, only the content can show a change. `memory://` exists in this process alone.
        version = None if "memory://" in url else remote_stamp(info)
        label, size = without_credentials(url), info.get("size")
        return File(
            location=url, label=label, name=label, size=size, version=version, storage_options=options
        )

    path, single, found = list_remote(url, options)
    if single is not None:
        return Group(without_credentials(url), "file", [file(url, single)])
    # The file system's own paths lack the protocol and the host.
    inner, chained, outer = url.partition("::")
    fixed, given = (re.split(r"[*?\[]", each)[0].rstrip("/") for each in (path, inner))
    root = given.removesuffix(fixed) if fixed and given.endswith(fixed) else inner[: inner.index("://") + 3]
    files = [
        file(root + name + chained + outer, info)
        for name, info in sorted(found.items())
        if info["type"] != "directory" and "/." not in name[len(fixed) :] and not name.endswith("/")
    ]
    files = [each for each in files if not _inside(each.label, outputs)]
    return Group(without_credentials(url), "pattern" if glob.has_magic(path) else "folder", files)
