"""The `tokenfeed` command: it picks a command and turns errors into a line and an exit status."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

#: Name -> (module in `commands`, one line of help). Only the chosen module is imported.
COMMANDS = {
    "build": ("build", "Tokenize text into a corpus."),
    "info": ("info", "Describe a corpus."),
    "verify": ("verify", "Check every byte of a corpus."),
    "plan": ("plan", "Show what a layout makes of a corpus: steps, fill, memory."),
    "show": ("show", "Print the rows of a step, or one document, with their source lines."),
    "check": ("check", "Check that a corpus and layout fit a model."),
    "import": ("importing", "Make a corpus from Megatron or flat token files."),
    "export": ("exporting", "Write a corpus as Megatron .bin and .idx files."),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 for bad data and 2 for a bad call."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="tokenfeed", description="Tokenize text once, then stream exact batches.", allow_abbrev=False
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f".commands.{module_name}", __package__)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        # The chosen command's usage helps more than the list of commands.
        commands.choices.get(arguments.command, parser).error(f"unrecognized arguments: {' '.join(unknown)}")
    if arguments.version:
        from importlib.metadata import version

        print(f"tokenfeed {version('tokenfeed')}")
        return 0
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return 2
    return _run(arguments)


def _run(arguments: argparse.Namespace) -> int:
    from ..shards import TokenfeedError, UsageError
    from ..shards.advice import set_command_line
    from .terminal import printable

    def tell(text: str) -> None:
        print(printable(text, keep="\n"), file=sys.stderr)

    set_command_line(True)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"Warning: {message}")
            arguments.run(arguments)
        sys.stdout.flush()
    except TokenfeedError as error:
        tell(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        tell("Interrupted.")
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python flushes stdout once more on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        set_command_line(False)
    return 0
