"""WikiExtractor's output. A record has the `text` of a `<doc>`, and its attributes, such as `title`."""

import html
import re
from collections.abc import Iterator
from typing import Any
from xml.sax.saxutils import unescape

from ..files import File
from ..reading import Reading
from ..records import BadRecordError, Chunk
from ..streams import Stream
from .text import separated, with_fields

_ARTICLE = re.compile(r"\s*<doc (.*)> *\n((?s:.*))</doc>")
# A title may hold quotes, which WikiExtractor does not escape.
_ATTRIBUTE = re.compile(r'(\w+)="(.*?)"(?= \w+="|$)')


def read(stream: Stream, reading: Reading, file: File) -> Iterator[Chunk]:
    return with_fields(separated(stream, b"\n</doc>", reading, keep=True), _record)


def _record(article: str) -> Any:
    found = _ARTICLE.fullmatch(article)
    if not found or '\n<doc id="' in found[2]:
        return BadRecordError("broken article", "it is not one article between <doc ...> and </doc>")
    attributes = {name: html.unescape(value) for name, value in _ATTRIBUTE.findall(found[1])}
    return attributes | {"text": unescape(found[2].strip("\n"))}
