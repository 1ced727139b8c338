"""Which of the files that were found are the data, and which sets of files are refused."""

import json
import os
import posixpath
import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.arrays import common_length
from ..declaring import declared
from .files import File
from .formats import FORMATS, format_of
from .reading import Reading
from .streams import plain_name

_NAMES_SHOWN = 3
_SPARK_NOTE = re.compile(r"/(_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|_spark_metadata/.*)$")
# What `datasets` keeps beside its Arrow files. Its `map` leaves copies of the rows there.
_DATASETS_NOTE = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow|indices\.arrow")
_ABOUT_THE_DATA = re.compile(
    r"((?i:readme|licen[cs]e)|NOTICE|CITATION|CHANGELOG|COPYING)(?i:\.(md|txt|rst|cff|bib|html))?"
    r"|requirements\.txt|dataset_infos\.json|croissant\.json"
)
_TABLE_LOG = re.compile(r"/(_delta_log/|metadata/[^/]*\.metadata\.json$)")
_WORD = re.compile(r"(?i:h[eo]ld[-_]out)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
#: The usual names of each split. All but the first are held out.
_SPLITS = {
    "train": "train training trn",
    "validation": "validation valid val",
    "dev": "dev devel development",
    "test": "test testing testa testb tst devtest newstest",
    "eval": "eval evaluation",
    "holdout": "holdout heldout hold-out held-out hold_out held_out",
}
_SPLIT_OF = {
    name + end: split
    for split, names in _SPLITS.items()
    for name in names.split()
    for end in ("", "set", "data")
}


@dataclass
class Group:
    """The files that one argument stands for."""

    label: str
    #: "file", "folder" or "pattern". A zip archive counts as a folder.
    kind: str
    files: list[File]


def some_of(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _labels(files: Sequence[File]) -> str:
    return some_of([file.label for file in files])


def choose(groups: Sequence[Group], reading: Reading) -> list[File]:
    """The files to read, in order. Raises an error where they would store too much or too little."""
    found = [file for group in groups for file in group.files]
    _refuse_unfinished(found)
    # A shell expands `out/*` to every file, so these notes are also left out where they are named.
    notes = _notes_of_tools(found)
    kept = [_data_of(group, notes, reading) for group in groups]
    files = _of_split([file for each in kept for file in each] or found, reading.split)
    chosen = set(map(id, files))
    for group, data in zip(groups, kept, strict=True):
        _refuse_other_formats(group, [file for file in data if id(file) in chosen], reading)
    formats = [format_of(file.label, reading) for file in files]
    prose = [file for file, each in zip(files, formats, strict=True) if each == "text"]
    if 0 < len(prose) < len(files) and all(map(_is_about_the_data, prose)):
        raise UsageError(f"{_labels(prose)} is about the data beside it. Leave it out, or name the folder.")
    if empty := [
        file for file, each in zip(files, formats, strict=True) if file.size == 0 and each != "text"
    ]:
        raise DataError(
            f"Empty, as after a failed download: {_labels(empty)}. Copy each again, or delete it."
        )
    first_of: dict[str, File] = {}
    for file in files:
        if (twin := first_of.setdefault(plain_name(file.location), file)).location != file.location:
            raise DataError(f"{twin.label} and {file.label} hold the same data. Leave one out.")
    usable = {name for each in set(formats) for name in FORMATS[each].options}
    usable |= {"format", "split", "encoding"} | ({"field"} if set(formats) != {"text"} else set())
    refuse_unused_options(reading, usable, _labels(files))
    return files


def refuse_unused_options(reading: Reading, usable: Collection[str], inputs: str) -> None:
    """An option that no input has a use for shows that they would not be read as the caller means."""
    for name, each in declared(Reading).items():
        if name not in (*usable, "keep", "max_record_bytes") and getattr(reading, name) != each.default:
            advice = f", or name the files' {option('format')}" if "format" in usable else ""
            raise UsageError(f"{option(name)} has no effect on {inputs}. Leave it out{advice}.")


def _refuse_unfinished(files: Sequence[File]) -> None:
    for folder in dict.fromkeys(posixpath.dirname(file.location) + "/" for file in files):
        is_running = os.path.isdir(folder + "_temporary") and not os.path.exists(folder + "_SUCCESS")
        if is_running or "/_temporary/" in folder:
            raise DataError(
                f"{folder.partition('_temporary/')[0]} has a _temporary folder, so the job that writes it "
                "has not finished. Run that job to its end, or delete _temporary to use what is there."
            )


def _notes_of_tools(files: Sequence[File]) -> set[str]:
    """The locations of what Spark and `datasets` write for themselves."""
    notes = {file.location for file in files if _SPARK_NOTE.search(file.location)}
    paths = [(*posixpath.split(file.location), file) for file in files]
    saved = {folder for folder, name, _ in paths if name == "dataset_info.json"}
    saved &= {folder for folder, name, _ in paths if name.endswith(".arrow")}
    saved |= set(map(posixpath.dirname, saved))  # A `DatasetDict` has notes one folder up.
    for folder, name, file in paths:
        if folder in saved and _DATASETS_NOTE.fullmatch(name):
            notes.add(file.location)
        if folder in saved and name == "state.json":
            # Any other Arrow file than those that `save_to_disk` lists here is left from an earlier save.
            present = {name for at, name, _ in paths if at == folder and name.endswith(".arrow")}
            listed = set(map(json.loads, re.findall(r'"filename":\s*("[^"]*")', _text_of(file)))) or present
            if lacking := sorted(listed - present):
                raise DataError(f"{folder} lacks {some_of(lacking)}, which state.json lists. Save it again.")
            notes |= {f"{folder}/{name}" for name in present - listed}
    return notes


def _text_of(file: File) -> str:
    with file.stream() as stream:
        return stream.read(16 << 20).decode("utf-8-sig", errors="replace")


def _is_about_the_data(file: File) -> bool:
    return _ABOUT_THE_DATA.fullmatch(posixpath.basename(file.label)) is not None


def _data_of(group: Group, notes: set[str], reading: Reading) -> list[File]:
    """A group's files without the notes of tools, and without a README or licence beside the data."""
    files = [file for file in group.files if file.location not in notes]
    # In a source tree, which is read as whole files or as text, a README is data like any other file.
    if group.kind == "file" or reading.format == "text" or reading.unit == "file":
        return files
    data = [file for file in files if not _is_about_the_data(file)]
    if group.kind == "pattern" and any(format_of(file.label, reading) == "text" for file in data):
        return files
    if group.kind == "folder":
        if any(_TABLE_LOG.search(file.label) for file in files):
            raise DataError(
                f"{group.label} holds a Delta or Iceberg table, whose files may include rows that were since "
                "deleted or replaced. Export it as Parquet, or name its files with a pattern."
            )
        for card in (file for file in files if file.label.endswith("/README.md")):
            _refuse_configurations(card, data)
    return data or files


def _refuse_configurations(card: File, files: Sequence[File]) -> None:
    """The configurations of a data set on the Hub often overlap, as a sample does with the whole."""
    import yaml
    from fsspec.utils import glob_translate

    def as_list(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value] if value else []

    try:
        facts = next(yaml.safe_load_all(_text_of(card).partition("\n---")[0]))
        configs = as_list(facts.get("configs") or facts.get("dataset_info"))
        names = [str(each.get("config_name", "default")) for each in configs]
        patterns = [
            posixpath.normpath(posixpath.join(config.get("data_dir") or "", path))
            for config in configs
            for entry in as_list(config.get("data_files") or "**")
            for path in as_list(entry["path"] if isinstance(entry, dict) else entry)
        ]
    except (yaml.YAMLError, StopIteration, AttributeError, KeyError, TypeError):
        return  # This README is no data set's card.
    folder, declared = (
        card.label.removesuffix("README.md"),
        re.compile("|".join(map(glob_translate, patterns))),
    )
    inside = [file for file in files if file.label.startswith(folder)]
    others = [file for file in inside if not declared.match(file.label.removeprefix(folder))]
    if len(names) > 1 or (others and others != inside):
        finding = (
            f"has the configurations {some_of(names)}" if names[1:] else f"does not list {_labels(others)}"
        )
        raise UsageError(f"{card.label} {finding}. Name the files of one, as in {folder + patterns[0]!r}.")


def splits_in(path: str) -> set[str]:
    return {_SPLIT_OF[word] for word in map(str.lower, _WORD.findall(path)) if word in _SPLIT_OF}


def _of_split(files: list[File], split: str | None) -> list[File]:
    """The files of one split. Only the words in which their paths differ count, if any names a split."""
    if split == "all":
        return files
    paths: list[Any] = [[*map(str.lower, _WORD.findall(each.location.partition("?")[0]))] for each in files]
    start, end = common_length(paths), common_length([each[::-1] for each in paths])
    words = [{_SPLIT_OF.get(word, word) for word in path[start : len(path) - end]} for path in paths]
    if split is None:
        training = [file for file, parts in zip(files, words, strict=True) if "train" in parts]
        held = [
            file for file, parts in zip(files, words, strict=True) if (parts - {"train"}) & _SPLITS.keys()
        ]
        if training and held and len({*training, *held}) > 1:
            raise UsageError(
                f"The inputs have training files ({_labels(training)}) and held-out files ({_labels(held)}). "
                f"Pass {option('split', 'train')} to pick one, or {option('split', 'all')} to store all."
            )
        return files
    wanted = _SPLIT_OF.get(split.lower(), split.lower())
    if not any(parts & {wanted, *_SPLITS} for parts in words):
        words = [splits_in(file.label) & {wanted} for file in files]
    picked = [(file, parts) for file, parts in zip(files, words, strict=True) if wanted in parts]
    if not picked:
        raise UsageError(f"None of {_labels(files)} is named for {option('split', split)}. Check the name.")
    if both := [file for file, parts in picked if (parts - {wanted}) & _SPLITS.keys()]:
        advice = f"Name only the files that you want, and pass {option('split', 'all')}"
        raise UsageError(f"{_labels(both)} has the names of two splits. {advice}.")
    if others := [file for file, parts in zip(files, words, strict=True) if not parts & {wanted, *_SPLITS}]:
        warnings.warn(f"Left out, as not named for any split: {_labels(others)}.", stacklevel=2)
    return [file for file, _ in picked]


def _refuse_other_formats(group: Group, files: Sequence[File], reading: Reading) -> None:
    formats = [format_of(file.label, reading) for file in files]
    if len(set(formats)) > 1:
        # Of two formats with as many files, JSON and text are the more likely to be notes.
        counts = Counter(formats)
        usual = max(counts, key=lambda each: (counts[each], each not in ("json", "text")))
        others = [file for file, each in zip(files, formats, strict=True) if each != usual]
        example = posixpath.basename(files[formats.index(usual)].label)
        ending = example[len(posixpath.splitext(plain_name(example))[0]) :]
        pattern = posixpath.join(group.label, "**", f"*{ending}") if group.kind == "folder" else f"*{ending}"
        if archive := files[0].archive:
            pattern = f"zip://**/*{ending}::{archive.label}"
        raise UsageError(
            f"{group.label} has {usual} files, and others: {_labels(others)}. To leave those out, use a "
            f"pattern such as {pattern!r}. If all have one format, name it with {option('format')}."
        )
