"""JSON lines, and the parsing of JSON records in any format."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from .chunks import Chunk, Problem, Records, too_large
from .encoding import decode
from .fields import check, pick
from .kept import Kept, named_paths
from .reading import Reading
from .splitting import line_ends, split
from .streams import Stream, steps_of

_REFUSED = (msgspec.MsgspecError, UnicodeDecodeError, RecursionError)
_SHOWN = 20
_load_object = msgspec.json.Decoder(dict).decode


def read_jsonl(stream: Stream, reading: Reading) -> Iterator[Chunk]:
    return split(steps_of(stream, reading.step), line_ends, _parse_lines, reading)


def _parse_lines(data: tuple[bytes, Sequence[int]], first_line: int, reading: Reading) -> Records:
    lines = data[0].removesuffix(b"\n").split(b"\n")
    return parse_records(lines, range(first_line, first_line + len(lines)), reading)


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
        fields |= {path: (None, None) for path in paths[1:] if "." in path and not above}
        declared: list[Any] = [(attributes[key], *rest) for key, rest in fields.items()]
        names = {attributes[key]: key for key in fields}
        return msgspec.defstruct("Record", declared, rename=names, kw_only=True, frozen=True, gc=False)

    get = attrgetter(*(".".join(attributes[key] for key in path) for path in keys))
    try:
        load = msgspec.json.Decoder(struct([])).decode
    except ValueError:  # A key with a quote or a backslash.
        return None
    return load, (lambda record: Kept((row := get(record))[0], row[1:])) if paths[1:] else get


def parse_records(texts: Sequence[bytes], lines: Sequence[int], reading: Reading) -> Records:
    """One JSON value from each text. A blank text is not a record."""
    typed = None if reading.keys else _typed(reading.field, reading.keep)
    load, get = typed or (_load_object, lambda record: check(pick(record, reading), reading))
    if max(map(len, texts), default=0) <= reading.max_record_bytes:
        try:
            values = list(map(get, map(load, texts)))
            return Records(values, lines) if typed and not reading.keep else Records.sort(values, lines)
        except _REFUSED:
            pass
    values, kept_lines = [], []
    for text, line in zip(texts, lines, strict=True):
        if not text or text.isspace():
            continue
        kept_lines.append(line)
        try:
            values.append(too_large(reading) if len(text) > reading.max_record_bytes else get(load(text)))
        except _REFUSED:
            values.append(check(pick_from_json(text, reading), reading))
    return Records.sort(values, kept_lines)


def pick_from_json(data: bytes, reading: Reading) -> Any:
    """The slow path. It takes what Python writes (NaN) and `cat` leaves (a mark), and says what is wrong."""
    text = decode(data, reading.encoding)
    if isinstance(text, Problem):
        return text
    try:
        return pick(json.loads(text.removeprefix("\ufeff")), reading)
    except RecursionError:
        return Problem("broken JSON", "the JSON is nested too deeply")
    except json.JSONDecodeError as error:
        where = f"column {error.colno:,}" + (f" of its line {error.lineno:,}" if error.lineno > 1 else "")
        if rest := error.doc[error.pos : error.pos + _SHOWN].rstrip():
            where += f", before {rest!r}"
        finding = error.msg.removesuffix(" at")
        return Problem("broken JSON", f"broken JSON ({finding[0].lower()}{finding[1:]} at {where})")
    except ValueError:
        return Problem("broken JSON", "the JSON holds a number with too many digits")
