"""Checking the arguments of `TokenStream` and of its `fork`, and making the timeline of a fork."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ...shards import Corpus, UsageError
from ...shards.advice import option, spelled
from ...shards.corpus import reader_of
from ...shards.format.past import find_form
from ..core.settings import whole_number
from ..layouts import Concat, Layout
from ..objectives import CausalLM, Objective, SpanCorruption
from ..planning.opening import Source
from ..planning.period import Period, Point
from ..planning.resuming import follow, fork_point, is_same
from ..planning.timeline import MOST_FORKS, Timeline
from .feed import Feed

#: The default of `TokenStream`'s objective. `is` tells it apart from a `CausalLM()` that the user passed.
DEFAULT_OBJECTIVE = CausalLM()
_MOST_LANES = 1_000_000
#: What a run has seen is counted for each token, and the counts have a fixed number of bits.
_LAST_EPOCH = 1_000_000
#: A loader state, or a position.
At = Mapping[str, Any] | int


def check_settings(settings: dict[str, Any], shuffle: bool) -> dict[str, Any]:
    """Check any of `layout`, `objective`, `seed` and `lanes`. Numbers are returned as plain `int`s."""
    settings, layout, objective = dict(settings), settings.get("layout"), settings.get("objective")
    if "layout" in settings and not isinstance(layout, Layout):
        raise UsageError(f"layout must be a layout, such as Pack(2048, batch_size=8), not {layout!r}.")
    if not isinstance(objective, Objective | None):
        raise UsageError(f"objective must be None or an objective, such as CausalLM(), not {objective!r}.")
    if "seed" in settings:
        settings["seed"] = whole_number("seed", settings["seed"], least=0)
    if (lanes := settings.get("lanes")) is not None:
        settings["lanes"] = lanes = whole_number("lanes", lanes)
    if (lanes or 0) > _MOST_LANES:
        raise UsageError(
            f"{option('lanes', lanes)} is more than the limit of {_MOST_LANES:,}. Give the number of ranks."
        )
    if not shuffle and lanes not in (None, 1):
        off, many = option("shuffle", False), option("lanes")
        raise UsageError(f"{off} keeps the corpus order, which takes one lane. Leave out {many}.")
    return settings


def check_objective(period: Period) -> None:
    """Raise if the objective would teach the wrong thing with this tokenizer or layout."""
    objective, layout, tokenizer = period.objective, period.layout, period.corpora[0].tokenizer
    if objective is DEFAULT_OBJECTIVE and tokenizer.mask_id is not None:
        masked, qa, causal = (
            spelled(python=f"objective={name}()", command=option("objective", name))
            for name in ("MaskedLM", "ExtractiveQA", "CausalLM")
        )
        raise UsageError(
            f"The tokenizer {tokenizer.name} has a mask token, so the model may be an encoder, which "
            f"learns only to copy from causal labels. Pass {masked}, {option('objective', None)} for no "
            f"labels, {qa} for questions and answers, or {causal} if the model is a decoder."
        )
    # SpanCorruption ends each row with EOS itself.
    if (
        objective
        and objective.wraps
        and isinstance(layout, Concat)
        and not isinstance(objective, SpanCorruption)
    ):
        # This raises for an objective that cannot be packed at all, with better advice than ours.
        objective.cutting(layout)
        raise UsageError(
            f"{type(objective).__name__} needs special tokens around every piece, and Concat cuts anywhere. "
            "Use Pack, Bucket or Pad."
        )


def locate(feed: Feed, at: At, epoch: int | None) -> tuple[Timeline, int, int]:
    """The epoch and position of `at`, and the timeline, which for a state is that of its run."""
    timeline = feed.timeline
    if isinstance(at, Mapping):
        timeline, (saved_epoch, position) = follow(feed.script, at, feed.opener, feed.forks_on_change)
        if epoch not in (None, saved_epoch):
            raise UsageError(f"The state is in epoch {saved_epoch}, not {epoch}. Leave out epoch.")
        epoch = saved_epoch
    else:
        epoch = timeline.check_epoch(0 if epoch is None else epoch)
        position = whole_number("at", at, least=0)
    if position > (end := len(timeline.sequence(epoch))):
        raise UsageError(
            f"Position {position:,} is past the end of epoch {epoch}, which has {end:,} batches. A position "
            "counts the batches of all ranks. For a later epoch, give epoch too."
        )
    if epoch > _LAST_EPOCH:
        raise UsageError(
            f"What a run has seen is followed only up to epoch {_LAST_EPOCH:,}, and this is epoch {epoch:,}. "
            "Give an earlier epoch, or start a new stream."
        )
    return timeline, epoch, position


def fork_timeline(
    feed: Feed, at: At, epoch: int | None, source: Source | None, changes: dict[str, Any]
) -> Timeline:
    """The timeline up to `at`, and then a period with this `source` and these `changes`."""
    timeline, epoch, position = locate(feed, at, epoch)
    point = (
        fork_point(timeline, Point(epoch, position)) if isinstance(at, Mapping) else Point(epoch, position)
    )
    periods = timeline.periods[: timeline.number_at(*point) + 1]
    before = periods[-1]
    if source is not None:
        corpora, members, blends = feed.opener.open(source, before.corpora)
        _require_known_past(corpora, timeline.version_after(before))
        if (members, blends) != (before.members, before.blends) or blends:
            changes = changes | {"corpora": corpora, "members": members, "blends": blends}
    fork = dataclasses.replace(
        before,
        **changes,
        start=point,
        keeps_source="corpora" not in changes,
        is_edit=False,
        spent=0,
        is_settled=False,
        # A state settles the seed, so that no trainer may bring another.
        has_own_seed=before.has_own_seed or "seed" in changes or isinstance(at, Mapping),
        has_own_lanes=before.has_own_lanes or "lanes" in changes,
        version=timeline.version_after(before),
    )
    if isinstance(at, Mapping):
        passed = [each for each in periods if each.start < point]
        if len(passed) > 1 and passed[-1].is_settled and is_same(passed[-1], fork):
            # The script runs again at each resume, and its run has made this change already.
            return timeline.with_periods(passed)
        periods = tuple(
            each if each.is_settled else dataclasses.replace(each, has_own_seed=True, is_settled=True)
            for each in periods
        )
    if len(periods) > MOST_FORKS:
        raise UsageError(f"A stream can have at most {MOST_FORKS} forks. Make fewer, larger changes.")
    return timeline.with_periods([*periods, fork])


def _require_known_past(corpora: Sequence[Corpus], version: int) -> None:
    """Raise if a folder holds a corpus that is no later form of the one that the run has read there."""
    earlier: dict[str, str] = {}
    for corpus in corpora:
        reader = reader_of(corpus)
        first = earlier.setdefault(corpus.url, reader.manifest.fingerprint)
        if first != reader.manifest.fingerprint and (
            version < 3 or not find_form(reader.store, reader.manifest, first)
        ):
            raise UsageError(
                f"{corpus.url} was {'rebuilt' if version >= 3 else 'rebuilt or appended to'} since the run "
                "began, so what the run has seen of it is unknown. Restore the earlier corpus there, and "
                "give the new one a path of its own."
            )
