"""CSV and TSV, parsed by the `csv` module. The text is never read as a number or as missing."""

import csv
import dataclasses
import io
import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from operator import methodcaller
from typing import Any

from ...shards.advice import option
from .chunks import Chunk, Problem, RejectedError, doubted, reject, too_large
from .encoding import decode
from .fields import gather, with_kept
from .headers import DELIMITERS, Row, columns_of, find_header, key
from .kept import Cell
from .quoting import in_doubt, may_show_quoting, quoting_shown
from .reading import STEP_BYTES, Reading
from .splitting import line_ends, split
from .streams import Stream, steps_of

# For a file of one column, where a comma can only be text. No decoded file holds this character.
_NO_DELIMITER = "\ud800"
# Up to here the end of a row that is too large is still looked for, so that it can be skipped.
_FOLLOW_BYTES = 16 << 20
_SAMPLED_LINES = 20
_QUOTINGS = {None: None, "csv": csv.QUOTE_MINIMAL, "none": csv.QUOTE_NONE}
_UNDECODED = re.compile("[\udc80-\udcff]")
_TOTALS_LINE = re.compile(r"(?i)(grand )?totals?:?\t[-+\d\s.,%]*\d[-+\d\s.,%]*")
_AS_TEXT = methodcaller("decode", "utf-8", "surrogateescape")
_ABOVE_HEADER = Problem("above the header", "it stands above the header", bad=False)
_REPEATED_HEADER = Problem("repeated header", "it repeats the header", bad=False)
_CODE_FENCE = Problem("code fence", "it closes the code fence around the table", bad=False)


def read_table(stream: Stream, reading: Reading, *, is_tsv: bool = False) -> Iterator[Chunk]:
    """With `is_tsv`, a file of one column counts as parted by tabs, and so may have no quoting."""
    doubts: list[Chunk] = []
    yield from gather(_values(_Blocks(stream, reading), reading, is_tsv, doubts), reading, "line")
    yield from doubts


def is_table(head: bytes, reading: Reading) -> bool:
    """Whether a file that is named as plain text starts with a header that has the wanted column."""
    # Most text is ruled out here, which keeps a build of many small files quick.
    if not (reading.wants_fields or reading.delimiter or b"\t" in head.lstrip().partition(b"\n")[0]):
        return False
    top = list(map(_AS_TEXT, io.BytesIO(head)))
    try:
        header = find_header(top or [""], reading, [])
    except RejectedError:
        # A table without the wanted column is refused as a table, so that its rows are not stored as text.
        first = Row(0, 1, "\t", "".join(top[:1]).split("\t"))
        is_even = len(top) > 1 and top[1].count("\t") + 1 == len(first.cells) == len(first.filled) > 1
        return reading.wants_fields and is_even and first.has_only_names
    if reading.delimiter or reading.header_line:
        return True
    is_first = not "".join(top[: header.start]).strip()
    if len(header.filled) == 1:
        return is_first and reading.wants_fields and top[header.start].rstrip() in reading.columns
    if header.delimiter == "\t":
        # One line of prose can hold a tab and the word "text". In a table, most rows are as wide as that.
        rows = filter(None, csv.reader(top[header.stop :], delimiter="\t"))
        fits = [
            len(row) == len(header.cells) and row != header.cells
            for row in itertools.islice(rows, _SAMPLED_LINES)
        ]
        return reading.wants_fields or (is_first and header.has_only_names and 2 * sum(fits) > len(fits))
    # A sentence can hold the name between two commas, but then with a space.
    return reading.wants_fields and is_first and f"{header.delimiter} " not in top[header.start]


class _Blocks:
    """A file as blocks of whole lines. Lines stay bytes until they are parsed, to save memory."""

    def __init__(self, stream: Stream, reading: Reading) -> None:
        self._reading = reading
        self.limit = max(reading.max_record_bytes, 0 if reading.strict else _FOLLOW_BYTES)
        bounded = dataclasses.replace(reading, max_record_bytes=self.limit, strict=True)
        self._chunks = split(steps_of(stream, reading.step), line_ends, reject, bounded)
        self._ahead: deque[bytes] = deque()

    def take(self) -> bytes:
        """The next block, which is empty at the end of the file."""
        if self._ahead:
            return self._ahead.popleft()
        try:
            chunk = next(self._chunks, None)
        except RejectedError as error:
            raise self.too_large(error.rejected.line) from None
        return chunk.data[0] if chunk else b""

    def put_back(self, *blocks: bytes) -> None:
        self._ahead.extendleft(filter(None, reversed(blocks)))

    def look_ahead(self) -> tuple[list[str], bool]:
        """The lines of about the next megabyte, which stay unread, and whether they are the last."""
        blocks, size = [], 0
        while size <= STEP_BYTES and (block := self.take()):
            blocks.append(block)
            size += len(block)
        self.put_back(*blocks)
        lines = io.BytesIO(b"".join(blocks)).readlines(STEP_BYTES)
        return list(map(_AS_TEXT, lines)), size <= STEP_BYTES

    def drop_lines(self, count: int) -> None:
        while count and (block := self.take()):
            lines = block.split(b"\n", count)
            count -= len(lines) - 1
            self.put_back(b"" if count else lines[-1])

    def up_to_closing_quote(self, opened: bytes, line: int, delimiter: str) -> bytes | None:
        """A row that ends in an open quote, with the blocks up to the one that closes it. None if none does.

        The `csv` module would take four bytes for each character that it passes on its way.
        """
        blocks, size = [], len(opened)
        while block := self.take():
            blocks.append(block)
            rest, closed, after = block.replace(b'""', b"__").partition(b'"')
            size += len(rest)
            if size > self.limit:
                raise self.too_large(line, "A quote that opens here may never be closed. ")
            if closed:
                if after[:1] in b"\n" or after.startswith(delimiter.encode("utf-8", "surrogatepass")):
                    return b"".join([opened, *blocks])
                break
        self.put_back(*blocks)
        return None

    def too_large(self, line: int, finding: str = "") -> RejectedError:
        problem = too_large(self._reading)
        problem = dataclasses.replace(problem, message=problem.message.replace(". ", f". {finding}", 1))
        return RejectedError(line, problem, skippable=self.limit < _FOLLOW_BYTES)


def _rows(
    blocks: _Blocks, line: int, dialect: dict[str, Any], width: int, doubts: list[Chunk]
) -> Iterator[tuple[int, Any]]:
    """The line and cells of each row, or a `Problem`. A quoting of None is taken from the file."""
    quoting, removed_quotes = dialect["quoting"], False
    while block := blocks.take():
        if quoting is None and may_show_quoting(block, removed_quotes):
            blocks.put_back(block)
            lines, to_the_end = blocks.look_ahead()
            quoting = _QUOTINGS[quoting_shown(lines, line, width, doubts, to_the_end=to_the_end)]
            if quoting == csv.QUOTE_NONE and removed_quotes:
                raise in_doubt(line, "from here on, quotes do not follow the rules of CSV, as those above do")
            block, removed_quotes = blocks.take(), True
        text, done = io.BytesIO(block), 0
        while done < len(block):
            text.seek(done)
            reader = csv.reader(map(_AS_TEXT, text), **{**dialect, "quoting": quoting or csv.QUOTE_MINIMAL})
            first = line
            try:
                for cells in reader:
                    start, done = done, text.tell()
                    if done - start > blocks.limit + 1:
                        raise blocks.too_large(line)
                    yield line, cells
                    line = first + reader.line_num
            except csv.Error as error:
                if "field limit" in str(error):
                    raise blocks.too_large(line) from None
                is_open = "end of data" in str(error)
                if is_open and (more := blocks.up_to_closing_quote(block[done:], line, dialect["delimiter"])):
                    block, text, done = more, io.BytesIO(more), 0
                    continue
                # Only the first line is given up. The quote may have swallowed whole rows.
                text.seek(done)
                yield line, _broken_quote(text.readline())
                line, done = line + 1, text.tell()


def _broken_quote(line: bytes) -> Problem:
    finding = "a quote is not closed at the end of its cell"
    if b'\\"' in line:
        advice = 'Write a quote as "", not as \\". Spark does so with .option("escape", \'"\')'
    else:
        plain = option("quoting", "none")
        advice = f'Inside a quoted cell, write a quote as "". If quotes are only text, pass {plain}'
    return Problem("broken CSV", f"{finding}. {advice}")


def _is_spaced(top: Sequence[str], header: Row) -> bool:
    """Whether the delimiter comes with a space, as in `id, text`, in the header and in the rows below."""

    def spaced(lines: Sequence[str]) -> bool:
        unquoted = re.sub(r'"[^"]*"?', '"', "".join(lines))
        return set(re.findall(f"{re.escape(header.delimiter)}(?=(.))", unquoted)) - {'"'} == {" "}

    below = top[header.stop : max(_SAMPLED_LINES, header.stop + 1)]
    return spaced(top[header.start : header.stop]) and spaced(below)


def _values(
    blocks: _Blocks, reading: Reading, is_tsv: bool, doubts: list[Chunk]
) -> Iterator[tuple[int, Any]]:
    # The limit is global to the process, so it is only ever raised. `_rows` applies ours.
    csv.field_size_limit(max(csv.field_size_limit(), min(blocks.limit + 2, 2**31 - 1)))
    top, _ = blocks.look_ahead()
    if not "".join(top).strip():
        return
    header = find_header(top, reading, doubts)
    names, columns = header.cells, columns_of(header, reading)
    width, at = len(names), columns.get(reading.field, 0)
    for number, line in enumerate(top[: header.start], 1):
        if line.strip(DELIMITERS + ' "\n') and "sep=" not in line[:5].lower():
            yield number, _ABOVE_HEADER
    blocks.drop_lines(header.stop)

    # A writer that quotes the header quotes the rows too.
    tabbed = header.delimiter == "\t" or (is_tsv and width == 1)
    may_be_plain = tabbed and not top[header.start].startswith('"')
    if width == 1:
        header = header._replace(delimiter=_NO_DELIMITER)
    dialect = {
        "delimiter": header.delimiter,
        "quoting": _QUOTINGS[reading.quoting or (None if may_be_plain else "csv")],
        "skipinitialspace": _is_spaced(top, header),
        "strict": True,
    }
    fence = ["```"] if header.start and top[0].startswith("```") else None
    only_text = not reading.keys and not reading.keep
    row = None
    for number, row in _rows(blocks, header.stop + 1, dialect, width, doubts):
        if type(row) is Problem:
            yield number, row
        elif len(row) == width > 1 and row[at].isascii() and row[-1] != names[-1] and only_text:
            yield number, row[at]
        elif len(row) > 1 or "".join(row).strip(" \t") or row == [""]:
            yield number, _CODE_FENCE if row == fence else _value(row, names, columns, reading)
    # A spreadsheet ends with "Total" and sums. In the first column, that word passes for a text.
    reads_first_column = 0 in map(columns.get, reading.keys or [reading.field])
    if reads_first_column and type(row) is list and _TOTALS_LINE.fullmatch("\t".join(row)):
        doubts.append(doubted(number, f"{row[0]!r} is stored. If this is a row of totals, delete it"))


def _value(row: list[str], names: list[str], columns: dict[str, int], reading: Reading) -> Any:
    width = len(names)
    if width > 1 and len(row) == width and key(row[0]) == key(names[0]) and row[1:] == names[1:]:
        return _REPEATED_HEADER
    # Half of a row, as an unquoted line end leaves it, has another column's value where the text should be.
    is_short = "".join(names[len(row) :]).strip() and "".join(row).strip()
    if any(row[width:]) or is_short:
        advice = "Quote each cell that holds the delimiter or a line end"
        return Problem("broken CSV", f"the header has {width} cells, and the row has {len(row)}. {advice}")
    cells = {name: row[at] if at < len(row) else "" for name, at in columns.items()}
    for cell in cells.values():
        if not cell.isascii() and _UNDECODED.search(cell):
            return decode(cell.encode("utf-8", "surrogateescape"), reading.encoding)
    content = cells if reading.keys else cells[reading.field]
    kept = [Cell(cells.get(each.path, "")) or None for each in reading.kept]
    return with_kept(content, kept) if kept else content
