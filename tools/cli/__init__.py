"""The `tokenfeed` command: it picks a command, and turns errors into a message and an exit status.

Each command is a file or a folder here, with `add_arguments(parser)` and `run(arguments)`. Importing torch
takes seconds, so a command imports what needs it inside `run`, and its `--help` stays quick.
"""

import argparse
import contextlib
import importlib
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TextIO, cast

from ..terminal import as_flag, printable

#: Each command's module in this folder, and its line of help. Only the chosen command's module is imported.
COMMANDS = {
    "build": ("build", "Tokenize text into a corpus."),
    "annotate": ("annotate", "Add columns to a corpus, for filters."),
    "select": ("select", "Count the documents that a filter chooses, store them, or merge corpora."),
    "info": ("info", "Describe a corpus, or the history of a run."),
    "verify": ("verify", "Check every byte of a corpus."),
    "plan": ("plan", "Show what a layout makes of a corpus: steps, fill, memory."),
    "show": ("show", "Print the rows of a step, or one document, with their source lines."),
    "when": ("when", "Find the steps in which some documents come."),
    "check": ("check", "Check that a corpus and layout fit a model."),
    "compile": ("compile", "Compile the kernels now, as when an image is built, and not at a first batch."),
    "import": ("importing", "Make a corpus from Megatron or flat token files."),
    "export": ("exporting", "Write a corpus as Megatron .bin and .idx files."),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 for bad data and 2 for a bad call."""
    stdout = _Stdout(sys.stdout or io.StringIO())
    try:
        with contextlib.redirect_stdout(cast(TextIO, stdout)):
            try:
                return _dispatch(list(sys.argv[1:] if argv is None else argv))
            finally:
                stdout.flush()
    except SystemExit:
        if stdout.failure is None:
            raise
        if isinstance(stdout.failure, BrokenPipeError):
            return 141  # The reader, such as `head`, has seen enough.
        _tell(f"Printing to stdout failed: {stdout.failure.strerror}. Redirect it somewhere else.")
    except OSError as error:
        name, cause = error.filename or "A file", error.strerror or error
        _tell(f"{name} cannot be used: {cause}. Fix that and try again.")
    except MemoryError:
        _tell("The command ran out of memory. Check the sizes that it was given, or free some memory.")
    except KeyboardInterrupt:
        _tell("Interrupted.")
        return 130
    return 1


def _dispatch(words: list[str]) -> int:
    parser = _Parser(
        prog="tokenfeed", description="Tokenize text once, then stream exact batches.", allow_abbrev=False
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f".{module_name}", __package__)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments, unknown = parser.parse_known_args(words)
    if unknown and hasattr(arguments, "add_slow_flags"):
        # Some flags are known only once torch is imported, so they are looked for only when one is missing.
        arguments.add_slow_flags()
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
    from ...shards import TokenfeedError, UsageError
    from ...shards.advice import as_keyword, set_spelling

    set_spelling(as_flag)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell(f"Warning: {message}")
            arguments.run(arguments)
    except TokenfeedError as error:
        _tell(str(error))
        return 2 if isinstance(error, UsageError) else 1
    finally:
        set_spelling(as_keyword)
    return 0


def _tell(text: str) -> None:
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(_safe(text), file=sys.stderr)


def _safe(message: str) -> str:
    """A message with no credentials in it, and nothing that a terminal would act on."""
    from ...shards.storage.urls import hide_credentials

    return printable(hide_credentials(message), keep="\n")


class _Parser(argparse.ArgumentParser):
    """argparse quotes the arguments that it refuses, and one of those may be a URL with a password."""

    def error(self, message: str) -> NoReturn:
        super().error(_safe(message))


class _Stdout:
    """Wraps stdout, so that a failure to print is not mistaken for that of another file."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, text: str) -> None:
        # A character that the terminal's encoding lacks is printed as an escape.
        encoding = self._file.encoding or "utf-8"
        self._call(self._file.write, text.encode(encoding, "backslashreplace").decode(encoding))

    def flush(self) -> None:
        self._call(self._file.flush)

    def _call(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            self.failure = error
            # What is left in the buffer would fail again when Python flushes it on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._file.fileno())
            raise SystemExit from None  # A caller might catch an `OSError`, but none catches this.
