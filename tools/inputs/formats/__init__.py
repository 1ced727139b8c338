"""The formats, and the rule that says which one a file has."""

import pkgutil
import posixpath
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from ....shards.advice import option
from ..reading import Reading
from ..records import Chunk, UnreadableError
from ..streams import Stream, as_text, encoding_of, plain_name


class Format(NamedTuple):
    #: A function in this package, as "module:name". It has the arguments and the result of `read`.
    reader: str
    extensions: tuple[str, ...] = ()
    #: How such a file starts. One that starts so is refused as plain text.
    start: bytes | None = None
    #: What the reader is given: UTF-8 text or raw bytes as a `Stream`, or a file that can seek.
    takes: Literal["text", "bytes", "file"] = "text"
    #: The options of `Reading` that only some formats use.
    options: tuple[str, ...] = ()
    #: Whether each line is a record, so that a large file can be read in sections.
    by_line: bool = False

    def read(self, stream: Any, reading: Reading, file: Any) -> Iterator[Chunk]:
        """`file` is the `File` that is read, for a reader that needs its name or a second pass."""
        yield from pkgutil.resolve_name(f"{__name__}.{self.reader}")(stream, reading, file)


_TABLE = ("delimiter", "quoting", "header_line", "column_names")
#: A new format is a file in this package and a line here. Most readers end with `gather` or `with_fields`.
FORMATS = {
    "text": Format("text:read", options=("unit", "separator"), by_line=True),
    "jsonl": Format("jsonl:read", (".jsonl", ".ndjson", ".jsonlines", ".jl"), by_line=True),
    "json": Format("json_values:read", (".json",), rb'\s*(\[\s*\{\s*"|\{\s*\n\s*")'),
    "csv": Format("table:read", (".csv",), options=_TABLE),
    "tsv": Format("table:read_tsv", (".tsv", ".tab"), options=_TABLE),
    "parquet": Format("arrow:read_parquet", (".parquet", ".pq"), rb"PAR1\x15", "file"),
    "arrow": Format("arrow:read_arrow", (".arrow", ".arrows", ".feather"), rb"ARROW1\0|\xff{4}", "file"),
    "webdataset": Format("webdataset:read", (".tar",), rb"(?s).{257}ustar[\0 ]", "bytes"),
    "wet": Format("wet:read", (".wet",), rb"WARC/1\.\d\s", "bytes"),
    "wiki": Format("wiki:read", (), rb'\s*<doc id="'),
    "conll": Format("conll:read", (".conll",), rb"\s*-DOCSTART-", options=("column_names",)),
    "conllu": Format("conll:read_universal", (".conllu",), rb"# (sent_id =|newdoc|global\.columns)"),
    "fasttext": Format("fasttext:read", (), rb"\s*__label__", by_line=True),
    "aligned": Format("aligned:read", takes="bytes", options=("target_file",)),
}
_BY_EXTENSION = {extension: name for name, each in FORMATS.items() for extension in each.extensions}
_NOT_INPUTS = {
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|BZh\d1AY&SY|\xfd7zXZ": "is compressed. Unpack it, or make its name end "
    "in .gz, .zst, .bz2 or .xz",
    rb"PK\x03\x04": "is a zip archive or an Office file. Name a .zip by itself, or save it as CSV or text",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "is packed with 7z, RAR or LZ4. Unpack it first",
    rb"%PDF-\d": "is a PDF. Extract its text first",
    rb"version https://git-lfs\.": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}
_JSON_LINES = re.compile(rb"\s*(\{.*\}|\[[\d, ]*\])[ \t]*\n\s*[{\[]")
_JSON_VALUE = re.compile(rb'\s*(\[\s*\{\s*"|[{\[][ \t]*\n)')


def format_of(name: str, reading: Reading | None = None) -> str:
    """The format that the options name, else that of the extension, else text."""
    if reading and (reading.format or reading.target_file):
        return reading.format or "aligned"
    # In `zip://a.csv::b.zip`, the file's own name comes first.
    return _BY_EXTENSION.get(posixpath.splitext(plain_name(name.partition("::")[0]))[1].lower(), "text")


def refuse_what_is_no_data(head: bytes) -> None:
    for start, finding in _NOT_INPUTS.items():
        if re.match(start, head):
            raise UnreadableError(finding)


def identify(stream: Stream, named: str, reading: Reading) -> tuple[str, Stream]:
    """For a file whose `named` format is text: its exact format, and its content as UTF-8."""
    raw = stream.peek()
    refuse_what_is_no_data(raw)
    # Text in another encoding is valid UTF-8 by chance only when it has very few characters beyond ASCII.
    if not encoding_of(raw, reading.encoding)[0].startswith("utf"):
        decoded = raw.decode(errors="replace")[:-1]
        if "\ufffd" not in decoded and len(raw) - len(decoded) > 8 and not raw.isascii():
            advice = f"Build it without {option('encoding')}"
            raise UnreadableError(
                f"is UTF-8, which {option('encoding', reading.encoding)} would garble. {advice}"
            )
    text = as_text(stream, reading.encoding)
    head = text.peek()
    if named == "json" and _JSON_LINES.match(head):
        return "jsonl", text
    if named == "jsonl" and _JSON_VALUE.match(head):
        return "json", text
    if named == "text" and not reading.format and (other := _other_than_text(raw, head, reading)):
        advice = f"Pass {option('format', other)}, or {option('format', 'text')} to store it as it is"
        raise UnreadableError(f"looks like {other}, not plain text. {advice}")
    if head.count(0, 0, 1024) > 3 and reading.format != "text":
        advice = f"name it with {option('encoding')}, as for UTF-16, or pass {option('format', 'text')}"
        raise UnreadableError(f"has zero bytes, so it is not plain text. If it is, {advice}")
    return named, text


def _other_than_text(raw: bytes, head: bytes, reading: Reading) -> str | None:
    """The format of a file that plainly is not text. A whole file or paragraph of JSON may be source code."""
    for name, each in FORMATS.items():
        if each.start and re.match(each.start, head if each.takes == "text" else raw):
            return name if reading.by_line or name != "json" else None
    if not reading.by_line:
        return None
    first, _, rest = head.lstrip().partition(b"\n")
    if re.fullmatch(rb'\{\s*"[^"]*"\s*:.*' + (rb"\}\s*" if rest else b""), first):
        return "jsonl"
    # The default field is an ordinary word, so only tabs around it show a header.
    cells = re.split(rb"\t" if reading.field == "text" else rb"[\t,;|]", first.lower())
    return (
        "csv"
        if cells[1:] and reading.field.lower().encode() in (each.strip(b'"') for each in cells)
        else None
    )
