"""What a worker does. It cuts a job into tasks, each of which is tokenized, stored and journaled as one."""

import dataclasses
import itertools
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import xxhash

from ...shards.advice import Spelling, current_spelling, set_spelling
from ...shards.format.documents import Documents
from ...shards.format.labels import count_labelled
from ...shards.format.writer import Schema, ShardWriter
from ...shards.storage.store import Store
from ..inputs import Chunk, File, Reading
from ..records import Encoder
from ..records.label_values import MOST_CLASSES
from ..records.labelled import LabelledEncoder
from .filtering import RecordFilter, RecordGroup, too_many_classes
from .jobs import Job
from .journal import Done, Journal, SkipList, TaskOutput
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
    #: How the caller spells options, so that a worker's errors advise flags or keywords to match.
    spelling: Spelling = dataclasses.field(default_factory=current_spelling)


@dataclass(frozen=True, kw_only=True)
class Task:
    job_key: str
    number: int
    last: bool
    #: Whether it holds the first records of the build.
    opens_build: bool
    #: Each chunk with the number of its source in the job. A task that is sent to a worker has a list.
    chunks: Iterable[tuple[int, Chunk]]
    #: What an error calls each of those sources.
    labels: dict[int, str]
    #: For each source that has grown since the corpus stored it, the last line that was stored.
    stored_lines: dict[int, int]
    #: Set if the job is a section (a byte range) of a file. Its lines then count from the section's start.
    section: File | None
    #: The hash of the chunks. For stdin or an iterable, only this shows whether the task has changed.
    content: str | None
    #: The bytes of the input, as it is stored, that the task covers.
    progress: int


def cut_tasks(job: Job, key: str, reading: Reading, *, lazily: bool = False) -> Iterator[Task]:
    """Yield at least one task. Where tasks end depends on the job alone, whichever process reads it.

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
    set_spelling(recipe.spelling)
    results: dict[int, Done] = {}
    for task in cut_tasks(job, key, recipe.reading, lazily=True):
        if task.number not in finished:
            results |= run_task(recipe, task)
    return results


class _OutputWriter:
    """Takes the documents that one task gives to the corpus, or those that it gives to the holdout."""

    def __init__(self, recipe: BuildRecipe, store: Store) -> None:
        self._recipe, self._store = recipe, store
        self._writer = ShardWriter(store, recipe.schema) if recipe.write else None
        self._kept = KeptRows(recipe.reading.kept) if recipe.reading.keep else None
        self._tallies = Tallies()
        self._documents = self._labelled = 0

    def add(self, documents: Documents, group: RecordGroup) -> None:
        """Add documents as `RecordFilter` returns them for this group."""
        (sources, lines), indexes = group.origins(), documents.lines
        documents = dataclasses.replace(documents, inputs=sources[indexes], lines=lines[indexes])
        self._documents += len(documents)
        if isinstance(self._recipe.encoder, LabelledEncoder):
            self._labelled += count_labelled(documents)
        if self._kept:
            self._kept.add(group.kept, indexes, sources, lines)
        if self._writer:
            self._writer.add(documents)
        if self._recipe.tally:
            self._tallies.add(documents)

    def close(self, where: Callable[[int, int], str]) -> TaskOutput:
        shards = self._writer.close() if self._writer else []
        facts = self._kept.close(where) if self._kept else None
        return TaskOutput(
            shards=self._kept.write(self._store, shards) if self._kept else shards,
            documents=self._documents,
            labelled=self._labelled,
            tallies=dict(self._tallies),
            kept=facts,
        )


def run_task(recipe: BuildRecipe, task: Task) -> dict[int, Done]:
    """Write the task's shards, then the record that says so. Running it twice does no harm."""

    def where(source: int, line: int, noun: str) -> str:
        return f"{task.labels[source]} {noun} {line + (task.section.lines_before() if task.section else 0):,}"

    set_spelling(recipe.spelling)
    writers = [_OutputWriter(recipe, store) for store in recipe.stores]
    listing = SkipList()
    record_filter = RecordFilter(
        recipe.encoder, recipe.min_tokens, recipe.holdout, where if recipe.reading.strict else None
    )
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
        stored, listed = record_filter.filter(group)
        if len(record_filter.seen) > 2 * MOST_CLASSES:
            source, line = next(reversed(record_filter.seen.values()))
            raise too_many_classes(where(source, line, nouns[source]))
        listing.add(listed)
        for writer, documents in zip(writers, stored, strict=True):
            writer.add(documents, group)
    done = Done(
        last=task.last,
        content=task.content,
        outputs=[writer.close(lambda source, line: where(source, line, nouns[source])) for writer in writers],
        read=record_filter.read,
        skipped=dict(record_filter.skipped),
        noted=dict(record_filter.noted),
        bad=record_filter.bad,
        listed=listing.count,
        lines=lines if task.section else 0,
        progress=task.progress,
        engine=record_filter.engine,
        strict=recipe.reading.strict,
        max_record_bytes=recipe.reading.max_record_bytes,
        records=records,
        seen=[(what, *origin) for what, origin in record_filter.seen.items()],
    )
    if recipe.write:
        Journal(recipe.stores[0]).record(task.job_key, task.number, done, listing)
    return {task.number: done}


def _groups(task: Task, recipe: BuildRecipe) -> Iterator[RecordGroup]:
    """The task's records, in groups that are each encoded in one call."""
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
