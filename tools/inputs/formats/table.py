"""CSV and TSV, parsed by the `csv` module. A cell is never read as a number or as missing."""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from ....shards.advice import option
from ..fields import Cells, gather, missing, wanted_columns
from ..files import File
from ..reading import EVERY_KEY, Reading
from ..records import BadRecordError, Chunk, UnreadableError, too_large
from ..streams import HEAD_BYTES, Stream, as_text, decode

_DELIMITERS = ",;\t|"
_SPACES = " \t\n\xa0"
_TOP_LINES = 20
# For a file of one column, where a comma can only be text. No decoded file holds this character.
_NO_DELIMITER = "\ud800"
_UNDECODED = re.compile("[\udc80-\udcff]")
_TOTALS = re.compile(r"(?i)\s*(grand )?totals?:?\s*\t[-+\d\s.,%]*")
# A quoted cell with nothing in it that a writer would quote. Excel quotes commas also between tabs.
_NEEDLESS_QUOTES = re.compile(r'(?:^|\t)"\w[^",;\t\n]*(?<! )"(?=\t|$)')
_ABOVE_HEADER = BadRecordError("above the header", "it stands above the header", bad=False)
_REPEATED_HEADER = BadRecordError("repeated header", "it repeats the header", bad=False)
_BELOW_TABLE = BadRecordError("below the table", "it is a row of totals, or ends a code fence", bad=False)


class _Row(NamedTuple):
    """A row near the top of a file: its lines from `start` to before `stop`, counted from 0."""

    start: int
    stop: int
    delimiter: str
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many cells have text. The first always counts, since pandas leaves it empty for its index."""
        return sum(map(bool, map(_key, self.cells[1:]))) + 1


def _key(name: str) -> str:
    """A column's name without what people vary by accident: its case, and spaces around it."""
    return name.strip(_SPACES).casefold()


def _is_hint(line: str) -> bool:
    """Whether a line names the delimiter for Excel, as `sep=;` does."""
    return "sep=" in line[:5].lower()


def _lines(stream: Stream, reading: Reading) -> Iterator[str]:
    """The lines of a file. Invalid bytes become surrogates, so that only their own row is bad."""
    limit = reading.most_held
    # This limit is global to the process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), min(limit, 2**31 - 1)))

    def blocks() -> Iterator[list[str]]:
        done = 0
        while data := stream.read(HEAD_BYTES) + stream.readline(limit):
            if len(data) - data.rfind(b"\n", 0, -1) > limit:
                yield decoded(data[: data.rfind(b"\n", 0, -1) + 1])
                raise UnreadableError(too_large(reading).message, done + data.count(b"\n", 0, -1) + 1)
            yield (lines := decoded(data))
            done += len(lines)

    def decoded(data: bytes) -> list[str]:
        lines = [line.decode("utf-8", "surrogateescape") for line in io.BytesIO(data)]
        # Exports that were joined with `cat` have a byte order mark before each header.
        return [line.removeprefix("\ufeff") for line in lines] if b"\xef" in data else lines

    return itertools.chain.from_iterable(blocks())


def read(stream: Stream, reading: Reading, file: File, usual: str = ",") -> Iterator[Chunk]:
    return gather(_records(_lines(stream, reading), reading, file, usual), reading)


read_tsv = partial(read, usual="\t")


def _records(lines: Iterator[str], reading: Reading, file: File, usual: str) -> Iterator[tuple[int, Any]]:
    """Each row below the header, with its line: as its text, as `Cells`, or as a `BadRecordError`."""
    top = list(itertools.islice(lines, (reading.header_line or 0) + 2 * _TOP_LINES))
    if not "".join(top).strip():
        return
    header = _find_header(top, reading, usual)
    for number, line in enumerate(top[: header.start], 1):
        if line.strip(_DELIMITERS + ' "\n') and not _is_hint(line):
            yield number, _ABOVE_HEADER
    names, width = list(map(_key, header.cells)), len(header.cells)
    # A column gets the spelling of the field that it matches, unless another column has exactly that.
    spelled = {_key(name): name for name in reading.columns if name not in header.cells}
    found = [spelled.get(key, cell.strip()) for key, cell in zip(names, header.cells, strict=True)]
    columns = {name: found.index(name) for name in wanted_columns(list(filter(None, found)), reading)}
    delimiter = header.delimiter if width > 1 else _NO_DELIMITER
    # A writer that quotes the whole first row quotes the others too.
    is_quoted = all(cell.startswith('"') for cell in top[header.start].strip().split("\t"))
    is_in_doubt = header.delimiter == "\t" and not is_quoted
    quoting = reading.quoting or (_quoting(file, header, delimiter, reading) if is_in_doubt else "csv")
    # With `id, text` as the header and a space after each delimiter below it, the spaces are not text.
    unquoted = re.sub(r'"[^"]*"?', '"', "".join(top[header.start :]))
    is_spaced = set(re.findall(f"{re.escape(delimiter)}(?=(.))", unquoted)) - {'"'} == {" "}
    rows = _rows(itertools.chain(top[header.stop :], lines), header.stop, delimiter, quoting, is_spaced)
    text_at = None if reading.keys or reading.keep else columns.get(reading.field)
    first_size = len(names[0])
    end: tuple[int, Any] = (0, None)
    for (number, row), following in itertools.pairwise(itertools.chain(rows, [end])):
        if type(row) is BadRecordError:
            yield number, row
        elif following is end and (row == ["```"] or _TOTALS.fullmatch("\t".join(row))):
            yield number, _BELOW_TABLE
        elif (
            len(cell := row[0].strip(_SPACES)) <= first_size
            and cell.casefold() == names[0]
            and list(map(_key, row)) == names
        ):
            yield number, _REPEATED_HEADER
        elif (
            text_at is not None
            and len(row) == width
            and ((text := row[text_at]).isascii() or not _UNDECODED.search(text))
        ):
            yield number, text
        elif any(row[width:]) or any(names[len(row) :]):
            # Half of a row, as an unquoted line end leaves it, may have another value as its text.
            finding = f"the header has {width} cells, and the row has {len(row)}"
            advice = "Quote each cell that holds the delimiter or a line end"
            yield number, BadRecordError("broken CSV", f"{finding}. {advice}")
        else:
            cells = Cells((name, row[at]) for name, at in columns.items())
            invalid = next(filter(_UNDECODED.search, cells.values()), "").encode("utf-8", "surrogateescape")
            yield number, decode(invalid, reading.encoding) if invalid else cells


def _rows(
    lines: Iterable[str], above: int, delimiter: str, quoting: str, is_spaced: bool
) -> Iterator[tuple[int, Any]]:
    """The line and cells of each row that has any text."""
    style: Any = csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=delimiter, quoting=style, skipinitialspace=is_spaced, strict=True)
    while True:
        number = above + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error:
            message = (
                'a quote is not closed at the end of its cell. Inside a quoted cell, write a quote as "", '
                f'not as \\". If quotes are only text, pass {option("quoting", "none")}'
            )
            if above + reader.line_num > number:  # The quote may have swallowed any number of rows.
                raise UnreadableError(message, number) from None
            yield number, BadRecordError("broken CSV", message)
        else:
            if any(row) if len(row) != 1 else row[0].strip(" \t"):
                yield number, row


def _quoting(file: File, header: _Row, delimiter: str, reading: Reading) -> str:
    """Many TSV files are written with no quoting at all. A first pass shows if this one parses as CSV."""
    advice = (
        f"Pass {option('quoting', 'csv')} if the file was written by Excel, pandas or Python's csv module, "
        f"or {option('quoting', 'none')} if each line is a row and quotes are text"
    )
    if not file.rereadable:
        raise UnreadableError(
            f"can be read only once, which cannot show whether its cells are quoted. {advice}"
        )
    width, doubt, shows_quoting = len(header.cells), None, False
    with dataclasses.replace(file).stream(reading.step) as stream:
        rows = itertools.islice(_lines(as_text(stream, reading.encoding), reading), header.stop, None)
        lines, copies = itertools.tee(rows)
        reader, done = csv.reader(lines, delimiter=delimiter, strict=True), 0
        try:
            for cells in reader:
                raw = list(itertools.islice(copies, reader.line_num - done))
                if '"' in raw[0] and raw[0].removesuffix("\n").split(delimiter) != cells:
                    are_rows = all(line.count(delimiter) + 1 == width for line in raw)
                    if are_rows and len(cells) != width:
                        return "none"
                    shows_quoting |= not are_rows or any(
                        '"' in cell and cell not in "".join(raw) for cell in cells
                    )
                    if len(raw) > 1 or _NEEDLESS_QUOTES.search(raw[0]):
                        doubt = doubt or header.stop + done + 1
                done = reader.line_num
        except csv.Error:
            return "none"
    if doubt and not shows_quoting:
        raise UnreadableError(f"its quotes may enclose a cell, or be only text. {advice}", doubt)
    return "csv"


def _find_header(top: Sequence[str], reading: Reading, usual: str) -> _Row:
    """The first row that has the field's name, which shows the delimiter. `csv.Sniffer` fails on prose."""
    needed, given = set(map(_key, reading.needed)), reading.column_names

    def is_named(row: _Row) -> bool:
        if given or EVERY_KEY in reading.keys:
            return len(row.cells) >= len(given) >= row.filled if given else row.filled > 1
        return not needed.isdisjoint(map(_key, row.cells))

    rows, start = [], (reading.header_line or 1) - 1
    while start < min(len(top), reading.header_line or _TOP_LINES):
        ways = [_row(top, start, each, reading) for each in reading.delimiter or usual + _DELIMITERS]
        row = max(ways, key=lambda way: (is_named(way), len(way.cells)))
        rows += [row] if any(map(_key, row.cells)) and not _is_hint(top[start]) else []
        start = row.stop
    if not rows:
        raise UnreadableError(
            f"has no header where one is looked for. Name its line with {option('header_line')}"
        )
    header = next(filter(is_named, rows), None)
    for title, under in itertools.pairwise(rows):
        if title is header and is_named(under) and under.filled > title.filled:  # A title has the word too.
            header = under
    if given:
        if header is None:
            advice = f"Check {option('column_names')} and {option('delimiter')}"
            raise UnreadableError(f"the row does not have {len(given)} cells. {advice}", rows[0].start + 1)
        first = header if reading.header_line else rows[0]._replace(stop=rows[0].start)
        return first._replace(delimiter=header.delimiter, cells=given)
    if EVERY_KEY in reading.keys:
        return header or rows[0]
    if header is None:
        likely = max(rows[:3], key=lambda row: row.filled > 1 or reading.field in top[row.start])
        message = decode(top[likely.start].encode("utf-8", "surrogateescape"), reading.encoding)
        if isinstance(message, BadRecordError):
            raise UnreadableError(message.message, likely.start + 1)
        advice = f"If the file has no header, name its columns with {option('column_names')}"
        advice += f". If that is several columns, name the {option('delimiter')}" * (len(likely.cells) == 1)
        raise UnreadableError(
            f"{missing(', '.join(reading.needed), likely.cells, reading, 'column')}. {advice}",
            likely.start + 1,
        )
    if rival := _rival(header, rows, top, reading):
        finding = f"it has the field's name, but line {rival.start + 1} would also do as the header"
        advice = f"Pass {option('header_line', header.start + 1)}, or that line and its {option('field')}"
        raise UnreadableError(f"{finding}. {advice}", header.start + 1)
    return header


def _row(top: Sequence[str], start: int, delimiter: str, reading: Reading) -> _Row:
    style: Any = csv.QUOTE_NONE if reading.quoting == "none" else csv.QUOTE_MINIMAL
    reader = csv.reader(top[start:], delimiter=delimiter, quoting=style, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:  # A title may have a stray quote, which must not swallow the header below it.
        line = top[start].removesuffix("\n")
        return _Row(start, start + 1, delimiter, line.split("\t") if delimiter == "\t" else [line])
    return _Row(start, start + reader.line_num, delimiter, cells)


def _rival(header: _Row, rows: list[_Row], top: Sequence[str], reading: Reading) -> _Row | None:
    """Another row that would do as the header, in which case the name may be only a value or a title."""
    at = rows.index(header)
    for row, under in itertools.pairwise(rows[: at + 1]):
        # Words above one column or above an empty line are a title, and so is a comment.
        has_words = " " in top[row.start].strip() and (header.filled == 1 or row.stop < under.start)
        width = _row(top, header.start, row.delimiter, reading).filled if row.filled > 1 else header.filled
        if row.filled == width and not (has_words or top[row.start].startswith(("#", "```"))):
            return row
    below = [
        _row(top, row.start, header.delimiter, reading) if header.filled > 1 else row
        for row in rows[at + 1 :]
    ]
    # One column of prose has commas too, but not as many in every line, nor between plain names.
    if len(below) > 1 and len({len(row.cells) for row in below}) == 1:
        is_wider = below[0].filled > header.filled or (
            ", " in top[header.start] and below[0].start > header.stop
        )
        if is_wider and all(map(str.isidentifier, below[0].cells)) and ", " not in top[below[0].start]:
            return below[0]
    return None
