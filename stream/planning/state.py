"""The loader state: an epoch and a position, and enough to know that they mean the same batches."""

import re
from collections.abc import Mapping
from typing import Any

from ...shards import UsageError
from ...shards.manifest import digest
from ..core.settings import whole_number
from .plan import PLAN_VERSION
from .sequence import GlobalSequence

#: torch.distributed.checkpoint loads into the keys of a fresh state, so a new key would break earlier
#: checkpoints.
_KEYS = "version epoch position corpus layout objective seed shuffle lanes stages_entered stage_marks"
_MARK_LENGTH = 8
#: A mark is a hash of a mixture's stage and all before it. The last few are enough, and keep the state small.
_MARKS_KEPT = 24
#: Arguments of an objective that change no token, position or label.
_NO_DATA = ("flash_keys=", "flash_pad_to=")


def version_of(state: Any) -> int:
    """The plan version of a state. Raises unless it is a loader state that this release can read."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > PLAN_VERSION:
        raise UsageError(
            f"This loader state has version {version}, and this tokenfeed reads up to version "
            f"{PLAN_VERSION}. Upgrade tokenfeed."
        )
    if version not in range(1, PLAN_VERSION + 1) or not state.keys() >= set(_KEYS.split()):
        raise UsageError("This is not a tokenfeed loader state. Pass what loader.state_dict() returned.")
    return int(state["version"])


class States:
    """Writes and checks the states of one stream. A state is flat, and always has the same keys."""

    def __init__(
        self, sequence: GlobalSequence, objective: str, seed: int, shuffle: bool, version: int
    ) -> None:
        self._sequence, self._version = sequence, version
        prints = [corpus.fingerprint for corpus in sequence.recipe.sources.corpora]
        corpus = prints[0] if len(prints) == 1 else digest(" ".join(prints).encode())
        self._fixed = {
            "corpus": "mixture" if sequence.mixed else corpus,
            "layout": sequence.recipe.layout.describe(),
            "objective": objective,
            "seed": seed,
            "shuffle": shuffle,
            "lanes": sequence.stages[0].lanes.number,
        }
        self._marks = [""]
        for stage, start in zip(sequence.stages, sequence.starts, strict=False) if sequence.mixed else ():
            facts = f"{self._marks[-1]} {stage.key} {stage.lanes.number} {start}"
            self._marks.append(digest(facts.encode())[:_MARK_LENGTH])

    def write(self, epoch: int, position: int) -> dict[str, Any]:
        sequence = self._sequence
        entered = sum(start < position for start in sequence.starts[:-1]) if sequence.mixed else 0
        return {
            "version": self._version,
            "epoch": epoch,
            "position": position,
            **self._fixed,
            "stages_entered": entered,
            "stage_marks": " ".join(self._marks[1 : entered + 1][-_MARKS_KEPT:]),
        }

    def read(self, state: Any) -> tuple[int, int]:
        """The epoch and position of a state. Raises unless it belongs to this very sequence."""
        epoch, position, entered = (
            whole_number(f"The state's {name}", state[name], least=0)
            for name in ("epoch", "position", "stages_entered")
        )
        differing = [name for name, value in self._fixed.items() if not _same_data(state[name], value)]
        # The default lanes follow from the rest, so they are named only when nothing else explains the
        # change.
        if differing != ["lanes"] and "lanes" in differing:
            differing.remove("lanes")
        if differing == ["lanes"] and self._sequence.mixed and not entered:
            differing = []
        if differing:
            findings = [f"{name} was {state[name]} and is now {self._fixed[name]}" for name in differing]
            raise UsageError(
                f"This loader state is from another stream: {'; '.join(findings)}. Its position would mean "
                "other data here. Restore the earlier settings, or start without the state."
            )
        self._check_stages(entered, str(state["stage_marks"]).split())
        sequence = self._sequence
        # A state saved without drop_last can lie past an end that drop_last has cut.
        if position > sequence.starts[-2] + sequence.stages[-1].batches:
            raise UsageError(
                f"This loader state is at position {position:,}, but the epoch has {len(sequence):,}."
            )
        return epoch, min(position, len(sequence))

    def _check_stages(self, entered: int, marks: list[str]) -> None:
        for number, mark in enumerate(marks, entered - len(marks) + 1):
            if self._marks[number : number + 1] != [mark]:
                which = f"stage {number}" + (
                    " or an earlier one" if number == entered - len(marks) + 1 > 1 else ""
                )
                raise UsageError(
                    f"The run has entered stage {entered} of its mixture, and {which} has changed since (its "
                    "corpora or their order, weights, tokens, lanes or drop_last) or is gone. Restore it, "
                    "and put the change in a later stage."
                )


def _same_data(saved: Any, present: Any) -> bool:
    """Whether two values of a state's key are equal, but for the flash keys, which only restate positions."""
    if not (isinstance(saved, str) and isinstance(present, str)):
        return bool(saved == present)
    words = (re.split(r"\(|, |\)", text) for text in (saved, present))
    old, new = ([word for word in each if word and not word.startswith(_NO_DATA)] for each in words)
    return old == new
