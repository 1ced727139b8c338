"""What readers give: chunks of records, the records that are bad, and the error for a whole input."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...shards import DataError
from ...shards.advice import option
from .reading import Reading


@dataclass(order=True, unsafe_hash=True)
class BadRecordError(Exception):
    """Why one record cannot be stored. It is raised, or stands in the record's place in a list.

    One that is not `bad`, such as a title above a table, is only counted and never stops a build.
    """

    reason: str
    message: str
    bad: bool = True


EMPTY = "empty"
BLANK = BadRecordError(EMPTY, "it is empty", bad=False)


def too_large(reading: Reading) -> BadRecordError:
    return BadRecordError(
        "too large",
        f"the record has more than {reading.max_record_bytes:,} bytes. If the file should have more records, "
        f"check {option('format')}, {option('unit')} and {option('separator')}. "
        f"Otherwise raise {option('max_record_bytes')}",
    )


@dataclass
class UnreadableError(Exception):
    """A whole input cannot be read, even if bad records are skipped."""

    #: Without a line, it goes on from the input's name, as in "is cut short".
    message: str
    line: int | None = None


@contextlib.contextmanager
def naming(label: str) -> Iterator[None]:
    """Turns a reader's failure into a `DataError` that names the input."""
    try:
        yield
    except UnreadableError as error:
        where = f"{label} line {error.line:,}:" if error.line else label
        raise DataError(f"{where} {error.message}.") from None


class Several(list[Any]):
    """The values at a path that goes through a list of objects, as `data.text` does."""


@dataclass
class Records:
    """Each record of a chunk is in `values`, in `rejected` with its line, or counted in `empty`."""

    #: Text, ready ids, or whole records as dicts.
    values: list[Any]
    lines: Sequence[int]
    rejected: list[tuple[int, BadRecordError]] = field(default_factory=list)
    empty: int = 0

    @staticmethod
    def sort(values: Sequence[Any], lines: Sequence[int]) -> "Records":
        """Part the good values from those that are a `BadRecordError`. `Several` counts as its items."""
        good, good_lines, rejected = [], [], []
        for found, line in zip(values, lines, strict=True):
            for value in _flat(found) if type(found) is Several else (found,):
                if type(value) is BadRecordError:
                    rejected.append((line, value))
                else:
                    good.append(value)
                    good_lines.append(line)
        listed = [each for each in rejected if each[1].reason != EMPTY]
        return Records(good, good_lines, listed, len(rejected) - len(listed))


def _flat(values: Several) -> list[Any]:
    return [inner for each in values for inner in (_flat(each) if type(each) is Several else [each])]


#: It is given a chunk's data and the number of its first line.
Parser = Callable[[Any, int, Reading], Records]


class Chunk(NamedTuple):
    """Whole records of one input. It is cheap to cut and to send, and a worker parses it."""

    parser: Parser
    data: Any
    #: About the memory that `data` takes. It depends on the input alone, since tasks are cut by it.
    size: int
    #: From the first line to the first line of the next chunk.
    lines: range
    #: What a line is called in this format.
    noun: str = "line"

    def parse(self, reading: Reading) -> Records:
        return self.parser(self.data, self.lines.start, reading)


def reject(why: BadRecordError, first_line: int, reading: Reading) -> Records:
    """The parser of a chunk that stands for one record which was not kept."""
    return Records.sort([why], [first_line])
