"""An objective is one file and one line, with its part of the model check."""

import importlib.util

from support.checking import make_stream, verdict
from support.families import tiny_config
from tokenfeed.stream import Pack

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

    def check_model(self, head, config, context):
        if config.num_labels != self.classes:
            yield Finding(True, f"Set num_labels={self.classes}.")

    def collator(self, context):
        return lambda rows: Frame(context).lay_out(rows)[0]
'''


def test_a_new_objective_brings_its_checks_and_the_flash_keys(tmp_path, monkeypatch):
    (tmp_path / "guess.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("guess", tmp_path / "guess.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    guess = module.Guess(classes=3, flash_keys=True)
    stream = make_stream(tmp_path / "corpus", Pack(24, batch_size=2), guess)
    assert stream.batch_at(0)["cu_seq_lens_q"][-1] == 48
    assert "Set num_labels=3" in verdict(stream, tiny_config("bert"))[0]
    assert verdict(stream, tiny_config("bert", num_labels=3)) == ("", "")
