"""`RunRecord`: the history that a loader state carries. It is plain data, so reading one runs no code."""

import dataclasses
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Annotated, Any

import msgspec

from ...shards import Corpus, UsageError
from ...shards.format.manifest import digest
from ...shards.views.recording import ViewRecord, record_of
from ..layouts import LAYOUTS
from ..objectives import OBJECTIVES
from .mixtures.mix import Blend
from .period import Period, Point
from .step_log import StepLog
from .timeline import Timeline

#: A state's "stage_marks" end with this, a checksum and the record. A new key would break old checkpoints,
#: since torch.distributed.checkpoint loads into the keys of a fresh state.
HISTORY = " history "
_CHECKSUM_LENGTH = 16
_Count = Annotated[int, msgspec.Meta(ge=0)]


class PeriodRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of a `Period`, as JSON values."""

    start: tuple[_Count, _Count]
    #: How many of the run's sources had been named by then.
    corpora: _Count
    members: tuple[_Count, ...]
    #: Each stage's shares, tokens and slopes. Shares and slopes are texts such as "0:7/10 2:3/10".
    blends: tuple[tuple[str, _Count | None, str], ...]
    #: A class's name under "type", and the arguments that differ from its defaults.
    layout: dict[str, Any]
    objective: dict[str, Any] | None
    seed: _Count
    shuffle: bool
    drop_last: bool
    lanes: _Count | None
    has_own_lanes: bool
    version: _Count
    keeps_source: bool
    is_edit: bool
    spent: _Count
    keys_spell_overflow: bool


#: The fields that a `Period` and its record hold in the same form.
_PLAIN = PeriodRecord.__struct_fields__[6:]


class RunRecord(msgspec.Struct, frozen=True):
    sources: list[ViewRecord]
    periods: list[PeriodRecord]
    steps: StepLog | None


def write_record(timeline: Timeline, periods: int, steps: StepLog | None) -> str:
    """The text for a state that has passed so many of a timeline's periods."""
    if periods not in timeline.records:
        records = [
            msgspec.to_builtins(record_period(each), enc_hook=repr) for each in timeline.periods[:periods]
        ]
        # Each period lists only what it changes.
        earlier: list[dict[str, Any]] = [{}, *records]
        changes = [
            {name: value for name, value in now.items() if name not in before or before[name] != value}
            for before, now in zip(earlier, records, strict=False)
        ]
        sources = list(map(record_of, timeline.periods[periods - 1].corpora))
        timeline.records[periods] = msgspec.json.encode(sources), msgspec.json.encode(changes)
    text = b'{"sources":%s,"periods":%s,"steps":%s}' % (
        *timeline.records[periods],
        msgspec.json.encode(steps),
    )
    return f"{HISTORY}{digest(text)[:_CHECKSUM_LENGTH]} {text.decode()}"


def read_record(state: Mapping[str, Any]) -> RunRecord | None:
    """A state's history. None for a state of tokenfeed 0.2 or earlier, which has none."""
    _, found, rest = str(state["stage_marks"]).partition(HISTORY)
    if not found:
        return None
    checksum, _, text = rest.partition(" ")
    if digest(text.encode(errors="replace"))[:_CHECKSUM_LENGTH] != checksum:
        raise damaged("its checksum is wrong")
    try:
        values, period = msgspec.json.decode(text), {}
        values["periods"] = [period := period | changes for changes in values["periods"]]
        record = msgspec.convert(values, RunRecord)
    except (msgspec.MsgspecError, KeyError, TypeError) as error:
        raise damaged(str(error)) from None
    if not record.periods:
        raise damaged("it has no settings")
    return record


def damaged(finding: str) -> UsageError:
    return UsageError(f"This loader state's history is damaged: {finding}. Resume from another checkpoint.")


def record_period(period: Period) -> PeriodRecord:
    def text(shares: Mapping[int, Fraction]) -> str:
        return " ".join(f"{source}:{share}" for source, share in shares.items())

    return PeriodRecord(
        start=period.start,
        corpora=len(period.corpora),
        members=period.members,
        blends=tuple((text(shares), tokens, text(slopes)) for shares, tokens, slopes in period.blends),
        layout=_arguments(period.layout),
        objective=_arguments(period.objective) if period.objective else None,
        **{name: getattr(period, name) for name in _PLAIN},
    )


def _arguments(setting: Any) -> dict[str, Any]:
    given = (each.name for each in dataclasses.fields(setting) if getattr(setting, each.name) != each.default)
    return {"type": type(setting).__name__, **{name: getattr(setting, name) for name in given}}


def blends_of(record: PeriodRecord) -> tuple[Blend, ...]:
    def parsed(text: str) -> dict[int, Fraction]:
        return {int(source): Fraction(share) for source, share in (each.split(":") for each in text.split())}

    return tuple(Blend(parsed(shares), tokens, parsed(slopes)) for shares, tokens, slopes in record.blends)


def make_setting(arguments: Mapping[str, Any], known: Sequence[Period] = ()) -> Any:
    """The layout or objective of a record. Its class is tokenfeed's, or one that `known` periods use."""
    kinds: dict[str, Any] = {**LAYOUTS, **OBJECTIVES}
    kinds |= {
        type(each).__name__: type(each)
        for period in known
        for each in (period.layout, period.objective)
        if each
    }
    if (name := arguments["type"]) not in kinds:
        raise UsageError(
            f"The run has used {name}, which is unknown here. Load its state into a stream that uses that."
        )
    return kinds[name](**{name: value for name, value in arguments.items() if name != "type"})


def restore_period(record: PeriodRecord, corpora: Sequence[Corpus], known: Sequence[Period]) -> Period:
    period = Period(
        start=Point(*record.start),
        corpora=tuple(corpora[: record.corpora]),
        members=record.members,
        blends=blends_of(record),
        layout=make_setting(record.layout, known),
        objective=make_setting(record.objective, known) if record.objective else None,
        has_own_seed=True,
        is_settled=True,
        **{name: getattr(record, name) for name in _PLAIN},
    )
    if not period.used or period.used[-1] >= len(period.corpora):
        raise ValueError("a period has no such source")
    return period
