"""The ways of narrowing a choice of documents, other than SQL. weights.py has those that repeat some."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import xxhash

from ..advice import option
from ..arrays import Array, owner_of
from ..errors import UsageError
from ..format.manifest import digest
from ..format.reader import ShardReader
from .bitmaps import Bitmap, Bitmaps
from .extras import arrow
from .table import ShardTable, columns_digest


class Step(Protocol):
    """A condition on documents. Each document passes or fails by itself, whatever the others do."""

    def key(self, reader: ShardReader) -> Any:
        """JSON values that are equal only for steps which pass the same documents of this corpus."""

    def passes(self, table: ShardTable) -> Array:
        """A boolean for each document of a shard."""


@runtime_checkable
class Recordable(Protocol):
    """A step that a user has asked for, and that a loader state can therefore hold."""

    def record(self) -> list[Any]:
        """JSON values from which `views/recording.py` makes the step again. The first names its kind."""

    def describe(self) -> str:
        """A few words for a source's default name."""


class Chosen(Protocol):
    """The documents that the steps before a `Weighing` have chosen. `Query` says what each member is."""

    reader: ShardReader

    @property
    def starts(self) -> Array: ...

    def shards(self) -> list[int]: ...

    def counts(self, shard: int) -> Array: ...


class Weighing(ABC):
    """A step that can give a document any number of copies."""

    @abstractmethod
    def key(self, reader: ShardReader) -> Any:
        """As for a `Step`."""

    @abstractmethod
    def copies(self, table: ShardTable, chosen: Array) -> Array:
        """For each document of a shard, the factor for its copies. Only those `chosen` so far matter."""

    def prepare(self) -> None:  # noqa: B027
        """Do any work that all shards share, before threads ask for their `copies`."""


AnyStep = Step | Weighing
#: The most copies of one document in a view. Planning and reading cost as much as so many corpora.
MOST_COPIES = 255


@dataclass(frozen=True)
class Among:
    """The documents whose bits are set, or with `inside=False` all the others."""

    bitmaps: Bitmaps
    inside: bool = True
    #: A hash of the numbers that the user gave, which is the same whatever corpus they are applied to.
    given: str | None = None
    #: An error message about numbers that do not exist, to raise when the step is run. `of_numbers` says why.
    refusal: str | None = None

    @staticmethod
    def of_numbers(reader: ShardReader, given: Iterable[int], name: str, inside: bool) -> "Among":
        """The step for a list of numbers in the stored corpus. `name` is the argument that gave them."""
        starts = reader.document_starts
        listed = isinstance(given, Iterable) and not hasattr(given, "__array__")
        numbers = np.asarray(list(given) if listed else given)
        if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
            advice = ", as numpy.flatnonzero gives them" if numbers.dtype == bool else ", such as [17, 99]"
            raise UsageError(f"{option(name)} takes a list of document numbers{advice}.")
        if inside and len(again := (ordered := np.sort(numbers))[1:][np.diff(ordered) == 0]):
            raise UsageError(
                f"{option(name)} has {again[0]:,} more than once, and a selection has each document once. "
                f"List it once, and give it more copies with {option('repeat')}."
            )
        outside = numbers[(numbers < 0) | (numbers >= starts[-1])]
        numbers = np.unique(numbers.astype(np.int64))
        listed_hash = digest(name.encode() + numbers.astype("<i8").tobytes())
        totals, bounds = np.diff(starts), numbers.searchsorted(starts)
        bitmaps = [Bitmap()] * len(totals)
        if len(outside):
            refusal = (
                f"{option(name)} has {outside[0]:,}, and the documents of {reader.store.url} are numbered "
                f"from 0 to {starts[-1] - 1:,}. Give the stored corpus's numbers."
            )
            # A selection that was stored in place has shrunk this corpus, so some of its numbers are gone.
            # Running the same command again must be recognised as a repeat, and not fail. So for that very
            # selection, the error waits until someone uses its documents.
            if not reader.manifest.ancestors or listed_hash not in reader.manifest.ancestors.selection:
                raise UsageError(refusal)
            return Among(Bitmaps.of(totals, bitmaps), inside, listed_hash, refusal)
        for shard in np.unique(owner_of(starts, numbers)).tolist():
            mask = np.zeros(totals[shard], bool)
            mask[numbers[bounds[shard] : bounds[shard + 1]] - starts[shard]] = True
            bitmaps[shard] = Bitmap.of(mask)
        return Among(Bitmaps.of(totals, bitmaps), inside, listed_hash)

    def key(self, reader: ShardReader) -> Any:
        if self.refusal:
            raise UsageError(self.refusal)
        return ["among", self.bitmaps.digest(), self.inside]

    def record(self) -> list[Any]:
        return ["among", self.inside, self.bitmaps.texts()]

    def describe(self) -> str:
        return f"{'only' if self.inside else 'without'} {self.bitmaps.documents.sum():,} listed"

    def passes(self, table: ShardTable) -> Array:
        mask = self.bitmaps.mask(table.number)
        return mask if self.inside else ~mask


@dataclass(frozen=True)
class Sample:
    """The documents whose hash is below `fraction`, or with `inside=False` all the others.

    The hash decides which documents a run trains on, so it must never change. Tests pin literal choices.
    """

    #: "fraction" or "split". They hash differently, so that a sample does not favour one side of a split.
    use: str
    seed: int
    by: str | None
    #: How many earlier steps have this use, seed and column. It salts the hash. Otherwise a second split
    #: would choose the same documents as the first, and one of its sides would be empty.
    repeat: int
    fraction: float
    inside: bool = True

    @property
    def by_content(self) -> bool:
        """Whether it goes by the documents' stored hashes, so that duplicates stay on one side."""
        return self.use == "split" and self.by is None

    def key(self, reader: ShardReader) -> Any:
        values = self.by and columns_digest(reader.manifest, [self.by])
        # A corpus has the same fingerprint with stored hashes as without, but splits differently. So the
        # key has to cover them.
        if self.by_content and any(files := [shard.hashes for shard in reader.manifest.shards]):
            values = digest(" ".join(each or "-" for each in files).encode())
        return [self.use, str(self.seed), self.by, values, self.repeat, self.fraction, self.inside]

    def record(self) -> list[Any]:
        return ["sample", *dataclasses.astuple(self)]

    def describe(self) -> str:
        side = "fraction" if self.use == "fraction" else "held-out" if self.inside else "all but a held-out"
        return (
            f"{side} {self.fraction:g}"
            + (f" by {self.by}" if self.by else "")
            + f" seed {self.seed}" * bool(self.seed)
        )

    def passes(self, table: ShardTable) -> Array:
        stored = table.hashes() if self.by_content else None
        values = table.documents().astype(np.uint64) if stored is None else stored
        if self.by is not None:
            _hash_values(table.column(self.by), values)
        salt = xxhash.xxh3_64_intdigest(f"{self.use} {self.seed} {self.repeat}".encode())
        below = split_mix(values, salt) >> np.uint64(1) < np.uint64(int(self.fraction * 2**63))
        return below if self.inside else ~below


def _hash_values(column: Any, into: Array) -> None:
    """Replace the numbers of documents by the hashes of their values. A null leaves its document on its own.

    Values are hashed as text, so that 7 from JSON and "7" from CSV fall on the same side.
    """
    pa = arrow()
    column = pa.chunked_array([column]) if isinstance(column, pa.Array) else column
    texts = column if column.type == pa.binary() else column.cast(pa.string()).cast(pa.binary())
    coded = texts.combine_chunks().dictionary_encode()
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, coded.dictionary.to_pylist()), np.uint64)
    into[coded.is_valid().to_numpy(zero_copy_only=False)] = hashes[coded.indices.drop_null().to_numpy()]


def split_mix(counters: Array, key: int) -> Array:
    """The outputs of the generator SplitMix64 with these numbers."""
    values = np.uint64(key) + counters * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = values ^ values >> np.uint64(31)
    return mixed
