"""Deciding what becomes of each record: it goes to the corpus or the holdout, or is skipped and counted."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...shards import DataError
from ...shards.advice import option
from ...shards.arrays import Array, Ints
from ...shards.format.documents import Documents
from ..inputs import EMPTY, BadRecordError, Kept, Records
from ..records import Encoder
from ..records.label_values import MOST_CLASSES
from ..records.labelled import Seen
from ..records.structured import FURTHER_DOCUMENTS
from .journal import Listed
from .outputs import HELD_OUT

TOO_SHORT = "too short"
ALREADY_STORED = "already stored"
_WRONG_FIELD = ("missing field", "not text", "wrong shape")


def bad_record(where: str, message: str, skippable: bool = True) -> DataError:
    skip = option("on_error", "skip")
    advice = f" To go on without such records, run again with {skip}: the work done so far is kept."
    return DataError(f"{where}: {message.rstrip('.')}.{advice if skippable else ''}")


def too_many_classes(where: str) -> DataError:
    return DataError(
        f"{where}: there are more than {MOST_CLASSES:,} classes. Check that {option('label')} names the "
        f"field of the classes. To predict a number, pass {option('regression', True)}."
    )


class RecordGroup:
    """The records of some chunks, to be encoded in one call."""

    def __init__(self, kept_columns: int) -> None:
        self.values: list[object] = []
        #: If the build keeps columns, each record's values for them.
        self.kept: list[tuple[object, ...]] = []
        self._nothing_kept = (None,) * kept_columns
        self.sources: list[Ints] = []
        self.lines: list[Ints] = []
        self.rejected: list[tuple[int, int, BadRecordError]] = []
        self.empty = 0
        #: What an error calls a record of each input, such as "line" or "row".
        self.nouns: dict[int, str] = {}
        self.last_line = 0
        self.already_stored = 0
        #: The hash of each value, once `note_records` has seen the group.
        self.hashes: Array = np.zeros(0, np.uint64)

    def add(self, source: int, noun: str, records: Records, expander: Encoder | None) -> None:
        """Add a chunk's records. `expander` splits any that holds several, such as a page of questions."""
        values, lines = records.values, _as_array(records.lines)
        kept = []
        if self._nothing_kept:
            kept = [each.values if type(each) is Kept else self._nothing_kept for each in values]
            values = [each.content if type(each) is Kept else each for each in values]
        if expander is not None:
            nested = [[value] if (inner := expander.expand(value)) is None else inner for value in values]
            values = [record for each in nested for record in each]
            lines = np.repeat(lines, np.array([len(each) for each in nested], np.int64))
            kept = [row for row, each in zip(kept, nested, strict=False) for _ in each]
            self.empty += sum(not each for each in nested)
        self.kept += kept
        self.values += values
        self.lines.append(lines)
        self.sources.append(np.full(len(values), source, np.int64))
        self.rejected += [(source, line, problem) for line, problem in records.rejected]
        self.empty += records.empty
        self.nouns[source] = noun

    def origins(self) -> tuple[Ints, Ints]:
        """For each value, the number of its input in the job, and its line."""
        return np.concatenate(self.sources), np.concatenate(self.lines)

    def drop_stored(self, stored_lines: Mapping[int, int]) -> None:
        """Take out the records that the corpus has. `stored_lines` has its last line of each grown input."""
        new = [
            lines > (stored_lines.get(int(sources[0]), 0) if len(sources) else 0)
            for sources, lines in zip(self.sources, self.lines, strict=True)
        ]
        before, is_new = len(self.values) + len(self.rejected), np.concatenate(new).tolist()
        self.values = list(itertools.compress(self.values, is_new))
        self.hashes = self.hashes[np.concatenate(new)]
        self.kept = list(itertools.compress(self.kept, is_new))
        self.sources = [each[chosen] for each, chosen in zip(self.sources, new, strict=True)]
        self.lines = [each[chosen] for each, chosen in zip(self.lines, new, strict=True)]
        self.rejected = [each for each in self.rejected if each[1] > stored_lines.get(each[0], -1)]
        self.already_stored = before - len(self.values) - len(self.rejected)


def _as_array(lines: Sequence[int]) -> Ints:
    if isinstance(lines, range):
        return np.arange(lines.start, lines.stop, dtype=np.int64)
    return np.array(lines, np.int64)


@dataclass
class RecordFilter:
    """Encodes the records of one task, and counts those that are not stored."""

    encoder: Encoder
    min_tokens: int
    holdout: float | None
    #: Describes a record's input and line for an error. None means that bad records are skipped instead.
    where: Callable[[int, int, str], str] | None

    read: int = 0
    bad: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    noted: Counter[str] = field(default_factory=Counter)
    engine: str | None = None
    #: For a kind with classes: the input and line that first showed each thing about them.
    seen: dict[Seen, tuple[int, int]] = field(default_factory=dict)

    def filter(self, group: RecordGroup) -> tuple[list[Documents], list[Listed]]:
        """The documents for each output, and the skipped records that get listed.

        In the documents, `lines` has the index of each one's record in the group.
        """
        sources, lines = group.origins()
        encoded = self.encoder.encode(group.values)
        self.engine = encoded.engine
        self.read += len(group.values) + len(group.rejected) + group.empty + group.already_stored
        # A record that gives several documents counts once for each, so that the counts add up.
        self.read += encoded.noted.get(FURTHER_DOCUMENTS, 0)
        self.noted.update(encoded.noted)

        problems = [(at, BadRecordError(reason, message)) for at, reason, message in encoded.bad]
        problems += [(at, BadRecordError(why, why, bad=False)) for at, why in encoded.skipped if why != EMPTY]
        located = [(int(sources[at]), int(lines[at]), each) for at, each in problems]
        rejected = sorted(group.rejected + located)
        for source, line, problem in rejected:
            if problem.bad and self.where:
                # If no record of an input has the field, the advice to skip bad records would only leave
                # nothing of that input, so it is not given.
                has_field = problem.reason not in _WRONG_FIELD or source in sources[encoded.documents.lines]
                raise bad_record(self.where(source, line, group.nouns[source]), problem.message, has_field)
            self.bad += problem.bad
            self.skipped[problem.reason] += 1

        indexes = encoded.documents.lines
        # A document's hash decides whether it is held out. For plain text it is the hash of the record, which
        # is known already. Hashing again would slow down a build of short documents.
        hashes = group.hashes[indexes] if encoded.documents.hashes is None else encoded.documents.hashes
        documents = replace(encoded.documents, hashes=hashes)
        long_enough = documents.lengths >= self.min_tokens
        self.skipped += {
            EMPTY: group.empty + sum(reason == EMPTY for _, reason in encoded.skipped),
            ALREADY_STORED: group.already_stored,
            TOO_SHORT: len(documents) - int(long_enough.sum()),
        }
        stored = [documents if long_enough.all() else documents.select(long_enough)]
        if self.holdout is not None:
            held = hashes[long_enough] < np.uint64(int(self.holdout * 2**64))
            self.skipped += {HELD_OUT: int(held.sum())}
            stored = [stored[0].select(~held), stored[0].select(held)]
        for what, at in encoded.seen.items():
            self.seen.setdefault(what, (int(sources[at]), int(lines[at])))
        return stored, [Listed(source, line, each.reason, each.message) for source, line, each in rejected]
