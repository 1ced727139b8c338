"""The journal of an unfinished build: its command, and a record of each finished task.

It lies in the folder of the corpus until that is published, and lets a stopped build go on where it was.
"""

import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import msgspec
import zstandard

from ...shards.format.manifest import Manifest
from ...shards.format.writer import WrittenShard
from ...shards.storage.store import MissingFileError, Store
from ..inputs import Reading, some_of
from ..records.labelled import Seen
from .claims import PUBLISHING, UNFINISHED
from .destination import shard_files
from .keeping import KeptFacts
from .options import Part, describe_changes
from .tally import RecordTally, Tally

_COMMAND = f"{UNFINISHED}/command.json"
_THREADS = 16
_T = TypeVar("_T")


class TaskOutput(msgspec.Struct, frozen=True, kw_only=True):
    """What a task gave to one output, which is the corpus or its holdout."""

    shards: list[WrittenShard]
    documents: int
    #: How many of the documents have a label.
    labelled: int
    #: The tally of each input's documents, by the input's number in the job, if the build asked for them.
    tallies: dict[int, Tally]
    #: It is None unless the build keeps columns.
    kept: KeptFacts | None


class Done(msgspec.Struct, frozen=True, kw_only=True):
    """The journal's record of a finished task."""

    #: Whether it is the final task of its job.
    last: bool
    #: The hash of its input, if that is stdin or an iterable.
    content: str | None
    outputs: list[TaskOutput]
    read: int
    skipped: dict[str, int]
    noted: dict[str, int]
    #: How many records were skipped that would have stopped a strict build.
    bad: int
    #: How many skipped records its list has.
    listed: int
    #: If the task is a section of a file, its number of lines. Later sections count theirs from there.
    lines: int
    #: The bytes of the input, as it is stored, that the task covers.
    progress: int
    engine: str | None
    strict: bool
    max_record_bytes: int
    #: The hashes of the records of each input, by the input's number in the job.
    records: dict[int, RecordTally]
    #: What it saw of the classes, each with the input and line that first showed it.
    seen: list[tuple[Seen, int, int]]

    def holds_for(self, reading: Reading) -> bool:
        """Whether the task would give the same result under `reading`'s options about bad records."""
        if self.strict:
            return self.max_record_bytes <= reading.max_record_bytes
        return self.max_record_bytes == reading.max_record_bytes and not (self.bad and reading.strict)


class Listed(NamedTuple):
    """A skipped record. `source` is the number of its input within the job."""

    source: int
    line: int
    reason: str
    message: str


class SkipList:
    """A task's skipped records, compressed, because a wrong option can skip every record."""

    def __init__(self) -> None:
        self.count = 0
        self.frames: list[bytes] = []

    def add(self, listed: Sequence[Listed]) -> None:
        if listed:
            self.count += len(listed)
            safe = [(*each[:3], each.message.encode(errors="backslashreplace").decode()) for each in listed]
            self.frames.append(zstandard.compress(msgspec.json.Encoder().encode_lines(safe)))


class Command(msgspec.Struct, frozen=True):
    """What a build was asked to do, to name what has changed when it is run again."""

    settings: dict[str, Any]
    #: Each input's name and stamp, a string that changes whenever the file does.
    inputs: list[tuple[str, str | None]]

    def changes_since(self, old: "Command") -> list[str]:
        changes = describe_changes(old.settings, self.settings, self.settings | old.settings)
        before, now = dict(old.inputs), dict(self.inputs)
        for names, what in (
            ([name for name in now if name in before and before[name] != now[name]], "changed"),
            ([name for name in now if name not in before], "added"),
            ([name for name in before if name not in now], "removed"),
        ):
            changes += [f"{what}: {some_of(names)}"] if names else []
        return changes or (["the inputs are in another order"] if old.inputs != self.inputs else [])


class Publishing(msgspec.Struct, frozen=True):
    """What a build notes before it writes a manifest, so that it can finish if it is stopped halfway.

    An append must then start again from the manifests in `bases`, and not from those that it has replaced.
    """

    command: Command
    bases: list[Manifest | None]


class Journal:
    def __init__(self, store: Store) -> None:
        self.store = store

    def _load(self, name: str, kind: type[_T]) -> _T | None:
        """A file of the journal, or None if it is missing or damaged, so that its work is done again."""
        try:
            return msgspec.json.decode(self.store.read(name), type=kind)
        except (MissingFileError, msgspec.DecodeError, UnicodeDecodeError):
            return None

    def command(self) -> Command | None:
        return self._load(_COMMAND, Command)

    def has_work(self) -> bool:
        return bool(self.store.names(f"{UNFINISHED}/tasks"))

    def begin(self, command: Command) -> None:
        self.store.write(_COMMAND, msgspec.json.encode(command))

    def publishing(self) -> Publishing | None:
        return self._load(PUBLISHING, Publishing)

    def begin_part(self, part: Part) -> None:
        self.store.write(f"{UNFINISHED}/parts.json", msgspec.json.encode(part.total))

    def parts(self) -> int | None:
        """The number of parts, if the build was started in parts."""
        return self._load(f"{UNFINISHED}/parts.json", int)

    def distrust(self, tokenizer: str) -> None:
        """Record that every process of this build must use the reference engine for this tokenizer."""
        self.store.write(f"{UNFINISHED}/reference-{tokenizer}", b"")

    def distrusts(self, tokenizer: str) -> bool:
        """Whether a fast engine has given wrong ids for the tokenizer that has this digest."""
        return self.store.exists(f"{UNFINISHED}/reference-{tokenizer}")

    def record(self, key: str, number: int, done: Done, listing: SkipList) -> None:
        if listing.count:
            self.store.write(_task_file(key, number, "zst"), b"".join(listing.frames))
        self.store.write(_task_file(key, number, "json"), msgspec.json.encode(done))

    def task(self, key: str, number: int) -> Done | None:
        return self._load(_task_file(key, number, "json"), Done)

    def listed(self, key: str, number: int) -> Iterator[Listed]:
        data = self.store.read(_task_file(key, number, "zst"))
        lines = io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True))
        return map(msgspec.json.Decoder(Listed).decode, lines)

    def finished(
        self, keys: Sequence[str], reading: Reading, stores: Sequence[Store]
    ) -> list[dict[int, Done]]:
        """For each job, the tasks by number whose results are still valid and whose files all exist."""
        found: dict[str, dict[int, Done]] = {key: {} for key in keys}
        names = set(self.store.names(f"{UNFINISHED}/tasks"))
        stems = [name.rpartition("/")[2].removesuffix(".json") for name in names if name.endswith(".json")]
        split = (stem.partition("-") for stem in stems)
        tasks = [(key, int(number)) for key, _, number in split if key in found]
        present = [shard_files(store) if tasks else set() for store in stores]
        with ThreadPoolExecutor(_THREADS) as threads:
            records = threads.map(lambda task: self.task(*task), tasks)
            for (key, number), done in zip(tasks, records, strict=True):
                if done is None or not done.holds_for(reading):
                    continue
                outputs = zip(done.outputs, present, strict=True)
                whole = all(
                    each.shard.files() <= files for output, files in outputs for each in output.shards
                )
                if whole and (not done.listed or _task_file(key, number, "zst") in names):
                    found[key][number] = done
        return [found[key] for key in keys]


def _task_file(key: str, number: int, extension: str) -> str:
    return f"{UNFINISHED}/tasks/{key}-{number}.{extension}"


def in_order(tasks: dict[int, Done]) -> list[Done] | None:
    """A job's tasks from first to last, or None while any is missing."""
    for number in range(len(tasks)):
        if number not in tasks:
            break
        if tasks[number].last:
            return [tasks[each] for each in range(number + 1)]
    return None
