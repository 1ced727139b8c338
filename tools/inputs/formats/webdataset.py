"""Tar files in which neighbouring members with one key are a sample: `0001.txt`, `0001.meta.json`."""

import itertools
import posixpath
import re
import tarfile
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from ....shards.advice import option
from ..choosing import splits_in
from ..fields import gather
from ..files import File
from ..reading import Reading
from ..records import BadRecordError, Chunk, UnreadableError, too_large
from ..streams import HEAD_BYTES, Stream, as_text, decompressed, plain_name, steps_of, stream_of
from . import format_of
from .jsonl import load_slowly
from .text import document

#: By WebDataset's custom, these members hold these fields.
_FIELDS = {"txt": "text", "cls": "label"}
# A key ends at the first dot, but a number after a dot is part of it, as in `2101.00001.txt`.
_END_OF_KEY = re.compile(r"\.(?!\d+\.)|$")


def read(stream: Stream, reading: Reading, file: File) -> Iterator[Chunk]:
    samples = itertools.groupby(_members(stream, reading), itemgetter(0))
    records = (each for key, members in samples for each in _records(key, list(members), reading))
    return gather(enumerate(records, 1), reading, "sample")


class _Forward:
    """A stream as the file that `tarfile` needs. It seeks only forward, and remembers its last read."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._position, self.last_read = stream, 0, b""

    def read(self, size: int) -> bytes:
        self.last_read = self._stream.read(size)
        self._position += len(self.last_read)
        return self.last_read

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while position > self._position and self.read(min(position - self._position, HEAD_BYTES)):
            pass


def _members(stream: Stream, reading: Reading) -> Iterator[tuple[str, str, bytes | None]]:
    """The key of each member, the rest of its name, and its content if that is of use."""
    wanted = {*_FIELDS, "json", *(name.lower().rpartition(".")[2] for name in reading.columns)}
    splits: set[str] = set()
    try:
        while stream.peek():  # Archives may have been joined with `cat`.
            source: Any = _Forward(stream)
            with tarfile.TarFile(fileobj=source) as archive:
                while entry := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    folder, name = posixpath.split(plain_name(entry.name))
                    if (
                        entry.isfile()
                        and not name.startswith(".")
                        and not entry.name.lstrip("./").startswith("__")
                    ):
                        splits |= splits_in(folder)
                        stem, rest = _END_OF_KEY.split(name, 1)
                        is_wanted = rest.lower().rpartition(".")[2] in wanted
                        content = (
                            _content(archive.extractfile(entry), entry.name, reading) if is_wanted else None
                        )
                        yield posixpath.join(folder, stem), rest.lower(), content
                    if "train" in splits and len(splits) > 1 and reading.split != "all":
                        advice = f"Unpack it to pick one, or pass {option('split', 'all')}"
                        raise UnreadableError(
                            f"has folders for the splits {', '.join(sorted(splits))}. {advice}"
                        )
            # `tarfile` takes a missing or broken header for the end of the archive, which is blocks of zeros.
            while source.last_read == bytes(tarfile.BLOCKSIZE) and stream.peek()[:1] == b"\0":
                source.read(tarfile.BLOCKSIZE)
            if source.last_read != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has a broken header or no end mark")
    except tarfile.TarError as error:
        raise UnreadableError(f"is a cut or corrupt tar file ({error}). Download or copy it again") from None


def _content(member: Any, name: str, reading: Reading) -> bytes:
    """A member as UTF-8. It stops soon after the limit of a record, which a small compressed one may pass."""
    head: bytes = member.read(HEAD_BYTES)
    # Most members are small and plain. Streams for each would make the whole archive a third slower.
    is_plain = not (reading.encoding or b"\r" in head or head.startswith((b"\xef", b"\xfe", b"\xff", b"\0")))
    if is_plain and len(head) < HEAD_BYTES and plain_name(name) == name:
        return head
    text = as_text(decompressed(stream_of(itertools.chain([head], steps_of(member))), name), reading.encoding)
    return b"".join(itertools.islice(steps_of(text), reading.max_record_bytes // HEAD_BYTES + 1))


def _records(key: str, members: list[tuple[str, str, bytes | None]], reading: Reading) -> Iterator[Any]:
    """A sample's record: its JSON members, and then each other member under the rest of its name."""

    def bad(reason: str, message: str, is_bad: bool = True) -> BadRecordError:
        return BadRecordError(reason, f"{key}: {message}", is_bad)

    found = {rest: content for _, rest, content in members if content is not None}
    texts = [rest for rest in found if rest.endswith(".txt") and rest not in reading.columns]
    if len(texts) == 1 and "txt" not in found:
        found["txt"] = found.pop(texts.pop())
    record: dict[str, Any] = {}
    is_ambiguous = len({rest for _, rest, _ in members}) < len(members) or (
        bool(texts) and "txt" not in found
    )
    for rest, content in sorted(found.items(), key=lambda each: not each[0].endswith("json")):
        is_json = rest.endswith("json") and rest not in reading.columns
        names = [name for name in reading.columns if name.lower() in (rest, _FIELDS.get(rest))]
        if is_json or names:
            fits = len(content) <= reading.max_record_bytes
            value = (load_slowly if is_json else document)(content, reading) if fits else too_large(reading)
            if isinstance(value, BadRecordError) and (value.bad or reading.field in names):
                yield bad(value.reason, value.message, value.bad)
                return
            if is_json:
                fields = value if isinstance(value, dict) else {reading.field: value}
                is_ambiguous |= any(name in record and name in fields for name in reading.needed)
                record = fields | record
            elif isinstance(value, str):
                # A text member wins over a field of the JSON, and a field wins over a class member.
                from_member = dict.fromkeys(names, value)
                record = from_member | record if rest == "cls" else record | from_member
    unread = [rest for _, rest, _ in members if format_of(f"x.{rest}") not in ("text", "json")]
    if is_ambiguous:
        yield bad("repeated member", "several members could be its record. If it is no WebDataset, unpack it")
    elif not found and unread:
        yield bad("no text member", "only .txt and .json members are read. Unpack the archive first")
    else:
        yield record if found else bad("no text member", "it has no .txt or .json member", False)
        if "text" in reading.needed:
            yield from (bad("other text member", f"{rest} is not its text", False) for rest in texts)
