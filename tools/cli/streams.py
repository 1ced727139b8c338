"""From flags to a stream, and what the reports on a stream share. This imports torch."""

import argparse
import bisect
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
from ...stream.loading.feed import timeline_of
from ...stream.objectives import OBJECTIVES, default_objective
from ...stream.planning.opening import open_sources
from ...stream.planning.period import Period
from ...stream.planning.sequence import Steps
from ...stream.planning.timeline import Timeline
from .stream_flags import STREAM_KEYWORDS, flag_of, source_arguments

LONE_RANK = {"dp_rank": 0, "dp_world_size": 1}
#: The most tokens in a batch that a command will make. Its tensors and lists then take about 2 GB.
_MOST_TOKENS = 1 << 25


def open_stream(arguments: argparse.Namespace, default_layout: Layout | None = None) -> TokenStream:
    """The stream as a single rank sees it. Without a TOML file, the flags override `default_layout`."""
    stream = make_stream(TokenStream, stream_arguments(arguments, default_layout) | LONE_RANK)
    refuse_huge_batches(stream)
    return stream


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


def step_of(steps: Steps, position: int) -> int:
    """The step that holds a position. For the end of the epoch, the number of steps."""
    return bisect.bisect_right(range(steps.count + 1), position, key=steps.position) - 1


def settings_text(timeline: Timeline, period: Period) -> str:
    """The settings that decide a period's batches. Users compare them with those of their training run."""
    objective = "no objective" if period.objective is None else period.objective.describe()
    stages = timeline.plan_of(timeline.periods.index(period), period.start.epoch).sequence.stages
    lanes = ", ".join(str(stage.lanes.number) for stage in stages)
    others = ", no shuffle" * (not period.shuffle) + ", drop_last" * period.drop_last
    return f"{period.layout.describe()}, {objective}, seed {period.seed}{others}, lanes {lanes}"
