"""A stream's arguments from a TOML file, so that what is inspected is what is trained."""

import dataclasses
import os
import tomllib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

from ...shards import Corpus, UsageError
from ...shards.storage.store import Location
from ...shards.storage.urls import is_url
from ...shards.views.settings import VIEW_SETTINGS, view_from
from ..core.settings import whole_number
from ..layouts import LAYOUTS
from ..objectives import OBJECTIVES
from ..planning.mixtures.mix import Mix

_PLAIN = ("seed", "shuffle", "drop_last", "lanes", "plan_version", "on_change", "cache_dir", "cache_limit")
_FORK_CHANGES = ("source", "mix", "layout", "objective", "lanes", "seed")
# `TokenStream`, whose file imports this one.
_Stream = TypeVar("_Stream")


def make_stream(kind: type[_Stream], arguments: Mapping[str, Any]) -> _Stream:
    """The `TokenStream` that arguments like those of `read_config` describe, with its forks."""
    stream: Any = kind(**{name: value for name, value in arguments.items() if name != "forks"})
    for number, fork in enumerate(arguments.get("forks", ()), 1):
        try:
            stream = stream.fork(**fork)
        except UsageError as error:
            raise UsageError(f"[[fork]] number {number}: {error}") from None
    return cast(_Stream, stream)


def read_config(path: Location, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Arguments for `TokenStream`, and any `forks`. Relative paths start from the file's folder."""
    try:
        with open(path, "rb") as file:
            config = tomllib.loads(file.read().decode("utf-8-sig"))
        return _arguments(config, os.path.dirname(os.path.abspath(path)), storage_options)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {error}.") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _arguments(
    config: dict[str, Any], folder: str, storage_options: Mapping[str, Any] | None
) -> dict[str, Any]:
    tables = "source", "mix", "views", "layout", "objective", "fork"
    _check_keys("the file", config, (*tables, *_PLAIN), required=("layout",))
    if ("source" in config) == ("mix" in config):
        raise UsageError('give either source = "corpus/", or one or more [[mix]] tables.')

    views: dict[str, Corpus] = {}

    def locate(location: Any) -> str | Corpus:
        if not isinstance(location, str):
            raise UsageError(f"a corpus is a path or URL in quotes, not {location!r}.")
        if location in views:
            return views[location]
        return location if is_url(location) else os.path.join(folder, os.path.expanduser(location))

    if not isinstance(config.get("views", {}), dict):
        raise UsageError("each view is a table with a name, as in [views.train].")
    for name, table in config.get("views", {}).items():
        _check_keys(f"[views.{name}]", table, ("corpus", *VIEW_SETTINGS), required=("corpus",))
        base = locate(table.pop("corpus"))
        corpus = base if isinstance(base, Corpus) else Corpus(base, storage_options=storage_options)
        views[name] = view_from(corpus, table, folder).named(name)

    arguments = _settings(config, locate)
    if isinstance(cache_dir := arguments.get("cache_dir"), str) and cache_dir and not is_url(cache_dir):
        arguments["cache_dir"] = os.path.join(folder, os.path.expanduser(cache_dir))
    if forks := [_fork(table, locate) for table in _listed(config.get("fork", []))]:
        points = [(fork.get("epoch", 0), fork["at"]) for fork in forks]
        if points != sorted(points):
            raise UsageError(
                "a [[fork]] lies before the one above it, and would undo that one. List them in order of "
                "epoch and at. The default epoch is 0."
            )
        arguments["forks"] = forks
    return arguments


def _fork(table: Any, locate: Callable[[Any], str | Corpus]) -> dict[str, Any]:
    """Keyword arguments for `TokenStream.fork`."""
    _check_keys("[[fork]]", table, ("at", "epoch", *_FORK_CHANGES), required=("at",))
    if not table.keys() & set(_FORK_CHANGES):
        raise UsageError(f"a [[fork]] changes nothing. Give it some of {', '.join(_FORK_CHANGES)}.")
    if "source" in table and "mix" in table:
        raise UsageError("a [[fork]] takes either source or [[fork.mix]] tables, and not both.")
    named = [name for name in ("at", "epoch") if name in table]
    point = {name: whole_number(f"[[fork]]'s {name}", table[name], least=0) for name in named}
    return point | _settings(table, locate)


def _settings(config: dict[str, Any], locate: Callable[[Any], str | Corpus]) -> dict[str, Any]:
    """The arguments that the file's top level, or a fork's table, gives."""
    arguments = {name: config[name] for name in _PLAIN if name in config}
    if "source" in config:
        arguments["source"] = [locate(location) for location in _listed(config["source"])]
    elif "mix" in config:
        arguments["source"] = stages = []
        for mix in _listed(config["mix"]):
            _check_keys("[[mix]]", mix, ("weights", "to", "tokens", "scaled"), required=("weights",))
            weights, to = (
                _weights(name, mix[name], locate) if name in mix else None for name in ("weights", "to")
            )
            stage = Mix(weights or {}, to=to, tokens=mix.get("tokens"))
            stages.append(stage.scaled(mix["scaled"]) if "scaled" in mix else stage)
    if "layout" in config:
        arguments["layout"] = make_setting("layout", config["layout"], LAYOUTS)
    if "objective" in config:
        arguments["objective"] = make_setting("objective", config["objective"], {**OBJECTIVES, "None": None})
    return arguments


def _weights(name: str, table: Any, locate: Callable[[Any], str | Corpus]) -> dict[Any, Any]:
    if not isinstance(table, dict):
        raise UsageError(f'{name} is a table, as in {name} = {{ "web/" = 0.7, "code/" = 0.3 }}.')
    return {locate(location): weight for location, weight in table.items()}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def make_setting(what: str, table: Any, kinds: Mapping[str, Any]) -> Any:
    """A layout or objective from a table of its `type`, in any case, and its arguments."""
    given = str(table.get("type", "")).lower() if isinstance(table, dict) else ""
    name = next((name for name in kinds if name.lower() == given), None)
    if name is None:
        raise UsageError(f"[{what}] needs a type, which is one of {', '.join(kinds)}.")
    kind = kinds[name]
    fields = dataclasses.fields(kind) if kind else ()
    arguments = {key: value for key, value in table.items() if key != "type"}
    required = [field.name for field in fields if field.default is dataclasses.MISSING]
    _check_keys(f"the {what} {name}", arguments, [field.name for field in fields], required)
    return kind(**arguments) if kind else None


def _check_keys(where: str, table: Any, known: Collection[str], required: Collection[str]) -> None:
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a table, not {table!r}.")
    for key in table:
        if key not in known:
            raise UsageError(f"{where} has no setting {key}. It takes {', '.join(known) or 'none'}.")
    for key in required:
        if key not in table:
            raise UsageError(f"{where} needs {key}.")
