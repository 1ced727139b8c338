"""Reports on stdout, styled and aligned by `rich`.

Any of it may be a user's text. So `rich` is given `Text` and `Segment` objects, in which it reads no markup,
and `printable` escapes the control codes, most of which `rich` would pass on.
"""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Column, Table
from rich.text import Text

from ..terminal import printable

#: A styled line, as its parts. Each is a text and the name of a `rich` style, or "" for none.
Line = Sequence[tuple[str, str]]


def print_lines(lines: Iterable[str | Line]) -> None:
    segments = []
    for line in lines:
        for text, style in [(line, "")] if isinstance(line, str) else line:
            segments.append(Segment(printable(text, keep="\t"), Style.parse(style)))
        segments.append(Segment.line())
    Console(force_jupyter=False).print(Segments(segments), crop=False)


def table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """Indented lines, which are never wrapped. `align` has a `<` or `>` for each column."""
    columns = (Column(justify="right" if side == ">" else "left") for side in align)
    grid = Table(*columns, box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=1 << 20, height=1)
    return ["".join(each.text for each in line).rstrip() for line in console.render_lines(grid, pad=False)]


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def percent(fraction: float) -> str:
    """A percentage that is never rounded to 0% or 100%, since those would claim none or all."""
    text = f"{fraction:.1%}"
    if text == "0.0%" and fraction > 0:
        return "<0.1%"
    return ">99.9%" if text == "100.0%" and fraction < 1 - 1e-9 else text


def size(count: float) -> str:
    for symbol in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.95 or symbol == "TB":
            break
        count /= 1000
    return f"{count:,.{0 if symbol == 'bytes' else 1}f} {symbol}"
