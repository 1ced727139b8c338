"""What a program written against a release can depend on: names, arguments, flags and checkpoints.

`PYTHONPATH=tests python -m support.surface FOLDER` records them for a release. The record never changes.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import sys
from pathlib import Path

import torch.distributed.checkpoint as dcp

from support.released import FIXTURES, STREAMS
from tokenfeed.tools.cli import COMMANDS, main

MODULES = ["shards", "stream", "stream.adapters", "tools"]
#: The small corpora that the checkpoints refer to.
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


def write(folder):
    surface = {"names": describe_names(), "flags": describe_flags()}
    (folder / "surface.json").write_text(re.sub(r"\n {3,}", " ", json.dumps(surface, indent=1)) + "\n")
    for name in ("pack", "stages"):
        loader = STREAMS[name](CORPORA).loader()
        loader.load_state_dict(json.loads((CORPORA / "expected.json").read_text())["states"][name]["state"])
        with contextlib.chdir(folder):
            dcp.save({"loader": loader}, checkpoint_id=f"checkpoint-{name}")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
