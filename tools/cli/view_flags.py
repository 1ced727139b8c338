"""The flags that choose some of a corpus's documents."""

import argparse
import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ...shards import Corpus

_NUMBERS = "numbers with commas, or a file with one on each line"
_FLAGS: dict[str, dict[str, Any]] = {
    "where": {"metavar": "SQL", "help": 'a condition on columns, as "quality > 0.7 AND tokens >= 64"'},
    "documents": {"metavar": "NUMBERS", "help": f"only these: {_NUMBERS}"},
    "exclude": {"metavar": "NUMBERS", "help": f"all but these: {_NUMBERS}"},
    "fraction": {"metavar": "SHARE", "type": float, "help": "a random sample, as 0.1"},
    "split": {"metavar": "SHARE", "type": float, "help": "hold out this share, as 0.01"},
    "side": {"metavar": "rest|held", "help": "of the split (default: rest)"},
    "by": {
        "metavar": "COLUMN",
        "help": "equal values are sampled together, and stay on one side; alone, plan counts by them",
    },
    "repeat": {
        "metavar": "SQL",
        "help": 'each document\'s weight, as 2.5 or "CASE WHEN score > 4 THEN 3 ELSE 1 END"',
    },
    "resample": {"metavar": "COLUMNS", "help": "with commas: even out their groups by --temperature"},
    "temperature": {
        "metavar": "T",
        "type": float,
        "help": "a group's share goes by its tokens to the power 1/T",
    },
    "tokens": {"metavar": "N", "type": float, "help": "of the resampled view (default: as many as before)"},
    "max_repeats": {"metavar": "N", "type": float, "help": "the most times that a resampled group comes"},
    "seed": {"metavar": "N", "type": int, "help": "of the sample, the split and the weights (default: 0)"},
}


class _Once(argparse.Action):
    """Refuses a flag that is given twice. By default, argparse would silently keep only the second."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if hasattr(namespace, self.dest):
            parser.error(
                f"{option_string} is given twice. Join conditions with AND, and numbers in one list."
            )
        setattr(namespace, self.dest, values)


def add_view_arguments(parser: argparse.ArgumentParser, *, seed_is_taken: bool = False) -> None:
    """With `seed_is_taken`, the command uses --seed for something else, so the view has only --view-seed."""
    group = parser.add_argument_group("a view of each corpus", argument_default=argparse.SUPPRESS)
    for name, settings in _FLAGS.items():
        flags = ["--" + name.replace("_", "-")]
        if name == "seed":
            flags = ["--view-seed"] if seed_is_taken else ["--seed", "--view-seed"]
        group.add_argument(*flags, dest=f"view_{name}", action=_Once, **settings)


def view_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    given = vars(arguments)
    settings = {name: given[f"view_{name}"] for name in _FLAGS if f"view_{name}" in given}
    resample: dict[str, Any] = {
        name: settings.pop(name) for name in ("temperature", "tokens", "max_repeats") if name in settings
    }
    resample |= {"by": settings["resample"].split(",")} if "resample" in settings else {}
    # A number needs no SQL engine, and then gives the same view as in Python.
    with contextlib.suppress(KeyError, ValueError):
        settings["repeat"] = float(settings["repeat"])
    return settings | ({"resample": resample} if resample else {})


def open_view(source: "str | Corpus", arguments: argparse.Namespace) -> "Corpus":
    """A corpus, narrowed by the flags."""
    from ...shards import Corpus
    from ...shards.views.settings import view_from

    return view_from(source if isinstance(source, Corpus) else Corpus(source), view_settings(arguments))


def narrowed(sources: list[Any], arguments: argparse.Namespace) -> list[Any]:
    """A stream's corpora or `Mix`es, with a view in the place of each corpus if the flags ask for one."""
    if not view_settings(arguments):
        return sources
    views: dict[Any, Corpus] = {}

    def narrow(source: Any) -> Any:
        if hasattr(source, "weights"):
            weights = {narrow(inner): weight for inner, weight in source.weights.items()}
            to = source.to and {narrow(inner): weight for inner, weight in source.to.items()}
            return dataclasses.replace(source, weights=weights, to=to)
        if hasattr(source, "fraction"):
            return dataclasses.replace(source, source=narrow(source.source))
        if source not in views:
            refuse_numbers(arguments, len(views) + 1)
            views[source] = open_view(source, arguments)
        return views[source]

    return list(map(narrow, sources))


def refuse_numbers(arguments: argparse.Namespace, corpora: int) -> None:
    """Raise if document numbers would apply to several corpora, each of which has its own."""
    from ...shards import UsageError

    for name in ("documents", "exclude"):
        if corpora > 1 and name in view_settings(arguments):
            raise UsageError(f"Each corpus numbers its own documents, so give --{name} one corpus.")
