"""`tokenfeed build`: tokenize text into a corpus. Its flags are the build's declared options."""

import argparse
import json
import sys
from collections.abc import Mapping
from typing import Any

from ..building.options import GROUPS, OPTIONS
from ..declaring import Option
from ..inputs import Locations


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUT... --out DIR --tokenizer NAME [options]"
    parser.epilog = (
        "A build that was stopped goes on when the same command is run again. "
        "The exit status is 0 for success, 1 for bad data and 2 for a bad call."
    )
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="a file, folder, pattern or URL; - is stdin"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder or URL of the corpus")
    parser.add_argument(
        "--tokenizer", required=True, metavar="NAME", help="a hub name, folder, tokenizer.json or .model"
    )
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")

    for title, options in GROUPS.items():
        add_options(parser, title, options)


def add_options(parser: argparse.ArgumentParser, title: str, options: Mapping[str, Option]) -> None:
    """Add a group of flags, one for each declared option that has help."""
    # An option that is not given stays out of the namespace, so that its default is in one place.
    group = parser.add_argument_group(title, argument_default=argparse.SUPPRESS)
    for name, option in options.items():
        if option.help:
            flag = ("--no-" if option.default is True else "--") + name.replace("_", "-")
            group.add_argument(flag, dest=name, help=option.help, **_value_of(option))


def _value_of(option: Option) -> dict[str, Any]:
    """How argparse gets the option's value: from the flag alone, or from the word after it."""
    if isinstance(option.default, bool):
        return {"action": "store_const", "const": not option.default}
    many = {"action": "extend", "nargs": "+"} if option.many else {}
    return {"type": option.parse, "metavar": option.metavar or "|".join(option.choices) or None, **many}


def run(arguments: argparse.Namespace) -> None:
    import msgspec

    from ..building.appending import options_for
    from ..building.build import run_build
    from ..terminal import printable

    given = {name: value for name, value in vars(arguments).items() if name in OPTIONS}
    try:
        inputs = Locations(arguments.inputs)
        summary = run_build(inputs, arguments.out, arguments.tokenizer, options_for(arguments.out, given))
    except KeyboardInterrupt:
        print("The work done so far is kept. Run the same command to go on.", file=sys.stderr)
        raise
    if arguments.json:
        print(json.dumps(msgspec.to_builtins(summary)))
    else:
        print(*map(printable, summary.lines()), sep="\n")
