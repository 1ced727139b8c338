"""The last step of a build: adding up the finished tasks into the content of each output."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from ...shards.format.manifest import (
    Annotation,
    Counts,
    Input,
    Manifest,
    digest,
)
from ...shards.format.reader import ShardReader
from ...shards.format.writer import WrittenShard, write_hashes
from ...shards.storage.store import Store
from ...shards.views.lineage import Lineage, lasting_hashes
from ...shards.views.table import ShardTable
from ..inputs import Source
from ..inputs.kept import NamedPath
from .destination import Content
from .journal import Done, Journal, TaskOutput, in_order
from .keeping import KeptFacts, settled_annotations, with_kept_files
from .outputs import Output
from .running import Work
from .tally import RecordTally, Tally

_LISTED_A_FILE = 200_000


class FinishedTask(NamedTuple):
    """A task's result, and its place in the build.

    A task numbers inputs from the start of its job, and lines from the start of its section of a file. Adding
    `input_base` and `line_base` gives the numbers in the whole build.
    """

    key: str
    number: int
    done: Done
    input_base: int
    line_base: int

    def given_to(self, output: Output) -> TaskOutput:
        return self.done.outputs[output.number]


def finished_tasks(works: Sequence[Work]) -> list[FinishedTask]:
    finished = []
    lines: Counter[int] = Counter()
    for work in works:
        source = work.job.first_input
        tasks = in_order(work.done)
        assert tasks is not None
        for number, done in enumerate(tasks):
            finished.append(FinishedTask(work.key, number, done, source, lines[source]))
            lines[source] += done.lines
    return finished


def count(tasks: Sequence[FinishedTask], output: Output) -> Counts:
    """What became of the records. A holdout counts only those that it stores."""
    stored = sum(written.shard.documents for task in tasks for written in task.given_to(output).shards)
    if output.is_holdout:
        return Counts(read=stored, stored=stored)
    counts = _added([task.done for task in tasks], stored)
    assert counts.read == counts.stored + sum(counts.skipped.values())
    return counts


def stores_any(tasks: Sequence[FinishedTask]) -> bool:
    return any(each.documents for task in tasks for each in task.done.outputs)


def tallies(tasks: Sequence[FinishedTask], output: Output, inputs: int) -> list[Tally]:
    """For each input, the tally of the documents that it gave to this output."""
    totals = [Tally()] * inputs
    for task in tasks:
        for source, each in task.given_to(output).tallies.items():
            totals[task.input_base + source] += each
    return totals


def kept_facts(tasks: Sequence[FinishedTask]) -> list[KeptFacts]:
    return [each.kept for task in tasks for each in task.done.outputs if each.kept]


def _added(groups: Sequence[Done | Counts], stored: int) -> Counts:
    skipped, noted = _total([each.skipped for each in groups]), _total([each.noted for each in groups])
    return Counts(read=sum(each.read for each in groups), stored=stored, skipped=skipped, noted=noted)


def _total(counts: Sequence[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(sorted((+total).items()))


def recorded_inputs(tasks: Sequence[FinishedTask], sources: Sequence[Source]) -> list[Input]:
    """The manifest's entry for each input, with the hashes by which a later build recognises it."""
    records = [RecordTally()] * len(sources)
    for task in tasks:
        for source, each in task.done.records.items():
            records[task.input_base + source] += each
    return [
        Input(name=source.name, size=source.size, records=each.stored())
        for source, each in zip(sources, records, strict=True)
    ]


def shards_and_columns(
    tasks: Sequence[FinishedTask], output: Output, sources: Sequence[Source], columns: Sequence[NamedPath]
) -> tuple[list[WrittenShard], tuple[Annotation, ...]]:
    """The new shards of an output, and all its columns with their final types."""
    shards = [
        _rebased(each, task.input_base, task.line_base)
        for task in tasks
        for each in task.given_to(output).shards
    ]
    # The values of both outputs count, so that a corpus and its holdout get the same types.
    sightings = [
        [
            seen._replace(source=task.input_base + seen.source, line=task.line_base + seen.line)
            for task in tasks
            for facts in kept_facts([task])
            for seen in facts.sightings[at]
        ]
        for at in range(len(columns))
    ]
    annotations = settled_annotations(
        columns, sightings, lambda source, line: f"{sources[source].label} line {line:,}", output.base
    )
    return with_kept_files(shards, columns, annotations) if columns else shards, annotations


def kept_digest(tasks: Sequence[FinishedTask]) -> str | None:
    """A hash of all kept values, or None if the build keeps none."""
    digests = [facts.digest for facts in kept_facts(tasks)]
    return digest(" ".join(digests).encode()) if digests else None


def _rebased(written: WrittenShard, inputs: int, lines: int) -> WrittenShard:
    inputs, lines = written.shard.input_base + inputs, written.shard.line_base + lines
    moved = msgspec.structs.replace(written.shard, input_base=inputs, line_base=lines)
    return WrittenShard(moved, written.sectors)


def appended(store: Store, base: Manifest, new: Content) -> Content:
    """The content of the corpus `base` followed by `new`. No shard of `base` is rewritten."""
    reader = ShardReader(store, base)
    lineage, kept = Lineage(reader), []
    for number, shard in enumerate(base.shards):
        # A split goes by the number of a document that has no stored hash. After an append that would be its
        # number in this corpus, so a copied document is given hashes that keep it on its side of a split.
        if shard.lineage and not shard.hashes:
            hashes = write_hashes(store, lasting_hashes(ShardTable(reader, number), lineage))
            shard = msgspec.structs.replace(shard, hashes=hashes)
        kept.append(
            WrittenShard(shard, reader.sectors[slice(*reader.block_starts[number : number + 2])].tolist())
        )
    old, added = base.provenance, new.provenance
    options = dict(old.options)
    given = {name: None for name in options if name != "appended"} | added.options
    other = {name: value for name, value in given.items() if options.get(name) != value}
    # The classes are part of the fingerprint, so the corpus before this append is found only with their
    # number.
    if base.labels and new.labels and base.labels.names != new.labels.names:
        other["earlier_classes"] = len(base.labels.names)
    options["appended"] = [*options.get("appended", []), {"first_input": len(old.inputs), **other}]
    counts = _added([old.counts, added.counts], old.counts.stored + added.counts.stored)
    provenance = msgspec.structs.replace(
        old,
        inputs=old.inputs + added.inputs,
        options=options,
        counts=counts,
        template=old.template or added.template,
        holdout=added.holdout,
    )
    shards = kept + [_rebased(written, len(old.inputs), 0) for written in new.shards]
    return dataclasses.replace(
        new, shards=shards, provenance=provenance, ancestors=base.ancestors, past=base.past
    )


def skipped_records(
    journal: Journal, tasks: Sequence[FinishedTask], sources: Sequence[Source]
) -> Iterator[dict[str, Any]]:
    for task in (task for task in tasks if task.done.listed):
        for source, line, reason, message in journal.listed(task.key, task.number):
            name = sources[task.input_base + source].name
            yield {"input": name, "line": task.line_base + line, "reason": reason, "message": message}


def skipped_files(records: Iterator[dict[str, Any]], base: Manifest | None) -> Iterator[tuple[str, bytes]]:
    """The files that list skipped records. Each append has its own, named for its first input's number."""
    first_input = len(base.provenance.inputs) if base else 0
    for number in itertools.count():
        if not (some := list(itertools.islice(records, _LISTED_A_FILE))):
            return
        yield f"skipped/{first_input}-{number:04d}.jsonl", msgspec.json.Encoder().encode_lines(some)
