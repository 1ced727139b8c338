"""What every format yields: chunks that are cheap to cut and to send, and are parsed where they are used."""

import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ...shards.advice import option
from .reading import Reading

EMPTY = "empty"


@dataclass(order=True, unsafe_hash=True)
class BadRecordError(Exception):
    """Why one record cannot be stored. It is raised, or stands in the record's place in a list.

    One that is not `bad`, such as a title above a table, is only counted and never stops a build.
    """

    reason: str
    message: str
    bad: bool = True


Problem = BadRecordError


class Several(list[Any]):
    """The values of a record that holds a list of records, as the field `data.text` finds them."""


class Rejected(NamedTuple):
    """A record that gave no value."""

    line: int
    problem: Problem


class RejectedError(Exception):
    """A reader stopped at a line, or at 0 for none. `skippable`: skipping bad records would get past it."""

    def __init__(self, line: int, problem: Problem, *, skippable: bool = True) -> None:
        super().__init__(line, problem)
        self.rejected = Rejected(line, problem)
        self.skippable = skippable


class UnreadableError(Exception):
    """A whole input cannot be read. The message goes on from the input's name."""


@dataclass
class Records:
    """Each record of a chunk is in `values`, in `rejected`, or counted in `empty`."""

    #: Text, ready ids, or whole records as dicts.
    values: list[Any]
    lines: Sequence[int]
    rejected: list[Rejected] = field(default_factory=list)
    empty: int = 0

    def hashes(self) -> np.typing.NDArray[np.uint64]:
        """A hash of each value. It does not depend on the input's format, compression or line ends."""
        try:
            return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, self.values)), np.uint64)
        except (TypeError, UnicodeEncodeError):
            return np.fromiter(map(xxhash.xxh3_64_intdigest, map(_as_bytes, self.values)), np.uint64)

    @staticmethod
    def sort(values: Sequence[Any], lines: Sequence[int]) -> "Records":
        """From values among which some are a `Problem`."""
        kept: list[Any] = []
        kept_lines: list[int] = []
        rejected: list[Rejected] = []
        empty = 0
        for value, line in zip(values, lines, strict=True):
            if type(value) is Several:
                inner = Records.sort(value, [line] * len(value))
                kept += inner.values
                kept_lines += inner.lines
                rejected += inner.rejected
                empty += inner.empty
            elif type(value) is not Problem:
                kept.append(value)
                kept_lines.append(line)
            elif value.reason == EMPTY:
                empty += 1
            else:
                rejected.append(Rejected(line, value))
        return Records(kept, kept_lines, rejected, empty)


def _as_bytes(value: Any) -> bytes:
    def plain(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else str(other)

    text = value if isinstance(value, str) else json.dumps(value, default=plain, skipkeys=True)
    return text.encode("utf-8", "surrogatepass")


@dataclass(frozen=True, slots=True)
class Chunk:
    """Whole records of one input."""

    parser: Callable[[Any, int, Reading], Records]
    data: Any
    #: About the memory that `data` takes. It depends on the input alone, since tasks are cut by it.
    size: int
    #: From the first line to the first line of the next chunk.
    lines: range
    #: What a line is called in this format.
    noun: str = "line"

    @property
    def doubt(self) -> str | None:
        """The message of a chunk that was made by `doubted`."""
        return self.data if self.parser is _warn else None

    def parse(self, reading: Reading) -> Records:
        return self.parser(self.data, self.lines.start, reading)


def doubted(line: int, message: str) -> Chunk:
    """A chunk without records. It says that the input was read in the usual way, but may mean another."""
    return Chunk(_warn, f"line {line:,}: {message}.", 0, range(line, line))


def _warn(message: str, first_line: int, reading: Reading) -> Records:
    warnings.warn(message, stacklevel=2)
    return Records([], [])


BLANK = Problem(EMPTY, "it is empty", bad=False)


def too_large(reading: Reading) -> Problem:
    return Problem(
        "too large",
        f"the record has more than {reading.max_record_bytes:,} bytes. If the file should have more records, "
        f"check {option('format')}, {option('unit')} and {option('separator')}. "
        f"Otherwise raise {option('max_record_bytes')}",
    )


def reject(problem: Problem, first_line: int, reading: Reading) -> Records:
    """The parser of a chunk that stands for one record which was not kept."""
    return Records([], [], [Rejected(first_line, problem)])
