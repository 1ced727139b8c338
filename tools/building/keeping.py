"""Kept columns in a build: each task stores their values, and the last step settles their types."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from ...shards import DataError, UsageError
from ...shards.advice import option
from ...shards.arrays import Ints, starts_of
from ...shards.format.manifest import Annotation, Manifest, digest
from ...shards.format.writer import WrittenShard
from ...shards.storage.store import Store
from ...shards.views.extras import arrow
from ...shards.views.table import write_annotations
from ..inputs.kept import NamedPath
from .column_types import Sighting, settle, to_arrow, type_of


class KeptFacts(msgspec.Struct, frozen=True):
    """What a task reports about the values that it kept for one corpus."""

    #: For each column, the first value of each type that it has.
    sightings: list[list[Sighting]]
    #: A hash of the values. It tells a build that is run again from one whose scores have changed.
    digest: str


class KeptRows:
    """The kept values of the documents that one task stores in one corpus."""

    def __init__(self, columns: Sequence[NamedPath]) -> None:
        self._columns = columns
        self._rows: list[tuple[Any, ...]] = []
        self._arrays: dict[str, Any] = {}
        self._origins: list[Ints] = [np.zeros((0, 2), np.int64)]

    def add(self, rows: Sequence[tuple[Any, ...]], stored: Ints, sources: Ints, lines: Ints) -> None:
        """`rows`, `sources` and `lines` have an entry for each record. `stored` indexes the stored ones."""
        self._rows += map(rows.__getitem__, stored.tolist())
        self._origins.append(np.stack([sources[stored], lines[stored]], axis=1))

    def close(self, where: Callable[[int, int], str]) -> KeptFacts:
        """Give each column a type. `where` describes an input and line, for a value that does not fit."""
        origins, sightings = np.concatenate(self._origins), []
        for at, column in enumerate(self._columns):
            values = [row[at] for row in self._rows]
            array, seen = to_arrow(column, values, lambda row: tuple(origins[row].tolist()), where)
            self._arrays[column.name] = array
            sightings.append(seen)
        batch = arrow().RecordBatch.from_pydict(self._arrays)
        return KeptFacts(sightings, digest(batch.serialize().to_pybytes()))

    def write(self, store: Store, shards: Sequence[WrittenShard]) -> list[WrittenShard]:
        """After `close`, write a file for each of the task's shards. Returns the shards, which name them."""
        table, starts = arrow().table(self._arrays), starts_of([each.shard.documents for each in shards])
        return [
            with_annotations(each, (write_annotations(store, table.slice(first, each.shard.documents)),))
            for each, first in zip(shards, starts.tolist(), strict=False)
        ]


def with_annotations(written: WrittenShard, files: tuple[str | None, ...]) -> WrittenShard:
    return WrittenShard(msgspec.structs.replace(written.shard, annotations=files), written.sectors)


def refuse_unfilled(url: str, base: Manifest, columns: Sequence[NamedPath]) -> None:
    """Refuse an append that has no values for some of the corpus's columns, such as those from `annotate`."""
    names = {each.name for each in columns}
    if unfilled := [each.name for each in base.annotations if each.name not in names]:
        raise UsageError(
            f"The documents appended to {url} would have no value for {', '.join(unfilled)}, so a filter on "
            f"that would leave them all out. If the records have the values, name them with "
            f"{option('keep')}. Otherwise pass {option('allow_missing_columns', True)}, and then annotate "
            "the corpus again."
        )


def refuse_empty(columns: Sequence[NamedPath], facts: Sequence[KeptFacts], appending: bool) -> None:
    """A path that no record has is probably mistyped, and any filter on its column would choose nothing."""
    for at, column in enumerate(columns):
        if all(seen.kind == "null" for each in facts for seen in each.sightings[at]):
            other = (
                "build these inputs as a corpus of their own and merge the two"
                if appending
                else "leave it out"
            )
            raise DataError(
                f'No stored record has a value at "{column.path}", so the column {column.name} would be '
                f"null. Name the right path, as in {option('keep', f'{column.name}=PATH')}, or {other}."
            )


def settled_annotations(
    columns: Sequence[NamedPath],
    sightings: Sequence[Sequence[Sighting]],
    where: Callable[[int, int], str],
    base: Manifest | None,
) -> tuple[Annotation, ...]:
    """The columns of a corpus: those of the `base` that it is appended to, then the other kept ones."""
    found = {each.name: each for each in base.annotations} if base else {}
    for column, seen in zip(columns, sightings, strict=True):
        old = found.get(column.name, Annotation(column.name, "null", 0))
        found[column.name] = msgspec.structs.replace(old, type=type_of(settle(column, seen, where, old.type)))
    return tuple(found.values())


def with_kept_files(
    shards: Sequence[WrittenShard], columns: Sequence[NamedPath], annotations: Sequence[Annotation]
) -> list[WrittenShard]:
    """The new shards, with their file of kept values listed wherever the corpus looks for a kept column.

    A shard lists its files of columns, and each column of the manifest says which entry of that list holds
    it. After `annotate` has replaced a kept column, that is no longer the first entry.
    """
    names = {column.name for column in columns}
    files = {each.file for each in annotations if each.name in names}
    return [
        with_annotations(
            each, tuple(each.shard.annotations[0] if at in files else None for at in range(max(files) + 1))
        )
        for each in shards
    ]
