"""An objective is one file and one line, with its flags and its part of the model check."""

import importlib.util
import shutil
from pathlib import Path

from support.checking import make_stream, verdict
from support.families import tiny_config
from tokenfeed.stream import Pack, objectives
from tokenfeed.tools.cli import class_flags

SOURCE = '''
from dataclasses import dataclass

from tokenfeed.stream.objectives.base import Finding, Objective
from tokenfeed.stream.objectives.frame import Frame


@dataclass(frozen=True, kw_only=True)
class Guess(Objective):
    """A toy.

    Args:
        classes: How many answers, 100% of them wrong. More words.
    """

    wraps = True
    classes: int | None = None

    def misfits(self, head, config, context):
        if config.num_labels != self.classes:
            yield Finding(True, f"Set num_labels={self.classes}.")

    def collator(self, context):
        return lambda rows: Frame(context).lay_out(rows)[0]
'''


def test_a_new_objective_brings_its_flags_its_checks_and_the_flash_keys(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(objectives.__file__).parent, tmp_path / "objectives")
    (folder / "guess.py").write_text(SOURCE)
    listing = folder / "__init__.py"
    listing.write_text(listing.read_text().replace("from .masked", "from .guess import Guess\nfrom .masked"))
    monkeypatch.setattr(class_flags, "_STREAM", tmp_path)
    names, flags = class_flags.class_flags("objectives", {"int": {"type": int}})
    assert sorted(names) == sorted([*objectives.OBJECTIVES, "Guess"])
    assert flags["classes"] == {"type": int, "help": "Guess: How many answers, 100%% of them wrong"}

    spec = importlib.util.spec_from_file_location("guess", folder / "guess.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    guess = module.Guess(classes=3, flash_keys=True)
    stream = make_stream(tmp_path / "corpus", Pack(24, batch_size=2), guess)
    assert stream.batch_at(0)["cu_seq_lens_q"][-1] == 48
    assert "Set num_labels=3" in verdict(stream, tiny_config("bert"))[0]
    assert verdict(stream, tiny_config("bert", num_labels=3)) == ("", "")
