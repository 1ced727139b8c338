"""Recognising an input by its records, without tokenizing it.

Every task hashes the records that it reads, and the manifest keeps the result for each input. A later build
reads its own inputs and compares. An input whose first record begins no stored input is read no further.
"""

import pickle
import tempfile
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np

from ...shards import DataError
from ...shards.advice import option
from ...shards.arrays import Array, Ints
from ...shards.format.documents import hashes_of
from ...shards.format.manifest import RecordHashes
from ..inputs import Chunk, Reading, Source, read_records
from ..records import Encoder
from .filtering import RecordGroup
from .tally import RecordTally


def note_records(tallies: dict[int, RecordTally], group: RecordGroup) -> None:
    """Add a group's records to the tallies of their inputs."""
    values = group.hashes = _hashes(group.values)
    kept = _hashes(group.kept)
    numbers, firsts = np.unique(np.concatenate(group.sources), return_index=True)
    bounds = [*firsts.tolist(), len(values)]
    for number, first, stop in zip(numbers.tolist(), bounds, bounds[1:], strict=False):
        tallies[number] = tallies.get(number, RecordTally()) + RecordTally.of(
            values[first:stop], kept[first:stop]
        )


def _hashes(values: Sequence[Any]) -> Array:
    try:
        return hashes_of(map(str.encode, values))
    except (TypeError, UnicodeEncodeError):
        return hashes_of(map(_as_bytes, values))


def _as_plain(value: Any) -> Any:
    """Convert a value that JSON lacks. Unknown objects give their type, as a `repr` may hold an address."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value) if isinstance(value, str) else type(value).__name__


_as_json = msgspec.json.Encoder(enc_hook=_as_plain, order="sorted").encode


def _as_bytes(value: Any) -> bytes:
    try:
        return value.encode() if isinstance(value, str) else _as_json(value)
    except (TypeError, ValueError):  # Half a surrogate pair, or a key that is no string.
        return ascii(value).encode()
    except RecursionError:
        return b""


def _hashed(source: Source, reading: Reading, encoder: Encoder) -> Iterator[tuple[Array, Array, Ints]]:
    """Yield the hashes of some records at a time, the hashes of their kept values, and their lines."""
    for records in read_records(source, reading):
        group = RecordGroup(len(reading.kept))
        group.add(0, "line", records, encoder if reading.keys else None)
        if group.values:
            yield _hashes(group.values), _hashes(group.kept), group.lines[0]


def hashes_of_input(source: Source, reading: Reading, encoder: Encoder) -> RecordHashes:
    """What a build would note for this input."""
    tallies = (RecordTally.of(values, kept) for values, kept, _ in _hashed(source, reading, encoder))
    return sum(tallies, RecordTally()).stored()


class Match(NamedTuple):
    """How much of an input a corpus holds."""

    #: The hash of its first record.
    first: str | None = None
    whole: bool = False
    #: If it has grown since it was stored, the last line that the corpus holds. Otherwise 0.
    line: int = 0


def match_input(
    source: Source, reading: Reading, encoder: Encoder, stored: Mapping[str, Collection[RecordHashes]]
) -> Match:
    """Find the longest stored input with which `source` begins. `stored` has them by first record."""
    tally, first = RecordTally(), None
    # The stored inputs that have the same first record, as their hashes by their number of records.
    ends: dict[int, set[str]] = {}
    # The longest that matches has `held` records, and ends on `line`. One line can hold several records, and
    # `shares_line` is set to `held` if the next record is on that line too.
    held = line = shares_line = 0
    for values, kept, lines in _hashed(source, reading, encoder):
        if first is None:
            first = RecordTally.of(values[:1], kept[:1]).stored().first
            for each in stored.get(first, ()):
                ends.setdefault(each.count, set()).add(each.all)
        for end in sorted(end for end in ends if 0 < end - tally.count <= len(values)):
            taken = end - tally.count
            if (tally + RecordTally.of(values[:taken], kept[:taken])).stored().all in ends[end]:
                held, line = end, int(lines[taken - 1])
        if held and 0 <= held - tally.count < len(values) and lines[held - tally.count] == line:
            shares_line = held
        tally += RecordTally.of(values, kept)
        if tally.count > max(ends, default=0):
            break
    if held and held == shares_line:
        raise DataError(
            f"{source.label} has grown since its first {held:,} records were stored, and its line {line:,} "
            "holds old and new ones. Append a file with only the new records, or build again with "
            f"{option('overwrite', True)}."
        )
    return Match(first, whole=0 < held == tally.count, line=line if held < tally.count else 0)


class _Rewindable:
    """An input that can be read only once, such as stdin. What is read to compare it is saved in a file."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._rest: Iterator[Chunk] | None = None
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed with this object)
        weakref.finalize(self, self._file.close)
        self._saved = 0
        self.saves = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def chunks(self, reading: Reading) -> Iterator[Chunk]:
        self._rest = self._rest or self._source.chunks(reading)
        self._file.seek(0)
        for _ in range(self._saved):
            yield pickle.load(self._file)
        for chunk in self._rest:
            if self.saves:
                pickle.dump(chunk, self._file, protocol=5)
                self._saved += 1
            yield chunk


def rewindable(source: Source) -> Source:
    """The same input, which can be compared with a corpus and then still be built from."""
    return source if source.rereadable else cast(Source, _Rewindable(source))


def stop_saving(sources: Sequence[Source]) -> None:
    """Stop copying `rewindable` inputs to their files, because the next reading is the last."""
    for source in cast(Sequence[object], sources):
        if isinstance(source, _Rewindable):
            source.saves = False
