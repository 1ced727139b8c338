"""What a program written against a release can depend on: names, arguments, flags, pickles and checkpoints.

`PYTHONPATH=tests python -m support.surface FOLDER` records them for a release. The record never changes.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import pickle
import re
import struct
import sys
from pathlib import Path

import torch.distributed.checkpoint as dcp

from support.released import FIXTURES, STREAMS
from tokenfeed.shards import Corpus
from tokenfeed.stream import (
    Bucket,
    CausalLM,
    Classification,
    Concat,
    ExtractiveQA,
    MaskedLM,
    Mix,
    Pack,
    Pad,
    Preference,
    Seq2Seq,
    SpanCorruption,
    TokenClassification,
    TokenStream,
)
from tokenfeed.tools.cli import COMMANDS, main

MODULES = ["shards", "stream", "stream.adapters", "tools"]
#: The small corpora that the pickles and the checkpoint refer to.
CORPORA = FIXTURES / "version-1"


def arguments(function):
    """[name, kind, default] for each argument."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else _spelled(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def _spelled(default):
    return type(default).__name__ if dataclasses.is_dataclass(default) else repr(default)


def describe_names():
    """Each public function, class and member, with its arguments. Values and properties have None."""
    found = {}
    for module in MODULES:
        package = importlib.import_module(f"tokenfeed.{module}")
        for name in package.__all__:
            value = getattr(package, name)
            has_arguments = not (inspect.isclass(value) and issubclass(value, Exception | dict))
            found[f"{module}.{name}"] = arguments(value) if has_arguments and "Trainer" not in name else None
            # Of layouts and objectives, only the constructors and fields are public.
            if inspect.isclass(value) and not dataclasses.is_dataclass(value):
                for member, held in vars(value).items():
                    if not member.startswith("_"):
                        bound = getattr(value, member) if isinstance(held, classmethod) else held
                        found[f"{module}.{name}.{member}"] = (
                            arguments(bound) if inspect.isroutine(bound) and callable(bound) else None
                        )
    return found


def describe_flags():
    found = {}
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([command, "--help"])
        listed = re.findall(r"^  (-.*?)(?:  |$)", text.getvalue(), re.MULTILINE)
        found[command] = sorted(set(re.findall(r"--[\w-]+", " ".join(listed))))
    return found


def make_objects():
    """Things that users pickle, in a checkpoint's hyperparameters for one."""
    streams = {name: make(CORPORA) for name, make in STREAMS.items()}
    streams["pack"].set_epoch(1)
    loader = STREAMS["pack"](CORPORA).loader()
    loader.set_epoch(2)
    loader.seek(100)
    settings = [
        Pack(8, batch_size=3, overflow="truncate"),
        Concat(16, batch_size=2, isolate=False),
        Bucket(16, max_tokens=64, overlap=2),
        Pad(16, batch_size=4, padding_side="left"),
        CausalLM(flash_keys=True, flash_pad_to=4),
        MaskedLM(0.3, whole_words=True),
        ExtractiveQA(first_position=2),
        Mix({"web/": 0.7, "code/": 0.3}, tokens=1000),
    ]
    few = CORPORA / "few-documents"
    filler = list(TokenStream(few, Pad(128, batch_size=8), objective=MaskedLM(), dp_rank=6, dp_world_size=7))
    return {
        "settings": settings,
        "later settings": [
            Pack(16, batch_size=2, overflow="drop", align=4, max_pieces=3, balance=8),
            Concat(16, batch_size=2, balance=8),
            Classification(),
            TokenClassification(),
            Seq2Seq(max_target_len=8),
            SpanCorruption(),
            Preference(),
        ],
        "corpus": Corpus(few),
        "streams": streams,
        "loader": loader,
        "batches": [streams["pack"].batch_at(5), streams["masked"].batch_at(5), *filler],
        "summary": streams["pack"].summary(),
        "fork": streams["pack"].fork(
            9, source=Corpus(few).select(fraction=0.9), layout=Pad(16, batch_size=2)
        ),
        "explained": streams["chat"].explain(3),
    }


def relocate(pickled, old, new):
    """A pickle of protocol 2 in which the paths that began with `old` begin with `new`."""
    old, new = str(old).encode(), str(new).encode()

    def moved(found):
        return b"X" + struct.pack("<I", struct.unpack("<I", found[1])[0] - len(old) + len(new)) + new

    return re.sub(b"X(....)" + re.escape(old), moved, pickled, flags=re.DOTALL)


def write(folder):
    surface = {"names": describe_names(), "flags": describe_flags()}
    (folder / "surface.json").write_text(re.sub(r"\n {3,}", " ", json.dumps(surface, indent=1)) + "\n")
    (folder / "objects.pickle").write_bytes(relocate(pickle.dumps(make_objects(), 2), CORPORA, "/corpora"))
    for name in ("pack", "stages"):
        loader = STREAMS[name](CORPORA).loader()
        loader.load_state_dict(json.loads((CORPORA / "expected.json").read_text())["states"][name]["state"])
        with contextlib.chdir(folder):
            dcp.save({"loader": loader}, checkpoint_id=f"checkpoint-{name}")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
