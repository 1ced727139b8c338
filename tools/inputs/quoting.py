"""Whether a TSV file is quoted as CSV is. Many are written with no quoting at all, where a quote is text."""

import csv
import re
from collections.abc import Sequence
from typing import Literal

from ...shards.advice import option
from .chunks import Chunk, Problem, RejectedError, doubted

_OPENING_QUOTE = re.compile(rb'(?:^|[\t\n])"')
# A quoted cell with nothing in it that any writer would quote. Excel quotes commas also between tabs.
_NEEDLESS = re.compile(r'"\w[^",;]*(?<! )"')


def may_show_quoting(block: bytes, follows_quoted_cells: bool) -> bool:
    """Whether some lines are worth a look by `quoting_shown`, which takes as long as reading them."""
    if follows_quoted_cells:
        return any(line.count(b'"') % 2 for line in block.split(b"\n"))
    # Until a cell starts with a quote, both ways of reading give the same cells.
    return b'"' in block and _OPENING_QUOTE.search(block) is not None


def quoting_shown(
    lines: Sequence[str], first_line: int, width: int, doubts: list[Chunk], *, to_the_end: bool
) -> Literal["csv", "none"] | None:
    """The only quoting under which these lines are rows of `width` cells. None if they do not show it.

    Raises a `RejectedError` where both ways fit and give different rows.
    """
    broken = inner_quote = False
    doubt = start = 0
    # The first line of each kind of needless quote: by its column, and whether it encloses a space.
    needless: dict[tuple[int, bool], int] = {}
    while start < len(lines):
        if '"' not in lines[start]:
            start += 1
            continue
        reader = csv.reader(map(lines.__getitem__, range(start, len(lines))), delimiter="\t", strict=True)
        try:
            cells = next(reader)
        except csv.Error as error:
            if "end of data" in str(error) and not to_the_end:
                break
            broken |= width in (1, lines[start].count("\t") + 1)
            start += 1
            continue
        plain = [line.removesuffix("\n").split("\t") for line in lines[start : start + reader.line_num]]
        if plain == [cells]:
            inner_quote = True
        elif len(cells) != width:
            broken |= _are_rows(plain, width)
        elif not _are_rows(plain, width) or _doubles_a_quote(plain, cells):
            return "csv"
        elif len(plain) > 1:
            numbered = _are_numbered(plain)
            if numbered is False:
                return "csv"
            broken |= bool(numbered)
            doubt = doubt or first_line + start
        else:
            for at, cell in enumerate(plain[0]):
                if _NEEDLESS.fullmatch(cell):
                    needless.setdefault((at, " " in cell), first_line + start)
        start += reader.line_num
    # A CSV writer quotes every cell that holds a quote, and all words of a column or none. PHP quotes spaces.
    rows = (line.split("\t") for line in lines) if needless else ()
    uneven = any(
        row[at][:1].isalpha() and (" " in row[at] or not spaced)
        for row in rows
        if len(row) == width
        for at, spaced in needless
    )
    if broken or uneven or (doubt and inner_quote):
        return "none"
    if doubt:
        raise in_doubt(doubt, "the quote that opens here may hold several lines together, or be only text")
    if needless:
        finding = "the quotes around a cell are left out, but may be text"
        doubts.append(doubted(min(needless.values()), f"{finding}. {_advice()}"))
    return None


def _are_rows(plain: Sequence[list[str]], width: int) -> bool:
    """A later line that starts with a tab is indented text, not a row."""
    return all(len(row) == width for row in plain) and all(row[0] for row in plain[1:])


def _doubles_a_quote(plain: Sequence[list[str]], cells: list[str]) -> bool:
    return any('"' in cell and cell not in plain[0] + plain[-1] for cell in cells)


def _are_numbered(plain: Sequence[list[str]]) -> bool | None:
    """Whether the lines go on counting as rows do. None if the first has no number, or they are mixed."""
    firsts = [row[0] for row in plain]
    if not firsts[0].isdecimal():
        return None
    if not any(re.search(r"\d", first) for first in firsts[1:]):
        return False
    ordered = all(map(str.isdecimal, firsts)) and firsts == sorted(firsts, key=lambda text: (len(text), text))
    return ordered or None


def in_doubt(line: int, finding: str) -> RejectedError:
    return RejectedError(line, Problem("broken CSV", f"{finding}. {_advice()}"), skippable=False)


def _advice() -> str:
    return (
        f"Pass {option('quoting', 'csv')} if the file was written by Excel, pandas or Python's csv module, "
        f"or {option('quoting', 'none')} if each line is a row"
    )
