"""CoNLL and CoNLL-U: a word on each line, with its tags beside it, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from conllu.exceptions import ParseException
from conllu.parser import DEFAULT_FIELDS, parse_token_and_metadata

from ..files import File
from ..reading import Reading
from ..records import BadRecordError, Chunk
from ..streams import Stream
from .text import paragraphs, with_fields

_NO_SENTENCE = BadRecordError("no sentence", "it only marks a document, or is a comment", bad=False)
# The library would parse these columns into numbers and dicts, but a tag is the text in its column.
_AS_TEXT: Any = dict.fromkeys(DEFAULT_FIELDS[1:], lambda cells, at: cells[at])


def read(stream: Stream, reading: Reading, file: File) -> Iterator[Chunk]:
    """A record has the first column as `text`, the last as `label`, and each under its number or name."""
    return with_fields(paragraphs(stream, reading), partial(_sentence, reading.column_names))


def _sentence(names: list[str] | None, text: str) -> Any:
    lines = [line.strip(" \t") for line in text.split("\n") if not line.startswith("-DOCSTART-")]
    rows = [re.split(" *\t *" if "\t" in line else " +", line) for line in lines]
    if not rows:
        return _NO_SENTENCE
    width = len(names or rows[0])
    if odd := next((row for row in rows if len(row) != width), None):
        return BadRecordError(
            "broken CoNLL", f"the line of {odd[0]!r} has {len(odd)} columns, and not {width}"
        )
    columns = list(map(list, zip(*rows, strict=True)))
    named = dict(zip(names or map(str, range(1, width + 1)), columns, strict=True))
    return {"text": columns[0], "label": columns[-1] if width > 1 else None, **named}


def read_universal(stream: Stream, reading: Reading, file: File) -> Iterator[Chunk]:
    """A record has `form` as `text`, `upos` as `label`, and each column under its name."""
    return with_fields(paragraphs(stream, reading), _universal_sentence)


def _universal_sentence(text: str) -> Any:
    try:
        sentence = parse_token_and_metadata(text, field_parsers=_AS_TEXT)
    except ParseException as error:
        return BadRecordError("broken CoNLL", str(error))
    # A range such as 2-3 stands for the words below it, and 2.1 for a word that is not in the text.
    words = [token for token in sentence if isinstance(token["id"], int)]
    if any(len(token) != len(DEFAULT_FIELDS) for token in sentence):
        return BadRecordError("broken CoNLL", "a line does not have the ten columns of CoNLL-U")
    columns = {name: [word[name] for word in words] for name in DEFAULT_FIELDS}
    for name in ("upos", "xpos", "deprel"):  # Here "_" means that the word has no tag.
        columns[name] = [None if tag == "_" else tag for tag in columns[name]]
    record = {**sentence.metadata, **columns, "text": columns["form"], "label": columns["upos"]}
    return record if words else _NO_SENTENCE
