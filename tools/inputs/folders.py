"""Which files of a folder are its data. `datasets`, Spark and the Hub each leave others beside them."""

import json
import posixpath
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...shards import DataError
from ...shards.advice import option
from .formats import format_named
from .reading import Reading

#: Gives the start of a listed file.
ReadFile = Callable[[str], bytes]

_NAMES_SHOWN = 3
# The marks, summaries, logs and unfinished tasks of Hadoop and Spark.
_SPARK_NOTE = re.compile(
    r"(^|/)(_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|(_temporary|_spark_metadata)/.*)$"
)
# What `datasets` keeps beside its Arrow files. Its `map` leaves copies of the rows there.
_DATASETS_NOTE = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow|indices\.arrow")
_ABOUT_THE_DATA = re.compile(
    r"(?i:readme|licen[cs]e)(\.\w+)?|(NOTICE|CITATION|CHANGELOG|COPYING)(\.\w+)?"
    r"|requirements\.txt|dataset_infos\.json|croissant\.json"
)
_TABLE_LOGS = {"Delta": r"(^|/)_delta_log/", "Iceberg": r"(^|/)metadata/[^/]*\.metadata\.json$"}
_CARD_KEYS = {"configs", "dataset_info", "license", "task_categories", "pretty_name", "size_categories"}
_HELD_OUT = re.compile(r"(?:^|[/._-])(train|test|validation|valid|dev)(?=[/._-])")


def some_of(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def without_notes(paths: Sequence[str]) -> list[str]:
    """Leave out what Spark and `datasets` write for themselves, unless there is nothing else."""
    saved = {posixpath.dirname(path) for path in paths if posixpath.basename(path) == "dataset_info.json"}
    saved &= {posixpath.dirname(path) for path in paths if saved and format_named(path) == "arrow"}
    saved |= set(map(posixpath.dirname, saved))  # That of a `DatasetDict`.

    def is_note(path: str) -> bool:
        folder, name = posixpath.split(path)
        return bool(_SPARK_NOTE.search(path) or (folder in saved and _DATASETS_NOTE.fullmatch(name)))

    return [path for path in paths if not is_note(path)] or list(paths)


def matched_data(pattern: str, paths: Sequence[str], reading: Reading) -> list[str]:
    """The matches of a pattern that are data."""
    paths = without_notes(paths)
    about = set(prose_beside_records(paths, reading))
    data = [path for path in paths if path not in about]
    _warn_of_left_out(pattern, paths, data)
    return data


def prose_beside_records(paths: Sequence[str], reading: Reading) -> list[str]:
    """The READMEs and licences among these files, if all the others have fields."""
    about = list(filter(_is_about_the_data, paths))
    formats = set(map(format_named, set(paths) - set(about))) if about else set()
    return [] if _takes_everything(reading) or not formats or formats & {None, "text"} else about


def folder_data(folder: str, paths: Sequence[str], reading: Reading, read: ReadFile) -> list[str]:
    """The files of a folder that are data, in order. Each of `paths` starts with `folder`."""
    root = posixpath.join(folder, "")
    names = [path.removeprefix(root) for path in paths]
    for kind, log in _TABLE_LOGS.items():
        if any(re.search(log, name) for name in names):
            raise DataError(
                f"{folder} holds a table in the {kind} format, whose files may include rows that were since "
                "deleted or replaced. Export it as Parquet, or name its files with a pattern."
            )
    if any(re.search(r"(^|/)_temporary/", name) for name in names):
        warnings.warn(
            f"{folder} has a _temporary folder: the job that wrote it may not be done.", stacklevel=2
        )
    data = names = _as_saved(folder, names, lambda name: read(root + name))
    if not _takes_everything(reading):
        card = _card(read(root + "README.md")) if "README.md" in names else None
        others = [name for name in names if not _is_about_the_data(name)] or names
        data = [name for name in others if format_named(name)] or others
        data = data if card is None else _as_on_the_hub(data, card)
        _warn_of_left_out(folder, [root + name for name in names], [root + name for name in data])
    splits = sorted({found[1] for name in data if (found := _HELD_OUT.search(name))})
    if "train" in splits and len(splits) > 1:
        warnings.warn(
            f"{folder} has the splits {', '.join(splits)}, which all go into one corpus. "
            "To keep them apart, name the folder or files of one.",
            stacklevel=2,
        )
    return [root + name for name in data]


def _takes_everything(reading: Reading) -> bool:
    return reading.format == "text" or (reading.format is None and reading.unit == "file")


def _is_about_the_data(path: str) -> bool:
    name = posixpath.basename(path)
    return _ABOUT_THE_DATA.fullmatch(name) is not None and (
        format_named(name) in (None, "text") or name.endswith(("infos.json", "croissant.json"))
    )


def _warn_of_left_out(location: str, paths: Sequence[str], data: Sequence[str]) -> None:
    if others := sorted(set(paths) - set(data)):
        warnings.warn(
            f"Left out of {location}, as not its data: {some_of(others)}. "
            f"To read such files, name them, or pass {option('format', 'text')}.",
            stacklevel=2,
        )


def _as_saved(folder: str, names: Sequence[str], read: ReadFile) -> list[str]:
    """Without notes. Where `save_to_disk` listed its Arrow files, any other is left from an earlier save."""
    data = without_notes(names)
    for state in sorted(name for name in set(names) - set(data) if posixpath.basename(name) == "state.json"):
        parent = posixpath.dirname(state)
        try:
            listed = {
                posixpath.join(parent, each["filename"]) for each in json.loads(read(state))["_data_files"]
            }
        except (ValueError, KeyError, TypeError):
            continue
        if missing := sorted(listed - set(names)):
            raise DataError(f"{folder} lacks {some_of(missing)}, which {state} lists. Copy or save it again.")
        stale = {name for name in data if posixpath.dirname(name) == parent and format_named(name) == "arrow"}
        data = sorted(set(data) - stale | listed)
    return data


def _card(readme: bytes) -> Mapping[str, Any] | None:
    """The YAML at the top of a data set's README on the Hub, or None for any other README."""
    import yaml

    found = re.match(rb"(?s)\s*---\r?\n(.*?)\n---", readme)
    try:
        card = yaml.safe_load(found[1]) if found else None
    except yaml.YAMLError:
        return None
    return card if isinstance(card, dict) and _CARD_KEYS & card.keys() else None


def _as_on_the_hub(names: list[str], card: Mapping[str, Any]) -> list[str]:
    """The files that the card's default configuration names, or else those of the commonest format."""
    from fsspec.utils import glob_translate

    configs = [each for each in _as_list(card.get("configs")) if isinstance(each, dict)]
    defaults = [each for each in configs if each.get("default") or each.get("config_name") == "default"]
    patterns = [
        glob_translate(posixpath.normpath(posixpath.join(str(config.get("data_dir") or ""), str(path))))
        for config in defaults or configs
        for entry in _as_list(config.get("data_files") or "**")
        for path in _as_list(entry.get("path") if isinstance(entry, dict) else entry)
    ]
    if declared := [name for name in names if any(re.match(pattern, name) for pattern in patterns)]:
        return declared
    counts = Counter(map(format_named, names))
    # Of two formats with as many files, JSON and text are the more likely to be notes.
    commonest = max(counts, key=lambda format: (counts[format], format not in ("json", "text"), format or ""))
    return [name for name in names if format_named(name) == commonest]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
