"""Naming an option in a message the way the caller writes it: as a keyword in Python, as a flag in a command.

Call these functions while the message is made, not in a module's constant. They return plain text, so nothing
has to search a finished message, which may quote a user's file names and records.
"""

import json
import shlex

_command_line = False


def set_command_line(command_line: bool) -> None:
    """Say whether this process works for the `tokenfeed` command. A build passes it on to its workers."""
    global _command_line
    _command_line = command_line


def is_command_line() -> bool:
    return _command_line


def spelled(*, python: str, command: str) -> str:
    """Choose between two wordings, for advice that `option` cannot spell."""
    return command if _command_line else python


def option(name: str, value: object = ...) -> str:
    """An option by its Python name, alone or with a value.

    | call                         | in Python         | in a command      |
    | `option("on_error")`         | `on_error`        | `--on-error`      |
    | `option("field", "content")` | `field="content"` | `--field content` |
    | `option("append", True)`     | `append=True`     | `--append`        |
    | `option("eos", False)`       | `eos=False`       | `--no-eos`        |
    """
    if not _command_line:
        if value is ...:
            return f"`{name}`"
        return f"{name}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value}"
    flag = ("--no-" if value is False else "--") + name.replace("_", "-")
    if value is ... or isinstance(value, bool):
        return flag
    # After a space, a value that starts with a dash would be taken for another flag.
    return flag + ("=" if str(value).startswith("-") else " ") + shlex.quote(str(value))
