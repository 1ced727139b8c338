"""JSON lines."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import msgspec

from ..fields import pick
from ..files import File
from ..kept import Kept, named_paths
from ..reading import Reading
from ..records import BadRecordError, Chunk, Records, too_large
from ..splitting import Cut, line_ends, split
from ..streams import Stream, decode

_REFUSED = (msgspec.MsgspecError, UnicodeDecodeError, RecursionError)
_SHOWN = 20
_load_object = msgspec.json.Decoder(dict).decode


def read(stream: Stream, reading: Reading, file: File) -> Iterator[Chunk]:
    return split(stream, line_ends, _parse, reading)


@functools.cache
def _typed(field: str, keep: str | None) -> tuple[Callable[[bytes], Any], Callable[[Any], Any]] | None:
    """A decoder that builds only the field and the kept values, and a way to get them.

    It is None where msgspec cannot express the paths, as when one leads to another.
    """
    paths = [field, *(each.path for each in named_paths(keep))]
    if any(f"{one}.".startswith(f"{other}.") for one, other in itertools.permutations(paths, 2)):
        return None
    keys = [path.split(".") for path in paths]
    # A key of a record need not be an identifier, so each has a number as its attribute.
    attributes = {key: f"key{at}" for at, key in enumerate(dict.fromkeys(itertools.chain(paths, *keys)))}

    def struct(above: list[str]) -> Any:
        fields: dict[str, Any] = {}
        for path in (path for path in keys if path[: len(above)] == above):
            here = path[: len(above) + 1]
            shape: Any = struct(here) if here != path else str | list[int] if path == keys[0] else Any
            is_required = keys[0][: len(here)] == here
            fields[here[-1]] = (shape,) if is_required else (shape, None if here == path else shape())
        # A record with a value under a key such as "meta.score" is refused here, and takes the slow path.
        fields |= {path: (None, None) for path in paths if "." in path and not above}
        declared: list[Any] = [(attributes[key], *rest) for key, rest in fields.items()]
        names = {attributes[key]: key for key in fields}
        return msgspec.defstruct("Record", declared, rename=names, kw_only=True, frozen=True, gc=False)

    get = attrgetter(*(".".join(attributes[key] for key in path) for path in keys))
    try:
        load = msgspec.json.Decoder(struct([])).decode
    except ValueError:  # A key with a quote or a backslash.
        return None
    return load, (lambda record: Kept((row := get(record))[0], row[1:])) if paths[1:] else get


def _parse(data: Cut, first_line: int, reading: Reading) -> Records:
    texts = data[0].removesuffix(b"\n").split(b"\n")
    typed = None if reading.keys else _typed(reading.field, reading.keep)
    load, get = typed or (_load_object, lambda record: pick(record, reading))
    if max(map(len, texts)) <= reading.max_record_bytes:
        try:
            values, numbers = list(map(get, map(load, texts))), range(first_line, first_line + len(texts))
            return Records(values, numbers) if typed and not reading.keep else Records.sort(values, numbers)
        except _REFUSED:
            pass
    values, lines = [], []
    for line, text in enumerate(texts, first_line):
        if text.strip():
            lines.append(line)
            try:
                values.append(too_large(reading) if len(text) > reading.max_record_bytes else get(load(text)))
            except _REFUSED:
                values.append(pick(load_slowly(text, reading), reading))
    return Records.sort(values, lines)


def load_slowly(data: bytes, reading: Reading) -> Any:
    """Unlike msgspec, it takes what Python writes (NaN) and `cat` leaves (a mark), and says what is wrong."""
    text = decode(data, reading.encoding)
    try:
        return json.loads(text.removeprefix("\ufeff")) if isinstance(text, str) else text
    except (ValueError, RecursionError) as error:
        return BadRecordError("broken JSON", describe(error))


def describe(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "the JSON is nested too deeply, or holds a number with too many digits"
    rest = error.doc[error.pos : error.pos + _SHOWN].rstrip()
    finding = f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')} at column {error.colno:,}"
    return f"broken JSON ({finding}{f', before {rest!r}' * bool(rest)})"
