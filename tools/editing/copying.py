"""Storing a view, or merging corpora, by copying their documents. Nothing is tokenized."""

import dataclasses
import functools
import operator
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...shards import Corpus, DataError, UsageError
from ...shards.advice import option
from ...shards.arrays import Array, Ints, starts_of
from ...shards.corpus import choice_of, query_of, reader_of, whole_of
from ...shards.format.columns import TWO_SIDED
from ...shards.format.manifest import (
    LOSS_MASK,
    Ancestors,
    Annotation,
    Column,
    Counts,
    Manifest,
    Provenance,
    digest,
    fingerprint_of,
)
from ...shards.format.reader import ShardReader
from ...shards.format.records import fim_span_of
from ...shards.format.tokenizer import tokenizer_difference
from ...shards.format.writer import SHARD_BLOCKS, Schema, ShardWriter, WrittenShard, write_hashes
from ...shards.scan import read_chosen
from ...shards.storage.opening import open_store
from ...shards.storage.store import LocalStore, Location, Store
from ...shards.views.choice import map_shards
from ...shards.views.extras import arrow
from ...shards.views.lineage import Lineage, lasting_hashes, write_lineage
from ...shards.views.steps import Among, Sample
from ...shards.views.table import (
    ShardTable,
    arrow_type,
    column_types,
    columns_digest,
    conform,
    write_annotations,
)
from ...shards.views.where import Where
from ..building.classes import labels_of_copy
from ..building.column_types import check_names, common_type
from ..building.destination import Content, Destination, publish, write_once
from ..building.outputs import holdout_location, holds_out, location_from
from ..progress import show_progress
from .keeping_past import keep_past

NOT_SELECTED = "not selected"
# A run of shards that are rewritten together ends with a short shard, so it aims at several full ones.
_RUN_BLOCKS = 4 * SHARD_BLOCKS
_RUN_DOCUMENTS = 1 << 22


class ShardRun(NamedTuple):
    """Neighbouring shards of one of the corpora. One that is `whole` is a single shard, copied as it is."""

    corpus: int
    shards: list[int]
    whole: bool


def store_corpora(
    corpora: Sequence[Corpus],
    out: Location,
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
    label_names: list[str] | None = None,
    *,
    allow_missing_columns: bool = False,
) -> Corpus:
    """The documents of all `corpora`, in order, as a new corpus with their columns, origins and lineage."""
    store = open_store(out, storage_options)
    destination = Destination(store)
    replaced = [reader_of(each).manifest for each in corpora if _is_in(each, store)]
    selection = _selection(corpora, store, label_names) if replaced else []
    if overwrite and replaced and _is_repeat(corpora, replaced[0], selection):
        return _change_nothing(destination, out, storage_options)
    if not any(map(len, corpora)):
        raise UsageError("No document is chosen, and a corpus cannot be empty. Choose more.")
    for corpus in corpora:
        query_of(corpus).refuse_copies("Storing")
    copier = Copier(corpora, store, selection)
    provenance = copier.provenance()
    labels = labels_of_copy([each for each in corpora if len(each)], label_names)
    _refuse_overlap(corpora)
    content = provenance.options["copied"]

    def difference(old: Manifest) -> str | None:
        if old.provenance.options.get("copied") != content:
            return "it is not a copy of these documents"
        return None if old.labels == labels else "it has other classes"

    def finished(waited: bool) -> Corpus | None:
        # A view that is stored over its own corpus is compared with it even when it may overwrite it.
        if destination.already_built(difference, overwrite=overwrite, waited=waited or bool(replaced)):
            if replaced and not waited:
                return _change_nothing(destination, out, storage_options)
            return Corpus(out, storage_options=storage_options)
        if any(each != destination.existing() for each in replaced):
            raise DataError(
                f"{store.url} has changed since it was opened, and storing this view over it would delete "
                "what was added. Open it again, and select from that."
            )
        if not allow_missing_columns:
            _refuse_missing_columns(corpora, copier.types)
        return None

    def write() -> Corpus:
        tokenizer = copier.schema.tokenizer
        copied = Content(
            schema=copier.schema,
            tokenizer_json=copier.readers[0].read_checked(tokenizer.file, tokenizer.digest),
            shards=copier.copy(),
            provenance=provenance,
            annotations=[Annotation(name, kind, 0) for name, kind in copier.types.items()],
            ancestors=copier.ancestors,
            labels=labels,
        )
        if replaced:
            entries = [each.shard for each in copied.shards]
            name = fingerprint_of(entries, tokenizer, copier.schema.block_tokens, labels)
            new = msgspec.structs.replace(
                replaced[0], fingerprint=name, shards=entries, annotations=tuple(copied.annotations)
            )
            destination.confirm()
            past = keep_past(ShardReader(store, replaced[0]), ShardReader(store, new))
            copied = dataclasses.replace(copied, past=past)
        publish({destination: copied})
        return Corpus(out, storage_options=storage_options)

    return write_once([destination], content, finished, write)


def _is_in(corpus: Corpus, store: Store) -> bool:
    if isinstance(store, LocalStore):
        return os.path.realpath(corpus.url) == os.path.realpath(store.url)
    return corpus.url == store.url


def _selection(corpora: Sequence[Corpus], store: Store, label_names: list[str] | None) -> list[str]:
    """A hash of each step of a selection that is stored over its own corpus.

    The manifest keeps them. If the same command runs again, its document numbers mean other documents, and it
    would delete those too. The hashes therefore leave out the fingerprint of the corpus that is replaced.
    """
    hashes = [digest(msgspec.json.encode(label_names))]
    for corpus in corpora:
        source = "itself" if _is_in(corpus, store) else reader_of(corpus).manifest.fingerprint
        hashes.append(digest(source.encode()))
        for step in query_of(corpus).steps:
            if isinstance(step, Among):
                hashes.append(step.given or step.bitmaps.digest())
            else:
                asked = dataclasses.replace(step, repeat=0) if isinstance(step, Sample) else step
                facts = step.expression if isinstance(step, Where) else repr(asked)
                hashes.append(digest(ascii(facts).encode()))
    return hashes


def _is_repeat(corpora: Sequence[Corpus], replaced: Manifest, selection: list[str]) -> bool:
    """Whether this selection is the one that last rewrote the corpus, so that its numbers are out of date."""
    if not replaced.ancestors or replaced.ancestors.selection != selection:
        return False
    # A filter on columns means the same after a rewrite, and may find more once they have new values.
    first, *others = corpora
    on_columns = all(
        isinstance(step, Where) and not re.search(r"(?i)\bdocument\b", step.expression)
        for step in query_of(first).steps
    )
    return bool(others) or not on_columns or choice_of(first) is None


def _change_nothing(
    destination: Destination, out: Location, storage_options: Mapping[str, Any] | None
) -> Corpus:
    """Keep the corpus as it is, but delete the old files that a killed run may have left beside it."""

    def sweep() -> bool:
        if (manifest := destination.existing()) and "appended" not in manifest.provenance.options:
            destination.sweep(manifest)
        return True

    write_once([destination], "sweep", lambda waited: None, sweep)
    warnings.warn(
        f"This selection is the one that last rewrote {destination.store.url}, so nothing was changed. To "
        "apply it to the documents as they are numbered now, store it in another folder.",
        stacklevel=5,
    )
    return Corpus(out, storage_options=storage_options)


class Copier:
    """Writes the shards of the new corpus. Making one refuses corpora that cannot be merged."""

    def __init__(self, corpora: Sequence[Corpus], store: Store, selection: list[str]) -> None:
        self.readers = [reader_of(corpus) for corpus in corpora]
        first = self.readers[0].manifest
        self.schema = Schema(first.tokenizer, _shared_columns(corpora), first.block_tokens)
        self.types = _shared_types(corpora)
        self._corpora, self._store = corpora, store
        self._lineages = [Lineage(reader) for reader in self.readers]
        self._input_starts = starts_of([len(reader.manifest.provenance.inputs) for reader in self.readers])
        self.ancestors = Ancestors(
            parents=list(dict.fromkeys(reader.manifest.fingerprint for reader in self.readers)),
            roots=list(dict.fromkeys(root for lineage in self._lineages for root in lineage.roots)),
            splits=dict(functools.reduce(operator.or_, (query_of(each).splits() for each in corpora))),
            selection=selection,
            prefixes={root: found for each in self._lineages for root, found in each.prefixes().items()},
        )
        if self.types:
            arrow()

    def provenance(self) -> Provenance:
        manifests = [reader.manifest for reader in self.readers]
        options = {
            name: value
            for name, value in manifests[0].provenance.options.items()
            if name not in ("appended", "label_names")
            and all(each.provenance.options.get(name) == value for each in manifests)
        }
        options |= _fim_options(self.readers)
        holdouts = {holdout_location(reader.store, reader.manifest) for reader in self.readers}
        holdout = holdouts.pop() if len(holdouts) == 1 else None
        if "holdout" in options and not all(map(holds_out, manifests)):
            options["holdout"] = None
        templates = {manifest.provenance.template for manifest in manifests}
        contents = [
            [corpus.fingerprint, columns_digest(manifest, list(column_types(manifest)))]
            for corpus, manifest in zip(self._corpora, manifests, strict=True)
        ]
        read, stored = sum(len(whole_of(each)) for each in self._corpora), sum(map(len, self._corpora))
        skipped = {NOT_SELECTED: read - stored} if read > stored else {}
        return Provenance(
            inputs=[each for manifest in manifests for each in manifest.provenance.inputs],
            options=options | {"copied": digest(msgspec.json.encode(contents))},
            counts=Counts(read=read, stored=stored, skipped=skipped),
            template=templates.pop() if len(templates) == 1 else None,
            holdout=holdout and location_from(self._store, holdout),
        )

    def copy(self) -> list[WrittenShard]:
        runs = [run for number in range(len(self._corpora)) for run in self._runs(number)]
        sizes = [sum(self.readers[run.corpus].manifest.shards[at].size for at in run.shards) for run in runs]
        with show_progress("Copying", sum(sizes)) as advance:

            def copy_run(number: int) -> list[WrittenShard]:
                shards = self._copy(runs[number])
                advance(sizes[number])
                return shards

            copied = map_shards(self.readers[0], copy_run, range(len(runs)), most_threads=4)
        return [shard for shards in copied for shard in shards]

    def _runs(self, corpus: int) -> Iterator[ShardRun]:
        """A shard whose documents are all chosen is copied as it is. The others are rewritten in runs."""
        manifest, query = self.readers[corpus].manifest, query_of(self._corpora[corpus])
        same_blocks = manifest.block_tokens == self.schema.block_tokens
        fits = same_blocks and tuple(manifest.columns) == self.schema.columns
        run: list[int] = []
        documents = tokens = 0
        for number, (chosen, chosen_tokens) in enumerate(
            zip(np.diff(query.starts), query.tokens, strict=True)
        ):
            whole = fits and chosen == manifest.shards[number].documents
            full = tokens >= _RUN_BLOCKS * self.schema.block_tokens or documents >= _RUN_DOCUMENTS
            if run and (whole or full):
                yield ShardRun(corpus, run, whole=False)
                run, documents, tokens = [], 0, 0
            if whole:
                yield ShardRun(corpus, [number], whole=True)
            elif chosen:
                run.append(number)
                documents, tokens = documents + chosen, tokens + chosen_tokens
        if run:
            yield ShardRun(corpus, run, whole=False)

    def _copy(self, run: ShardRun) -> list[WrittenShard]:
        reader, query = self.readers[run.corpus], query_of(self._corpora[run.corpus])
        input_base, writer = int(self._input_starts[run.corpus]), ShardWriter(self._store, self.schema)
        lineages, hashes, tables = [], [], []
        for number in run.shards:
            table, mask = ShardTable(reader, number), query.mask(number)
            for documents in () if run.whole else read_chosen(table, mask, self.schema.columns):
                writer.add(dataclasses.replace(documents, inputs=documents.inputs + input_base))
            lineages.append(self._lineage(run.corpus, table)[:, mask])
            hashes.append(lasting_hashes(table, self._lineages[run.corpus])[mask])
            tables.append(self._annotations(table).filter(mask) if self.types else None)
        shards = [self._copy_whole(table, input_base)] if run.whole else writer.close()
        lineage, all_hashes = np.concatenate(lineages, axis=1), np.concatenate(hashes)
        values = arrow().concat_tables(tables) if self.types else None
        starts = starts_of([each.shard.documents for each in shards]).tolist()
        for at, written in enumerate(shards):
            rows = slice(starts[at], starts[at + 1])
            parent, parent_number, root, root_number = lineage[:, rows]
            shard = msgspec.structs.replace(
                written.shard,
                lineage=write_lineage(self._store, (parent, parent_number), (root, root_number)),
                hashes=write_hashes(self._store, all_hashes[rows]),
                annotations=() if values is None else (write_annotations(self._store, values[rows]),),
            )
            shards[at] = WrittenShard(shard, written.sectors)
        return shards

    def _copy_whole(self, table: ShardTable, input_base: int) -> WrittenShard:
        reader, shard = table.reader, table.shard
        if reader.store.url != self._store.url:
            self._store.write(shard.file, reader.read_checked(shard.file, shard.checksum))
            self._store.write(shard.index_file, reader.read_checked(shard.index_file, shard.index))
        sectors = reader.sectors[slice(*reader.block_starts[table.number : table.number + 2])]
        moved = msgspec.structs.replace(shard, input_base=shard.input_base + input_base)
        return WrittenShard(moved, sectors.tolist())

    def _lineage(self, corpus: int, table: ShardTable) -> Ints:
        """Four rows: each document's parent and its number there, then its root and its number there.

        The parent is the corpus that it is copied from, and the root is the one that first stored it.
        """
        lineage = self._lineages[corpus]
        roots, numbers = lineage.of_shard(table.number)
        renumbered: Array = np.array([self.ancestors.roots.index(root) for root in lineage.roots])
        parent = self.ancestors.parents.index(table.reader.manifest.fingerprint)
        return np.stack([np.full_like(numbers, parent), table.documents(), renumbered[roots], numbers])

    def _annotations(self, table: ShardTable) -> Any:
        pa, present = arrow(), column_types(table.reader.manifest)

        def column(name: str, kind: str) -> Any:
            count = table.shard.documents
            return conform(table.column(name), kind) if name in present else pa.nulls(count, arrow_type(kind))

        return pa.table({name: column(name, kind) for name, kind in self.types.items()})


def _shared_columns(corpora: Sequence[Corpus]) -> tuple[Column, ...]:
    """The columns in the new corpus's blocks. A corpus without a loss mask is read with one of all ones."""
    first, *others = map(reader_of, corpora)
    columns = tuple(first.manifest.columns)
    for other in others:
        ours, theirs, names = first.manifest, other.manifest, f"{first.store.url} and {other.store.url}"
        files = (each.store.read(each.manifest.tokenizer.file) for each in (first, other))
        if change := tokenizer_difference(ours.tokenizer, theirs.tokenizer, files.__iter__, rules=False):
            raise UsageError(f"{names} have different tokenizers: {change}. Build both with one tokenizer.")
        sides_differ = TWO_SIDED.get(ours.kind) != TWO_SIDED.get(theirs.kind)
        if sides_differ or (set(ours.columns) ^ set(theirs.columns)) - {LOSS_MASK}:
            raise UsageError(f"{names} hold different kinds of record, so they cannot be merged.")
        columns = max(columns, tuple(theirs.columns), key=len)
    return columns


def _fim_options(readers: Sequence[ShardReader]) -> dict[str, Any]:
    """A stream must not cut a stretch that is filled in the middle, so a merge records that it has some."""
    filled = [reader for reader in readers if fim_span_of(reader.manifest)]
    for other in filled[1:]:
        if (ours := fim_span_of(filled[0].manifest)) != (theirs := fim_span_of(other.manifest)):
            raise UsageError(
                f"{filled[0].store.url} is filled in the middle in stretches of {ours:,} tokens, and "
                f"{other.store.url} in stretches of {theirs:,}. Build both with one {option('fim_span')}."
            )
    made = filled[0].manifest.provenance.options if filled else {}
    builds = [made, *made.get("appended", ())]
    first = next((each for each in builds if each.get("fim")), {})
    return {name: value for name, value in first.items() if name.startswith("fim")}


def _shared_types(corpora: Sequence[Corpus]) -> dict[str, str]:
    """The annotations of the new corpus: all that any of the corpora has."""
    types: dict[str, str] = {}
    for corpus in corpora:
        for each in reader_of(corpus).manifest.annotations:
            wider = common_type(types.get(each.name, "null"), each.type)
            if wider is None:
                raise UsageError(
                    f"The column {each.name} is {each.type} in {corpus.url}, and {types[each.name]} in an "
                    f"earlier corpus. Annotate one of them again, with {option('overwrite', True)}."
                )
            types[each.name] = wider
    check_names(list(types))
    return types


def _refuse_missing_columns(corpora: Sequence[Corpus], types: Mapping[str, str]) -> None:
    for corpus in corpora:
        present = column_types(reader_of(corpus).manifest)
        if len(corpus) and (missing := [name for name in types if name not in present]):
            raise UsageError(
                f"{corpus.url} has no column {', '.join(missing)}, so a filter on that would leave all its "
                "documents out of the merged corpus. Annotate it first, or pass "
                f"{option('allow_missing_columns', True)} to give them null."
            )


def _refuse_overlap(corpora: Sequence[Corpus]) -> None:
    by_content: dict[str, list[Corpus]] = {}
    for corpus in corpora:
        by_content.setdefault(reader_of(corpus).manifest.fingerprint, []).append(corpus)
    for views in (views for views in by_content.values() if len(views) > 1):
        seen = np.zeros(len(whole_of(views[0])), bool)
        for view in views:
            seen[view.documents] = True
        if again := sum(map(len, views)) - int(seen.sum()):
            raise UsageError(
                f"{again:,} documents of {views[0].url} would be stored more than once. Merge views that "
                "share none. To train on some documents more often, use repeat on the merged corpus."
            )
