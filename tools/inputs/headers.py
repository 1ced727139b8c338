"""Finding the header of a CSV or TSV file, and with it the delimiter."""

import csv
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...shards.advice import option
from .chunks import Chunk, Problem, RejectedError, doubted
from .encoding import decode
from .fields import missing_field, repeated_column
from .reading import EVERY_KEY, Reading

DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20
# Up to three words, as the name of a column has and a sentence, number or date has not.
_NAME = re.compile(r"[^\W\d][\w.-]*( [\w.-]+){0,2}(?<!\.)")
_NUMBER = re.compile(r"[-+]?\d[-\d.,]*")


class Row(NamedTuple):
    """A row near the top of a file: its lines from `start` to before `stop`, counted from 0."""

    start: int
    stop: int
    delimiter: str
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def has_only_names(self) -> bool:
        return all(map(_NAME.fullmatch, self.filled))


def key(name: str) -> str:
    """A column's name without what people vary by accident: its case, and spaces around it."""
    return name.strip(" \t\n\xa0\ufeff").casefold()


def find_header(top: Sequence[str], reading: Reading, doubts: list[Chunk]) -> Row:
    """The header among the first lines of a file. Raises a `RejectedError` if it is missing or ambiguous.

    `csv.Sniffer` guesses from counts of characters, and goes wrong on prose. The name of the wanted column
    shows both the header and its delimiter.
    """
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', top[0], re.IGNORECASE)
    delimiters = reading.delimiter or (declared[1] if declared else DELIMITERS)
    start = reading.header_line - 1 if reading.header_line else int(bool(declared))
    rows = list(_rows(top, start, delimiters, reading))
    if reading.header_line:
        rows = [row for row in rows if row.start == start]
        if not rows:
            message = f"it has no line {start + 1} with a header near its top. Check {option('header_line')}"
            raise RejectedError(0, Problem("missing field", message), skippable=False)
    at = next((at for at, row in enumerate(rows) if _is_named(row, reading)), None)
    if at is None:
        # The header has several cells, or is one long cell because its delimiter is an unusual one.
        unsplit = re.compile(rf"(\S*[^\w\s])?{re.escape(reading.field)}([^\w\s]\S*)?")
        likely = [row for row in rows if len(row.filled) > 1 or unsplit.fullmatch(row.filled[0])]
        raise _refusal([*likely, *rows, Row(0, 0, ",", [])][0], top, reading)
    header, above, below = rows[at], rows[:at], rows[at + 1 :]
    is_set_apart = bool(below) and below[0].start > header.stop
    if below:
        # The row with the wanted name may be a title that holds that word.
        under = below[0]
        is_wider, is_sentence = _is_wider(under, header), _has_spaced_commas(header, under, top)
        is_title = is_wider or (is_set_apart and is_sentence and under.has_only_names)
        if _is_named(under, reading) and is_title:
            return under
        stands_alone = is_set_apart and len(below) > 1 and below[1].start == under.stop
        if _starts_a_table(below, header, top) and (is_wider or stands_alone):
            # No writer leaves a comma or tab unquoted in a table of one column.
            is_too_wide = is_wider and (len(header.cells) > 1 or under.delimiter in ",\t")
            if is_too_wide or is_sentence or not header.has_only_names or _heads_numbers(below):
                raise _refusal(under, top, reading, rival=header)
            doubts.append(_doubt(header, "a title"))
    if header.has_only_names:
        # An empty line sets a title apart, unless one follows every row, as Python's `csv` can write them.
        above = [row for row in above if row.has_only_names] if is_set_apart else _adjoining(above, header)
    # Above one column, a lone line of several words is a title, and one word is the column's name.
    if len(above) == len(header.cells) == 1 and " " in top[above[0].start].strip():
        return header
    if rival := next((row for row in above if _may_be_header(row, header, top, reading)), None):
        if not (header.has_only_names and len(below) > 1 and _heads_numbers([header, *below])):
            raise _refusal(rival, top, reading, rival=header)
        doubts.append(_doubt(header, "a row of the table"))
    return header


def _doubt(header: Row, other: str) -> Chunk:
    line = header.start + 1
    advice = f"If it is the header, pass {option('header_line', line)}"
    return doubted(line, f"it is read as the header, but may be {other}. {advice}")


def _rows(top: Sequence[str], start: int, delimiters: str, reading: Reading) -> Iterator[Row]:
    """The filled rows. Each has the delimiter that shows the wanted name, or else gives the most cells."""
    last = min(len(top), start + _HEADER_WITHIN)
    while start < last:
        ways = [_row(top, start, delimiter, reading) for delimiter in delimiters]
        row = max(ways, key=lambda way: (_is_named(way, reading), len(way.cells)))
        start = row.stop
        if row.filled:
            yield row


def _row(top: Sequence[str], start: int, delimiter: str, reading: Reading) -> Row:
    if reading.quoting == "none":
        return Row(start, start + 1, delimiter, top[start].removesuffix("\n").split(delimiter))
    reader = csv.reader(top[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        # A title may have a stray quote, which must not swallow the header below it.
        cells = next(csv.reader([top[start].removesuffix("\n")], reader.dialect, strict=False))
        return Row(start, start + 1, delimiter, cells)
    return Row(start, start + reader.line_num, delimiter, cells)


def _is_named(row: Row, reading: Reading) -> bool:
    if reading.keys == (EVERY_KEY,):
        return True
    return not set(map(key, row.cells)).isdisjoint(
        map(key, reading.needed if reading.keys else [reading.field])
    )


def _is_wider(row: Row, title: Row) -> bool:
    """Whether `title` has words only in its first cells, and fewer of them than `row`."""
    count = len(title.filled)
    if not all(map(str.strip, title.cells[:count])) or count >= len(row.filled):
        return False
    # Otherwise `title` may be a header whose last columns have no name.
    return len(title.cells) == 1 or (row.delimiter == title.delimiter and (count == 1 or row.has_only_names))


def _has_spaced_commas(row: Row, table_row: Row, top: Sequence[str]) -> bool:
    """Whether the delimiter has a space after it, as in a sentence, where that of the table has none."""
    return f"{row.delimiter} " in top[row.start] and f"{table_row.delimiter} " not in top[table_row.start]


def _starts_a_table(rows: Sequence[Row], title: Row, top: Sequence[str]) -> bool:
    """Whether the first of these rows would do as a header."""
    first = rows[0]
    if len(first.filled) < 2 or not first.has_only_names:
        return False
    # One column of prose has commas too, but not the same number of them in every line.
    is_even = all((row.delimiter, len(row.cells)) == (first.delimiter, len(first.cells)) for row in rows)
    return len(title.cells) > 1 or (
        is_even and len(rows) > 1 and f"{first.delimiter} " not in top[first.start]
    )


def _heads_numbers(rows: Sequence[Row]) -> bool:
    """Whether a column holds only numbers below the first of these rows."""
    columns = zip(*(row.cells for row in rows[1:]), strict=False)
    return any(all(map(_NUMBER.fullmatch, column)) for column in columns)


def _adjoining(above: Sequence[Row], header: Row) -> list[Row]:
    """The rows above the header, up to an empty line. What stands above such a line is a title."""
    rows = [header]
    for row in reversed(above):
        if row.stop < rows[0].start:
            break
        rows.insert(0, row)
    return rows[:-1]


def _may_be_header(row: Row, named: Row, top: Sequence[str], reading: Reading) -> bool:
    """Whether `row` has the shape of the table, so that the wanted name below it may be only a value."""
    if top[row.start].startswith(("#", "```")) or row.filled[0].endswith(":"):
        return False
    if _has_spaced_commas(row, named, top) and not row.has_only_names:
        return False
    if len(row.filled) == 1 < len(row.cells) and row.cells[0]:
        return False  # A title in a spreadsheet's first cell.
    under = _row(top, named.start, row.delimiter if len(row.cells) > 1 else named.delimiter, reading)
    # pandas leaves the first name empty, for its index.
    unnamed_index = len(row.cells) > 1 and all(map(str.strip, row.cells[1:]))
    return len(row.cells) == len(under.cells) and (len(row.filled) >= len(under.filled) or unnamed_index)


def _refusal(header: Row, top: Sequence[str], reading: Reading, rival: Row | None = None) -> RejectedError:
    """For a header without the wanted name. `rival` is another row, which has it."""
    text = decode(top[header.start].encode("utf-8", "surrogateescape"), reading.encoding)
    if isinstance(text, Problem):
        return RejectedError(header.start + 1, text, skippable=False)
    problem = missing_field(reading.needed_text, header.cells, "column")
    message = problem.message
    if rival:
        message += f". If line {rival.start + 1} is the header, pass {option('header_line', rival.start + 1)}"
    elif len(header.cells) == 1 and not reading.delimiter:
        message += f". If that is several columns, name what parts them with {option('delimiter')}"
    return RejectedError(header.start + 1, dataclasses.replace(problem, message=message), skippable=False)


def columns_of(header: Row, reading: Reading) -> dict[str, int]:
    """The index in a row of each wanted column that the header has."""
    columns = {}
    names = [*(reading.keys or [reading.field]), *(each.path for each in reading.kept)]
    if EVERY_KEY in names:
        names += [name for name in header.filled if key(name) not in map(key, names)]
    for name in names:
        indexes = [at for at, found in enumerate(header.cells) if found == name]
        indexes = indexes or [at for at, found in enumerate(header.cells) if key(found) == key(name)]
        if len(indexes) > 1:
            raise RejectedError(header.start + 1, repeated_column(name, len(indexes)), skippable=False)
        if indexes:
            columns[name] = indexes[0]
    return columns
