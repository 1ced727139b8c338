"""The loader state: an epoch and a position, a check that they mean the same batches, and a history."""

import bisect
import contextlib
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...shards import UsageError
from ..core.settings import whole_number
from .keys import stage_mark, union_fingerprint
from .period import Period, Point
from .plan import PLAN_VERSION
from .run_record import HISTORY, write_record
from .step_log import StepLog
from .timeline import Timeline

#: A state lists only the last few skips, so that it stays small.
_SKIPS_KEPT = 16
#: Skips are stored as text at the end of the state's "stage_marks", after this word.
SKIPPED = "skipped"
_SKIP = r" (\d+):(\d+)\+(\d+)"
#: torch.distributed.checkpoint loads into a fresh state's keys, so a new key would break old checkpoints.
_KEYS = "version epoch position corpus layout objective seed shuffle lanes stages_entered stage_marks"
#: After a fork, the state's "corpus" has this form, and its "version" is the plan version of the latest fork.
#: The text lists the version that the run began with, and then those of any forks that are older than the
#: latest.
_FORKED = re.compile(
    r"fork of version (?P<versions>[1-9](?:, [2-9])*) at epoch (?P<epoch>\d+), position (?P<position>\d+): "
    r"\w+ \w+"
)
#: A mark is a short hash of one stage of a mixture and of all stages before it. So the last few marks are
#: enough to notice any change.
_MARKS_KEPT = 24
#: A state that has skips keeps fewer marks, so that it does not grow.
_MARKS_BESIDE_SKIPS = 2
#: These arguments of an objective change no token, position or label, so a resumed run may change them.
_IGNORED_ARGUMENTS = ("flash_keys=", "flash_pad_to=")


class Skip(NamedTuple):
    """One call of `loader.skip`, which passed over so many `steps` from `position` of `epoch` on."""

    epoch: int
    position: int
    steps: int


class Skips(NamedTuple):
    """The number of steps that a run has skipped in all, and its last few skips, oldest first."""

    total: int = 0
    kept: tuple[Skip, ...] = ()

    def add(self, skip: Skip) -> "Skips":
        return Skips(self.total + skip.steps, (*self.kept, skip)[-_SKIPS_KEPT:])

    def words(self) -> list[str]:
        """The skips as a state stores them, such as `skipped 70 0:4000+20 1:96+50`. Empty without any."""
        each = [f"{epoch}:{position}+{steps}" for epoch, position, steps in self.kept]
        return [SKIPPED, str(self.total), *each] if each else []

    @staticmethod
    def parse(text: str) -> "Skips":
        """The skips at the end of a text, as `words` wrote them."""
        _, word, rest = text.partition(SKIPPED)
        if not word:
            return Skips()
        if not (found := re.fullmatch(rf" (\d+)(?:{_SKIP})+", rest)):
            raise UsageError("This loader state's skips are damaged. Pass what loader.state_dict() returned.")
        return Skips(int(found[1]), tuple(Skip(*map(int, each)) for each in re.findall(_SKIP, rest)))


def write_state(
    timeline: Timeline, epoch: int, position: int, skips: Skips, steps: StepLog | None
) -> dict[str, Any]:
    """The state for a position. It is flat JSON, and always has the same keys."""
    point = Point(epoch, position)
    state = _State(timeline, point).write(skips)
    state["stage_marks"] += write_record(timeline, writer_of(timeline, point) + 1, steps)
    return state


def read_state(timeline: Timeline, state: Any, is_settled: bool = False) -> tuple[Timeline, int, int]:
    """The timeline that goes on from a state, and the state's epoch and position.

    That is the given timeline, unless the state brings a seed or other plan versions. Raises unless the
    state's position means the same batches as it did when it was saved.
    If `is_settled`, the timeline was made from the state's own history.
    """
    point = check_state(state)
    epoch, versions = point.epoch, _versions_of(state, len(timeline.periods) - 1)
    if is_settled:
        return timeline, epoch, _State(timeline, point).read(state)
    number = writer_of(timeline, point)
    if not timeline.periods[number].has_own_seed:
        timeline = timeline.with_seed(whole_number("The state's seed", state["seed"], least=0))

    def read(keys_spell_overflow: bool) -> tuple[Timeline, int, int]:
        # The start and the forks that the run has passed keep their versions. Later forks take a new one.
        periods: list[Period] = []
        for each, saved in zip(timeline.periods, versions, strict=True):
            version = saved if len(periods) <= number else timeline.version_after(periods[-1])
            if (version, keys_spell_overflow) != (each.version, each.keys_spell_overflow):
                each = dataclasses.replace(each, version=version, keys_spell_overflow=keys_spell_overflow)
            periods.append(each)
        resumed = timeline.with_periods(periods)
        return resumed, epoch, _State(resumed, point).read(state)

    try:
        return read(keys_spell_overflow=False)
    except UsageError:
        # A run of tokenfeed 0.2 may have named the `overflow` that was the default anyway. Its keys then
        # include it, so try again with such keys.
        if any(each.spells_old_default for each in timeline.periods):
            with contextlib.suppress(UsageError):
                return read(keys_spell_overflow=True)
        raise


def writer_of(timeline: Timeline, point: Point) -> int:
    """The number of the period whose settings go into a state that is saved at this point.

    Right at a fork that is the period before it, so that the fork can still be changed or left out.
    """
    return max(bisect.bisect_left(timeline.periods, point, key=lambda period: period.start) - 1, 0)


def check_state(state: Any) -> Point:
    """A state's epoch and position. Raises unless this release can read the state."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > PLAN_VERSION:
        raise UsageError(
            f"This loader state has version {version}, and this tokenfeed reads up to version "
            f"{PLAN_VERSION}. Upgrade tokenfeed."
        )
    if version not in range(1, PLAN_VERSION + 1) or not state.keys() >= set(_KEYS.split()):
        raise UsageError("This is not a tokenfeed loader state. Pass what loader.state_dict() returned.")
    whole_number("The state's stages_entered", state["stages_entered"], least=0)
    return Point(*(whole_number(f"The state's {name}", state[name], least=0) for name in Point._fields))


def _versions_of(state: Any, forks: int) -> list[int]:
    """The plan version with which a state's run began, and then one for each of `forks` forks."""
    forked = _FORKED.fullmatch(str(state["corpus"]))
    named = [int(each) for each in forked["versions"].split(",")] if forked else [int(state["version"])]
    # There were no forks in version 1.
    return (named + [max(int(state["version"]), 2)] * forks)[: forks + 1]


def skips_of(state: Mapping[str, Any]) -> Skips:
    return Skips.parse(_marks_of(state))


def _marks_of(state: Mapping[str, Any]) -> str:
    return str(state["stage_marks"]).partition(HISTORY)[0]


class _State:
    """The state that a timeline has at one point. It can be written, or compared with a saved one."""

    def __init__(self, timeline: Timeline, point: Point) -> None:
        number = writer_of(timeline, point)
        period, plan = timeline.periods[number], timeline.plan_of(number, point.epoch)
        self._sequence = sequence = plan.sequence
        self._point, self._origin, self._version = point, plan.origin, period.version
        self._fork = period.start if number else None
        corpora = [period.corpora[source] for source in period.members]
        self._urls = [corpus.url for corpus in corpora]
        # A mixture's corpora are in the marks of its stages.
        corpus = "mixture" if sequence.mixed else union_fingerprint([each.fingerprint for each in corpora])
        if fork := self._fork:
            older = [each.version for each in timeline.periods[1:number] if each.version < period.version]
            versions = ", ".join(map(str, [timeline.first.version, *older]))
            past = timeline.plan_of(number - 1, fork.epoch).history(fork.position).key[:16]
            where = f"epoch {fork.epoch}, position {fork.position}"
            corpus = f"fork of version {versions} at {where}: {past} {corpus}"
        #: The values that a saved state must share with this one.
        self._fixed = {
            "corpus": corpus,
            "layout": sequence.recipe.layout.describe(),
            "objective": period.effective_objective.describe(),
            "seed": period.seed,
            "shuffle": period.shuffle,
            "lanes": sequence.stages[0].lanes.number,
        }
        #: The mark of each stage of a mixture, by its number from 1.
        self._marks = [""]
        for stage, start in zip(sequence.stages, sequence.starts, strict=False) if sequence.mixed else ():
            self._marks.append(stage_mark(self._marks[-1], stage.key, stage.lanes.number, start))

    def write(self, skips: Skips) -> dict[str, Any]:
        sequence, (epoch, position) = self._sequence, self._point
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

    def read(self, state: Any) -> int:
        """The position at which a saved state goes on. Raises unless it belongs to this very sequence."""
        epoch, position = self._point
        entered = int(state["stages_entered"])
        self._check_fork(str(state["corpus"]), epoch, position)
        differing = [name for name, value in self._fixed.items() if not same_data(state[name], value)]
        # The default lanes follow from the rest, so they are named only when nothing else has changed.
        if differing != ["lanes"] and "lanes" in differing:
            differing.remove("lanes")
        if differing == ["lanes"] and self._sequence.mixed and not entered:
            differing = []
        if differing:
            raise UsageError(self._refusal(state, differing))
        self._check_stages(entered, _marks_of(state).partition(SKIPPED)[0].split())
        sequence, end = self._sequence, self._origin + len(self._sequence)
        # A state saved without drop_last can lie past an end that drop_last has cut.
        if position > self._origin + sequence.starts[-2] + sequence.stages[-1].batches:
            raise UsageError(f"This loader state is at position {position:,}, but the epoch has {end:,}.")
        return min(position, end)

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
                f" Either {' or '.join(self._urls)} was rebuilt since the state was saved, or "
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


def same_data(saved: Any, present: Any) -> bool:
    """Whether a saved value and the present one are equal, apart from the `_IGNORED_ARGUMENTS`."""
    if not (isinstance(saved, str) and isinstance(present, str)):
        return bool(saved == present)
    words = (re.split(r"\(|, |\)", text) for text in (saved, present))
    old, new = ([word for word in each if word and not word.startswith(_IGNORED_ARGUMENTS)] for each in words)
    return old == new
