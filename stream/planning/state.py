"""The loader state: an epoch and a position, and enough to know that they mean the same batches."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...shards import Corpus, UsageError
from ..core.settings import whole_number
from .course import Course
from .keys import stage_mark, union_fingerprint
from .plan import PLAN_VERSION
from .skips import SKIPPED, Skips

#: torch.distributed.checkpoint loads into a fresh state's keys, so a new key would break old checkpoints.
_KEYS = "version epoch position corpus layout objective seed shuffle lanes stages_entered stage_marks"
#: After a fork, the value of "corpus". "version" is then the plan version of the latest fork. This text has
#: the version that the run began with, and then those of its first forks if they are older than the latest.
_FORKED = re.compile(
    r"fork of version (?P<versions>[1-9](?:, [2-9])*) at epoch (?P<epoch>\d+), position (?P<position>\d+): "
    r"\w+ \w+"
)
#: A mark is a hash of a mixture's stage and all before it. The last few are enough, and keep the state small.
_MARKS_KEPT = 24
#: Skips follow the marks in the same value, and take most of their room.
_MARKS_BESIDE_SKIPS = 2
#: Arguments of an objective that change no token, position or label.
_NO_DATA = ("flash_keys=", "flash_pad_to=")


def versions_of(state: Any, forks: int) -> list[int]:
    """The plan versions of the start of a state's run, and of the `forks` forks that it has passed.

    Raises unless this release can read the state.
    """
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > PLAN_VERSION:
        raise UsageError(
            f"This loader state has version {version}, and this tokenfeed reads up to version "
            f"{PLAN_VERSION}. Upgrade tokenfeed."
        )
    if version not in range(1, PLAN_VERSION + 1) or not state.keys() >= set(_KEYS.split()):
        raise UsageError("This is not a tokenfeed loader state. Pass what loader.state_dict() returned.")
    forked = _FORKED.fullmatch(str(state["corpus"]))
    named = [int(each) for each in forked["versions"].split(",")] if forked else [int(state["version"])]
    # There were no forks in version 1.
    return (named + [max(int(state["version"]), 2)] * forks)[: forks + 1]


def point_of(state: Mapping[str, Any]) -> tuple[int, int]:
    """A state's epoch and position."""
    epoch = whole_number("The state's epoch", state["epoch"], least=0)
    return epoch, whole_number("The state's position", state["position"], least=0)


def skips_of(state: Mapping[str, Any]) -> Skips:
    return Skips.parse(str(state["stage_marks"]))


class Forked(NamedTuple):
    """What the states after a fork say of it."""

    #: A hash of all that the run delivered before it.
    past: str
    epoch: int
    position: int


class StateSettings(NamedTuple):
    #: The corpora of an epoch. A mixture's are in its stages' marks.
    corpora: list[Corpus]
    objective: str
    seed: int
    shuffle: bool


class States:
    """Writes and checks the states of one course. A state is flat, and always has the same keys."""

    def __init__(
        self, course: Course, settings: StateSettings, versions: Sequence[int], fork: Forked | None
    ) -> None:
        """`versions` has the plan version of the run's start, and that of each fork up to this course."""
        self._sequence = sequence = course.sequence
        self._origin, self._version, self._fork = course.origin, versions[-1], fork
        self._urls = [corpus.url for corpus in settings.corpora]
        union = union_fingerprint([corpus.fingerprint for corpus in settings.corpora])
        corpus = "mixture" if sequence.mixed else union
        if fork:
            where = f"epoch {fork.epoch}, position {fork.position}"
            named = [versions[0], *(each for each in versions[1:] if each < self._version)]
            corpus = f"fork of version {', '.join(map(str, named))} at {where}: {fork.past[:16]} {corpus}"
        self._fixed = {
            "corpus": corpus,
            "layout": sequence.recipe.layout.describe(),
            "objective": settings.objective,
            "seed": settings.seed,
            "shuffle": settings.shuffle,
            "lanes": sequence.stages[0].lanes.number,
        }
        self._marks = [""]
        for stage, start in zip(sequence.stages, sequence.starts, strict=False) if sequence.mixed else ():
            self._marks.append(stage_mark(self._marks[-1], stage.key, stage.lanes.number, start))

    def write(self, epoch: int, position: int, skips: Skips) -> dict[str, Any]:
        sequence = self._sequence
        starts = sequence.starts[:-1] if sequence.mixed else []
        entered = sum(self._origin + start < position for start in starts)
        marks = self._marks[1 : entered + 1][-(_MARKS_BESIDE_SKIPS if skips.kept else _MARKS_KEPT) :]
        return {
            "version": self._version,
            "epoch": epoch,
            "position": position,
            **self._fixed,
            "stages_entered": entered,
            "stage_marks": " ".join(marks + skips.words()),
        }

    def read(self, state: Any) -> tuple[int, int]:
        """The epoch and position of a state. Raises unless it belongs to this very sequence."""
        epoch, position = point_of(state)
        entered = whole_number("The state's stages_entered", state["stages_entered"], least=0)
        self._check_fork(str(state["corpus"]), epoch, position)
        differing = [name for name, value in self._fixed.items() if not _same_data(state[name], value)]
        # The default lanes follow from the rest, so they are named only when nothing else has changed.
        if differing != ["lanes"] and "lanes" in differing:
            differing.remove("lanes")
        if differing == ["lanes"] and self._sequence.mixed and not entered:
            differing = []
        if differing:
            raise UsageError(self._refusal(state, differing))
        self._check_stages(entered, str(state["stage_marks"]).partition(SKIPPED)[0].split())
        sequence, end = self._sequence, self._origin + len(self._sequence)
        # A state saved without drop_last can lie past an end that drop_last has cut.
        if position > self._origin + sequence.starts[-2] + sequence.stages[-1].batches:
            raise UsageError(f"This loader state is at position {position:,}, but the epoch has {end:,}.")
        return epoch, min(position, end)

    def _check_fork(self, saved: str, epoch: int, position: int) -> None:
        theirs, ours = _FORKED.fullmatch(saved), self._fork
        if theirs and (not ours or saved.rpartition(" ")[0] != str(self._fixed["corpus"]).rpartition(" ")[0]):
            raise UsageError(
                f"This loader state was saved after a fork at position {int(theirs['position']):,} of epoch "
                f"{theirs['epoch']}, and this stream has no such fork, or other data before it. Make the "
                "stream with the run's own forks."
            )
        if ours and not theirs:
            raise UsageError(
                f"This loader state is at position {position:,} of epoch {epoch}, past this stream's fork at "
                f"position {ours.position:,} of epoch {ours.epoch}, and was saved by a run that did not fork "
                "there. Fork at this state instead, or load one from before the fork."
            )

    def _refusal(self, state: Mapping[str, Any], differing: list[str]) -> str:
        findings = [f"{name} was {state[name]} and is now {self._fixed[name]}" for name in differing]
        text = f"This loader state is from another stream: {'; '.join(findings)}."
        text += " Its position would mean other data here."
        if "corpus" in differing and not self._sequence.mixed and "mixture" not in str(state["corpus"]):
            text += (
                f" Either {' or '.join(self._urls)} was rebuilt or appended to since the state was saved, or "
                "the run had other corpora or views."
            )
        text += " Restore the earlier settings, or start without the state."
        if "shuffle" in differing:
            return text
        changes = ["source=..." if name == "corpus" else f"{name}={self._fixed[name]}" for name in differing]
        return f"{text} {_fork_advice(changes)}"

    def _check_stages(self, entered: int, marks: list[str]) -> None:
        for number, mark in enumerate(marks, entered - len(marks) + 1):
            if self._marks[number : number + 1] != [mark]:
                is_oldest_kept = number == entered - len(marks) + 1 > 1
                which = f"stage {number}" + " or an earlier one" * is_oldest_kept
                raise UsageError(
                    f"The run has entered stage {entered} of its mixture, and {which} has changed since (its "
                    "corpora or their order, weights, tokens, lanes or drop_last) or is gone. Restore it, "
                    f"and put the change in a later stage. {_fork_advice(['source=Mix(...)'])}"
                )


def _fork_advice(changes: list[str]) -> str:
    return (
        "To change the run from here on, make the stream with its earlier settings and use "
        f"stream.fork(at=state, {', '.join(changes)})."
    )


def _same_data(saved: Any, present: Any) -> bool:
    """Whether two values of a state's key are equal, but for the flash keys, which only restate positions."""
    if not (isinstance(saved, str) and isinstance(present, str)):
        return bool(saved == present)
    words = (re.split(r"\(|, |\)", text) for text in (saved, present))
    old, new = ([word for word in each if word and not word.startswith(_NO_DATA)] for each in words)
    return old == new
