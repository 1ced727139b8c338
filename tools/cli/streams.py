"""From flags to a stream, and what the reports on a stream share. This imports torch."""

import argparse
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...shards import UsageError
from ...stream import TokenStream
from ...stream.layouts import LAYOUTS, Concat, Layout
from ...stream.layouts.base import PaddedLayout
from ...stream.loading.config import make_stream
from ...stream.loading.feed import feed_of, timeline_of
from ...stream.objectives import OBJECTIVES, default_objective
from ...stream.planning.opening import open_sources
from ...stream.planning.period import Period, Point
from ...stream.planning.resuming import Resumed
from ...stream.planning.step_log import Numbering
from ...stream.planning.timeline import Timeline
from .states import read_state_file, state_file
from .stream_flags import STREAM_KEYWORDS, flag_of, source_arguments
from .view_flags import view_settings

#: The most tokens in a batch that a command will make. Its tensors and lists then take about 2 GB.
_MOST_TOKENS = 1 << 25


def open_stream(arguments: argparse.Namespace, default_layout: Layout | None = None) -> TokenStream:
    """The stream of a state, or else of the flags. Without a TOML file, those override `default_layout`."""
    if (stream := recorded_stream(arguments)) is not None:
        return stream
    # A large cluster decides the lanes of a new run.
    cluster = {"dp_rank": 0, "dp_world_size": getattr(arguments, "dp_world_size", None) or 1}
    return make_stream(TokenStream, stream_arguments(arguments, default_layout) | cluster)


def recorded_stream(arguments: argparse.Namespace) -> TokenStream | None:
    """The stream of the run whose state SOURCE is, or None if it is no state."""
    given, path = vars(arguments), next(filter(None, map(state_file, arguments.source)), None)
    if path is None:
        if arguments.location:
            raise UsageError("--location goes with a loader state. Name the corpus where it is now.")
        return None
    cache = {name: given[name] for name in ("cache_dir", "cache_limit") if name in given}
    settings = {"layout", "objective", *STREAM_KEYWORDS, *_given_fields({**LAYOUTS, **OBJECTIVES}, given)}
    others = [*arguments.source[1:], *map(flag_of, view_settings(arguments))]
    others += map(flag_of, sorted(settings & given.keys() - cache.keys()))
    others += (flag_of(name) for name in ("compare", "state") if given.get(name))
    if others:
        raise UsageError(f"{path} describes a whole run. Give it alone, without {others[0]}.")
    moved = dict(arguments.location or ())
    return TokenStream.from_state(read_state_file(path), locations=moved, dp_rank=0, dp_world_size=1, **cache)


def numbering_of(arguments: argparse.Namespace, timeline: Timeline, run: Resumed | None) -> Numbering:
    """How a run's steps are numbered. Any flags say how it goes on after its state."""
    ranks, accumulation = arguments.dp_world_size, getattr(arguments, "accumulation", None)
    if run is None:
        return Numbering(timeline, ranks or 1, accumulation or 1)
    if run.steps is None:
        raise UsageError(
            "This loader state does not list the steps that its run has taken, so their numbers are unknown. "
            "Ask by position. Or give --dp-world-size, and for `show` the --position at which step 0 began, "
            "to count as if the run had never changed its cluster."
        )
    latest = run.steps.stretches[-1] if run.steps.stretches else None
    if latest and accumulation and latest.accumulation not in (0, accumulation):
        raise UsageError(
            f"The run's steps have {latest.accumulation:,} batches each. Leave out --accumulation."
        )
    ranks = ranks or (latest.ranks if latest else 1)
    return Numbering(timeline, ranks, accumulation or 1, run.steps, Point(run.epoch, run.position))


def known_run(arguments: argparse.Namespace, stream: TokenStream) -> Resumed | None:
    """The stream's state. None too if that lists no steps and a cluster is given to count them by."""
    run = feed_of(stream).start
    return None if run and run.steps is None and arguments.dp_world_size else run


def stream_arguments(arguments: argparse.Namespace, default_layout: Layout | None = None) -> dict[str, Any]:
    """Arguments for `make_stream`. Flags override the file's settings, and its forks come after both."""
    given = vars(arguments)
    found: dict[str, Any] = {"layout": default_layout} | source_arguments(arguments)
    found["layout"] = _apply_flags("layout", LAYOUTS, found["layout"], given)
    # Without a flag for the objective, the choice is left to the file or to the stream's default.
    if "objective" in given or _given_fields(OBJECTIVES, given):
        if found.get("objective", True) is None:
            given = {"objective": "None"} | given
        if "objective" not in found and "objective" not in given:
            found["objective"] = default_objective(open_sources(found["source"], None)[0])
        kinds = {**OBJECTIVES, "None": None}
        found["objective"] = _apply_flags("objective", kinds, found.get("objective"), given)
    return found | {name: given[name] for name in STREAM_KEYWORDS if name in given}


def has_layout_flags(arguments: argparse.Namespace) -> bool:
    return "layout" in arguments or bool(_given_fields(LAYOUTS, vars(arguments)))


def _given_fields(kinds: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, and that are a field of one of these classes."""
    return {name: given[name] for kind in kinds.values() for name in _fields_of(kind) if name in given}


def _apply_flags(what: str, kinds: Mapping[str, Any], old: Any, given: dict[str, Any]) -> Any:
    """The layout or objective that the flags ask for. `old`, if given, supplies what they leave out."""
    asked = given.get(what, type(old).__name__ if old else next(iter(kinds)))
    name = next((name for name in kinds if name.lower() == asked.lower()), None)
    if name is None:
        raise UsageError(f"--{what} is one of {', '.join(kinds)}, not {asked}.")
    kind, new = kinds[name], _given_fields(kinds, given)
    for field in sorted(new.keys() - _fields_of(kind)):
        takes = ", ".join(map(flag_of, _fields_of(kind))) or "no flags"
        others = " or ".join(other for other in kinds if field in _fields_of(kinds[other]))
        raise UsageError(
            f"The {what} {name} has no {flag_of(field)}. It takes {takes}. That flag needs --{what} {others}."
        )
    settings = settings_for(kind, old) if old else {}
    # A flag for the size of a batch replaces the old size, whether that was in rows or in tokens.
    if new.keys() & {"batch_size", "max_tokens"}:
        settings = {key: value for key, value in settings.items() if key not in ("batch_size", "max_tokens")}
    settings |= new
    required = [each.name for each in _fields_of(kind).values() if each.default is dataclasses.MISSING]
    if missing := [flag_of(field) for field in required if field not in settings]:
        raise UsageError(f"The {what} {name} needs {' and '.join(missing)}, as flags or in a TOML file.")
    return kind(**settings) if kind else None


def settings_for(kind: Any, other: Any) -> dict[str, Any]:
    """Those settings of `other`, a layout or objective, that `kind` has too. A row's length carries over."""
    settings = dict(vars(other))
    if hasattr(other, "width"):
        settings |= {"seq_len": other.width, "max_len": other.width}
    if kind is Concat and settings.get("overflow") != "split":
        # Concat can neither truncate nor drop.
        settings.pop("overflow", None)
    return {name: settings[name] for name in _fields_of(kind) if settings.get(name) is not None}


def _fields_of(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(kind)} if kind else {}


def refuse_huge_batches(stream: TokenStream) -> None:
    """Raise before a command makes a batch that would fill the memory."""
    for period in timeline_of(stream).since():
        layout = period.layout
        # Where all batches have one shape, a batch with a single token has it too.
        tokens = math.prod(layout.shape(np.ones(1, np.int64)))
        if isinstance(layout, PaddedLayout):
            # A batch that is padded to its longest row is also limited by the size of the corpora.
            stored = sum(corpus.num_tokens for corpus in period.corpora)
            tokens = max(tokens, min(layout.full_rows * layout.width, stored))
        if tokens > _MOST_TOKENS:
            raise UsageError(
                f"A batch of {layout.describe()} has {tokens:,} tokens, and this command can hold "
                f"{_MOST_TOKENS:,}. Give the length of one row and the rows of one rank."
            )


def settings_text(timeline: Timeline, period: Period) -> str:
    """The settings that decide a period's batches. Users compare them with those of their training run."""
    objective = "no objective" if period.objective is None else period.objective.describe()
    stages = timeline.plan_of(timeline.periods.index(period), period.start.epoch).sequence.stages
    lanes = ", ".join(str(stage.lanes.number) for stage in stages)
    others = ", no shuffle" * (not period.shuffle) + ", drop_last" * period.drop_last
    return f"{period.layout.describe()}, {objective}, seed {period.seed}{others}, lanes {lanes}"
