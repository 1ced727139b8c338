"""The last step: from finished tasks to manifests and the list of skipped records."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from ...shards.format.manifest import (
    Ancestors,
    Annotation,
    Counts,
    Input,
    Labels,
    Manifest,
    Provenance,
    digest,
)
from ...shards.format.reader import ShardReader
from ...shards.format.writer import WrittenShard, write_hashes
from ...shards.storage.store import Store
from ...shards.views.lineage import Lineage, lasting_hashes
from ...shards.views.table import ShardTable
from ..inputs import Source
from ..inputs.kept import named_paths
from .journal import Done, Journal, in_order
from .keeping import in_slots, settled_annotations
from .running import Work
from .tally import RecordTally, Tally

_LISTED_A_FILE = 200_000


class FinishedTask(NamedTuple):
    """A task's result. Adding the bases to its input and line numbers makes them count from the start."""

    key: str
    number: int
    done: Done
    input_base: int
    line_base: int


class Content(NamedTuple):
    """What `publish` takes for one corpus."""

    shards: list[WrittenShard]
    provenance: Provenance
    annotations: tuple[Annotation, ...] = ()
    ancestors: Ancestors | None = None
    labels: Labels | None = None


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


def count(tasks: Sequence[FinishedTask], corpus: int = 0) -> Counts:
    """What became of the records. `corpus` is 0, or 1 for the holdout, which counts only those it stores."""
    stored = sum(written.shard.documents for task in tasks for written in task.done.shards[corpus])
    if corpus:
        return Counts(read=stored, stored=stored)
    counts = _added([task.done for task in tasks], stored)
    assert counts.read == counts.stored + sum(counts.skipped.values())
    return counts


def tally(tasks: Sequence[FinishedTask], inputs: int) -> list[list[Tally]]:
    """For the corpus and any holdout, the tally of each input."""
    totals = [[Tally()] * inputs for _ in tasks[0].done.tallies]
    for task in tasks:
        for total, tallies in zip(totals, task.done.tallies, strict=True):
            for source, each in tallies.items():
                total[task.input_base + source] += each
    return totals


def _added(groups: Sequence[Done | Counts], stored: int) -> Counts:
    skipped, noted = _total([each.skipped for each in groups]), _total([each.noted for each in groups])
    return Counts(read=sum(each.read for each in groups), stored=stored, skipped=skipped, noted=noted)


def _total(counts: Sequence[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(sorted((+total).items()))


def content_of(
    tasks: Sequence[FinishedTask],
    corpus: int,
    sources: Sequence[Source],
    options: dict[str, Any],
    base: Manifest | None,
) -> Content:
    """What the tasks made for the corpus, or with `corpus=1` the holdout. An append adds it to `base`."""
    shards = [
        _rebased(each, task.input_base, task.line_base) for task in tasks for each in task.done.shards[corpus]
    ]
    records = [RecordTally()] * len(sources)
    for task in tasks:
        for source, each in task.done.records.items():
            records[task.input_base + source] += each
    inputs = [
        Input(name=source.name, size=source.size, records=each.stored())
        for source, each in zip(sources, records, strict=True)
    ]
    counts = count(tasks, corpus)
    provenance = Provenance(inputs=inputs, options=options, counts=counts)
    columns = named_paths(options.get("keep"))
    # The corpus and its holdout get the same types.
    sightings = [
        [
            seen._replace(source=task.input_base + seen.source, line=task.line_base + seen.line)
            for task in tasks
            for facts in task.done.kept
            for seen in facts.sightings[at]
        ]
        for at in range(len(columns))
    ]
    annotations = settled_annotations(
        columns, sightings, lambda source, line: f"{sources[source].label} line {line:,}", base
    )
    return Content(in_slots(shards, columns, annotations) if columns else shards, provenance, annotations)


def kept_digest(tasks: Sequence[FinishedTask]) -> str | None:
    """A hash of all kept values, or None if the build keeps none."""
    digests = [facts.digest for task in tasks for facts in task.done.kept]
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
        # Without hashes a document goes by its number here, which for a copied one is not that in its root.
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
    options["appended"] = [*options.get("appended", []), {"first_input": len(old.inputs), **other}]
    counts = _added([old.counts, added.counts], old.counts.stored + added.counts.stored)
    return Content(
        kept + [_rebased(written, len(old.inputs), 0) for written in new.shards],
        msgspec.structs.replace(
            old,
            inputs=old.inputs + added.inputs,
            options=options,
            counts=counts,
            template=old.template or added.template,
            holdout=added.holdout,
        ),
        new.annotations,
        base.ancestors,
    )


def skipped_records(
    journal: Journal, tasks: Sequence[FinishedTask], sources: Sequence[Source]
) -> Iterator[dict[str, Any]]:
    for task in (task for task in tasks if task.done.listed):
        for source, line, reason, message in journal.listed(task.key, task.number):
            name = sources[task.input_base + source].name
            yield {"input": name, "line": task.line_base + line, "reason": reason, "message": message}


def write_skipped(store: Store, records: Iterator[dict[str, Any]], first_input: int) -> list[str]:
    """Returns the files' names. Each append has its own, named for the number of its first input."""
    names: list[str] = []
    while some := list(itertools.islice(records, _LISTED_A_FILE)):
        names.append(f"skipped/{first_input}-{len(names):04d}.jsonl")
        store.write(names[-1], msgspec.json.Encoder().encode_lines(some))
    return names
