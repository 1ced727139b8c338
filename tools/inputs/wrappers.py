"""A JSON file that is one object around the list of its records, as in `{"data": [{"text": "a"}]}`."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator

import msgspec

from .chunks import Chunk
from .jsonl import parse_numbered
from .reading import Reading

_LIST_OF_OBJECTS = re.compile(rb'"\s*:\s*\[\s*\{')
_Object = dict[str, msgspec.Raw]


def may_be_wrapped(head: bytes) -> bool:
    """Whether a file that starts so may be one such object on one line."""
    return b"\n" not in head.strip() and _LIST_OF_OBJECTS.search(head) is not None


def unwrapped(chunks: Iterator[Chunk], reading: Reading) -> Iterator[Chunk]:
    """The chunks of a whole JSON file, or those of its list if the file is one object around a list.

    The whole object has to be seen first: with the field after its list, it would be a record itself.
    """
    held: list[Chunk] = []
    texts: list[msgspec.Raw] = []
    for chunk in chunks:
        held.append(chunk)
        content = chunk.data[0] if type(chunk.data) is tuple else b"other"
        if not content.isspace():
            # Anything after the object makes it one record of several.
            texts = [] if texts else _listed(content, reading)
            if not texts:
                yield from itertools.chain(_drained(held), chunks)
                return
    if not texts:
        yield from held
    batch: list[bytes] = []
    size = 0
    for number, text in enumerate(texts, 1):
        batch.append(bytes(text))
        size += len(text)
        if size >= reading.step or number == len(texts):
            yield Chunk(parse_numbered, batch, size, range(number - len(batch) + 1, number + 1), "record")
            batch, size = [], 0


def _drained(held: list[Chunk]) -> Iterator[Chunk]:
    while held:
        yield held.pop(0)


def _members(content: bytes) -> _Object:
    try:
        return msgspec.json.decode(content, type=_Object)
    except msgspec.DecodeError:
        # Python writes NaN, which is not JSON. msgspec writes it back as null.
        return msgspec.json.decode(msgspec.json.encode(json.loads(content)), type=_Object)


def _listed(content: bytes, reading: Reading) -> list[msgspec.Raw]:
    """The records of an object that lacks the field, if exactly one of its lists holds objects with it."""
    try:
        members = _members(content)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return []
    lists = []
    for member in members.values():
        with contextlib.suppress(msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
            items = msgspec.json.decode(member, type=list[msgspec.Raw])
            if items and not set(msgspec.json.decode(items[0], type=_Object)).isdisjoint(reading.columns):
                lists.append(items)
    return lists[0] if len(lists) == 1 and members.keys().isdisjoint(reading.columns) else []
