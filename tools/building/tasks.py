"""Tasks: a job's chunks cut into amounts that are tokenized, stored and remembered as one."""

import dataclasses
import itertools
import pickle
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import xxhash

from ...shards.advice import is_command_line, set_command_line
from ...shards.format.writer import Schema, ShardWriter
from ...shards.storage.store import Store
from ..inputs import Chunk, File, Reading
from ..records import Encoder
from ..records.label_values import MOST_CLASSES
from .filtering import RecordGroup, Sorter, too_many_classes
from .jobs import Job
from .journal import Done, Journal, SkipList
from .keeping import KeptRows
from .recognising import note_records
from .tally import RecordTally, Tallies

# The engines are fastest on about this much text a call.
_GROUP_BYTES = 1 << 19


@dataclass(frozen=True, kw_only=True)
class BuildRecipe:
    """All that a worker needs beside the input."""

    reading: Reading
    encoder: Encoder
    schema: Schema
    #: The corpus, then the holdout if there is one.
    stores: tuple[Store, ...]
    min_tokens: int
    holdout: float | None
    #: Whether tasks report a tally of each input's documents, to compare them with a corpus.
    tally: bool = False
    #: Whether tasks store their documents, and a record in the journal.
    write: bool = True
    #: Whether the caller is the `tokenfeed` command, so that a worker's errors advise flags.
    command_line: bool = dataclasses.field(default_factory=is_command_line)


@dataclass(frozen=True, kw_only=True)
class Task:
    job_key: str
    number: int
    last: bool
    #: Whether it holds the first records of the build.
    opens_build: bool
    #: Each chunk with the number of its source in the job. A task that is sent to a worker has a list.
    chunks: Iterable[tuple[int, Chunk]]
    labels: dict[int, str]
    #: As the job has them.
    stored_lines: dict[int, int]
    #: Set if the job is a section (a byte range) of a file. Its lines then count from the section's start.
    section: File | None
    #: The hash of the chunks. For stdin or an iterable, only this shows whether the task has changed.
    content: str | None
    #: The bytes of the input, as it is stored, that the task covers.
    progress: int


def cut_tasks(job: Job, key: str, reading: Reading, *, lazily: bool = False) -> Iterator[Task]:
    """At least one task. Where they end depends on the job alone, whichever process reads it.

    A section is always one task, so `lazily` can leave its chunks to be read while it runs.
    """
    first = job.sources[0]
    section = first if isinstance(first, File) and first.section else None
    numbers = itertools.count()
    chunks: list[tuple[int, Chunk]] = []
    size = read = reported = 0

    def task(last: bool) -> Task:
        nonlocal reported
        position = sum(min(each.position, each.stored_bytes or each.position) for each in job.sources)
        position = max(position, job.stored_bytes if last else 0, reported)
        progress, reported, number = position - reported, position, next(numbers)
        return Task(
            job_key=key,
            number=number,
            last=last,
            opens_build=number == job.first_input == 0 and (first.section is None or first.section.first),
            chunks=chunks,
            labels={source: job.sources[source].label for source, _ in chunks},
            stored_lines=job.stored_lines,
            section=section,
            content=_hash(chunks, last) if job.local else None,
            progress=progress,
        )

    if section and lazily:
        yield dataclasses.replace(task(last=True), chunks=_chunks(job, reading), labels={0: first.label})
        return
    for source, chunk in _chunks(job, reading):
        if section is None and size >= job.task_limit(read):
            yield task(last=False)
            chunks, size, read = [], 0, read + size
        chunks.append((source, chunk))
        size += chunk.size
    yield task(last=True)


def _chunks(job: Job, reading: Reading) -> Iterator[tuple[int, Chunk]]:
    for number, source in enumerate(job.sources):
        for chunk in source.chunks(reading):
            yield number, chunk


def _hash(chunks: list[tuple[int, Chunk]], last: bool) -> str:
    hasher = xxhash.xxh3_128(bytes([last]))
    for _, chunk in chunks:
        hasher.update(pickle.dumps((chunk.data, chunk.lines), protocol=5))
    return hasher.hexdigest()


def run_job(recipe: BuildRecipe, job: Job, key: str, finished: Collection[int]) -> dict[int, Done]:
    """Read a job in this process, and run those of its tasks whose numbers are not in `finished`."""
    set_command_line(recipe.command_line)
    results: dict[int, Done] = {}
    for task in cut_tasks(job, key, recipe.reading, lazily=True):
        if task.number not in finished:
            results |= run_task(recipe, task)
    return results


def run_task(recipe: BuildRecipe, task: Task) -> dict[int, Done]:
    """Write the task's shards, then the record that says so. Running it twice does no harm."""

    def where(source: int, line: int, noun: str) -> str:
        return f"{task.labels[source]} {noun} {line + (task.section.lines_before() if task.section else 0):,}"

    set_command_line(recipe.command_line)
    writers = [ShardWriter(store, recipe.schema) for store in recipe.stores if recipe.write]
    tallies = [Tallies() for _ in recipe.stores if recipe.tally]
    listing = SkipList()
    kept = [KeptRows(recipe.reading.kept) for _ in recipe.stores if recipe.reading.keep]
    blame = where if recipe.reading.strict else None
    sorter = Sorter(recipe.encoder, recipe.min_tokens, recipe.holdout, blame, kept)
    records: dict[int, RecordTally] = {}
    nouns: dict[int, str] = {}
    lines = 0
    for number, group in enumerate(_groups(task, recipe)):
        lines = group.last_line
        nouns |= group.nouns
        note_records(records, group)
        if task.stored_lines:
            group.drop_stored(task.stored_lines)
        if task.opens_build and number == 0:
            recipe.encoder.refuse_templated(group.values)
        stored, listed = sorter.sort(group)
        if len(sorter.seen) > 2 * MOST_CLASSES:
            source, line = next(reversed(sorter.seen.values()))
            raise too_many_classes(where(source, line, nouns[source]))
        listing.add(listed)
        for writer, documents in zip(writers, stored, strict=False):
            writer.add(documents)
        for tally, documents in zip(tallies, stored, strict=False):
            tally.add(documents)
    shards = [writer.close() for writer in writers]
    facts = []
    for at, rows in enumerate(kept):
        facts.append(rows.close(lambda source, line: where(source, line, nouns[source])))
        if recipe.write:
            shards[at] = rows.write(recipe.stores[at], shards[at])
    done = Done(
        last=task.last,
        content=task.content,
        shards=shards,
        read=sorter.read,
        skipped=dict(sorter.skipped),
        noted=dict(sorter.noted),
        bad=sorter.bad,
        listed=listing.count,
        lines=lines if task.section else 0,
        progress=task.progress,
        engine=sorter.engine,
        strict=recipe.reading.strict,
        max_record_bytes=recipe.reading.max_record_bytes,
        records=records,
        tallies=list(map(dict, tallies)),
        kept=facts,
        seen=[(what, *origin) for what, origin in sorter.seen.items()],
        labelled=sorter.labelled,
    )
    if recipe.write:
        Journal(recipe.stores[0]).record(task.job_key, task.number, done, listing)
    return {task.number: done}


def _groups(task: Task, recipe: BuildRecipe) -> Iterator[RecordGroup]:
    """The task's records."""
    group, size = RecordGroup(len(recipe.reading.kept)), 0
    for source, chunk in task.chunks:
        expander = recipe.encoder if recipe.reading.keys else None
        group.add(source, chunk.noun, chunk.parse(recipe.reading), expander)
        size, group.last_line = size + chunk.size, chunk.lines.stop - 1
        if size >= _GROUP_BYTES:
            yield group
            group, size = RecordGroup(len(recipe.reading.kept)), 0
    if group.nouns:
        yield group
