"""From what the user named to a list of sources, in an order that is the same on every machine."""

import glob
import itertools
import os
import posixpath
import re
import stat
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...shards import DataError, UsageError
from ...shards.manifest import MANIFEST
from ...shards.urls import is_url, without_credentials
from .compression import named_compressed
from .files import STDIN, File, stamp_of
from .formats import format_named
from .objects import Objects, is_dataset
from .reading import Reading
from .text import by_line

Source = File | Objects

# What `datasets` saves beside its Arrow files.
_DATASET_NOTES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SAMPLED = 100
_NAMES_SHOWN = 3
_END = object()


def find_sources(
    inputs: Any, reading: Reading, storage_options: Mapping[str, Any] | None, outputs: Sequence[str]
) -> list[Source]:
    """Arguments keep their order, and what each stands for is sorted. `outputs` are never inputs."""
    places = _as_places(inputs)
    if isinstance(places, Objects):
        return [places]
    if not places:
        raise UsageError("There are no inputs. Name at least one file, folder, pattern or URL.")
    files: dict[str, File] = {}
    repeated = []
    for place in places:
        if place == STDIN:
            found = [File(location=STDIN, label="stdin", name="stdin", size=None, stamp=None)]
        elif is_url(place):
            # The options are for the corpus first, and one kind of storage refuses those of another.
            foreign = any(is_url(each) and each.split(":")[0] != place.split(":")[0] for each in outputs)
            found = _remote(place, reading, None if foreign else storage_options, outputs)
        else:
            found = _local(place, reading, outputs)
        for file in found:
            identity = os.path.realpath(file.location) if os.path.isabs(file.location) else file.location
            if files.setdefault(identity, file) is not file:
                repeated.append(file.label)
    if repeated:
        warnings.warn(f"Named more than once, and read once: {some_of(repeated)}.", stacklevel=2)
    empty = [file.label for file in files.values() if file.size == 0]
    if 0 < len(empty) < len(files) and reading.unit != "file":
        warnings.warn(f"Empty, as after a failed download: {some_of(empty)}.", stacklevel=2)
    _warn_of_unused_unit(list(files.values()), reading)
    _shorten_names(list(files.values()))
    return list(files.values())


def _warn_of_unused_unit(files: Sequence[File], reading: Reading) -> None:
    if by_line(reading):
        return
    if others := [
        each.label for each in files if (reading.format or format_named(each.label) or "text") != "text"
    ]:
        option = "--unit" if reading.separator is None else "--separator"
        warnings.warn(
            f"{option} is for plain text, so it does not apply to {some_of(others)}. "
            "To read every file as plain text, pass --format text.",
            stacklevel=2,
        )


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _as_places(inputs: Any) -> list[str] | Objects:
    if isinstance(inputs, str | os.PathLike):
        return [os.fspath(inputs)]
    if is_dataset(inputs):
        return Objects(inputs, "<dataset>")
    # Iterating over these gives their keys, which would make a corpus of column names.
    if isinstance(inputs, Mapping):
        raise UsageError(f"The inputs are a {type(inputs).__name__}. Pass one entry, as in data['train'].")
    if hasattr(inputs, "columns"):
        raise UsageError("The inputs are a table. Pass the column that holds the text, as in table['text'].")
    if isinstance(inputs, set | frozenset):
        raise UsageError("The inputs are a set, whose order changes from run to run. Pass sorted(inputs).")
    if isinstance(inputs, bytes) or not (isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")):
        raise UsageError(f"The inputs are a {type(inputs).__name__}. Pass paths, or an iterable of records.")
    if isinstance(inputs, list | tuple):
        return [os.fspath(each) for each in inputs] if _are_places(inputs) else Objects(inputs)
    rest = iter(inputs)
    first = next(rest, _END)
    if isinstance(first, os.PathLike):
        return sorted(map(os.fspath, [first, *rest]))
    return Objects(rest if first is _END else itertools.chain([first], rest))


def _are_places(items: Sequence[Any]) -> bool:
    """A list of strings may hold paths or texts. Where that is in doubt, the user has to say."""
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return False
    sample = items[:_SAMPLED]
    if any(isinstance(item, os.PathLike) for item in sample) or (
        len(items) == 1 and len(items[0].split()) == 1
    ):
        return True
    places = [item for item in sample if _looks_like_a_place(item)]
    if 2 * len(places) >= len(sample):
        return True
    if 10 * len(places) >= len(sample):
        raise UsageError(
            f"The inputs mix paths, such as {places[0]!r}, with other strings. "
            "If they are all texts, pass iter(inputs). If they are all paths, check that each exists."
        )
    return False


def _looks_like_a_place(text: str) -> bool:
    if "\n" in text or "\0" in text or len(text) > 4096:
        return False
    one_word = len(text.split()) == 1
    named = format_named(text) is not None or named_compressed(text)
    return text == STDIN or named or (one_word and "/" in text) or os.path.exists(os.path.expanduser(text))


def _local(place: str, reading: Reading, outputs: Sequence[str]) -> list[File]:
    path = os.path.expanduser(place)
    if os.path.lexists(path):
        matches = [path]
    else:
        matches = sorted(glob.glob(path, recursive=True))
        matches = [match for match in matches if not _inside(os.path.abspath(match), outputs)]
        if "**" in path:  # The pattern itself goes down into folders.
            matches = [match for match in matches if not os.path.isdir(match)] or matches
        if not matches:
            raise _not_found(place, glob.has_magic(path))
    try:
        groups = [
            _chosen(match, sorted(_walk(match, outputs, set())), reading) if os.path.isdir(match) else [match]
            for match in matches
        ]
        files = [_local_file(each) for group in groups for each in group]
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}. Check the path.") from None
    if not files:
        raise DataError(f"{place} holds no files. Check the path.")
    return files


def _not_found(place: str, is_pattern: bool) -> DataError:
    finding = "matches no file. Check the pattern." if is_pattern else "does not exist. Check the path."
    return DataError(f"{place} {finding}")


def _inside(location: str, outputs: Sequence[str]) -> bool:
    return any(f"{location}/".startswith(f"{output}/") for output in outputs)


def _walk(folder: str, outputs: Sequence[str], above: set[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above or (above and _inside(os.path.abspath(folder), outputs)):
        return
    if os.path.abspath(folder) in outputs:
        raise UsageError(f"{folder} is both an input and the place of the corpus. Give --out a new folder.")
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


def _chosen(folder: str, paths: list[str], reading: Reading) -> list[str]:
    """The files of a folder that are data. A README beside them is not."""
    if reading.format == "text" or (reading.format is None and reading.unit == "file"):
        return paths
    data = {path for path in paths if format_named(path)}
    if any(format_named(path) == "arrow" for path in data):
        data = {path for path in data if posixpath.basename(path) not in _DATASET_NOTES}
    others = [path for path in paths if path not in data]
    if data and others:
        warnings.warn(
            f"Left out of {folder}, for want of a data file's extension: {some_of(others)}. "
            "To read such files, name them, or pass --format text.",
            stacklevel=2,
        )
    return [path for path in paths if path in data] or paths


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
    return [files[name] for name in (names if glob.has_magic(path) else _chosen(label, names, reading))]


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
