"""`annotate`: from values to new columns of a corpus."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...shards import Corpus, DataError, UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints
from ...shards.corpus import query_of, reader_of, reopened
from ...shards.format.manifest import Annotation, Manifest, write_manifest
from ...shards.format.reader import ShardReader
from ...shards.storage.store import Location
from ...shards.views.choice import map_shards
from ...shards.views.extras import arrow
from ...shards.views.table import BUILT_IN, ShardTable, conform, write_annotations
from ..building.column_types import check_names
from ..building.destination import Destination, write_once
from ..declaring import declared, require_switches
from ..inputs import EVERY_KEY, NamedPath, Reading, joined, named_paths
from ..progress import show_progress
from .matching import Matches, match
from .values import Given, Values

REPEATS = "repeats"
_ABOUT_TABLES = (
    "format",
    "encoding",
    "delimiter",
    "quoting",
    "header_line",
    "column_names",
    "max_record_bytes",
)
#: The options of `build` that `annotate` takes too, since an error about a file of values may advise them.
READING_OPTIONS = {name: each for name, each in declared(Reading).items() if name in _ABOUT_TABLES}


class Annotated(NamedTuple):
    corpus: Corpus
    #: The new columns' types, by name.
    types: dict[str, str]
    matches: Matches


def annotate(
    corpus: Corpus | Location,
    values: Any = None,
    *,
    on: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    repeats: bool = False,
    allow_unmatched: bool = False,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **reading: Any,
) -> Corpus:
    """Add columns to a corpus, for `select` to filter by. They appear all at once, or not at all.

    The tokens and the fingerprint stay as they are, so running jobs and saved states are not affected.

    Args:
        corpus: A `Corpus`, or its folder or URL. With a view, the corpus's other documents get null.
        values: Parquet, Arrow, JSONL or CSV files, a pandas frame, an Arrow table, a list of dicts, or a dict
            of arrays or lists.
        on: The column, or columns, by which rows are matched with documents, such as "id" or "document".
            Write "id=doc_id" if the values have another name for it. Without it, row `i` is for `corpus[i]`.
            A warning counts the keys that match no document or several, and the documents without a row.
        columns: Those of the values to store, each as `PATH` or `NAME=PATH`. The default is all but the key.
        repeats: Whether to add the column `repeats`: the tokens in a document's longest run of one pattern
            of 1 to 13 tokens. This reads every token.
        allow_unmatched: Whether to go on if most keys match no document and most documents get no row. By
            default that is refused, since the usual cause is a key that is spelled another way.
        overwrite: Whether to replace a column that exists and has other values.
        storage_options: For fsspec, if `corpus` or `values` is a URL.
        **reading: How files of values are read: `format`, `encoding`, `delimiter` and the other options of
            `build` for tables.

    Returns:
        The corpus or view, with the new columns. A `Corpus` that was opened before does not see them.

    Raises:
        DataError: The values cannot be read, have a key twice, or match too few documents.
        UsageError: A column is unknown or exists already, or there is not one row for each document.

    Examples:
        >>> from tokenfeed.tools import annotate, build
        >>> corpus = build(["Hello world", "Hello Hello Hello"], "scored/", tokenizer="openai-community/gpt2")
        >>> corpus = annotate(corpus, {"loss": [3.5, 0.25]})
        >>> corpus.select("loss > 1").documents.tolist()
        [0]
    """
    options = on, columns, repeats, allow_unmatched, overwrite, storage_options, reading
    return run_annotate(corpus, values, *options).corpus


def run_annotate(
    corpus: Corpus | Location,
    values: Any,
    on: str | Sequence[str] | None,
    columns: str | Sequence[str] | None,
    repeats: bool,
    allow_unmatched: bool,
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
    reading: Mapping[str, Any],
) -> Annotated:
    require_switches(repeats=repeats, allow_unmatched=allow_unmatched, overwrite=overwrite)
    pa = arrow()
    corpus = (
        reopened(corpus) if isinstance(corpus, Corpus) else Corpus(corpus, storage_options=storage_options)
    )
    reader, query = reader_of(corpus), query_of(corpus)
    key, wanted = (named_paths(joined(each or (), name)) for name, each in (("on", on), ("columns", columns)))
    if values is None and (key or wanted or not repeats):
        raise UsageError(f"There are no values to add. Give some, or {option('repeats', True)} alone.")
    file_reading = _reading_from(reading)
    found: dict[str, Values] = {}
    rows, matches = None, Matches()
    if values is not None:
        given = Given(values, storage_options, file_reading)
        found, rows, matches = _matched(corpus, given, key, wanted, allow_unmatched)
    types = {name: each.type for name, each in found.items()} | ({REPEATS: "int64"} if repeats else {})
    check_names([*found, *[REPEATS] * repeats])

    def table_of(number: int) -> Any:
        """The new columns for all documents of one shard, with null for those that get no value."""
        mask, chosen = query.mask(number), np.arange(*query.starts[number : number + 2])
        indexes = _spread(chosen if rows is None else rows[chosen], mask)
        arrays = {name: conform(each.array.take(indexes), each.type) for name, each in found.items()}
        if repeats:
            from .repeats import repeats_of

            arrays[REPEATS] = _spread(repeats_of(ShardTable(reader, number), mask), mask)
        return pa.table(arrays)

    _store(reader, types, table_of, overwrite)
    return Annotated(reopened(corpus), types, matches)


def _reading_from(given: Mapping[str, Any]) -> Reading:
    if unknown := given.keys() - READING_OPTIONS.keys():
        raise UsageError(
            f"annotate has no option {min(unknown)}. For files it has {', '.join(READING_OPTIONS)}."
        )
    checked = {name: READING_OPTIONS[name].check(name, value) for name, value in given.items()}
    return Reading(keys=(EVERY_KEY,), **checked)


def _matched(
    corpus: Corpus, given: Given, key: Sequence[NamedPath], wanted: Sequence[NamedPath], allow_unmatched: bool
) -> tuple[dict[str, Values], Ints | None, Matches]:
    """The columns to add, and each document's row in them. Without a key, the rows are in order."""
    if not wanted:
        in_key = {name for each in key for name in (each.path, each.path.partition(".")[0])}
        wanted = [NamedPath(name, name, False) for name in given.names if name not in in_key]
    if not wanted:
        raise UsageError(
            f"The values have no column to add: they have {', '.join(given.names) or 'no rows'}."
        )
    if not key and (built_in := [each.name for each in wanted if each.name in BUILT_IN]):
        raise UsageError(
            f"Every corpus has a column {built_in[0]}. To match rows by it, pass "
            f"{option('on', built_in[0])}. To rename it or leave it out, pass {option('columns')}."
        )
    check_names([each.name for each in wanted])
    found = {each.name: given.column(each) for each in wanted}
    rows = len(given.column(key[0]).array) if key else len(corpus)
    for name, each in found.items():
        if len(each.array) != rows:
            expected = f"the key has {rows:,}" if key else f"the corpus has {rows:,} documents"
            advice = "Give each row a value" if key else f"Give one for each, or a key with {option('on')}"
            raise UsageError(f"{name} has {len(each.array):,} values, and {expected}. {advice}.")
    return (found, *match(corpus, given, key, allow_unmatched)) if key else (found, None, Matches())


def _spread(numbers: Ints, mask: Array) -> Any:
    """An Arrow array that has the numbers where `mask` is true. It is null elsewhere, and for -1."""
    spread = np.full(len(mask), -1, np.int64)
    spread[mask] = numbers
    return arrow().array(spread, mask=spread < 0)


def _is_needed(
    reader: ShardReader, types: dict[str, str], table_of: Callable[[int], Any], overwrite: bool
) -> bool:
    """Raise if the new columns clash with the corpus's. Returns False if it has them all already.

    A script that is run again gives a corpus the values that it has, and needs no `overwrite`.
    """
    old = [each.name for each in reader.manifest.annotations]
    check_names(list(types), [name for name in old if name not in types])
    names = [name for name in types if name in old]
    if overwrite or not names:
        return True

    def compare(number: int) -> None:
        stored, new = ShardTable(reader, number).read(names), table_of(number)
        for name in names:
            if not stored[name].equals(new[name]):
                raise UsageError(
                    f"{reader.store.url} already has a column {name}, with other values. Pass "
                    f"{option('overwrite', True)} to replace it, or give the new one another name."
                )

    map_shards(reader, compare, range(len(reader.manifest.shards)))
    return len(names) < len(types)


def _store(
    reader: ShardReader, types: dict[str, str], table_of: Callable[[int], Any], overwrite: bool
) -> None:
    """Write a file for each shard, then the manifest. Replaced files stay, since running jobs read them."""
    store, shards = reader.store, reader.manifest.shards
    destination, latest = Destination(store), reader.manifest

    def finished(waited: bool) -> bool | None:
        # Other calls may have added columns since the corpus was opened, so the names are checked against
        # the manifest that is about to be replaced.
        nonlocal latest
        found = destination.existing()
        if found is None or found.fingerprint != latest.fingerprint:
            raise DataError(f"{store.url} was changed by a build, so nothing was added. Annotate it again.")
        latest = found
        return (
            None if _is_needed(ShardReader(store, latest, reader.cache), types, table_of, overwrite) else True
        )

    def write() -> bool | None:
        with show_progress("Annotating", sum(each.size for each in shards)) as advance:

            def write_shard(number: int) -> str:
                file_hash = write_annotations(store, table_of(number))
                advance(shards[number].size)
                return file_hash

            files = map_shards(reader, write_shard, range(len(shards)))
        # In a bucket, another call can take over the claim. This one then waits for its next turn.
        if not (destination.claim.is_held() and destination.is_unchanged()):
            return None
        write_manifest(store, _with_columns(latest, types, files))
        return True

    write_once([destination], "annotate", finished, write)


def _with_columns(manifest: Manifest, types: dict[str, str], files: Sequence[str]) -> Manifest:
    """The manifest with new columns. Each shard lists their file at the first place that no column uses."""
    others = [each for each in manifest.annotations if each.name not in types]
    used = {each.file for each in others}
    file = next(number for number in itertools.count() if number not in used)
    shards = [
        msgspec.structs.replace(
            shard,
            annotations=tuple(
                file_hash if at == file else shard.annotation_hash(at) if at in used else None
                for at in range(max([file, *used]) + 1)
            ),
        )
        for shard, file_hash in zip(manifest.shards, files, strict=True)
    ]
    added = [Annotation(name, kind, file) for name, kind in types.items()]
    return msgspec.structs.replace(manifest, annotations=(*others, *added), shards=shards)
