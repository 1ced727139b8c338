"""fastText's lines, such as `__label__fruit Ripe plums`. A record has `text`, and a list as `label`."""

import re
from collections.abc import Iterator
from typing import Any

from ..files import File
from ..reading import Reading
from ..records import Chunk
from ..streams import Stream
from .text import lines, with_fields

_LABEL = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")


def read(stream: Stream, reading: Reading, file: File) -> Iterator[Chunk]:
    return with_fields(lines(stream, reading), _record)


def _record(line: str) -> dict[str, Any]:
    return {"text": _LABEL.sub("", line).strip(" \t"), "label": _LABEL.findall(line) or None}
