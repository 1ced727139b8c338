"""Undoing compression, in bounded memory and to the very last byte."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from .chunks import UnreadableError
from .streams import HEAD_BYTES, Stream, steps_of, stream_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_OUTPUT_BYTES = 1 << 20
_MOST_LAYERS = 4
# `zstd --long=31` writes a window of 2 GB, which the decompressor refuses by default.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}


def _members(new_decompressor: Callable[[], Any], stream: Stream) -> Iterator[bytes]:
    """The content of compressed members that follow each other, as `cat`, `pbzip2` and `pzstd` write them.

    `bz2.open` and `lzma.open` take a damaged later member for the end of the file, which would give a short
    corpus. `zstd.open` refuses the zeros that tar programs pad with.
    """
    data = b""
    while data := data or stream.read(HEAD_BYTES):
        if data := data.lstrip(b"\0"):
            member = new_decompressor()
            yield member.decompress(data, _OUTPUT_BYTES)
            while not member.eof:
                data = stream.read(HEAD_BYTES) if member.needs_input else b""
                if member.needs_input and not data:
                    raise EOFError
                yield member.decompress(data, _OUTPUT_BYTES)
            data = member.unused_data


class _Codec(NamedTuple):
    name: str
    extensions: tuple[str, ...]
    magic: bytes
    content: Callable[[Stream], Iterator[bytes]]


_CODECS = (
    _Codec(
        "gzip", (".gz", ".gzip", ".tgz"), rb"\x1f\x8b", lambda file: steps_of(gzip.GzipFile(fileobj=file))
    ),
    _Codec(
        "zstd",
        (".zst", ".zstd"),
        # The second form is a skippable frame, which pzstd writes first.
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        partial(_members, partial(zstd.ZstdDecompressor, options=_ZSTD_OPTIONS)),
    ),
    _Codec("bzip2", (".bz2",), rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", partial(_members, bz2.BZ2Decompressor)),
    _Codec("xz", (".xz",), rb"\xfd7zXZ\x00", partial(_members, lzma.LZMADecompressor)),
)
_EXTENSIONS = tuple(extension for codec in _CODECS for extension in codec.extensions)


def plain_name(name: str) -> str:
    """A file's name in lower case, without the extensions of compression."""
    name = re.sub(r"\.tgz$", ".tar", name.lower())
    while name.endswith(_EXTENSIONS):
        name = name.rpartition(".")[0]
    return name


def named_compressed(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def _codec_of(head: bytes) -> _Codec | None:
    return next((codec for codec in _CODECS if re.match(codec.magic, head)), None)


def is_compressed(head: bytes) -> bool:
    return _codec_of(head) is not None


def decompressed(stream: Stream) -> Stream:
    """The content of a stream. It is the same object if the stream is not compressed."""
    for _ in range(_MOST_LAYERS):
        codec = _codec_of(stream.peek())
        if codec is None:
            break
        stream = stream_of(_checked(codec, stream))
    return stream


def _checked(codec: _Codec, stream: Stream) -> Iterator[bytes]:
    try:
        yield from codec.content(stream)
    except EOFError:
        raise UnreadableError(
            f"is cut short: its {codec.name} data ends in the middle. Download or copy it again"
        ) from None
    except (zlib.error, lzma.LZMAError, zstd.ZstdError, OSError) as error:
        raise UnreadableError(
            f"is corrupt: its {codec.name} data does not decompress ({error}). Download or copy it again"
        ) from None
