"""Dividing the inputs into jobs. The result depends on the inputs alone, never on who will do the work."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import msgspec

from ...shards.format.manifest import digest
from ..inputs import File, Reading, Source

LEAST_TASK_BYTES = 2 << 20
MOST_TASK_BYTES = 64 << 20
# Every task ends with a short shard, so a build aims at just enough tasks to keep a machine busy.
_TASKS_WANTED = 32
# Opening a file costs about as much as reading this many bytes.
_FILE_COST = 4096
_THREADS = 16


@dataclass(frozen=True)
class Job:
    """What one reader goes through in order: a section of a file, a whole input, or a run of small files."""

    #: The number of the first source among the build's inputs.
    first_input: int
    sources: list[Source]
    task_bytes: int
    #: For each source that has grown since the corpus stored it, by its number here, the last line stored.
    stored_lines: dict[int, int] = field(default_factory=dict)

    @property
    def local(self) -> bool:
        """Whether only the main process can read the input, as with stdin or a list."""
        return self.sources[0].stamp is None

    @property
    def stored_bytes(self) -> int:
        return sum(source.stored_bytes for source in self.sources)

    @property
    def text_bytes(self) -> int:
        return sum(source.text_bytes for source in self.sources)

    @property
    def is_long(self) -> bool:
        """Whether the job is probably cut into several tasks."""
        return self.text_bytes > 2 * self.task_bytes

    def key(self, settings: str) -> str:
        """The job's name in the journal: a hash of everything that could change its result."""
        facts = [[source.name, source.stamp, source.section] for source in self.sources]
        number = self.local and self.first_input
        return digest(msgspec.json.encode([settings, self.task_bytes, facts, number, self.stored_lines]))

    def task_limit(self, read: int) -> int:
        """The size at which a task ends, after `read` bytes. It grows for an input of unknown length."""
        return _task_bytes(2 * read, self.task_bytes)


def _task_bytes(total: int, least: int) -> int:
    # The size is a power of two, so that editing one input seldom changes how the others are divided.
    return min(max(1 << (total // _TASKS_WANTED).bit_length() >> 1, least), MOST_TASK_BYTES)


def plan_jobs(sources: Sequence[Source], reading: Reading, stored_lines: Mapping[int, int]) -> list[Job]:
    """Divide large files into sections, and join small files, so that each job is about one task.

    In an append, `stored_lines` has the last stored line of each input that has grown. Such a file is not
    divided, because a section does not know the numbers of its lines.
    """
    size = _task_bytes(sum(source.text_bytes for source in sources), LEAST_TASK_BYTES)
    large = {
        number: source
        for number, source in enumerate(sources)
        if isinstance(source, File)
        and source.stamp
        and source.text_bytes > size
        and number not in stored_lines
    }
    with ThreadPoolExecutor(_THREADS) as threads:
        divided = dict(
            zip(large, threads.map(lambda file: file.sections(size, reading), large.values()), strict=True)
        )

    def grown(job: Job) -> dict[int, int]:
        lines = (stored_lines.get(job.first_input + at) for at in range(len(job.sources)))
        return {at: line for at, line in enumerate(lines) if line}

    return [replace(job, stored_lines=grown(job)) for job in _jobs(sources, divided, size)]


def _jobs(sources: Sequence[Source], divided: dict[int, list[File]], size: int) -> Iterator[Job]:
    run: list[Source] = []
    run_bytes = 0
    for number, source in enumerate(sources):
        alone = number in divided or source.stamp is None
        cost = source.text_bytes + _FILE_COST
        if run and (alone or run_bytes + cost > size):
            yield Job(number - len(run), run, size)
            run, run_bytes = [], 0
        if number in divided:
            yield from (Job(number, [section], size) for section in divided[number])
        elif alone:
            yield Job(number, [source], size)
        else:
            run.append(source)
            run_bytes += cost
    if run:
        yield Job(len(sources) - len(run), run, size)
