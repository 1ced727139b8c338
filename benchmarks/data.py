"""The benchmarks' inputs. Each is made on first use, and kept under build/bench/.

A text is named "prose", "code" or "lines". "code/10" is every tenth document of the code, and "lines*10" is
the lines ten times over. "languages" is prose in many scripts, and "mixed" is that, the prose and enough of
the code to make 500 MB. The documents of those two are shuffled, and none comes twice. "chats" is the start
of the mixed text, with its lines dealt into the turns of made-up conversations.
"""

import contextlib
import functools
import itertools
import json
import random
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

from tokenfeed.shards import Corpus, TokenfeedError

from . import ROOT, debian
from .tally import Tally

FOLDER = ROOT / "build" / "bench"
TEXTS = ("code", "prose", "lines")
GPT2 = "openai-community/gpt2"
#: A quick run keeps one document in so many.
_QUICK = {"prose": 32, "code": 160, "languages": 160, "mixed": 500, "chats": 300}
_MIXED_BYTES = 500_000_000
_CHATS = 60_000


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, which `make` writes under another name if it is missing, so that it is never half there."""
    with _lock(path):
        if not path.exists():
            print(f"Preparing {path.relative_to(ROOT)}", file=sys.stderr)
            draft = path.with_name(f"draft-{path.name}")
            shutil.rmtree(draft, ignore_errors=True)
            make(draft)
            draft.rename(path)
    return path


def _lock(path: Path) -> FileLock:
    """Two suites that run at once may need the same input."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))


class Data:
    """With `quick`, every input is tiny. That shows that a benchmark runs, and measures nothing."""

    def __init__(self, quick: bool = False) -> None:
        self.quick = quick
        self.folder = FOLDER / "quick" if quick else FOLDER
        self._corpus = functools.cache(self._open_or_build)

    def text(self, name: str) -> Path:
        """A file with one document a line: plain text for "lines", else JSONL."""
        suffix = ".txt" if name.startswith("lines") else ".jsonl"
        return made(
            self.folder / "text" / f"{_label(name)}{suffix}", lambda to: _write(to, self._lines(name))
        )

    def documents(self, name: str) -> list[str]:
        lines = _read(self.text(name))
        if name.startswith("lines"):
            return [line[:-1].decode() for line in lines]
        return [json.loads(line)["text"] for line in lines]

    def parts(self, name: str, count: int) -> list[Path]:
        """A text dealt into files of nearly equal size."""
        text = self.text(name)

        def deal(folder: Path) -> None:
            folder.mkdir()
            with contextlib.ExitStack() as stack:
                paths = (folder / f"{number:03}{text.suffix}" for number in range(count))
                files = [stack.enter_context(path.open("wb")) for path in paths]
                for line in _read(text):
                    min(files, key=lambda file: file.tell()).write(line)

        return sorted(made(text.with_name(f"{text.stem}-in-{count}"), deal).iterdir())

    def corpus(self, name: str, tokenizer: str = GPT2) -> Corpus:
        """A text's corpus. One that this version cannot read is built again."""
        return self._corpus(self.text(name), tokenizer)

    def sources(self, name: str, count: int) -> list[Corpus]:
        """A text as `count` corpora."""
        return [self._corpus(part, GPT2) for part in self.parts(name, count)]

    def flat(self, name: str, tokenizer: str = GPT2) -> Path:
        """A folder with the corpus uncompressed: `ids.npy` end to end, `lengths.npy`, `tokenizer.json`."""

        def write(folder: Path) -> None:
            corpus = self.corpus(name, tokenizer)
            documents = list(corpus)
            folder.mkdir()
            np.save(folder / "ids.npy", np.concatenate(documents))
            np.save(folder / "lengths.npy", [len(document) for document in documents])
            corpus.load_tokenizer().save(str(folder / "tokenizer.json"))

        return made(self.folder / "flat" / _model(tokenizer) / _label(name), write)

    def tally(self, name: str, tokenizer: str = GPT2, *, row: int = 1) -> Tally:
        """Of a text's tokens, up to the end of the last whole row."""
        ids = np.load(self.flat(name, tokenizer) / "ids.npy", mmap_mode="r")
        return Tally.of([ids[: len(ids) // row * row]])

    def _lines(self, name: str) -> Iterable[bytes]:
        if "/" in name:
            whole, step = name.split("/")
            return itertools.islice(_read(self.text(whole)), 0, None, int(step))
        if "*" in name:
            once, times = name.split("*")
            return (line for _ in range(int(times)) for line in _read(self.text(once)))
        if name == "lines":
            lines = (line for document in self.documents("prose") for line in document.splitlines())
            return (f"{line}\n".encode() for line in lines if line.strip())
        if self.quick:
            return itertools.islice(_read(Data().text(name)), 0, None, _QUICK[name])
        if name == "chats":
            return self._chats()
        if name == "mixed":
            return self._mixed()
        documents = getattr(debian, name)(FOLDER / "debs")
        if name == "languages":
            documents = _shuffled(list(documents))
        records = (json.dumps({"text": text}, ensure_ascii=False) for text in documents if text.strip())
        return (f"{record}\n".encode() for record in records)

    def _mixed(self) -> list[bytes]:
        lines = [*_read(self.text("languages")), *_read(self.text("prose"))]
        lines = list(dict.fromkeys(lines + _shuffled(list(_read(self.text("code"))))))
        return _shuffled(lines[: np.cumsum([len(line) for line in lines]).searchsorted(_MIXED_BYTES) + 1])

    def _chats(self) -> Iterator[bytes]:
        """Each has one to four exchanges, of a question of 2 lines and a reply of 16."""
        documents = (json.loads(line)["text"] for line in _read(self.text("mixed")))
        lines = (line for document in documents for line in document.split("\n") if line.strip())
        for number in range(_CHATS):
            turns = [("user", 2), ("assistant", 16)] * (1 + number % 4)
            texts = [(role, "\n".join(itertools.islice(lines, count)).strip()) for role, count in turns]
            said = [{"role": role, "content": text} for role, text in texts]
            yield f"{json.dumps({'messages': said}, ensure_ascii=False)}\n".encode()

    def _open_or_build(self, text: Path, tokenizer: str) -> Corpus:
        name = text.relative_to(self.folder / "text").with_suffix("")
        path = self.folder / "corpora" / _model(tokenizer) / name
        with _lock(path):
            try:
                corpus = Corpus(path)
                corpus.verify()
            except TokenfeedError:
                from tokenfeed.tools import build

                print(f"Building {path.relative_to(ROOT)}", file=sys.stderr)
                shutil.rmtree(path, ignore_errors=True)
                # Starting workers takes longer than tokenizing a small text.
                workers = 1 if text.stat().st_size < 10e6 else None
                corpus = build(text, path, tokenizer=tokenizer, workers=workers)
        return corpus


def _shuffled(items: list) -> list:
    return random.Random(0).sample(items, len(items))


def _label(name: str) -> str:
    return name.replace("/", "-every-").replace("*", "-times-")


def _model(tokenizer: str) -> str:
    return tokenizer.rpartition("/")[2]


def _read(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from file


def _write(path: Path, lines: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(lines)
