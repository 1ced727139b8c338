"""The flags that describe a stream. They are declared here, apart from the classes, which import torch."""

import argparse
import dataclasses
import functools
import os
import re
import typing
from collections.abc import Callable
from typing import Any

from .states import location
from .view_flags import add_view_arguments, narrowed

#: The most ranks, workers or lanes. Commands hold a few values for each, so a typing slip could fill memory.
MOST_READERS = 1 << 20


def number_from(least: int, most: int = 10**18) -> Callable[[str], int]:
    """An argparse type. It takes 81,204 too, since that is how reports and logs print numbers."""

    def whole_number(text: str) -> int:
        number = int(text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+", text) else text)
        if not least <= number <= most:
            limit = f"at least {least}" if number < least else f"at most {most:,}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {limit}")
        return number

    return whole_number


# A flag is declared by its keyword arguments for `add_argument`.
_NUMBER: dict[str, Any] = {"type": number_from(0, 2**53), "metavar": "N"}
_SMALL_NUMBER = _NUMBER | {"type": number_from(0, MOST_READERS)}
_FLOAT: dict[str, Any] = {"type": float, "metavar": "X"}
_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}

_LAYOUT: dict[str, dict[str, Any]] = {
    "layout": {"metavar": "NAME", "help": "such as Pack, Concat, Bucket or Pad (default: Pack)"},
    "seq_len": _NUMBER | {"help": "Pack, Concat: the tokens in a row"},
    "max_len": _NUMBER | {"help": "Bucket, Pad: the most tokens in a row"},
    "batch_size": _NUMBER | {"help": "the rows in one rank's batch"},
    "max_tokens": _NUMBER | {"help": "Bucket: as many rows as fit in this many tokens, padding included"},
    "overflow": {"metavar": "split|truncate|drop", "help": "what to do with a document longer than a row"},
    "overlap": _NUMBER
    | {"help": "Bucket, Pad: tokens that a piece repeats from the one before (default: 0)"},
    "padding_side": {"metavar": "right|left", "help": "Bucket, Pad (default: left for prompts, else right)"},
    "pad_to_multiple_of": _NUMBER | {"help": "Bucket, Pad: round a batch's width up (default: 8)"},
    "isolate": _SWITCH | {"help": "Concat: keep the documents of a row apart (default: yes)"},
    "balance": _NUMBER | {"help": "Pack, Concat: give each N batches in a row about the same attention cost"},
    "align": _NUMBER | {"help": "Pack: start each piece at a multiple of this, which must divide the row"},
    "max_pieces": _NUMBER | {"help": "Pack: the most pieces in a row (default: no limit)"},
}
_OBJECTIVE: dict[str, dict[str, Any]] = {
    "objective": {
        "metavar": "NAME",
        "help": "such as CausalLM, MaskedLM, SpanCorruption, ExtractiveQA, Classification, "
        "TokenClassification, Seq2Seq or Preference, or None (default: by the corpus's kind, else CausalLM)",
    },
    "first_position": _SMALL_NUMBER | {"help": "of each piece (default: pad id + 1 for RoBERTa, else 0)"},
    "flash_keys": _SWITCH | {"help": "add the document boundaries that flash attention needs"},
    "flash_pad_to": _SMALL_NUMBER | {"help": "round the number of those boundaries up to a multiple of this"},
    "shift": _SWITCH | {"help": "CausalLM: give shifted `targets` in place of `labels`, as nanoGPT takes"},
    "probability": _FLOAT | {"help": "MaskedLM: the share of tokens that become labels (default: 0.15)"},
    "whole_words": _SWITCH | {"help": "MaskedLM: choose words in place of tokens"},
    "max_target_len": _SMALL_NUMBER | {"help": "Seq2Seq: the most tokens in a target (default: --max-len)"},
    "noise_density": _FLOAT | {"help": "SpanCorruption: the share of tokens in spans (default: 0.15)"},
    "mean_span_length": _FLOAT | {"help": "SpanCorruption: the average tokens in a span (default: 3)"},
}
_ORDER = {
    "seed": _NUMBER | {"type": int, "help": "of every random choice (default: 0)"},
    "shuffle": _SWITCH | {"help": "--no-shuffle keeps the corpus order"},
    "drop_last": _SWITCH | {"help": "leave out the short batch and the uneven last step (default: no)"},
    "lanes": _SMALL_NUMBER
    | {"help": "parts of the epoch that are read in turn (default: by the corpus's size)"},
    "plan_version": _NUMBER | {"help": "of the run, as its loader state has it (default: the newest)"},
}
_CACHE: dict[str, Any] = {
    "cache_dir": {"metavar": "FOLDER", "help": "keep what is downloaded from a URL here (default: nowhere)"},
    "cache_limit": {"metavar": "SIZE", "help": "the most that it holds (default: 100GB)"},
}
#: The flags that are keyword arguments of `TokenStream` itself.
STREAM_KEYWORDS = (*_ORDER, *_CACHE)


def add_stream_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = (
        "one or more corpora; a stream's TOML file, whose settings the flags override; or a run, as its "
        "loader state in a JSON file or a Trainer's checkpoint folder"
    )
    parser.add_argument("source", nargs="+", metavar="SOURCE", help=meaning)
    meaning = "with a loader state: where a corpus, or a folder above it, has moved"
    parser.add_argument("--location", type=location, action="append", metavar="OLD=NEW", help=meaning)
    for title, flags in {
        "layout": _LAYOUT,
        "objective": _OBJECTIVE,
        "order": _ORDER,
        "cache": _CACHE,
    }.items():
        # A flag that is not given stays out of the namespace, and so leaves the file's setting alone.
        group = parser.add_argument_group(title, argument_default=argparse.SUPPRESS)
        for name, settings in flags.items():
            group.add_argument(flag_of(name), **settings)
    add_view_arguments(parser, seed_is_taken=True)
    parser.set_defaults(add_slow_flags=functools.partial(_add_undeclared_fields, parser))


def _add_undeclared_fields(parser: argparse.ArgumentParser) -> None:
    """Give a flag to each field of a layout or objective that the tables above lack.

    So a new class works on the command line as soon as it is registered. A line in a table adds its help.
    """
    from ...stream.layouts import LAYOUTS
    from ...stream.objectives import OBJECTIVES

    kinds: list[Any] = [*LAYOUTS.values(), *OBJECTIVES.values()]
    annotations = {
        field.name: typing.get_type_hints(kind)[field.name]
        for kind in kinds
        for field in dataclasses.fields(kind)
        if field.name not in _LAYOUT | _OBJECTIVE
    }
    for name, annotation in annotations.items():
        # `int | None` is parsed as an int. A type that is not listed here takes text.
        first_type, *_ = typing.get_args(annotation) or [annotation]
        settings = {bool: _SWITCH, int: _NUMBER, float: _FLOAT}.get(first_type, {})
        parser.add_argument(flag_of(name), default=argparse.SUPPRESS, **settings)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def source_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    """The stream's arguments that SOURCE gives: its corpora, or a TOML file's settings. Views are applied."""
    from ...shards import UsageError

    files = [name for name in arguments.source if name.lower().endswith(".toml") and not os.path.isdir(name)]
    if not files:
        return {"source": narrowed(arguments.source, arguments)}
    if len(arguments.source) > 1:
        raise UsageError(f"{files[0]} describes a whole stream. Give it alone, and name the corpora in it.")
    from ...stream.loading.config import read_config

    found = read_config(files[0])
    tables = [table for table in (found, *found.get("forks", ())) if "source" in table]
    # All sources go through one call, so that a corpus which several forks name is counted as one.
    views = iter(narrowed([source for table in tables for source in table["source"]], arguments))
    for table in tables:
        table["source"] = [next(views) for _ in table["source"]]
    return found
