"""Tar files in which neighbouring members with one key are a sample: `0001.txt`, `0001.meta.json`."""

import dataclasses
import itertools
import posixpath
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from .chunks import BLANK, Chunk, Problem, RejectedError, UnreadableError, too_large
from .compression import decompressed, is_compressed, plain_name
from .encoding import as_text, decode, encoding_of
from .fields import gather, pick, value_at, with_kept
from .jsonl import pick_from_json
from .kept import Kept
from .reading import EVERY_KEY, Reading
from .streams import HEAD_BYTES, Stream, steps_of, stream_of

_OTHER_FORMATS = ("jsonl", "ndjson", "csv", "tsv", "parquet", "arrow", "tar")
# More members than this under one key are no sample, but files with a dot in their names.
_MOST_MEMBERS = 64
_OTHER_TEXT = Problem("other text member", "its sample has another member as its text", bad=False)


class _Member(NamedTuple):
    #: The path up to the first dot of the file's name, and up to the last.
    key: str
    stem: str
    #: What follows the last dot, in lower case.
    extension: str
    #: None if it is of no use.
    content: bytes | None


def read_webdataset(stream: Stream, reading: Reading) -> Iterator[Chunk]:
    samples = itertools.groupby(_members(stream, reading), attrgetter("key"))
    values = (value for _, members in samples for value in _values(members, reading))
    return gather(enumerate(values, 1), reading, "sample")


class _Forward:
    """A stream as the file that `tarfile` needs. It seeks only forward, and remembers its last read."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._position = 0
        self.last_read = b""

    def read(self, size: int) -> bytes:
        self.last_read = self._stream.read(size)
        self._position += len(self.last_read)
        return self.last_read

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while position > self._position and self.read(min(position - self._position, HEAD_BYTES)):
            pass

    def pass_zeros(self) -> bool:
        """Go past the padding after an archive. Returns whether another follows, as `cat` joins them."""
        while self._stream.peek()[:1] == b"\0":
            if self.read(tarfile.BLOCKSIZE).strip(b"\0"):
                raise tarfile.ReadError("it has a broken header")
        return bool(self._stream.peek())


def _entries(stream: Stream) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    while True:
        file: Any = _Forward(stream)
        with tarfile.TarFile(fileobj=file) as archive:
            while entry := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                yield archive, entry
        # `tarfile` takes a missing or broken header for the end of the archive, which is a block of zeros.
        if file.last_read != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has a broken header or no end mark")
        if not file.pass_zeros():
            return


def _members(stream: Stream, reading: Reading) -> Iterator[_Member]:
    own = _own_extension(reading).rpartition(".")[2]
    try:
        for archive, entry in _entries(stream):
            if entry.isfile() and not _is_metadata(entry.name):
                stem, extension = posixpath.splitext(plain_name(entry.name))
                wanted = extension[1:] in ("txt", "json", own, *_label_extensions(reading))
                if wanted and reading.strict and entry.size > reading.max_record_bytes:
                    raise RejectedError(0, _about(entry.name, too_large(reading)))
                content = _content(archive.extractfile(entry), reading) if wanted else None
                folder, slash, name = entry.name.rpartition("/")
                key = folder + slash + name.partition(".")[0]
                yield _Member(key, entry.name[: len(stem)], extension[1:], content)
    except tarfile.TarError as error:
        raise UnreadableError(f"is a cut or corrupt tar file ({error}). Download or copy it again") from None


def _own_extension(reading: Reading) -> str:
    """That of the member whose whole content is the text."""
    return "txt" if reading.field == "text" else reading.field.lower()


def _label_extensions(reading: Reading) -> tuple[str, ...]:
    """Those of a member whose whole content is the label. By WebDataset's custom, it is `0001.cls`."""
    return (reading.label.lower(), "cls") if reading.label else ()


def _is_metadata(name: str) -> bool:
    return posixpath.basename(name).startswith(".") or name.removeprefix("./").startswith("__")


def _content(file: Any, reading: Reading) -> bytes:
    """A member as UTF-8. It stops soon after the limit of a record, which a small compressed one may pass."""
    head: bytes = file.read(HEAD_BYTES)
    # Most members are small and plain. Streams for each would make the whole archive a third slower.
    is_plain = len(head) < HEAD_BYTES and b"\r" not in head and not is_compressed(head)
    if is_plain and encoding_of(head, reading.encoding) == ("utf-8", 0):
        return head
    text = as_text(decompressed(stream_of(itertools.chain([head], steps_of(file)))), reading.encoding)
    return b"".join(itertools.islice(steps_of(text), reading.max_record_bytes // HEAD_BYTES + 1))


def _values(members: Iterator[_Member], reading: Reading) -> Iterable[Any]:
    """The records of the members that share a key: one, unless they are files like `a.1.txt`, `a.2.txt`."""
    sample = list(itertools.islice(members, _MOST_MEMBERS + 1))
    own = _own_extension(reading)
    stems = itertools.groupby(itertools.chain(sample, members), attrgetter("stem"))
    if len(sample) > _MOST_MEMBERS or len({member.stem for member in sample}) == 1:
        return (_value(list(group), own, reading) for _, group in stems)
    named = [each for each in sample if f"{each.stem}.{each.extension}"[len(each.key) + 1 :].lower() == own]
    if named and not reading.keys:
        others = [each for each in sample if each.extension == named[0].extension and each not in named]
        value = _with_metadata(_value(named, named[0].extension, reading), sample, reading)
        return [value, *(_about(each.stem, _OTHER_TEXT) for each in others)]
    values = [_value(list(group), own, reading) for _, group in stems]
    filled = [value for value in values if not _lacks_text(value, reading)]
    numbered = all(
        member.stem.rpartition(".")[2].isdecimal() and member.stem != member.key for member in sample
    )
    if numbered or len(filled) > 1:
        return values
    filled = [_with_metadata(value, sample, reading) for value in filled]
    return filled or [max(values, key=lambda value: getattr(value, "bad", True))]


def _with_metadata(text: Any, members: Sequence[_Member], reading: Reading) -> Any:
    """The text of a member such as `0001.txt`, with the values to keep from the sample's JSON members."""
    if not reading.keep or type(text) is not str:
        return text
    record: dict[str, Any] = {}
    for member in members:
        if member.extension == "json" and member.content:
            found = pick_from_json(member.content, dataclasses.replace(reading, keys=(EVERY_KEY,), keep=None))
            if isinstance(found, Problem):
                return _about(member.stem, found)
            record = found | record
    return with_kept(text, [value_at(record, each.path) for each in reading.kept]) if record else text


def _lacks_text(value: Any, reading: Reading) -> bool:
    """True for the images and the metadata of a sample."""
    if isinstance(value, Problem):
        return value.reason == "missing field" or (value.reason == "no text member" and not value.bad)
    record = value.content if type(value) is Kept else value
    return bool(reading.keys) and record.keys().isdisjoint(reading.keys)


def _value(members: Sequence[_Member], own: str, reading: Reading) -> Any:
    found = {member.extension: member.content for member in members}
    extension = own if own in found and not reading.keys else "json" if "json" in found else "txt"
    content = found.get(extension)
    if len(found) < len(members):
        value: Any = Problem("repeated member", "two members have this name")
    elif content is None and found.keys() & set(_OTHER_FORMATS):
        value = Problem("no text member", "only .txt and .json members are read. Unpack the archive first")
    elif content is None:
        value = Problem("no text member", "it has no .txt or .json member", bad=False)
    elif len(content) > reading.max_record_bytes:
        value = too_large(reading)
    elif reading.label and (own in found or not found.keys().isdisjoint(_label_extensions(reading))):
        value = _labelled(found, own, reading.label, reading)
    elif extension == "json":
        value = pick_from_json(content, reading)
    elif reading.keys or extension != own:
        value = Problem("missing field", "it has no .json member to take fields from")
    else:
        value = decode(content, reading.encoding) if content.strip(b" \t\n") else BLANK
    if isinstance(value, Problem):
        return _about(members[0].stem, value)
    return _with_metadata(value, members, reading)


def _labelled(found: dict[str, bytes | None], own: str, label: str, reading: Reading) -> Any:
    """The record of a sample whose text or label is a member of its own. A JSON member has the rest."""
    record = pick_from_json(found.get("json") or b"{}", dataclasses.replace(reading, keep=None))
    for field, extension in ((reading.field, own), *((label, each) for each in _label_extensions(reading))):
        content = found.get(extension)
        if content is not None and not isinstance(record, Problem) and value_at(record, field) is None:
            text = (
                too_large(reading)
                if len(content) > reading.max_record_bytes
                else decode(content, reading.encoding)
            )
            record = text if isinstance(text, Problem) else record | {field: text}
    return record if isinstance(record, Problem) else pick(record, reading)


def _about(name: str, problem: Problem) -> Problem:
    return dataclasses.replace(problem, message=f"{name}: {problem.message}")
