"""What the tests of inputs and builds share."""

import bz2
import errno
import gzip
import io
import json
import lzma
import random
import sys
import tarfile
from pathlib import Path

import msgspec
import zstandard

from tokenfeed.shards import Corpus
from tokenfeed.shards.corpus import reader_of
from tokenfeed.shards.format.manifest import write_manifest
from tokenfeed.tools.building.jobs import Job
from tokenfeed.tools.building.tasks import cut_tasks
from tokenfeed.tools.inputs import Reading, find_sources
from tokenfeed.tools.records import suggest_kind

COMPRESSORS = {
    "gz": lambda data: gzip.compress(data, mtime=0),
    "zst": zstandard.ZstdCompressor(write_checksum=True).compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
}
#: Sizes that give a few hundred kilobytes the many tasks and chunks of a large build.
SMALL_TASKS = {
    "tokenfeed.tools.building.jobs.LEAST_TASK_BYTES": 1 << 14,
    "tokenfeed.tools.building.options.STEP_BYTES": 1 << 12,
}


def make_texts(count, seed=0):
    """Lines that all differ."""
    words = ["the", "text", "width", "of", "lines", "größer", "数据", "wrap", "🙂", "indent", "42"]
    chance = random.Random(seed)
    return [f"{seed}.{at} " + " ".join(chance.choices(words, k=chance.randint(1, 30))) for at in range(count)]


def as_lines(texts):
    return "".join(f"{text}\n" for text in texts).encode()


def as_jsonl(texts):
    return as_lines(json.dumps({"id": at, "text": text}, ensure_ascii=False) for at, text in enumerate(texts))


def as_tar(members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def read(inputs, **options):
    """Each record's line and value, or its line and `BadRecordError`, as a build would get them."""
    reading = Reading(**options, suggest_kind=suggest_kind)
    found = []
    for source in find_sources(inputs, reading, None, []):
        for task in cut_tasks(Job(0, [source], 1 << 30), "key", reading):
            for _, chunk in task.chunks:
                records = chunk.parse(reading)
                numbered = [*zip(records.lines, records.values, strict=True), *records.rejected]
                found += sorted(numbered, key=lambda each: each[0])
    return [tuple(each) for each in found]


def values(inputs, **options):
    """The same without lines, and with only the reason of a `BadRecordError`, in angle brackets."""
    return [
        f"<{value.reason}>" if hasattr(value, "reason") else value for _, value in read(inputs, **options)
    ]


def texts_of(corpus):
    return corpus.load_tokenizer().decode_batch([ids.tolist() for ids in corpus])


def no_locks(*_):
    """Stands in for `flock` on a file system that has none."""
    raise OSError(errno.ENOLCK, "No locks available")


def as_earlier_release(corpus):
    """Take from a local corpus's manifest what versions before 0.3.0 did not write."""
    reader, replace = reader_of(corpus), msgspec.structs.replace
    made = reader.manifest.provenance
    inputs = [replace(each, records=None) for each in made.inputs]
    made = replace(made, inputs=inputs, template=None, holdout=None)
    shards = [replace(each, hashes=None) for each in reader.manifest.shards]
    write_manifest(reader.store, replace(reader.manifest, provenance=made, shards=shards))
    return Corpus(corpus.url)


def snapshot(folder):
    """Every file's bytes, and every folder."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in Path(folder).rglob("*")
    }


def command(*words, before=""):
    """The arguments that run `tokenfeed` with small tasks, after the Python statements in `before`."""
    lines = ["import sys, tokenfeed.tools.building.build"]
    lines += [f"{name} = {value}" for name, value in SMALL_TASKS.items()]
    lines += [before, "from tokenfeed.tools.cli import main", "sys.exit(main())"]
    return [sys.executable, "-c", "\n".join(lines), *map(str, words)]
