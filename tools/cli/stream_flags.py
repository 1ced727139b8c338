"""The flags that describe a stream, for the commands that look at one."""

import argparse
import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from .class_flags import class_flags
from .streams import fields_of, settings_for
from .view_flags import add_view_arguments, narrowed

if TYPE_CHECKING:
    from ...stream import TokenStream
    from ...stream.layouts import Layout

#: The most ranks, workers or lanes. Commands hold a few values for each, so a typing slip could fill memory.
MOST_READERS = 1 << 20
LONE_RANK = {"dp_rank": 0, "dp_world_size": 1}


def number_from(least: int, most: int = 10**18) -> Callable[[str], int]:
    """An argparse type. It takes 81,204 too, since that is how reports and logs print numbers."""

    def whole_number(text: str) -> int:
        number = int(text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", text) else text)
        if not least <= number <= most:
            limit = f"at least {least}" if number < least else f"at most {most:,}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {limit}")
        return number

    return whole_number


_NUMBER: dict[str, Any] = {"type": number_from(0, 2**53), "metavar": "N"}
_FEW = _NUMBER | {"type": number_from(0, MOST_READERS)}
_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}

_TYPES: dict[str, Any] = {"bool": _SWITCH, "float": {"type": float}}
_LAYOUT_NAMES, _LAYOUT = class_flags("layouts", _TYPES | {"int": _NUMBER})
_OBJECTIVE_NAMES, _OBJECTIVE = class_flags("objectives", _TYPES | {"int": _FEW})
_ORDER = {
    "seed": _NUMBER | {"type": int, "help": "of every random choice (default: 0)"},
    "shuffle": _SWITCH | {"help": "--no-shuffle keeps the corpus order"},
    "drop_last": _SWITCH | {"help": "leave out the short batch and the uneven last step (default: no)"},
    "lanes": _FEW | {"help": "stretches that the epoch is dealt from (default: by the corpus's size)"},
    "plan_version": _NUMBER | {"help": "of the run, as its loader state has it (default: the newest)"},
}
_CACHE: dict[str, Any] = {
    "cache_dir": {"metavar": "FOLDER", "help": "keep what is downloaded from a URL here (default: nowhere)"},
    "cache_limit": {"metavar": "SIZE", "help": "the most that it holds (default: 100GB)"},
}


def add_stream_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "one or more corpora, or a stream's TOML file, whose settings the flags override"
    parser.add_argument("source", nargs="+", metavar="SOURCE", help=meaning)
    kinds = {
        "layout": f"{', '.join(_LAYOUT_NAMES)} (default: Pack)",
        "objective": f"{', '.join(_OBJECTIVE_NAMES)} or None (default: by the corpus's kind, else CausalLM)",
    }
    groups = {"layout": _LAYOUT, "objective": _OBJECTIVE, "order": _ORDER, "cache": _CACHE}
    for title, options in groups.items():
        # An option that is not given stays out of the namespace, and so leaves the file's setting alone.
        group = parser.add_argument_group(title, argument_default=argparse.SUPPRESS)
        if title in kinds:
            group.add_argument(_flag(title), metavar="NAME", help=kinds[title])
        for name, settings in options.items():
            group.add_argument(_flag(name), **settings)
    add_view_arguments(parser, own_seed=True)


def open_stream(arguments: argparse.Namespace, default_layout: "Layout | None" = None) -> "TokenStream":
    """The stream as a lone rank sees it. Where there is no file, flags override `default_layout`."""
    from ...stream import TokenStream
    from ...stream.loading.config import make_stream
    from .show.batches import refuse_huge_batches

    stream = make_stream(TokenStream, stream_arguments(arguments, default_layout) | LONE_RANK)
    refuse_huge_batches(stream)
    return stream


def has_layout_flags(arguments: argparse.Namespace) -> bool:
    return bool(vars(arguments).keys() & {"layout", *_LAYOUT})


def stream_arguments(arguments: argparse.Namespace, default_layout: "Layout | None" = None) -> dict[str, Any]:
    """Arguments for `make_stream`, from the file and then the flags. The file's forks follow the flags."""
    from ...stream.layouts import LAYOUTS
    from ...stream.objectives import OBJECTIVES
    from ...stream.objectives.defaults import default_objective
    from ...stream.planning.opening import open_sources

    given = vars(arguments)
    found: dict[str, Any] = {"layout": default_layout} | source_arguments(arguments)
    found["layout"] = _make("layout", LAYOUTS, found["layout"], given, _LAYOUT)
    # With no objective at all, the stream picks one, or asks for one if the tokenizer has a mask token.
    if given.keys() & {"objective", *_OBJECTIVE}:
        if found.get("objective", True) is None:
            given = {"objective": "None"} | given
        if "objective" not in found and "objective" not in given:
            found["objective"] = default_objective(open_sources(found["source"], None)[0])
        kinds = {**OBJECTIVES, "None": None}
        found["objective"] = _make("objective", kinds, found.get("objective"), given, _OBJECTIVE)
    return found | {name: given[name] for name in _ORDER | _CACHE if name in given}


def source_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    """What SOURCE says: the corpora, or all that the file holds. The flags for a view narrow each corpus."""
    from ...shards import UsageError

    files = [name for name in arguments.source if name.lower().endswith(".toml") and not os.path.isdir(name)]
    if not files:
        return {"source": narrowed(arguments.source, arguments)}
    if len(arguments.source) > 1:
        raise UsageError(f"{files[0]} describes a whole stream. Give it alone, and name the corpora in it.")
    from ...stream.loading.config import read_config

    found = read_config(files[0])
    tables = [table for table in (found, *found.get("forks", ())) if "source" in table]
    # One call, so that a corpus that several forks name counts once.
    views = iter(narrowed([source for table in tables for source in table["source"]], arguments))
    for table in tables:
        table["source"] = [next(views) for _ in table["source"]]
    return found


def _make(what: str, kinds: Mapping[str, Any], old: Any, given: dict[str, Any], options: Any) -> Any:
    from ...shards import UsageError

    asked = given.get(what, type(old).__name__ if old else next(iter(kinds)))
    name = next((name for name in kinds if name.lower() == asked.lower()), None)
    if name is None:
        raise UsageError(f"--{what} is one of {', '.join(kinds)}, not {asked}.")
    kind, new = kinds[name], {option: given[option] for option in options if option in given}
    for option in sorted(new.keys() - fields_of(kind)):
        takes = ", ".join(map(_flag, fields_of(kind))) or "no flags"
        others = " or ".join(other for other in kinds if option in fields_of(kinds[other]))
        raise UsageError(
            f"The {what} {name} has no {_flag(option)}. It takes {takes}. That flag needs --{what} {others}."
        )
    settings = settings_for(kind, old) if old else {}
    if new.keys() & {"batch_size", "max_tokens"}:
        settings = {key: value for key, value in settings.items() if key not in ("batch_size", "max_tokens")}
    settings |= new
    required = [option for option, field in fields_of(kind).items() if field.default is dataclasses.MISSING]
    if missing := [_flag(option) for option in required if option not in settings]:
        raise UsageError(f"The {what} {name} needs {' and '.join(missing)}, as flags or in a TOML file.")
    return kind(**settings) if kind else None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
