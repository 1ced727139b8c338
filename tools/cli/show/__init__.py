"""`tokenfeed show`: print the batches of a step (`batches.py`), or one stored document (`document.py`)."""

import argparse
from pathlib import Path

from ..stream_flags import MOST_READERS, add_stream_arguments, number_from

#: The flags that choose what to show, each with the others that it takes. The first one given decides.
_CHOICES = {
    "doc": (),
    "step": ("position", "epoch", "dp_world_size", "accumulation", "dp_rank", "state", "summary"),
    "position": ("epoch", "state", "summary"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to show").add_argument
    for flag, least, meaning in [
        ("--step", 0, "all batches of an optimizer step, counted from 0 through all epochs"),
        ("--dp-world-size", 1, "the data-parallel ranks (default: those of a state, else 1)"),
        ("--accumulation", 1, "batches that each rank adds up in a step (default: 1)"),
        ("--dp-rank", 0, "only this rank's batches of the step"),
        ("--position", 0, "one batch of the global sequence; with --step, where step 0 begins"),
        ("--epoch", 0, "the epoch of --position (default: 0)"),
        ("--doc", 0, "one document of a corpus; it needs no layout"),
    ]:
        kind = number_from(least, MOST_READERS) if flag == "--dp-world-size" else number_from(least)
        add(flag, type=kind, metavar="N", help=meaning)
    add("--state", type=Path, metavar="FILE", help="a loader state of the stream that SOURCE describes")
    add("--summary", action="store_true", default=None, help="only totals, sources and the largest documents")
    parser.add_argument("--json", action="store_true", help="print JSON, with the ids and labels too")
    add_stream_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ....shards import UsageError

    given = [name for name in (*_CHOICES, *_CHOICES["step"]) if getattr(arguments, name) is not None]
    if not given or given[0] not in _CHOICES:
        raise UsageError("Say what to show: --step N, --position P or --doc N.")
    if unused := [name for name in given if name not in (given[0], *_CHOICES[given[0]])]:
        raise UsageError(f"--{unused[0].replace('_', '-')} does not go with --{given[0]}. Leave one out.")
    if given[0] == "doc":
        from .document import show_document

        show_document(arguments)
    else:
        from .batches import show_batches

        show_batches(arguments)
