"""Bytes as streams: undoing compression, and turning any encoding into UTF-8 with `\\n` line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import posixpath
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...shards.advice import option
from .records import BadRecordError, UnreadableError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

#: Before the first read, a stream's `peek()` gives this much of its start.
HEAD_BYTES = 1 << 16
Stream = io.BufferedReader


class _Concatenation(io.RawIOBase):
    """Reads are full until the end, so what is cut from a stream never depends on how its bytes arrived."""

    def __init__(self, reads: Iterable[bytes]) -> None:
        self._reads = filter(None, reads)
        self._current = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        size = self._current.readinto(view)
        while size < len(view) and (data := next(self._reads, None)):
            self._current = io.BytesIO(data)
            size += self._current.readinto(view[size:])
        return size


def stream_of(reads: Iterable[bytes]) -> Stream:
    return io.BufferedReader(_Concatenation(reads), HEAD_BYTES)


def steps_of(stream: Any, size: int = HEAD_BYTES) -> Iterator[bytes]:
    return iter(lambda: stream.read(size), b"")


def _members(stream: Stream, decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """The content of compressed members that follow each other, as `cat`, `pbzip2` and `pzstd` write them.

    `bz2.open`, `lzma.open` and fsspec take a damaged later member for the end of the file, which would give a
    short corpus. `zstd.open` refuses the zeros that tar programs pad with.
    """
    data = b""
    while data := data or stream.read(HEAD_BYTES):
        if data := data.lstrip(b"\0"):
            member = decompressor()
            yield member.decompress(data, 1 << 20)
            while not member.eof:
                data = stream.read(HEAD_BYTES) if member.needs_input else b""
                if member.needs_input and not data:
                    raise EOFError("its data ends in the middle")
                yield member.decompress(data, 1 << 20)
            data = member.unused_data


def _zstd() -> Any:
    # `zstd --long=31` writes a window of 2 GB, which the decompressor refuses by default.
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})


_CODECS: dict[str, Callable[[Stream], Iterator[bytes]]] = {
    **dict.fromkeys([".gz", ".gzip", ".tgz"], lambda stream: steps_of(gzip.GzipFile(fileobj=stream))),
    **dict.fromkeys([".zst", ".zstd"], lambda stream: _members(stream, _zstd)),
    ".bz2": lambda stream: _members(stream, bz2.BZ2Decompressor),
    ".xz": lambda stream: _members(stream, lzma.LZMADecompressor),
}


def plain_name(name: str) -> str:
    """A file's name without the extension of its compression."""
    stem, extension = posixpath.splitext(name.partition("::")[0])  # In `zip://a.gz::b.zip`, it comes first.
    return stem + ".tar" * (extension.lower() == ".tgz") if extension.lower() in _CODECS else name


def decompressed(stream: Stream, name: str) -> Stream:
    """The content of a file with this name."""

    def content() -> Iterator[bytes]:
        try:
            if not any(stream.peek()[:4]):  # A failed download leaves nothing, or zeros.
                raise EOFError("it has no data")
            yield from codec(stream)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            advice = "Download or copy it again. If it is not compressed, rename it"
            raise UnreadableError(f"is cut short or corrupt ({error}). {advice}") from None

    if plain_name(name) == name:
        return stream
    codec = _CODECS[posixpath.splitext(name.partition("::")[0])[1].lower()]
    return stream_of(content())


# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = {
    "\ufeff".encode(name): name for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
}


def _keep_invalid(error: Any) -> tuple[str, int]:
    """Keeps invalid bytes invalid, so that their record is found. "surrogateescape" fails on UTF-16."""
    # A broken sequence may swallow the line end after it, which would join two records.
    return "\udcff", error.end if error.encoding.startswith("utf") else error.start + 1


codecs.register_error("tokenfeed.keep_invalid", _keep_invalid)


def encoding_of(head: bytes, given: str | None) -> tuple[str, int]:
    """The encoding that a byte order mark names, else the given one, else UTF-8. And the mark's size."""
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name, len(mark)
    name = codecs.lookup(given or "utf-8").name.removesuffix("-sig")
    if name in ("utf-16", "utf-32"):
        advice = f"Pass {option('encoding', f'{name}-le')} or {option('encoding', f'{name}-be')}"
        raise UnreadableError(f"has no byte order mark. {advice}")
    return name, 0


def as_text(stream: Stream, given: str | None, newline: str | None = None) -> Stream:
    name, mark_size = encoding_of(stream.peek(), given)
    stream.read(mark_size)
    # Latin-1 gives every byte back as it was. Workers decode UTF-8, to spare the one process that feeds them.
    source, target = ("latin-1", "latin-1") if name == "utf-8" else (name, "utf-8")
    text = io.TextIOWrapper(stream, source, "tokenfeed.keep_invalid", newline)
    return stream_of(iter(lambda: text.read(HEAD_BYTES).encode(target, "surrogatepass"), b""))


def decode(data: bytes, given: str | None) -> str | BadRecordError:
    """A record that `as_text` passed on, as text. `given` is the encoding that the user named."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        found = (
            f"its bytes are not valid {given}"
            if given
            else f"byte 0x{data[error.start]:02x} is not valid UTF-8"
        )
        advice = f"If the file has another encoding, name it, as in {option('encoding', 'cp1252')}"
        return BadRecordError("invalid bytes", f"{found}. {advice}")
