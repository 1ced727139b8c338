"""The options that say how inputs become records."""

import argparse
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...shards import UsageError
from ...shards.advice import option
from ...shards.sizes import parse_size
from ..declaring import declare
from .kept import NamedPath, joined, named_paths, plain

#: How much is read at once, and so about the size of a chunk.
STEP_BYTES = 1 << 20
#: Among `Reading.keys`, this asks for every column of a table.
EVERY_KEY = "*"

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "0": "\0", "\\": "\\"}


def _unescaped(text: str) -> str:
    return re.sub(r"\\([nrtf0\\])", lambda found: _ESCAPES[found[1]], text)


def _size(text: str) -> int:
    if (size := parse_size(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1000000 or 512MB")
    return size


def _strings(name: str, given: Any) -> list[str]:
    items = [given] if isinstance(given, str | os.PathLike) else plain(given)
    if not isinstance(items, list) or not all(isinstance(each, str | os.PathLike) for each in items):
        raise UsageError(
            f"{option(name)} cannot be of the type {type(given).__name__}. Give a list of strings."
        )
    return list(map(str, items))


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Each field made by `declare` is a keyword of `build` and a flag of the command."""

    format: str | None = declare(None, "such as text, jsonl, csv, parquet or conll (default: by extension)")
    field: str = declare("text", "the key, column or nested.path that holds the text or ids (default: text)")
    keep: str | None = declare(
        None,
        "fields to store as columns for filters, such as id or quality=meta.score",
        "[NAME=]PATH",
        convert=joined,
        many=True,
    )
    split: str | None = declare(
        None, "read only the files of this split, such as train, or all", "NAME", content=False
    )
    unit: str = declare(
        "line", "what a document is in plain text (default: line)", choices=("line", "paragraph", "file")
    )
    separator: str | None = declare(
        None, r"what stands between documents; \n is a newline", "STR", parse=_unescaped
    )
    target_file: list[str] | None = declare(
        None,
        "for each input, a file with each line's target",
        "PATH",
        convert=partial(_strings, "target_file"),
        many=True,
        content=False,
    )
    encoding: str | None = declare(None, "of text files without a byte order mark (default: UTF-8)")
    delimiter: str | None = declare(
        None, r"between a table's cells; \t is a tab (default: as in the header)", "CHAR", parse=_unescaped
    )
    quoting: str | None = declare(
        None, "whether quotes in a table enclose cells, or are only text", choices=("csv", "none")
    )
    header_line: int | None = declare(
        None, "the line of a table's header (default: found by the field's name)", "N", parse=int, least=1
    )
    column_names: list[str] | None = declare(
        None,
        "the columns of a table that has no header",
        "NAME",
        convert=partial(_strings, "column_names"),
        many=True,
    )
    max_record_bytes: int = declare(
        256 << 20, "a larger record is bad (default: 256MiB)", "SIZE", parse=_size, least=1, content=False
    )
    #: The paths that a kind of record picks by itself. If there are any, a record is passed on as a dict.
    keys: tuple[str, ...] = ()
    #: For the message about a missing field: the kind of record that some keys suggest, if any does.
    suggest_kind: Callable[[list[str]], str | None] | None = None
    #: Whether a bad record ends the build. A reader then need not look for the end of one that is too large.
    strict: bool = True
    step: int = STEP_BYTES

    @property
    def by_line(self) -> bool:
        return self.unit == "line" and self.separator is None

    @property
    def most_held(self) -> int:
        """Up to here a parser looks for the end of a record, so that it can skip one over a small limit."""
        return max(self.max_record_bytes, 16 << 20)

    @property
    def kept(self) -> tuple[NamedPath, ...]:
        return named_paths(self.keep)

    @property
    def columns(self) -> list[str]:
        """The columns that a reader hands over where an input has them. A name may have a dot in it."""
        paths = [*(self.keys or [self.field]), *(each.path for each in self.kept)]
        return list(dict.fromkeys(name for path in paths for name in (path, path.partition(".")[0])))

    @property
    def needed(self) -> tuple[str, ...]:
        """A table must have one of these columns."""
        if self.keys and self.field not in self.keys:
            return self.keys
        return tuple(dict.fromkeys([self.field, self.field.partition(".")[0]]))

    def __post_init__(self) -> None:
        delimiter, separator = self.delimiter, option("separator")
        if not (delimiter is None or (type(delimiter) is str and re.fullmatch('[^"\r\n]', delimiter))):
            raise UsageError(
                f"{option('delimiter')} cannot be {delimiter!r}. Give one character that is no quote or "
                f"line end, as in {option('delimiter', ';')}."
            )
        if not self.field:
            raise UsageError(f"{option('field')} is empty. Name the key or column that holds the text.")
        if self.separator == "":
            raise UsageError(f"{separator} is empty. Give the text that stands between two documents.")
        if self.separator is not None and self.unit != "line":
            unit = option("unit", self.unit)
            raise UsageError(f"{separator} and {unit} both say where documents end. Give one.")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except LookupError:
            raise UsageError(
                f"{option('encoding', self.encoding)} is not a known text encoding. "
                "Use one of Python's names, such as cp1252, latin-1 or shift_jis."
            ) from None
