"""From what the user named to a list of sources, in an order that is the same on every machine."""

import glob
import os
import re
import stat
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.manifest import MANIFEST
from ...shards.urls import is_url, without_credentials
from .arguments import locations_or_objects
from .chunks import Records, RejectedError, UnreadableError
from .files import STDIN, File, stamp_of
from .folders import folder_data, matched_data, prose_beside_records, some_of, without_notes
from .objects import Objects
from .reading import Reading
from .unused import warn_of_unused_options

Source = File | Objects

# More than the notes that a folder keeps about its data ever have.
_NOTE_BYTES = 16 << 20


def find_sources(
    inputs: Any, reading: Reading, storage_options: Mapping[str, Any] | None, outputs: Sequence[str]
) -> list[Source]:
    """Arguments keep their order, and what each stands for is sorted. `outputs` are never inputs."""
    locations = locations_or_objects(inputs)
    if isinstance(locations, Objects):
        warn_of_unused_options([locations], reading)
        return [locations]
    if not locations:
        raise UsageError("There are no inputs. Name at least one file, folder, pattern or URL.")
    files: dict[str, File] = {}
    repeated = []
    for location in locations:
        if location == STDIN:
            found = [File(location=STDIN, label="stdin", name="stdin", size=None, stamp=None)]
        elif is_url(location):
            # The options are for the corpus first, and one kind of storage refuses those of another.
            foreign = any(is_url(each) and each.split(":")[0] != location.split(":")[0] for each in outputs)
            found = _remote(location, reading, None if foreign else storage_options, outputs)
        else:
            found = _local(location, reading, outputs)
        for file in found:
            identity = os.path.realpath(file.location) if os.path.isabs(file.location) else file.location
            if files.setdefault(identity, file) is not file:
                repeated.append(file.label)
    if repeated:
        warnings.warn(f"Named more than once, and read once: {some_of(repeated)}.", stacklevel=2)
    # A shell expands `out/*` to every file, with the notes that the writer of the data left.
    data = set(without_notes([file.label for file in files.values()]))
    if notes := [file.label for file in files.values() if file.label not in data]:
        warnings.warn(f"Left out, as notes of the tool that wrote the data: {some_of(notes)}.", stacklevel=2)
    chosen = [file for file in files.values() if file.label in data]
    if about := prose_beside_records([file.label for file in chosen], reading):
        warnings.warn(f"{some_of(about)} is stored as text. If it is no data, leave it out.", stacklevel=2)
    empty = [file.label for file in chosen if file.size == 0]
    if 0 < len(empty) < len(chosen) and reading.unit != "file":
        warnings.warn(f"Empty, as after a failed download: {some_of(empty)}.", stacklevel=2)
    warn_of_unused_options(chosen, reading)
    _shorten_names(chosen)
    return list(chosen)


def _local(location: str, reading: Reading, outputs: Sequence[str]) -> list[File]:
    path = os.path.expanduser(location)
    if os.path.lexists(path):
        matches = [path]
    else:
        matches = sorted(glob.glob(path, recursive=True))
        matches = [match for match in matches if not _inside(os.path.abspath(match), outputs)]
        if "**" in path:  # The pattern itself goes down into folders.
            matches = [match for match in matches if not os.path.isdir(match)] or matches
        if not matches:
            raise _not_found(location, glob.has_magic(path))
        matches = matched_data(location, matches, reading)

    def data_of(folder: str) -> list[str]:
        paths = sorted(_walk(folder, outputs, set()))
        return folder_data(folder, paths, reading, lambda path: _read_note(_local_file(path)))

    try:
        groups = [data_of(match) if os.path.isdir(match) else [match] for match in matches]
        files = [_local_file(each) for group in groups for each in group]
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}. Check the path.") from None
    if not files:
        raise DataError(f"{location} holds no files. Check the path.")
    return files


def _read_note(file: File) -> bytes:
    try:
        return file.start(_NOTE_BYTES)
    except UnreadableError as error:
        raise DataError(f"{file.label} {error}.") from None


def _not_found(location: str, is_pattern: bool) -> DataError:
    finding = "matches no file. Check the pattern." if is_pattern else "does not exist. Check the path."
    return DataError(f"{location} {finding}")


def _inside(location: str, outputs: Sequence[str]) -> bool:
    return any(f"{location}/".startswith(f"{output}/") for output in outputs)


def _walk(folder: str, outputs: Sequence[str], above: set[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above or (above and _inside(os.path.abspath(folder), outputs)):
        return
    if os.path.abspath(folder) in outputs:
        raise UsageError(
            f"{folder} is both an input and the place of the corpus. Give {option('out')} a new folder."
        )
    if os.path.isfile(os.path.join(folder, MANIFEST)) and os.path.isdir(os.path.join(folder, "shards")):
        warnings.warn(f"{folder} is a corpus, not text, and is left out.", stacklevel=2)
        return
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".")]
    for entry in visible:
        if entry.is_dir():
            yield from _walk(entry.path, outputs, above | {real})
        elif entry.is_file() or entry.is_symlink():
            yield entry.path


def _local_file(path: str) -> File:
    status = os.stat(path)
    regular = stat.S_ISREG(status.st_mode)
    return File(
        location=os.path.abspath(path),
        label=path,
        name=os.path.normpath(path),
        size=status.st_size if regular else None,
        stamp=stamp_of(status) if regular else None,
    )


def _remote(
    url: str, reading: Reading, options: Mapping[str, Any] | None, outputs: Sequence[str]
) -> list[File]:
    from ...shards.listing import list_remote

    if url.lower().startswith("file://"):
        return _local(os.path.abspath(os.path.expanduser(url[len("file://") :])), reading, outputs)
    label = without_credentials(url)
    path, file, found = list_remote(url, options)
    if file is not None:
        return [_remote_file(url, file, options)]

    # The file system's own paths lack the protocol and the host.
    inner, chained, outer = url.partition("::")
    fixed, given = (re.split(r"[*?\[]", each)[0].rstrip("/") for each in (path, inner))
    root = given.removesuffix(fixed) if fixed and given.endswith(fixed) else inner[: inner.index("://") + 3]
    files = {
        without_credentials(root + name): _remote_file(root + name + chained + outer, info, options)
        for name, info in sorted(found.items())
        if info["type"] != "directory" and "/." not in name[len(fixed) :] and not name.endswith("/")
    }
    names = [name for name in files if not _inside(name, outputs)]
    if not names:
        raise _not_found(label, is_pattern=True)
    if glob.has_magic(path):
        return [files[name] for name in matched_data(label, names, reading)]
    folder = without_credentials(root + fixed)
    return [files[name] for name in folder_data(folder, names, reading, lambda name: _read_note(files[name]))]


def _remote_file(url: str, info: Mapping[str, Any], options: Mapping[str, Any] | None) -> File:
    from ...shards.listing import remote_stamp

    # Without a stamp, only the content can show a change. `memory://` exists in this process alone.
    stamp = None if "memory://" in url else remote_stamp(info)
    label, size = without_credentials(url), info.get("size")
    return File(location=url, label=label, name=label, size=size, stamp=stamp, storage_options=options)


def _shorten_names(files: Sequence[File]) -> None:
    """Absolute paths lose their common folder, so that the manifest is the same on every machine."""
    absolute = [file for file in files if os.path.isabs(file.name)]
    if absolute:
        root = os.path.commonpath([os.path.dirname(file.name) for file in absolute])
        for file in absolute:
            file.name = file.name[len(root) :].lstrip("/")
    for file in files:
        file.name = os.fsencode(file.name).decode(errors="backslashreplace")


def read_records(source: Source, reading: Reading) -> Iterator[Records]:
    """All the records of one input, parsed in this process. Raises a `DataError` if it cannot be read."""
    try:
        yield from (chunk.parse(reading) for chunk in source.chunks(reading))
    except UnreadableError as error:
        raise DataError(f"{source.label} {error}.") from None
    except RejectedError as error:
        line, problem = error.rejected
        raise DataError(f"{source.label}{f' line {line:,}' * bool(line)}: {problem.message}.") from None
