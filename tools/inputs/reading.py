"""The options that say how inputs become records."""

import argparse
import codecs
import re
from dataclasses import dataclass

from ...shards import UsageError
from ...shards.advice import option
from ..declaring import declare
from .kept import NamedPath, joined, named_paths

UNITS = ("line", "paragraph", "file")
MAX_RECORD_BYTES = 256 << 20
#: How much is read at once, and so about the size of a chunk.
STEP_BYTES = 1 << 20
#: Among `Reading.keys`, this asks for every column of a CSV or TSV file.
EVERY_KEY = "*"

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "0": "\0", "\\": "\\"}
_SIZES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def _unescaped(text: str) -> str:
    return re.sub(r"\\([nrtf0\\])", lambda found: _ESCAPES[found[1]], text)


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d[\d_]*) ?([kmg]?)i?b?", text.lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1000000 or 512MB")
    return int(found[1].replace("_", "")) * _SIZES[found[2]]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Each field made by `declare` is a keyword of `build` and a flag of the command."""

    format: str | None = declare(
        None, "text, jsonl, json, csv, tsv, parquet, arrow or webdataset (default: by name and content)"
    )
    field: str = declare("text", "the key, column or nested.path that holds the text or ids (default: text)")
    keep: str | None = declare(
        None,
        "fields to store as columns for filters, such as id or quality=meta.score",
        "[NAME=]PATH",
        convert=joined,
        many=True,
    )
    unit: str = declare("line", "what a document is in plain text (default: line)", choices=UNITS)
    separator: str | None = declare(
        None, r"what stands between documents; \n is a newline", "STR", parse=_unescaped
    )
    encoding: str | None = declare(None, "of text files without a byte order mark (default: UTF-8)")
    delimiter: str | None = declare(
        None,
        r"between the cells of a table; \t is a tab (default: as in the header)",
        "CHAR",
        parse=_unescaped,
    )
    quoting: str | None = declare(
        None, "whether quotes in a table enclose cells, or are only text", choices=("csv", "none")
    )
    header_line: int | None = declare(
        None, "the line of a table's header (default: found by the field's name)", "N", parse=int, least=1
    )
    max_record_bytes: int = declare(
        MAX_RECORD_BYTES,
        "a larger record is bad (default: 256MB)",
        "SIZE",
        parse=_size,
        least=1,
        content=False,
    )
    #: When there are any, a record is passed on as a dict with these keys, and `field` plays no part.
    keys: tuple[str, ...] = ()
    #: For a kind with classes, where the label is. A table must then have `field`, but may lack this.
    label: str | None = None
    #: Whether a bad record ends the build. A reader then need not look for the end of one that is too large.
    strict: bool = True
    step: int = STEP_BYTES

    @property
    def wants_fields(self) -> bool:
        """Whether the options ask for something that plain text does not have."""
        return bool(self.keys) or self.field != "text"

    @property
    def columns(self) -> tuple[str, ...]:
        """The top-level names that a reader has to hand over. A column may have a dot in its name."""
        return self.keys or (self.field, self.field.partition(".")[0])

    @property
    def needed(self) -> tuple[str, ...]:
        """A table must have one of these columns."""
        return (self.field, self.field.partition(".")[0]) if self.label else self.columns

    @property
    def needed_text(self) -> str:
        return self.field if self.label else ", ".join(self.keys) or self.field

    @property
    def kept(self) -> tuple[NamedPath, ...]:
        return named_paths(self.keep)

    @property
    def kept_columns(self) -> set[str]:
        """The top-level names that a reader hands over too, where an input has them."""
        return {name for each in self.kept for name in (each.path, each.path.partition(".")[0])}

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
            raise UsageError(
                f"{separator} and {option('unit', self.unit)} both say where documents end. Give one."
            )
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
                codecs.getincrementaldecoder(self.encoding)
            except LookupError:
                raise UsageError(
                    f"{option('encoding', self.encoding)} is not a known text encoding. "
                    "Use one of Python's names, such as cp1252, latin-1 or shift_jis."
                ) from None
