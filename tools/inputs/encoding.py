"""Any text file as UTF-8 with `\\n` line ends. Invalid bytes stay invalid, so that their record is found."""

import codecs
import io

from ...shards.advice import option
from .chunks import Problem, UnreadableError
from .streams import HEAD_BYTES, Stream, stream_of

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = {
    "\ufeff".encode(name): name for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
}
_KEEP_INVALID = "tokenfeed.keep_invalid"


def _keep_invalid(error: UnicodeError) -> tuple[str, int]:
    """Like "surrogateescape", which fails on UTF-16 and would turn bad cp1252 bytes into good UTF-8."""
    assert isinstance(error, UnicodeDecodeError)
    # A broken sequence may swallow the line end after it, which would join two records.
    return "\udcff", error.end if error.encoding.startswith("utf") else error.start + 1


codecs.register_error(_KEEP_INVALID, _keep_invalid)


def encoding_of(head: bytes, given: str | None) -> tuple[str, int]:
    """The encoding that a file's byte order mark names, else the given one, else UTF-8. And the mark's size.

    Released builds read a file with a mark whatever `encoding` says, and UTF-16 without one in either byte
    order, which no single codec does. The content only refuses two mistakes that decode without an error.
    """
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name, len(mark)
    name = codecs.lookup(given or "utf-8").name.removesuffix("-sig")
    # Latin text in UTF-16 or UTF-32 has zeros in fixed places. They give the byte order that a mark would.
    columns = [head[at:4096:4] for at in range(4)] if len(head) >= 8 and b"\0" in head else []
    zeros = "".join("0" if 2 * column.count(0) > len(column) else "x" for column in columns)
    wide = {"x0x0": "utf-16-le", "0x0x": "utf-16-be", "x000": "utf-32-le", "000x": "utf-32-be"}.get(zeros)
    if name in ("utf-16", "utf-32"):
        return wide if wide == f"{name}-be" else f"{name}-le", 0
    if wide and given is None:
        raise UnreadableError(
            f"line 1 looks like {wide.upper()} without its mark. Pass {option('encoding', wide)}"
        )
    # Text in another encoding is valid UTF-8 by chance only when it has very few characters beyond ASCII.
    if not name.startswith("utf") and sum(byte > 0xBF for byte in head) >= 8 and is_utf8(head):
        raise UnreadableError(
            f"is UTF-8, which {option('encoding', given)} would garble. Build it without "
            f"{option('encoding')}, and add files in other encodings with {option('append', True)}"
        )
    return name, 0


def is_utf8(head: bytes) -> bool:
    """Whether the start of a file is valid UTF-8. It may stop in the middle of a character."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return True


def as_text(stream: Stream, given: str | None) -> Stream:
    name, mark_size = encoding_of(stream.peek(), given)
    stream.read(mark_size)
    return as_utf8(stream, name)


def as_utf8(stream: Stream, name: str = "utf-8") -> Stream:
    # Latin-1 gives every byte back as it was. Workers decode UTF-8, to spare the one process that feeds them.
    source, target = ("latin-1", "latin-1") if name == "utf-8" else (name, "utf-8")
    text = io.TextIOWrapper(stream, source, _KEEP_INVALID)
    return stream_of(iter(lambda: text.read(HEAD_BYTES).encode(target, "surrogatepass"), b""))


def decode(data: bytes, given: str | None) -> str | Problem:
    """A record that `as_text` passed on, as text. `given` is the encoding that the user named."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        if given is None and not data.startswith(b"\xed\xb3\xbf", error.start):
            found = f"byte 0x{data[error.start]:02x} is not valid UTF-8"
        else:
            found = f"its bytes are not valid {given or 'in the encoding that the mark of the file names'}"
        advice = f"If the file has another encoding, name it, as in {option('encoding', 'cp1252')}"
        return Problem("invalid bytes", f"{found}. {advice}")
