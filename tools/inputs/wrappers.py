"""A JSON file that is one object around the list of its records, as in `{"data": [{"text": "a"}]}`."""

import contextlib
import json
import re
from collections.abc import Iterator

import msgspec

from .chunks import Chunk
from .json_values import read_json_values
from .reading import Reading
from .streams import stream_of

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
    array = b""
    for chunk in chunks:
        held.append(chunk)
        content = chunk.data[0] if type(chunk.data) is tuple else b"other"
        # Anything after the object makes it one record of several.
        if not content.isspace() and not (array := b"" if array else _array_in(content, reading)):
            break
    yield from read_json_values(stream_of([array]), reading, numbered=True) if array else held
    yield from chunks


def _members(content: bytes) -> _Object:
    try:
        return msgspec.json.decode(content, type=_Object)
    except msgspec.DecodeError:
        # Python writes NaN, which is not JSON. msgspec writes it back as null.
        return msgspec.json.decode(msgspec.json.encode(json.loads(content)), type=_Object)


def _array_in(content: bytes, reading: Reading) -> bytes:
    """In an object that lacks the field, the only list that holds objects with it. Otherwise no bytes."""
    try:
        members = _members(content)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return b""
    lists = []
    for member in members.values():
        with contextlib.suppress(msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
            items = msgspec.json.decode(member, type=list[msgspec.Raw])
            records = (msgspec.json.decode(item, type=_Object) for item in items)
            if not all(record.keys().isdisjoint(reading.columns) for record in records):
                lists.append(member)
    return bytes(lists[0]) if len(lists) == 1 and members.keys().isdisjoint(reading.columns) else b""
