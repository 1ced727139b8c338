import functools
import json
from types import SimpleNamespace

import pytest

from support.building import COMPRESSORS, SMALL_TASKS, as_jsonl, as_lines, make_texts, save
from support.corpora import make_documents, varied_lengths, write_corpus
from support.vocabularies import resolved
from tokenfeed.shards.format.writer import Schema
from tokenfeed.tools import build
from tokenfeed.tools.cli import main


@pytest.fixture
def command(capsys):
    """Runs `tokenfeed` and returns stdout, parsed if `--json` is given, or stderr if it is meant to fail.

    The first argument is split at spaces, and the others are not.
    """

    def run(line, *others, status=0):
        words = [*line.split(), *map(str, others)]
        capsys.readouterr()
        try:
            found = main(words)
        except SystemExit as stop:
            found = stop.code
        out, run.stderr = capsys.readouterr()
        assert found == status, run.stderr
        return run.stderr if status else json.loads(out) if "--json" in words else out

    return run


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """The corpora `web` and `books`, and `records[input, line]`, the text of each line that was stored.

    They have small blocks and come from many tasks. Between the good lines lie blank and broken ones.
    """
    folder, records = tmp_path_factory.mktemp("texts"), {}

    def write(name, count):
        plain, lines = name.endswith(".txt"), []
        for number, text in enumerate(make_texts(count, seed=len(records))):
            if number % 37 == 5:
                lines += [b"\n", b"\xff\n"] if plain else [b'{"text": ""}\n', b"{broken\n"]
            text = " ".join([text] * 9) if number % 50 == 0 else text
            lines.append((as_lines if plain else as_jsonl)([text]))
            records[name, len(lines)] = text
        return save(folder / name, COMPRESSORS.get(name.split(".")[-1], bytes)(b"".join(lines)))

    inputs = {
        "web": [write("a.txt", 400), write("b.jsonl", 300), write("c.jsonl.gz", 100), write("d.txt", 3)],
        "books": [write("e.jsonl.zst", 60), write("f.txt", 40)],
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SMALL_TASKS.items():
            patch.setattr(name, value)
        small = functools.partial(Schema, block_tokens=256, shard_blocks=16)
        patch.setattr("tokenfeed.tools.building.builder.Schema", small)
        for name, paths in inputs.items():
            with pytest.warns(UserWarning, match="skipped"):
                build(paths, folder / name, tokenizer=resolved("trained"), on_error="skip", workers=1)
    (folder / "mix.toml").write_text(
        'seed = 5\n[layout]\ntype = "Pack"\nseq_len = 96\nbatch_size = 4\n'
        "[[mix]]\nweights = { web = 0.8, books = 0.2 }\ntokens = 30_000\n"
        "[[mix]]\nweights = { web = 0.3, books = 0.7 }\ntokens = 10_000\n"
    )
    return SimpleNamespace(folder=folder, records=records)


@pytest.fixture
def records(texts, monkeypatch):
    """Works in the folder of `texts`."""
    monkeypatch.chdir(texts.folder)
    return texts.records


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Builds the corpus `c` from the lines of one input, and works in its folder."""
    monkeypatch.chdir(tmp_path)

    def run(lines, name="in.txt", family="trained", out="c", **options):
        save(tmp_path / name, as_lines(each if isinstance(each, str) else json.dumps(each) for each in lines))
        return build([tmp_path / name], out, tokenizer=resolved(family), workers=1, **options)

    return run


@pytest.fixture(scope="session")
def many_buffers(tmp_path_factory):
    """With rows of 16 tokens, about 50 buffers. No document is longer than a block."""
    return write_corpus(
        tmp_path_factory.mktemp("many"), make_documents(varied_lengths(3500, 60)), shard_blocks=256
    )
