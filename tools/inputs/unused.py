"""Warning of an option about reading that has no effect on any input."""

import warnings
from collections.abc import Sequence

from ...shards.advice import option
from ..declaring import declared
from .chunks import UnreadableError
from .files import File
from .folders import some_of
from .formats import FORMATS, format_named
from .objects import Objects
from .reading import Reading

_TABLES = ("csv", "tsv")
#: For each option, what it is for and the formats that use it.
_USES = {
    "format": ("files", tuple(FORMATS)),
    "field": ("records with fields", (*FORMATS.keys() - {"text"}, "objects")),
    "unit": ("plain text", ("text",)),
    "separator": ("plain text", ("text",)),
    "encoding": ("text files", tuple(name for name, each in FORMATS.items() if each.takes != "file")),
    "delimiter": ("CSV and TSV", _TABLES),
    "quoting": ("CSV and TSV", _TABLES),
    "header_line": ("CSV and TSV", _TABLES),
}
# Only its content tells what a file named as text is. This many of them are opened.
_MOST_OPENED = 32


def warn_of_unused_options(sources: Sequence[File | Objects], reading: Reading) -> None:
    defaults = declared(Reading)
    given = [name for name in _USES if getattr(reading, name) != defaults[name].default]
    if not given:
        return
    formats = _formats(sources, reading)
    for name in given:
        purpose, users = _USES[name]
        others = [label for label, found in formats if found not in (*users, None)]
        # A unit that holds for only some inputs is seldom meant: their documents would differ in kind.
        if others and purpose == "plain text":
            advice = f"To read every file as plain text, pass {option('format', 'text')}"
        elif len(others) == len(formats):
            advice = f"Leave it out, or name the files' {option('format')}"
        else:
            continue
        advice = advice if isinstance(sources[0], File) else "Leave it out"
        warnings.warn(
            f"{option(name)} is for {purpose}, so it has no effect on {some_of(others)}. {advice}.",
            stacklevel=2,
        )


def _formats(sources: Sequence[File | Objects], reading: Reading) -> list[tuple[str, str | None]]:
    """The label and format of the sources. The format is None where it cannot be known before the build."""
    formats: list[tuple[str, str | None]] = []
    opened = 0
    for source in sources:
        if isinstance(source, Objects):
            records = source.records
            only_texts = isinstance(records, list | tuple) and all(type(each) is str for each in records)
            formats.append((source.label, "texts" if only_texts else "objects"))
        elif (named := format_named(source.label)) not in (None, "text") or reading.format:
            is_binary = named is not None and FORMATS[named].takes != "text"
            formats.append((source.label, named if is_binary else reading.format or named))
        elif (opened := opened + 1) <= _MOST_OPENED:
            try:
                formats.append((source.label, source.format(reading) if source.rereadable else None))
            except UnreadableError:
                formats.append((source.label, None))  # The build says what is wrong with it.
    return formats
