"""Undoing compression, in bounded memory and to the very last byte."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from .chunks import UnreadableError
from .streams import HEAD_BYTES, Stream, steps_of, stream_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_OUTPUT_BYTES = 1 << 20
_MOST_LAYERS = 4
_EXTENSIONS = (".gz", ".gzip", ".tgz", ".zst", ".zstd", ".bz2", ".xz")
# The second form of zstd is a skippable frame, which pzstd writes first.
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
)
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    # `zstd --long=31` writes a window of 2 GB, which the decompressor refuses by default.
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}


def plain_name(name: str) -> str:
    """A file's name in lower case, without the extensions of compression."""
    name = name.lower()
    if name.endswith(".tgz"):
        return f"{name[:-4]}.tar"
    while name.endswith(_EXTENSIONS):
        name = name.rpartition(".")[0]
    return name


def named_compressed(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def is_compressed(head: bytes) -> bool:
    return _MAGIC.match(head) is not None


def decompressed(stream: Stream) -> Stream:
    """The content of a stream. It is the same object if the stream is not compressed."""
    for _ in range(_MOST_LAYERS):
        if found := _MAGIC.match(stream.peek()):
            stream = stream_of(_content(stream, str(found.lastgroup)))
    return stream


def _content(stream: Stream, codec: str) -> Iterator[bytes]:
    again = "Download or copy it again"
    try:
        yield from steps_of(gzip.GzipFile(fileobj=stream)) if codec == "gzip" else _members(stream, codec)
    except EOFError:
        raise UnreadableError(f"is cut short: its {codec} data ends in the middle. {again}") from None
    except (zlib.error, lzma.LZMAError, zstd.ZstdError, OSError) as error:
        raise UnreadableError(
            f"is corrupt: its {codec} data does not decompress ({error}). {again}"
        ) from None


def _members(stream: Stream, codec: str) -> Iterator[bytes]:
    """The content of compressed members that follow each other, as `cat`, `pbzip2` and `pzstd` write them.

    `bz2.open`, `lzma.open` and xopen take a damaged later member for the end of the file, which would give a
    short corpus. `zstd.open` refuses the zeros that tar programs pad with.
    """
    data = b""
    while data := data or stream.read(HEAD_BYTES):
        if data := data.lstrip(b"\0"):
            member = _DECOMPRESSORS[codec]()
            yield member.decompress(data, _OUTPUT_BYTES)
            while not member.eof:
                data = stream.read(HEAD_BYTES) if member.needs_input else b""
                if member.needs_input and not data:
                    raise EOFError
                yield member.decompress(data, _OUTPUT_BYTES)
            data = member.unused_data
