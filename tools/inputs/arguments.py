"""Whether what was passed to a build names locations, or is the records themselves."""

import glob
import itertools
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...shards import UsageError
from ...shards.urls import is_url
from .compression import named_compressed
from .files import STDIN
from .formats import format_named
from .objects import Objects, table_name

_SAMPLED = 100
_END = object()


class Locations(list[str]):
    """Strings that are paths, patterns or URLs whatever they look like, as a command's arguments are."""


def locations_or_objects(inputs: Any) -> list[str] | Objects:
    """Raises a `UsageError` for what can be neither."""
    if isinstance(inputs, Locations):
        return inputs
    if isinstance(inputs, str | os.PathLike):
        return [os.fspath(inputs)]
    if name := table_name(inputs):
        return Objects(inputs, name)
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
        return [os.fspath(each) for each in inputs] if _are_locations(inputs) else Objects(inputs)
    rest = iter(inputs)
    first = next(rest, _END)
    if isinstance(first, os.PathLike):
        return sorted(map(os.fspath, [first, *rest]))
    return Objects(rest if first is _END else itertools.chain([first], rest))


def _are_locations(items: Sequence[Any]) -> bool:
    """A list of strings may hold paths or texts. Where that is in doubt, the user has to say."""
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return False
    sample = items[:_SAMPLED]
    has_paths = any(isinstance(item, os.PathLike) for item in sample)
    if has_paths or (len(items) == 1 and len(items[0].split()) == 1):
        return True
    locations = [item for item in sample if _looks_like_a_location(item)]
    if 2 * len(locations) >= len(sample):
        return True
    if 10 * len(locations) >= len(sample):
        raise UsageError(
            f"The inputs mix paths, such as {locations[0]!r}, with other strings. "
            "If they are all texts, pass iter(inputs). If they are all paths, check that each exists."
        )
    if doubtful := next((item for item in sample if _could_be_a_location(item)), None):
        warnings.warn(
            f"The inputs are stored as texts, though {doubtful!r} could be a path. If they are paths, "
            "pass them as pathlib.Path. If they are texts, pass iter(inputs).",
            stacklevel=2,
        )
    return False


def _is_one_line(text: str) -> bool:
    return "\n" not in text and "\0" not in text and len(text) <= 4096


def _looks_like_a_location(text: str) -> bool:
    if not _is_one_line(text):
        return False
    one_word = len(text.split()) == 1
    named = format_named(text) is not None or named_compressed(text)
    return text == STDIN or named or (one_word and "/" in text) or os.path.exists(os.path.expanduser(text))


def _could_be_a_location(text: str) -> bool:
    """A path with a space in it: one that starts at a real folder, has a path's ends, or matches files."""
    if not _is_one_line(text):
        return False
    folder, slash, _ = os.path.expanduser(text).rpartition("/")
    shaped = text.startswith(("./", "../", "~/")) or text.endswith("/") or "/*" in text or is_url(text)
    return shaped or (bool(slash) and os.path.isdir(folder)) or any(glob.iglob(text))
