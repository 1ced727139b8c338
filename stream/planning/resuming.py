"""Loading a state: joins the run that the state records to the stream that a script describes.

The script's timeline has the settings that hold now, and any forks that it plans for later. The result has
the run's own periods up to the state, then a fork if the settings differ, and then the planned forks.
"""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...shards import Corpus, UsageError
from ...shards.arrays import FRAME_ERRORS
from ...shards.corpus import reader_of
from ...shards.format.past import prefixes
from .finding import Locations, earlier_forms, find_sources
from .lanes import MOST_READS, cluster_lanes
from .mixtures.mix import describe_shares
from .opening import Opener
from .period import Period, Point
from .plan import PLAN_VERSION
from .run_record import RunRecord, damaged, read_record, record_period, restore_period
from .state import Skips, check_state, read_state, same_data, skips_of, writer_of
from .step_log import StepLog
from .timeline import MOST_FORKS, Timeline

log = logging.getLogger("tokenfeed")
#: An old state does not say which appends its run had seen, so up to this many combinations are tried.
_MOST_GUESSES = 64
ON_CHANGE = 'To go on from here with the present settings, give TokenStream on_change="fork".'


class Resumed(NamedTuple):
    """Where a state puts a loader."""

    timeline: Timeline
    epoch: int
    position: int
    skips: Skips
    steps: StepLog | None


def resume(script: Timeline, state: Any, opener: Opener, forks: bool, ranks: int) -> Resumed:
    """Go on from a state on so many `ranks`. Other settings than the run's are refused, unless `forks`."""
    run, point, record, refusal = _find_run(script, state, opener)
    timeline = run if refusal is None and not forks else _join(script, run, point, forks, ranks, refusal)
    timeline.prepare()
    steps = record.steps if record else StepLog() if point == (0, 0) else None
    return Resumed(timeline, *point, skips_of(state), steps)


def follow(script: Timeline, state: Any, opener: Opener, forks: bool) -> tuple[Timeline, Point]:
    """The run of a state, for a stream that has had the script's settings at some time."""
    run, point, _, refusal = _find_run(script, state, opener)
    if refusal is None:
        return run, point
    now = script.periods[writer_of(script, point)]
    if not forks and all(_differences(each, _adopted(now, each, as_before=True)) for each in run.periods):
        _join(script, run, point, False, 1, refusal)
    return _with_planned_forks(script, run, list(run.periods), point, as_before=False), point


def restore(state: Any, opener: Opener, locations: Locations) -> Resumed:
    """The run of a state, with no script."""
    point, record = check_state(state), read_record(state)
    if record is None:
        raise UsageError(
            "This loader state is from an earlier tokenfeed, and does not describe its run. Load it into the "
            "run's own stream, and save the state again."
        )
    timeline, _, position = read_state(_restore_run(record, None, opener, locations), state, is_settled=True)
    return Resumed(timeline, point.epoch, position, skips_of(state), record.steps)


def _find_run(
    script: Timeline, state: Any, opener: Opener
) -> tuple[Timeline, Point, RunRecord | None, str | None]:
    """The timeline that the state was saved from, the state's point and record, and why it is not the script.

    That reason is None if it is the script, with all of its forks, and "" if there is nothing to say.
    """
    point, record, refusal = check_state(state), read_record(state), ""
    if record is None or _has_periods_of(script, record, int(state["stages_entered"]), point):
        try:
            timeline, _, position = read_state(_with_lanes_of(script, record, point), state)
            return timeline, Point(point.epoch, position), record, None
        except UsageError as error:
            refusal = str(error)
    if record:
        timeline, _, position = read_state(_restore_run(record, script, opener, {}), state, is_settled=True)
        return timeline, Point(point.epoch, position), record, refusal
    for guess in _before_appends(script):
        with contextlib.suppress(UsageError):
            timeline, _, position = read_state(_with_lanes_of(guess, None, point), state)
            passed = timeline.with_periods(timeline.periods[: writer_of(timeline, point) + 1])
            return passed, Point(point.epoch, position), None, refusal
    raise UsageError(refusal)


def _has_periods_of(script: Timeline, record: RunRecord, stages: int, point: Point) -> bool:
    """Whether the script may be the run itself. Finding out for certain takes its plan, which can be slow."""
    ours = list(map(record_period, script.periods[: writer_of(script, point) + 1]))
    if len(ours) != len(record.periods) or ours[-1].blends[:stages] != record.periods[-1].blends[:stages]:
        return False
    return all(
        (a.start, a.is_edit, a.spent) == (b.start, b.is_edit, b.spent)
        for a, b in zip(ours, record.periods, strict=True)
    )


def _with_lanes_of(script: Timeline, record: RunRecord | None, point: Point) -> Timeline:
    """The script, with the lanes that the run took from its first cluster, and not from the present one."""
    recorded = [None if each.has_own_lanes else each.lanes for each in record.periods] if record else [None]
    lanes = itertools.chain(recorded, itertools.repeat(recorded[-1]))
    return script.with_periods(
        [
            each if each.has_own_lanes or each.lanes == theirs else dataclasses.replace(each, lanes=theirs)
            for each, theirs in zip(script.periods, lanes, strict=False)
        ]
    )


def _restore_run(
    record: RunRecord, script: Timeline | None, opener: Opener, locations: Locations
) -> Timeline:
    known = script.periods if script else ()
    try:
        corpora = find_sources(record.sources, known[-1].corpora if known else (), opener, locations)
        periods = [restore_period(each, corpora, known) for each in record.periods]
    except UsageError:
        raise
    except (LookupError, TypeError, ValueError, ZeroDivisionError, *FRAME_ERRORS) as error:
        raise damaged(str(error)) from None
    return Timeline(periods, script.fork_version if script else PLAN_VERSION)


def _before_appends(script: Timeline) -> Iterator[Timeline]:
    """The script as it would have been before some of the appends to its corpora."""
    corpora = script.last.corpora
    forms = [[each, *earlier_forms(each)] for each in corpora]
    # Views of one corpus have all seen the same appends.
    urls = list(dict.fromkeys(each.url for each in corpora))
    counts = [
        min(len(found) for each, found in zip(corpora, forms, strict=True) if each.url == url) for url in urls
    ]
    for steps_back in itertools.islice(itertools.product(*map(range, counts)), 1, _MOST_GUESSES):
        earlier = tuple(found[steps_back[urls.index(found[0].url)]] for found in forms)
        yield script.with_periods(
            [dataclasses.replace(each, corpora=earlier[: len(each.corpora)]) for each in script.periods]
        )


def _join(
    script: Timeline, run: Timeline, point: Point, forks: bool, ranks: int, refusal: str | None
) -> Timeline:
    periods = list(run.periods[: writer_of(run, point) + 1])
    latest, now = periods[-1], script.periods[writer_of(script, point)]
    wanted = latest if refusal is None else _adopted(now, latest, as_before=not forks)
    differences = _differences(latest, wanted)
    if differences.keys() & {"shuffle", "drop_last"} or (differences and not forks):
        can_fork = not differences.keys() & {"shuffle", "drop_last"}
        raise UsageError(
            f"This loader state is from another stream: {'; '.join(differences.values())}. Its position "
            f"would mean other data here. Restore the earlier settings, or start without the "
            f"state.{f' {ON_CHANGE}' * can_fork}"
        )
    if (
        refusal
        and not forks
        and len(periods) == 1
        and wanted.corpora != now.corpora
        and set(wanted.corpora) == set(now.corpora)
    ):
        # The script has the run's sources in another order, so its numbers for them would be wrong.
        raise UsageError(f"{refusal} {ON_CHANGE}")
    if not wanted.has_own_lanes:
        lanes = cluster_lanes(ranks) if latest.has_own_lanes else latest.lanes
        if forks and _needs_lanes(run, point, ranks):
            lanes = ranks
            differences["lanes"] = f"lanes are now {ranks:,}, to fit the cluster"
        wanted = dataclasses.replace(wanted, lanes=lanes if wanted.shuffle else None)
    if differences:
        log.warning(
            f"The run forks at position {point.position:,} of epoch {point.epoch}: "
            f"{'; '.join(differences.values())}."
        )
        periods.append(_edit(script, run, latest, wanted, point, "source" in differences))
    elif refusal is None:
        return run
    return _with_planned_forks(script, run, periods, point, as_before=not forks)


def _needs_lanes(run: Timeline, point: Point, ranks: int) -> bool:
    """Whether a large cluster would read each block too often with the run's lanes."""
    if not (cluster_lanes(ranks) and run.shuffle and run.fork_version >= 3):
        return False
    sequence = run.plan_of(writer_of(run, point), point.epoch)
    spans = sequence.sequence.by_stage(range(point.position - sequence.origin, len(sequence.sequence)))
    return any(stage.lanes.number != ranks and stage.reads_a_block(ranks) > MOST_READS for stage, *_ in spans)


def fork_point(run: Timeline, point: Point) -> Point:
    """An unshuffled loader stays at the end of its epoch, where a shuffled one stands in the next."""
    epoch, position = point
    return Point(epoch + 1, 0) if position == len(run.sequence(epoch)) and not run.is_last(epoch) else point


def _edit(
    script: Timeline, run: Timeline, latest: Period, wanted: Period, point: Point, new_source: bool
) -> Period:
    spent = 0
    if new_source and wanted.blends:
        # The tokens count from the start of the run, or from the script's own fork to this mixture.
        since = next(
            each.start
            for each in reversed(script.periods[: writer_of(script, point) + 1])
            if not each.keeps_source
        )
        spent = _tokens_before(run, point) - _tokens_before(run, since)
    return dataclasses.replace(
        wanted,
        start=fork_point(run, point),
        keeps_source=not new_source,
        is_edit=True,
        spent=spent,
        is_settled=False,
        version=run.version_after(latest),
        keys_spell_overflow=latest.keys_spell_overflow,
    )


def _tokens_before(run: Timeline, point: Point) -> int:
    if point == (0, 0):
        return 0
    history = run.plan_of(writer_of(run, point), point.epoch).history(point.position)
    return int(history.consumed(len(run.last.corpora))[:, 0].sum())


def _with_planned_forks(
    script: Timeline, run: Timeline, periods: list[Period], point: Point, as_before: bool
) -> Timeline:
    timeline = run.with_periods(periods)
    for planned in script.periods[writer_of(script, point) + 1 :]:
        latest, start = periods[-1], max(planned.start, periods[-1].start)
        if (start.epoch and timeline.is_last(start.epoch - 1)) or start.position > len(
            timeline.sequence(start.epoch)
        ):
            raise UsageError(
                f"The stream forks at position {start.position:,} of epoch {start.epoch}, which the run will "
                "not reach since it was changed. Move that fork, or leave it out."
            )
        fork = _adopted(planned, latest, as_before)
        kept = {
            name: getattr(latest, name) for name in ("corpora", "members", "blends") if planned.keeps_source
        }
        kept |= {} if planned.has_own_lanes or latest.has_own_lanes else {"lanes": latest.lanes}
        periods.append(dataclasses.replace(fork, start=start, version=run.version_after(latest), **kept))
        timeline = timeline.with_periods(periods)
    if len(periods) > MOST_FORKS + 1:
        raise UsageError(f"A run can have at most {MOST_FORKS} changes. Restore its latest settings.")
    return timeline


def _adopted(period: Period, latest: Period, as_before: bool) -> Period:
    """A period of the script, with the run's numbers for its sources, and the run's seed if it has none.

    If `as_before`, a corpus that has only been appended to stands for the one that the run has.
    """
    corpora, numbers = list(latest.corpora), {}
    for source in period.used:
        corpus = period.corpora[source]
        same = [
            at
            for at, each in enumerate(corpora)
            if (each.url, each.fingerprint) == (corpus.url, corpus.fingerprint)
        ]
        if as_before and not set(same) & set(latest.used):
            same = list(_before_append(corpus, latest)) or same
        numbers[source] = same[-1] if same else len(corpora)
        corpora += [] if same else [corpus]
    return dataclasses.replace(
        period,
        corpora=tuple(corpora),
        members=tuple(sorted(numbers[source] for source in period.members)),
        blends=tuple(blend.renumbered(numbers) for blend in period.blends),
        seed=period.seed if period.has_own_seed else latest.seed,
        keys_spell_overflow=latest.keys_spell_overflow,
    )


def _before_append(corpus: Corpus, latest: Period) -> Iterator[int]:
    """The number of the source in use that was this corpus or view before an append, if there is one."""
    earlier = {each.fingerprint for each in prefixes(reader_of(corpus).manifest)}
    sources = {
        latest.corpora[at].fingerprint: at
        for at in latest.used
        if reader_of(latest.corpora[at]).manifest.fingerprint in earlier
    }
    for form in earlier_forms(corpus) if sources else ():
        if form.fingerprint in sources:
            yield sources[form.fingerprint]
            return


def _differences(old: Period, new: Period) -> dict[str, str]:
    """For each setting that differs, a few words. Both periods number their sources alike."""
    found = {}
    if (old.members, old.blends) != (new.members, new.blends):
        found["source"] = f"the source was {describe_source(old, new)} and is now {describe_source(new, old)}"
    # Lanes that neither was given are the run's business, and no setting of the script.
    given = [each.has_own_lanes or new.has_own_lanes for each in (old, new)]
    settings: dict[str, Sequence[Any]] = {
        "layout": [each.keyed_layout.describe() for each in (old, new)],
        "objective": [each.effective_objective.describe() for each in (old, new)],
        **{name: (getattr(old, name), getattr(new, name)) for name in ("seed", "shuffle", "drop_last")},
        "lanes": [
            (counts and each.lanes) or "the default" for each, counts in zip((old, new), given, strict=True)
        ],
    }
    for name, (before, after) in settings.items():
        if not same_data(before, after):
            found[name] = f"{name} was {before} and is now {after}"
    return found


def is_same(old: Period, new: Period) -> bool:
    return not _differences(old, new)


def describe_source(period: Period, other: Period) -> str:
    """A period's source in words. A corpus that `other` has in another form is told apart by its size."""

    def name(source: int) -> str:
        corpus = period.corpora[source]
        twins = (each for each in map(other.corpora.__getitem__, other.used) if each.name == corpus.name)
        is_changed = any(each.fingerprint != corpus.fingerprint for each in twins)
        return (
            f"{corpus.name} ({len(corpus):,} documents, {corpus.fingerprint[:8]})"
            if is_changed
            else corpus.name
        )

    return describe_shares(period.members, period.blends, name)
