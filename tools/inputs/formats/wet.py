"""Common Crawl's WET files: the text of web pages, in WARC records. A record has `text`, `url` and `date`."""

from collections.abc import Iterator
from typing import Any

from warcio.archiveiterator import WARCIterator
from warcio.exceptions import ArchiveLoadFailed

from ..fields import gather
from ..files import File
from ..reading import Reading
from ..records import Chunk, UnreadableError, too_large
from ..streams import Stream
from .text import document

_DAMAGED = "is cut short or corrupt: it is not whole WARC records. Download or copy it again"


def read(stream: Stream, reading: Reading, file: File) -> Iterator[Chunk]:
    return gather(enumerate(_pages(stream, reading), 1), reading, "page")


def _pages(stream: Stream, reading: Reading) -> Iterator[Any]:
    archive = WARCIterator(stream, no_record_parse=True)
    try:
        for record in archive:
            if record.rec_type in ("request", "response"):
                raise UnreadableError(
                    "holds web pages as they were fetched. Use the WET file, which has their text"
                )
            if (record.length or 0) > reading.max_record_bytes:
                yield too_large(reading)
                continue
            # warcio reads a record that is cut short, or has a wrong length, without an error.
            content, header = record.raw_stream.read(), record.rec_headers.get_header
            if len(content) != record.length or not header("Content-Length") or archive.err_count:
                raise UnreadableError(_DAMAGED)
            if record.rec_type == "conversion":
                text = document(content, reading)
                page = {"text": text, "url": header("WARC-Target-URI"), "date": header("WARC-Date")}
                yield page if isinstance(text, str) else text
    except ArchiveLoadFailed:
        raise UnreadableError(_DAMAGED) from None
    if archive.err_count:
        raise UnreadableError(_DAMAGED)
